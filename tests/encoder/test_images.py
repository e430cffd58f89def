import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from tests.encoder.samples import corrupted, image_file, picture
from transom.errors import MediaError
from transom_encoder.files.blob import Blob
from transom_encoder.files.image import Picture
from transom_encoder.files.limits import FileLimits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL", "ignore::RuntimeWarning:PIL")

UPRIGHT = picture(32, 48, seed=1)
# What a camera stores for each orientation, from the definition of which side row 0 and column 0 are.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: UPRIGHT[:, ::-1].swapaxes(0, 1),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: UPRIGHT[::-1].swapaxes(0, 1),
}
LOSSY = ("JPEG", "WEBP", "AVIF", "HEIF", "GIF", "MPO")
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
WHITE = [255, 255, 255]


def read(data, **limits):
    item = Picture(Blob(data), FileLimits(**limits))
    pixels = item.decode()
    assert pixels.shape == (item.height, item.width, 3) and pixels.dtype == np.uint8
    return pixels


def assert_shows(data, expected, format="PNG"):
    pixels = read(data)
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).mean() <= (5 if format in LOSSY else 0)


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    tags[ExifTags.Base.Make] = "camera"
    return tags.tobytes()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth, colour_type, rows, *chunks):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + pixels + chunk(b"IEND", b"")


@pytest.mark.parametrize("format", FORMATS)
def test_ordinary_pixels_equal_pillows(format):
    data = image_file(UPRIGHT, format)
    assert np.array_equal(read(data), np.array(Image.open(io.BytesIO(data)).convert("RGB")))


@pytest.mark.parametrize(
    ("format", "options"),
    [(name, {}) for name in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF")]
    + [("TIFF", {"compression": "tiff_lzw"})],
)
def test_every_orientation_comes_out_upright(format, options):
    for orientation, stored in STORED.items():
        assert_shows(image_file(stored, format, exif=exif(orientation), **options), UPRIGHT, format)


def test_a_pngs_orientation_is_found_after_its_pixels_without_decoding_them(monkeypatch):
    plain = image_file(STORED[6])
    data = plain[:-12] + chunk(b"eXIf", exif(6)[6:]) + plain[-12:]
    assert_shows(data, UPRIGHT)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert Picture(Blob(data), FileLimits()).height == 32
    assert Picture(Blob(plain), FileLimits()).height == 48


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("header", [b"garbage!", b"MM\0*\xff\xff\xff\xff"])
def test_corrupt_exif_is_ignored(format, header):
    data = image_file(UPRIGHT, format, exif=exif(1))
    assert b"MM\0*\0\0\0\x08" in data
    data = data.replace(b"MM\0*\0\0\0\x08", header)
    if format == "PNG":
        plain = image_file(UPRIGHT)
        data = plain[:33] + chunk(b"eXIf", header) + plain[33:]
    assert_shows(data, UPRIGHT, format)


@pytest.mark.parametrize("orientation", [0, 9, 65535])
def test_an_unknown_orientation_is_ignored(orientation):
    assert_shows(image_file(UPRIGHT, exif=exif(orientation)), UPRIGHT)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_alpha_is_laid_on_white(format):
    alpha = np.broadcast_to(np.linspace(0, 255, 48).astype(np.uint8)[:, None], (32, 48, 1))
    expected = (UPRIGHT * (alpha / 255) + 255 - alpha).round()
    assert_shows(image_file(np.dstack([UPRIGHT, alpha]), format), expected, format)


def test_every_other_kind_of_transparency_is_white():
    palette = Image.fromarray(np.array([[0, 1]], np.uint8), "P")
    palette.putpalette([9, 9, 9, 10, 20, 30])
    for format in ("PNG", "GIF"):
        assert read(image_file(palette, format, transparency=0)).tolist() == [[WHITE, [10, 20, 30]]]
    assert read(image_file(palette, transparency=b"\xff\x80")).tolist() == [[[9] * 3, [132, 137, 142]]]
    assert read(image_file(np.array([[[7, 0], [7, 255]]], np.uint8))).tolist() == [[WHITE, [7] * 3]]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "other"),
    [
        (1, 0, b"\x40", b"\0\0", 255),
        (2, 0, b"\x60", b"\0\1", 170),
        (4, 0, b"\x12", b"\0\1", 34),
        (8, 0, b"\1\2", b"\0\1", 2),
        (16, 0, b"\x10\1\x20\x20", b"\x10\1", 32),
        (8, 2, b"\1\2\3\4\4\4", b"\0\1\0\2\0\3", 4),
        (16, 2, b"\x10\1" * 3 + b"\1\1" * 3, b"\x10\1" * 3, 1),
    ],
)
def test_a_transparent_colour_is_white_at_every_depth(depth, colour_type, row, key, other):
    assert read(png(2, 1, depth, colour_type, [row], chunk(b"tRNS", key))).tolist() == [[WHITE, [other] * 3]]


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "JPEG"), ("L", "PNG"), ("1", "PNG"), ("1", "TIFF"), ("P", "BMP"), ("P", "GIF"), ("YCbCr", "JPEG")],
)
def test_other_modes_become_rgb(mode, format):
    image = Image.fromarray(UPRIGHT).convert(mode)
    assert_shows(image_file(image, format), np.array(image.convert("RGB")), format)


