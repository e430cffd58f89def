"""Decodes the media within a body, a slice at a time. All at once takes five copies, and holds the GIL."""

import binascii
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

from transom.errors import MediaError
from transom_router.request.parts import MediaPart

_SLICE_CHARACTERS = 256 << 10
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode_inline(part: MediaPart) -> Iterator[bytes]:
    """A data URL's type is ignored, as it is often wrong."""
    source = part.source
    if source[:5].lower() != "data:":
        if part.kind != "audio" or ":" in source:  # only OpenAI's audio is bare base64
            raise MediaError("a URL must be http, https or data")
        return _from_base64(_unquote(source, 0))
    if (comma := source.find(",")) < 0:
        raise MediaError("a data URL needs a comma before its data")
    data = _unquote(source, comma + 1)
    return _from_base64(data) if source[:comma].rstrip().lower().endswith("base64") else data


def _unquote(source: str, start: int) -> Iterator[bytes]:
    while start < len(source):
        end = start + _SLICE_CHARACTERS
        if (escape := source.find("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(source[start:end])
        start = end


def _from_base64(texts: Iterable[bytes]) -> Iterator[bytes]:
    """Line breaks, the URL-safe alphabet and missing padding are all common."""
    rest = b""
    try:
        for text in texts:
            text = rest + text.translate(_URL_SAFE, b" \t\r\n")
            unpadded = len(text.rstrip(b"="))
            if b"=" in text[:unpadded]:
                raise binascii.Error("data follows its padding")
            whole = unpadded - unpadded % 4
            yield binascii.a2b_base64(text[:whole], strict_mode=True)
            rest = text[whole : unpadded + 1]  # with one sign, so that data after it is refused
        rest = rest.rstrip(b"=")
        yield binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)
    except binascii.Error as error:
        raise MediaError(f"its base64 is not valid: {error}") from error
