"""Lets a parser be written as if it had all of its text. Each read is a generator that yields to wait for
more, and decides nothing on a prefix, so how the text is cut never shows."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Value = TypeVar("Value")
Reading = Generator[None, None, Value]
Emit = Callable[[str], None]


class Cursor:
    def __init__(self) -> None:
        self.text = ""  # not read yet
        self.ended = self.is_cut = False
        self.record: list[str] | None = None  # while it is set, it gets all that is read

    def take(self, *tags: str) -> Reading[str]:
        """The tag that comes next, if any does."""
        while True:
            if tag := next((tag for tag in tags if self.text.startswith(tag)), ""):
                return self._cut(len(tag))
            if self.ended or not any(tag.startswith(self.text) for tag in tags):
                return ""
            yield

    def until(self, tags: Sequence[str], emit: Emit) -> Reading[str]:
        """Pass on the text before the first of the tags, and return that tag, or nothing at the end."""
        while True:
            if found := [(start, tag) for tag in tags if (start := self.text.find(tag)) >= 0]:
                start, tag = min(found)
                emit(self._cut(start))
                return self._cut(len(tag))
            held = () if self.ended else (first_possible_start(self.text, tag) for tag in tags)
            emit(self._cut(min(held, default=len(self.text))))
            if self.ended:
                return ""
            yield

    def spaces(self) -> Reading[str]:
        spaces = ""
        while True:
            spaces += self._cut(len(self.text) - len(self.text.lstrip()))
            if self.text or self.ended:
                return spaces
            yield

    def character(self) -> Reading[str]:
        while not (self.text or self.ended):
            yield
        return self._cut(1)

    def _cut(self, length: int) -> str:
        cut, self.text = self.text[:length], self.text[length:]
        if self.record is not None:
            self.record.append(cut)
        return cut


def first_possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