@pytest.mark.parametrize(
    ("kind", "white", "format"),
    [
        ("<u2", 65535, "PNG"),
        ("<u2", 65535, "TIFF"),
        (">u2", 65535, "TIFF"),
        ("f4", 1, "TIFF"),
        ("i4", 1e6, "TIFF"),
    ],
)
def test_deep_grey_is_scaled_and_not_clipped(kind, white, format):
    ramp = np.arange(256).reshape(16, 16)
    assert_shows(image_file((ramp / 255 * white).astype(kind), format), np.dstack([ramp] * 3))


def test_16_bit_colour_is_scaled():
    assert read(png(1, 1, 16, 2, [b"\x10\x10\x80\x80\xff\xff"])).tolist() == [[[16, 128, 255]]]


def ink_profile():
    """A press on which one full ink gives a neutral L* of 50, as an 8-bit table from CMYK to Lab."""
    ramp, identity = bytes(range(256)), struct.pack(">9i", *np.eye(3, dtype=int).flatten() << 16)
    corners = bytes([255, 128, 128] + [128, 128, 128] * 14 + [0, 128, 128])
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_follows_its_profile_if_it_has_a_usable_one(format):
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    for profile, colour in [(None, [0, 255, 255]), (b"junk", [0, 255, 255]), (ink_profile(), [119] * 3)]:
        assert read(image_file(cyan, format, icc_profile=profile))[4, 4] == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF", "MPO"])
def test_of_several_frames_the_first_is_used(format):
    data = image_file(UPRIGHT, format, save_all=True, append_images=[Image.fromarray(255 - UPRIGHT)])
    assert_shows(data, UPRIGHT, format)


def test_the_pixel_limit_is_checked_from_the_header():
    read(image_file(UPRIGHT), max_pixels=32 * 48)
    with pytest.raises(MediaError, match="48x32 is more than the limit of 1,535 pixels"):
        Picture(Blob(image_file(UPRIGHT)), FileLimits(max_pixels=32 * 48 - 1))
    with pytest.raises(MediaError, match="limit of 128,000,000 pixels"):
        Picture(Blob(png(60_000, 60_000, 8, 2, [b""])), FileLimits())
    assert Picture(Blob(png(20_000, 20_000, 8, 2, [b""])), FileLimits(max_pixels=20_000**2)).width == 20_000


@pytest.mark.parametrize(
    "data", [b"", b"<html>", *(image_file(UPRIGHT, name) for name in ("EPS", "PPM"))], ids=len
)
def test_other_formats_are_refused(data):
    with pytest.raises(MediaError, match="not a readable JPEG, PNG"):
        Picture(Blob(data), FileLimits())


@pytest.mark.parametrize(
    ("format", "mode"), [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGB"), ("WEBP", "RGB")]
)
def test_a_picture_that_lacks_much_is_refused(format, mode):
    data = image_file(Image.fromarray(picture(400, 200)).convert(mode), format)
    with pytest.raises(MediaError, match="cut short"):
        read(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end(progressive):
    data = image_file(picture(200, 400), "JPEG", progressive=progressive, exif=exif(6))
    assert np.array_equal(read(data[:-2]), read(data))
    assert_shows(data[:-100], read(data), "JPEG")


UNPACKS_TO_2_MIB = zlib.compress(bytes(2 << 20))
UNREADABLE_METADATA = {
    "large profile": chunk(b"iCCP", b"screen\0\0" + UNPACKS_TO_2_MIB),
    "large text": chunk(b"zTXt", b"workflow\0\0" + UNPACKS_TO_2_MIB),
    "large XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + UNPACKS_TO_2_MIB),
    "bad checksum": chunk(b"tEXt", b"Software\0scanner")[:-4] + bytes(4),
    "too short": chunk(b"pHYs", b"\1"),
    "named like a setting": chunk(b"tEXt", b"interlace\0no"),
}


@pytest.mark.parametrize("place", [33, -12], ids=["before", "after"])
@pytest.mark.parametrize("kind", UNREADABLE_METADATA)
def test_a_png_is_shown_in_spite_of_its_metadata(kind, place):
    data = image_file(Image.fromarray(STORED[6]).quantize(), exif=exif(6), transparency=0)
    assert_shows(data[:place] + UNREADABLE_METADATA[kind] + data[place:], read(data))


@pytest.mark.parametrize("format", FORMATS)
def test_a_corrupted_file_gives_pixels_or_a_media_error(format):
    data, rng, decoded = image_file(STORED[6], format, exif=exif(6)), np.random.default_rng(0), 0
    for _ in range(100):
        try:
            decoded += read(corrupted(data, rng), max_pixels=10**6).size > 0
        except MediaError as error:
            assert "<" not in str(error)  # no object's repr
    assert decoded < 100
