"""Splits a model's output into reasoning, text and tool calls. What cannot be read as a call stays text."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from transom_router.formats.calls import CallReader, Syntax
from transom_router.formats.cursor import Cursor, CutError, Reading
from transom_router.formats.json_calls import JsonCall
from transom_router.formats.pieces import Kind, Piece
from transom_router.formats.xml_calls import FUNCTIONS, XmlCall

_BARE_JSON = '{"name"'
_BARE_HEAD = re.compile(r'\{"name": ?"([^"]+)",\s*"arguments": ?')
_MOST_HEAD_CHARACTERS = 320


class Parser:
    """Text keeps all of its whitespace, so that a turn which is sent back renders to the same tokens."""

    def __init__(self, syntax: Syntax) -> None:
        self.calls = 0
        self.in_call = False
        self.is_weighing = False  # a call within reasoning, which may turn out to be real
        self.is_reasoning = syntax.opening == "reasoning"
        self._syntax, self._cursor, self._pieces = syntax, Cursor(), list[Piece]()
        self._backticks = 0  # while they are odd, the text is code
        self._is_within_line = False
        self._reading = self._read()

    @property
    def is_done(self) -> bool:
        return self._syntax.calls_once and self.calls > 0 and not self.in_call

    def push(self, text: str, *, last: bool = False, is_cut: bool = False) -> list[Piece]:
        """`is_cut` says that a limit on tokens ended the output, and not the model."""
        self._cursor.feed(text)
        self._cursor.ended, self._cursor.is_cut = last, is_cut
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _emit(self, kind: Kind, text: str) -> None:
        if kind == "call":
            self.calls, self.in_call, self.is_reasoning = self.calls + 1, True, False
            self._is_within_line = False
        elif kind == "text":
            self._backticks += text.count("`")
            self._is_within_line = not text.endswith("\n") if text else self._is_within_line
        if text:
            self._pieces.append(Piece(kind, self._syntax.markers.spell(text)))

    def _read(self) -> Reading[None]:
        syntax, cursor, markers = self._syntax, self._cursor, self._syntax.markers
        if syntax.opening == "undecided":
            self.is_reasoning = bool((yield from cursor.take_spaced(markers.think)))
        openers: tuple[str, ...] = (markers.call,) if syntax.tools else ()
        # MiMo-V2-Flash leaves its reasoning unclosed at times.
        tags = (markers.think_end, *(() if syntax.is_forced else openers))
        while self.is_reasoning:
            if (yield from cursor.before(tags, partial(self._emit, "reasoning"))) != markers.call:
                self.is_reasoning = False
                yield from cursor.take(markers.think_end)
            else:
                self.is_weighing = True
                tags = tags if (yield from self._weigh_calls("reasoning", openers)) else (markers.think_end,)
                self.is_weighing = False
        openers += (*FUNCTIONS, _BARE_JSON) if openers and not syntax.is_forced else ()
        while not self.is_done and (tag := (yield from cursor.before(openers, partial(self._emit, "text")))):
            if tag == markers.call:
                yield from self._read_calls(openers)
            else:
                yield from self._weigh_calls("text", openers)

    def _weigh_calls(self, within: Kind, openers: tuple[str, ...]) -> Reading[bool]:
        """Calls within reasoning, or without their marker, are real only if it or the output ends with them.
        Otherwise they were just quoted. False if reasoning ended within one, which is left unread."""
        cursor, markers, held = self._cursor, self._syntax.markers, list[Piece]()
        start, ends = cursor.mark(), (markers.think_end,) if within == "reasoning" else ()
        while (call := (yield from self._read_call(lambda *piece: held.append(Piece(*piece))))).name:
            yield from cursor.spaces()
            if not (yield from cursor.sees(*openers)):
                break
        if ends and markers.think_end in cursor.since(start):
            cursor.rewind(start)
            return False
        said = cursor.since(start)
        if not call.name or not ((yield from cursor.take(*ends)) or not (yield from cursor.peek(1))):
            self._emit(within, said)
            return True
        for kind, text in held:
            if kind == "call" and self.calls and self._syntax.calls_once:
                call.is_whole = True
                break
            self._emit(kind, text)
        self.in_call = not call.is_whole
        return True

    def _read_calls(self, openers: tuple[str, ...]) -> Reading[None]:
        """From an opener, to the first text that follows a run of calls."""
        cursor, start = self._cursor, self._cursor.mark()
        while (call := (yield from self._read_call(self._emit))).name:
            self.in_call = not call.is_whole
            if self.is_done:
                return
            start = cursor.mark()
            yield from cursor.spaces()
            if not (yield from cursor.peek(1)):
                return
            if not (yield from cursor.sees(*openers)):
                break
        self._emit("text", cursor.since(start))

    def _read_call(self, emit: Callable[[Kind, str], None]) -> Reading[CallReader]:
        """From an opener. Without its marker, a call must begin a line, name a tool, and not be code."""
        cursor, syntax, markers = self._cursor, self._syntax, self._syntax.markers
        is_bare, call = True, CallReader(cursor, syntax, emit)
        while (yield from cursor.take_spaced(markers.call)):
            is_bare = False
        opener = yield from cursor.take_spaced(*FUNCTIONS, "{")
        if not opener or (is_bare and (self._backticks % 2 or self._is_within_line)):
            return call
        with suppress(CutError):
            if opener != "{":
                yield from (call := XmlCall(cursor, syntax, emit)).read(is_bare=is_bare)
            elif not is_bare or (yield from self._is_bare_json()):
                yield from (call := JsonCall(cursor, syntax, emit)).read()
        if call.name:
            yield from cursor.take_spaced(markers.call_end)
        return call

    def _is_bare_json(self) -> Reading[bool]:
        ahead = yield from self._cursor.peek(_MOST_HEAD_CHARACTERS, ("{", "}"))
        head = _BARE_HEAD.match("{" + ahead)
        return bool(head and head[1] in self._syntax.tools and head[1] not in self._syntax.held)
