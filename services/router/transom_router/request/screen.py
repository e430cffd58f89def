"""Measures JSON before it is parsed. Parsing holds the GIL throughout, and can take 30 times the bytes."""

import re
from collections.abc import Iterator

from transom_router.errors import ApiError, Overflow
from transom_router.request.lanes import stop_if_abandoned

MOST_CHARACTERS = 16 << 20
_MOST_CONTAINERS, _MOST_KEYS, _SPARE_VALUES = 1 << 19, 1 << 19, 1 << 20
_CHUNK_BYTES = 256 << 10
_NOT_MARKS = bytes(set(range(256)) - set(b",:[{"))
_ESCAPE_BYTES, _HIGH, _LOW = len("\\u0000"), rb"\\u[dD][89abAB]\w\w", rb"\\u[dD][c-fC-F]\w\w"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def screen(raw: bytes, positions: int) -> int:
    """Refuse what no prompt of that many tokens could need. Give the count of the body's characters."""
    longest = max(positions, _SPARE_VALUES)
    marks, characters, wide = bytearray(), 0, _WideText()
    quotes = unquoted = 0
    for _, chunk in _chunks(raw):
        parts = chunk.replace(b'\\"', b"_").split(b'"')
        outside = b"".join(parts[quotes % 2 :: 2])
        marks += outside.translate(None, _NOT_MARKS)
        quotes, unquoted = quotes + len(parts) - 1, unquoted + len(outside)
        characters += _characters(chunk)
        if quotes > 2 * (len(marks) + 1):
            break  # two strings have nothing between them, so parsing will fail by here
        if len(raw) > MOST_CHARACTERS:
            check_characters(max(unquoted, wide.add(parts)), positions)
        if len(marks) > longest + _SPARE_VALUES:
            break
    if len(marks) > longest and b"," * longest in marks:
        raise Overflow(positions, f"a list has over {longest} entries")
    if len(marks) > longest + _SPARE_VALUES:
        raise _too_large(f"{longest + _SPARE_VALUES} JSON values and keys")
    if marks.count(b"[") + marks.count(b"{") > _MOST_CONTAINERS:
        raise _too_large(f"{_MOST_CONTAINERS} JSON lists and objects")
    if marks.count(b":") > _MOST_KEYS:
        raise _too_large(f"{_MOST_KEYS} JSON keys")
    return characters


def check_characters(characters: int, positions: int) -> None:
    if characters > MOST_CHARACTERS:
        message = f"beside its media, the request has over the limit of {MOST_CHARACTERS} characters"
        raise Overflow(positions, message)


def mend_surrogates(raw: bytes) -> bytes:
    """JavaScript clients cut text inside an emoji. The half that is left becomes U+FFFD."""
    mended = bytearray()
    for start, chunk in _chunks(raw):
        for found in _LONE_SURROGATE.finditer(chunk) if b"\\u" in chunk else ():
            mended = mended or bytearray(raw)
            mended[start + found.start() : start + found.end()] = b"\\ufffd"
    return bytes(mended) or raw


def _chunks(raw: bytes) -> Iterator[tuple[int, bytes]]:
    """Each with its start. Escaped backslashes are blanked, and no escape or pair of surrogates is cut."""
    start = 0
    while start < len(raw):
        stop_if_abandoned()
        chunk = raw[start : start + _CHUNK_BYTES].replace(b"\\\\", b"__")
        if start + len(chunk) < len(raw):
            if (escape := chunk.find(b"\\", 1 - _ESCAPE_BYTES)) > 0:
                chunk = chunk[:escape]
            if re.match(_HIGH, chunk[-_ESCAPE_BYTES:]):
                chunk = chunk[:-_ESCAPE_BYTES]
        yield start, chunk
        start += len(chunk)


class _WideText:
    """Counts the strings that are not Latin-1. They are no media, and Python gives each of their characters
    up to four bytes."""

    def __init__(self) -> None:
        self._closed, self._open, self._is_wide = 0, 0, False

    def add(self, parts: list[bytes]) -> int:
        """The first part goes on from the last one before it."""
        for number, part in enumerate(parts):
            if number:
                self._closed, self._open, self._is_wide = self._closed + self._open * self._is_wide, 0, False
            self._open += _characters(part)
            self._is_wide |= not part.isascii() or part.count(b"\\u") > part.count(b"\\u00")
        return self._closed + self._open * self._is_wide


def _characters(text: bytes) -> int:
    return len(text.decode(errors="ignore")) - 5 * text.count(b"\\u")


def _too_large(what: str) -> ApiError:
    return ApiError(413, f"the request body has over the limit of {what}", code="request_too_large")
