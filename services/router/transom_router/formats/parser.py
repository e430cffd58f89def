"""Splits a model's output into reasoning, text and tool calls. A subclass reads one format."""

from abc import ABC, abstractmethod

from transom_router.formats.calls import Syntax
from transom_router.formats.cursor import Cursor, Reading
from transom_router.formats.pieces import Kind, Piece


class Parser(ABC):
    """No output makes it fail, and what cannot be read as a call stays text."""

    def __init__(self, syntax: Syntax) -> None:
        self.calls = 0
        self.in_call = False
        self.is_weighing = False  # a call within reasoning, which may turn out to be real
        self.is_reasoning = syntax.opening == "reasoning"  # and so the format's closing may come next
        self._has_stopped = False  # at a stop that the tokenizer has no token for
        self._syntax, self._cursor, self._pieces = syntax, Cursor(), list[Piece]()
        self._reading = self._read()

    @property
    def is_done(self) -> bool:
        return self._has_stopped or (self._syntax.calls_once and self.calls > 0 and not self.in_call)

    def push(self, text: str, *, last: bool = False, is_cut: bool = False) -> list[Piece]:
        """`is_cut` says that a limit on tokens ended the output, and not the model."""
        self._cursor.feed(text)
        self._cursor.ended, self._cursor.is_cut = last, is_cut
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    @abstractmethod
    def _read(self) -> Reading[None]: ...

    def _emit(self, kind: Kind, text: str) -> None:
        if kind == "call":
            self.calls, self.in_call, self.is_reasoning = self.calls + 1, True, False
        if text:
            self._pieces.append(Piece(kind, self._syntax.markers.spell(text)))
