"""A still picture, as upright RGB on a white background."""

import io
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin, UnidentifiedImageError

from transom.errors import MediaError
from transom_encoder.files.blob import Blob
from transom_encoder.files.limits import FileLimits
from transom_encoder.files.mending import mended, png_exif
from transom_encoder.files.refusals import check_pixels, refusing

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

# Pillow knows many more, and some of them run other programs. JPEG includes MPO.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_T = TypeVar("_T")


class Picture:
    """Making one reads only headers. Of an animation or a set of pages, it is the first."""

    def __init__(self, blob: Blob, limits: FileLimits) -> None:
        self._blob, self._limits, self._is_mended = blob, limits, False
        self.height, self.width, self._turn = self._read(self._measure)

    def decode(self) -> NDArray[np.uint8]:
        """[height, width, 3]"""
        return self._read(self._pixels)

    def _measure(self, image: Image.Image) -> tuple[int, int, Image.Transpose | None]:
        width, height = image.size
        check_pixels(width, height, self._limits)
        orientation = _orientation(image, self._blob)
        turn = _UPRIGHT.get(orientation)
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # Pillow turns it while loading
            width, height = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
            turn = None
        return (width, height, turn) if orientation >= 5 else (height, width, turn)

    def _pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        rgb = _on_white(image)
        if self._is_mended and image.format in ("JPEG", "MPO") and _ends_in_grey(image):
            raise MediaError("the image is cut short: a tenth or more is missing")
        if self._turn is not None:
            rgb = rgb.transpose(self._turn)
        if rgb.size != (self.width, self.height):
            raise MediaError("the image is damaged: its size is not the one in its header")
        return np.array(rgb)

    def _read(self, use: Callable[[Image.Image], _T]) -> _T:
        most = self._limits.max_pixels
        # Pillow's own guard stays on, since it covers what a plugin allocates while opening a file.
        if Image.MAX_IMAGE_PIXELS is not None:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, most)
        with refusing("the image is damaged or cut short"):
            try:
                return self._read_or_mend(use)
            except Image.DecompressionBombError:
                raise MediaError(f"the image has more than the limit of {most:,} pixels") from None
            except UnidentifiedImageError:
                raise MediaError(
                    "it is not a readable JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC image"
                ) from None

    def _read_or_mend(self, use: Callable[[Image.Image], _T]) -> _T:
        try:
            with closing(Image.open(self._blob.open(), formats=_FORMATS)) as image:
                return use(image)
        except (MediaError, MemoryError, Image.DecompressionBombError):
            raise
        except Exception:
            if (data := mended(self._blob)) is None:
                raise
        self._is_mended = True
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            check_pixels(*image.size, self._limits)
            return use(image)


def _ends_in_grey(image: Image.Image) -> bool:
    bottom = np.asarray(image.crop((0, image.height * 9 // 10, *image.size)))
    return bool(bottom.min() >= 127 and bottom.max() <= 128)


def _orientation(image: Image.Image, blob: Blob) -> int:
    if image.format == "HEIF":
        return 1  # libheif applies the container's rotation, which the EXIF only repeats
    with suppress(Exception):  # a picture is of use without its metadata
        if image.format == "PNG" and "exif" not in image.info and (exif := png_exif(blob)):
            image.info["exif"] = exif
        # The PNG plugin's own method would decode the pixels, to see what follows them.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        if value in _UPRIGHT:
            return int(value)
    return 1


def _on_white(image: Image.Image) -> Image.Image:
    _scale_png_key(image)
    image.load()
    if image.mode.startswith(("I", "F")):
        return _deep_grey(image).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Inks are far from the plain complement of RGB, so this is the one profile that is applied.
        with suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    white.paste(rgba, mask=rgba)
    return white


def _scale_png_key(image: Image.Image) -> None:
    """Pillow brings a PNG's samples to 8 bits, and leaves its transparent colour at the file's depth."""
    if image.format == "PNG" and (key := image.info.get("transparency")) is not None:
        layout = getattr(image, "tile")[0].args  # noqa: B009
        if layout == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in key)
        elif (most := {"L;2": 3, "L;4": 15}.get(layout)) and key <= most:
            image.info["transparency"] = key * 255 // most


def _deep_grey(image: Image.Image) -> Image.Image:
    """Pillow's conversion of more than 8 bits clips at 255, which leaves nearly everything white."""
    values = np.nan_to_num(np.asarray(image).astype(np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        black, white = 0.0, 2.0**bits - 1
    else:  # wider integers and floats have no agreed white
        black, white = min(0.0, float(values.min())), max(1.0, float(values.max()))
    if (key := image.info.get("transparency")) is not None:
        values[values == key] = white
    scale = 255 / (white - black)
    values *= scale
    values += 0.5 - black * scale
    return Image.fromarray(values.clip(0, 255, out=values).astype(np.uint8))
