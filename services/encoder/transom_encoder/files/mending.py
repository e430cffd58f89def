"""Faulty image files, as bytes. Browsers show many that Pillow refuses."""

import io
import struct
from collections.abc import Iterator
from typing import IO

from transom_encoder.files.blob import Blob

_PNG, _JPEG, _JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"\xff\xd9"
_ENDS = {_PNG: b"IEND\xaeB`\x82", _JPEG: _JPEG_END, b"GIF8": b"\0;"}
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")


def mended(blob: Blob) -> bytes | None:
    """None for a format with no known cure."""
    file = blob.open()
    start = file.peek(12)
    if start.startswith(_PNG):  # Pillow fails on metadata that is damaged, or that unpacks to over 1 MiB
        kept = (file.read(length + 12) for kind, length in _chunks(file, blob.size) if kind in _PIXEL_CHUNKS)
        return b"".join([_PNG, *kept])
    if start.startswith(_JPEG):  # with an end, whatever is missing becomes grey
        return file.read() + _JPEG_END
    if start[4:12] == b"ftypavif":
        # Bad EXIF fails an AVIF, whose rotation is stored elsewhere. An item of unknown type is passed over.
        return file.read().replace(b"Exif", b"skip", 1)
    return None


def lacks_its_end(blob: Blob) -> bool:
    """Or has more after it."""
    file = blob.open()
    start = file.read(8)
    file.seek(-8, io.SEEK_END)
    last = file.read()
    return any(start.startswith(first) and not last.endswith(end) for first, end in _ENDS.items())


def png_exif(blob: Blob) -> bytes | None:
    """Also if it follows the pixels, or other metadata is unreadable."""
    file = blob.open()
    return next((file.read(8 + size)[8:] for kind, size in _chunks(file, blob.size) if kind == b"eXIf"), None)


def _chunks(file: IO[bytes], size: int) -> Iterator[tuple[bytes, int]]:
    """Each one's type and length, with the file at its start."""
    position, kind = len(_PNG), b""
    while position + 8 <= size and kind != b"IEND":
        file.seek(position)
        length, kind = struct.unpack(">I4s", file.read(8))
        file.seek(-8, io.SEEK_CUR)
        yield kind, min(length, size)
        position += length + 12
