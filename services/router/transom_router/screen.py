"""Measures JSON before it is parsed. Parsing holds the GIL throughout, and can take 30 times the bytes."""

from transom_router.errors import ApiError
from transom_router.lanes import stop_if_abandoned

MOST_CHARACTERS = 16 << 20
_MOST_CONTAINERS, _MOST_KEYS, _SPARE_VALUES = 1 << 19, 1 << 19, 1 << 20
_CHUNK_BYTES = 256 << 10
_NOT_MARKS = bytes(set(range(256)) - set(b",:[{"))


def screen(raw: bytes, positions: int) -> int:
    """Refuse what no prompt of that many tokens could need. Give the count of the body's characters."""
    longest = max(positions, _SPARE_VALUES)
    marks, characters, wide = bytearray(), 0, _WideText()
    start, in_string = 0, False
    while start < len(raw):
        stop_if_abandoned()
        chunk = raw[start : start + _CHUNK_BYTES].replace(b"\\\\", b"__")
        if (escape := chunk.find(b"\\", -len("\\u000"))) > 0:  # it may be cut short
            chunk = chunk[:escape]
        parts = chunk.replace(b'\\"', b"_").split(b'"')
        marks += b"".join(parts[in_string::2]).translate(None, _NOT_MARKS)
        start, in_string = start + len(chunk), in_string ^ (len(parts) % 2 == 0)
        characters += _characters(chunk)
        if len(raw) > MOST_CHARACTERS:
            check_characters(wide.add(parts))
        if len(marks) > longest + _SPARE_VALUES:
            break
    if len(marks) > longest and b"," * longest in marks:
        message = f"a list has over {longest} entries, and this model's maximum context is {positions} tokens"
        raise ApiError(400, message, code="context_length_exceeded")
    if len(marks) > longest + _SPARE_VALUES:
        raise _too_large(f"{longest + _SPARE_VALUES} JSON values and keys")
    if marks.count(b"[") + marks.count(b"{") > _MOST_CONTAINERS:
        raise _too_large(f"{_MOST_CONTAINERS} JSON lists and objects")
    if marks.count(b":") > _MOST_KEYS:
        raise _too_large(f"{_MOST_KEYS} JSON keys")
    return characters


def check_characters(characters: int) -> None:
    if characters > MOST_CHARACTERS:
        message = f"beside its media, the request has over the limit of {MOST_CHARACTERS} characters"
        raise ApiError(400, message, code="context_length_exceeded")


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
