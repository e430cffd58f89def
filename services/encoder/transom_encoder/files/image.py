"""A still picture, as upright RGB on a white background."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin, UnidentifiedImageError

from transom.errors import MediaError
from transom_encoder.files.blob import Blob
from transom_encoder.files.limits import FileLimits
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


class Picture:
    """Making one reads only headers. Of an animation or a set of pages, it is the first."""

    def __init__(self, blob: Blob, limits: FileLimits) -> None:
        self._blob, self._limits = blob, limits
        with self._opened() as image:
            width, height = image.size
            check_pixels(width, height, limits)
            orientation = _orientation(image, blob)
            self._turn = _UPRIGHT.get(orientation)
            if isinstance(image, TiffImagePlugin.TiffImageFile):  # Pillow turns it while loading
                width, height = (
                    image.tag_v2[ExifTags.Base.ImageWidth],
                    image.tag_v2[ExifTags.Base.ImageLength],
                )
                self._turn = None
        self.height, self.width = (width, height) if orientation >= 5 else (height, width)

    def decode(self) -> NDArray[np.uint8]:
        """[height, width, 3]"""
        with self._opened() as image:
            rgb = _on_white(image)
            if self._turn is not None:
                rgb = rgb.transpose(self._turn)
            if rgb.size != (self.width, self.height):
                raise MediaError("the image is damaged: its size is not the one in its header")
            return np.array(rgb)

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        most = self._limits.max_pixels
        # Pillow's own guard stays on, since it covers what a plugin allocates while opening a file.
        if Image.MAX_IMAGE_PIXELS is not None:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, most)
        with refusing("the image is damaged or cut short"):
            try:
                with _open(self._blob) as image:
                    yield image
            except Image.DecompressionBombError:
                raise MediaError(f"the image has more than the limit of {most:,} pixels") from None
            except UnidentifiedImageError:
                raise MediaError(
                    "it is not a readable JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC image"
                ) from None


def _open(blob: Blob) -> Image.Image:
    try:
        return Image.open(blob.open(), formats=_FORMATS)
    except (OSError, ValueError, RuntimeError):
        if blob.open().read(12)[4:] != b"ftypavif":
            raise
    # Bad EXIF fails an AVIF, whose rotation is stored elsewhere. An item of unknown type is passed over.
    return Image.open(io.BytesIO(blob.open().read().replace(b"Exif", b"skip", 1)), formats=["AVIF"])


def _orientation(image: Image.Image, blob: Blob) -> int:
    if image.format == "HEIF":
        return 1  # libheif applies the container's rotation, which the EXIF only repeats
    with suppress(Exception):  # a picture is of use without its metadata
        if image.format == "PNG" and "exif" not in image.info and (exif := _late_exif(blob)):
            image.info["exif"] = exif
        # The PNG plugin's own method would decode the pixels, to see what follows them.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        if value in _UPRIGHT:
            return int(value)
    return 1


def _late_exif(blob: Blob) -> bytes | None:
    """A PNG may keep its EXIF after its pixels."""
    file = blob.open()
    file.seek(8)
    while len(header := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", header)
        if kind == b"eXIf":
            return file.read(min(length, blob.size))
        if kind == b"IEND":
            break
        file.seek(length + 4, io.SEEK_CUR)
    return None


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
