"""Splits a model's output into reasoning, text and tool calls. What is not well formed stays text."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from transom_router.formats.calls import CallReader
from transom_router.formats.cursor import Cursor, Reading
from transom_router.formats.json_schema import Signature
from transom_router.formats.pieces import Kind, Markers, Piece

# Where the prompt leaves the model.
Opening = Literal["answer", "reasoning", "undecided"]


@dataclass(frozen=True, slots=True)
class Syntax:
    markers: Markers
    opening: Opening
    tools: Mapping[str, Signature]
    calls_once: bool = False
    calls_in_reasoning: bool = True  # MiMo-V2-Flash leaves its reasoning unclosed at times


class Parser:
    """Text keeps all of its whitespace, so that a turn which is sent back renders to the same tokens."""

    def __init__(self, syntax: Syntax) -> None:
        self.calls = 0
        self.in_call = False
        self.is_reasoning = syntax.opening == "reasoning"
        self._syntax, self._cursor, self._pieces = syntax, Cursor(), list[Piece]()
        self._reader = CallReader(self._cursor, syntax.tools, syntax.markers, self._emit)
        self._reading = self._read()

    @property
    def is_done(self) -> bool:
        return self._syntax.calls_once and self.calls > 0 and not self.in_call

    def push(self, text: str, *, last: bool = False, is_cut: bool = False) -> list[Piece]:
        """`is_cut` says that a limit on tokens ended the output, and not the model."""
        self._cursor.text += text
        self._cursor.ended, self._cursor.is_cut = last, is_cut
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _emit(self, kind: Kind, text: str) -> None:
        if kind == "call":
            self.calls, self.in_call, self.is_reasoning = self.calls + 1, True, False
        if text:
            self._pieces.append(Piece(kind, self._syntax.markers.spell(text)))

    def _read(self) -> Reading[None]:
        syntax, cursor, markers = self._syntax, self._cursor, self._syntax.markers
        if syntax.opening == "undecided":
            spaces = yield from cursor.spaces()
            self.is_reasoning = bool((yield from cursor.take(markers.think)))
            self._emit("text", "" if self.is_reasoning else spaces)
        opens_call = [markers.call] if syntax.tools else []
        while self.is_reasoning:
            tags = [markers.think_end, *(opens_call if syntax.calls_in_reasoning else ())]
            if (yield from cursor.until(tags, partial(self._emit, "reasoning"))) == markers.call:
                yield from self._weigh_calls()
            else:
                self.is_reasoning = False
        while not self.is_done and (yield from cursor.until(opens_call, partial(self._emit, "text"))):
            yield from self._read_calls()

    def _weigh_calls(self) -> Reading[None]:
        """Calls within reasoning are real only if it ends with them. Otherwise they were just considered."""
        cursor, markers, held = self._cursor, self._syntax.markers, list[Piece]()
        reader = CallReader(cursor, self._syntax.tools, markers, lambda *piece: held.append(Piece(*piece)))
        cursor.record = said = [markers.call]
        while not isinstance(outcome := (yield from reader.read()), str):
            yield from cursor.spaces()
            if not (yield from cursor.take(markers.call)):
                break
        is_real = not isinstance(outcome, str) and (
            (yield from cursor.take(markers.think_end)) or not cursor.text
        )
        cursor.record = None
        if not is_real:
            self._emit("reasoning", "".join(said))
            return
        for kind, text in held:
            if kind == "call" and self.calls and self._syntax.calls_once:
                outcome = True
                break
            self._emit(kind, text)
        self.in_call = not outcome

    def _read_calls(self) -> Reading[None]:
        """From just after an opening marker, to the first text that follows a run of calls."""
        cursor, markers, spaces = self._cursor, self._syntax.markers, ""
        while True:
            outcome = yield from self._reader.read()
            if isinstance(outcome, str):
                self._emit("text", spaces + markers.call + outcome)
                return
            self.in_call = not outcome
            if self.is_done:
                return
            spaces = yield from cursor.spaces()
            if not (yield from cursor.take(markers.call)):
                self._emit("text", spaces if cursor.text else "")
                return
