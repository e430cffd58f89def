"""Lets a parser be written as if it had all of its text. Each read is a generator that yields to wait for
more, and decides nothing on a prefix, so how the text is cut never shows."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

Value = TypeVar("Value")
Reading = Generator[None, None, Value]
Emit = Callable[[str], None]
_SPACES = re.compile(r"\s*")


class CutError(Exception):
    """A limit on tokens ended the text where more was due."""


def discard(text: str) -> None:
    pass


@cache
def _finder(tags: tuple[str, ...]) -> re.Pattern[str]:
    """Finds a tag, as group 1, or else the text's end, with what may become a tag before it."""
    beginnings = sorted({tag[:length] for tag in tags for length in range(1, len(tag))})
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (tags, beginnings))
    return re.compile(rf"({whole})|(?:{begun})?\Z")


class Cursor:
    def __init__(self) -> None:
        self.ended = self.is_cut = False
        self.rereads = 0  # for its readers, to count how often they went back from the end
        self._text, self._at, self._read = "", 0, list[str]()

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def mark(self) -> int:
        return len(self._read)

    def since(self, mark: int) -> str:
        return "".join(self._read[mark:])

    def rewind(self, mark: int) -> None:
        again = self.since(mark)
        del self._read[mark:]
        if len(again) > self._at:
            self._text, self._at = again + self._text[self._at :], len(again)
        self._at -= len(again)

    def sees(self, *tags: str) -> Reading[str]:
        """The tag that comes next, if any does. It is left unread."""
        while True:
            if tag := next((tag for tag in tags if self._text.startswith(tag, self._at)), ""):
                return tag
            if self.ended or not any(tag.startswith(self._ahead(len(tag))) for tag in tags):
                return ""
            yield

    def take(self, *tags: str) -> Reading[str]:
        tag = yield from self.sees(*tags)
        return self.skip(len(tag))

    def take_spaced(self, *tags: str) -> Reading[str]:
        """The spaces before the tag are read only if it comes."""
        start = self.mark()
        yield from self.spaces()
        if not (tag := (yield from self.take(*tags))):
            self.rewind(start)
        return tag

    def until(self, tags: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Pass on the text before the first of the tags, and return that tag, or nothing at the end."""
        search = _finder(tags).search
        while True:
            found = search(self._text, self._at)
            assert found
            emit(self.skip((found.start() if found[1] or not self.ended else found.end()) - self._at))
            if found[1] or self.ended:
                return self.skip(len(found[1] or ""))
            yield

    def before(self, tags: tuple[str, ...], emit: Emit) -> Reading[str]:
        """As `until`, but the tag is left unread."""
        if tag := (yield from self.until(tags, emit)):
            self.rewind(self.mark() - 1)
        return tag

    def peek(self, most: int, tags: tuple[str, ...] = ()) -> Reading[str]:
        """The next characters, up to any of the tags. They are left unread."""
        while True:
            found = _finder(tags).search(ahead := self._ahead(most))
            if found and found[1]:
                return ahead[: found.start()]
            if len(ahead) == most or self.ended:
                return ahead
            yield

    def spaces(self) -> Reading[str]:
        start = self.mark()
        while True:
            found = _SPACES.match(self._text, self._at)
            self.skip(len(found[0]) if found else 0)
            if self._at < len(self._text) or self.ended:
                return self.since(start)
            yield

    def has_stopped(self) -> Reading[bool]:
        """Whether the model ended its output here. Raises CutError if a limit did."""
        is_over = not (yield from self.peek(1))
        if is_over and self.is_cut:
            raise CutError
        return is_over

    def skip(self, length: int) -> str:
        """Read text that is known to be there."""
        if text := self._ahead(length):
            self._at += length
            self._read.append(text)
        return text

    def _ahead(self, length: int) -> str:
        return self._text[self._at : self._at + length]


def first_possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
