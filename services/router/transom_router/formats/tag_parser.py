"""Reads an output whose reasoning and calls stand between tags."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import ClassVar

from transom_router.formats.calls import CallReader, Syntax
from transom_router.formats.cursor import CutError, Reading
from transom_router.formats.json_calls import JsonCall
from transom_router.formats.parser import Parser
from transom_router.formats.pieces import Kind, Piece
from transom_router.formats.xml_calls import XmlCall, XmlTags

_BARE_JSON = '{"name"'
_BARE_HEAD = re.compile(r'\{"name": ?"([^"]+)",\s*"arguments": ?')
_MOST_HEAD_CHARACTERS = 320


class TagParser(Parser):
    """Text keeps all of its whitespace, so that a turn which is sent back renders to the same tokens.

    A call may be JSON or XML, whichever the template asks for.
    """

    xml_tags: ClassVar[XmlTags] = XmlTags()

    def __init__(self, syntax: Syntax) -> None:
        super().__init__(syntax)
        self._backticks = 0  # while they are odd, the text is code
        self._is_within_line = False

    @property
    def _bare_openers(self) -> tuple[str, ...]:
        """How a call begins that lacks its marker."""
        return (*self.xml_tags.functions, _BARE_JSON)

    def _emit(self, kind: Kind, text: str) -> None:
        if kind == "call":
            self._is_within_line = False
        elif kind == "text":
            self._backticks += text.count("`")
            self._is_within_line = not text.endswith("\n") if text else self._is_within_line
        super()._emit(kind, self._shown(kind, text))

    def _shown(self, kind: Kind, text: str) -> str:
        return text

    def _read(self) -> Reading[None]:
        if self._syntax.opening == "undecided":
            self.is_reasoning = bool((yield from self._cursor.take_spaced(self._syntax.markers.think)))
        yield from self._read_reasoning()
        yield from self._read_answer()

    def _read_reasoning(self) -> Reading[None]:
        syntax, cursor, markers = self._syntax, self._cursor, self._syntax.markers
        openers = (markers.call,) if syntax.tools else ()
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

    def _read_answer(self, *ends: str) -> Reading[None]:
        """Up to any of `ends`, which is left unread."""
        syntax, cursor, markers = self._syntax, self._cursor, self._syntax.markers
        openers = (markers.call, *(() if syntax.is_forced else self._bare_openers)) if syntax.tools else ()
        say = partial(self._emit, "text")
        while not self.is_done and (tag := (yield from cursor.before((*openers, *ends), say))):
            if tag in ends:
                return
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
        cursor, markers, is_bare = self._cursor, self._syntax.markers, True
        while (yield from cursor.take_spaced(markers.call)):
            is_bare = False
        call = yield from self._read_inside(emit, is_bare=is_bare)
        if call.name:
            yield from cursor.take_spaced(markers.call_end)
        return call

    @property
    def _is_prose(self) -> bool:
        return bool(self._backticks % 2) or self._is_within_line

    def _read_inside(self, emit: Callable[[Kind, str], None], *, is_bare: bool) -> Reading[CallReader]:
        """It reads something of a bare call, even if that is none."""
        cursor, syntax = self._cursor, self._syntax
        call = CallReader(cursor, syntax, emit)
        opener = yield from cursor.take_spaced(*self.xml_tags.functions, "{")
        if not opener or (is_bare and self._is_prose):
            return call
        with suppress(CutError):
            if opener != "{":
                yield from (call := XmlCall(cursor, syntax, emit, self.xml_tags)).read(is_bare=is_bare)
            elif not is_bare or (yield from self._is_bare_json()):
                yield from (call := JsonCall(cursor, syntax, emit)).read()
        return call

    def _is_bare_json(self) -> Reading[bool]:
        ahead = yield from self._cursor.peek(_MOST_HEAD_CHARACTERS, ("{", "}"))
        head = _BARE_HEAD.match("{" + ahead)
        return bool(head and head[1] in self._syntax.tools and head[1] not in self._syntax.held)


class TrimmingParser(TagParser):
    """For a template that writes the line breaks beside its tags itself. Kept, they would come twice."""

    def __init__(self, syntax: Syntax) -> None:
        super().__init__(syntax)
        self._kind: Kind | None = "text" if syntax.is_verbatim and syntax.opening == "answer" else None
        # For each kind that has begun. They are shown only if more of that kind follows.
        self._breaks = dict[Kind | None, str]({self._kind: ""})

    def _read(self) -> Reading[None]:
        yield from super()._read()
        self._end_text()

    def _end_text(self) -> None:
        if self._kind == "text" and (breaks := self._breaks["text"]):
            self._pieces.append(Piece("text", breaks))

    def _shown(self, kind: Kind, text: str) -> str:
        if kind not in self._breaks:
            is_kept = kind == "text" and self._syntax.is_verbatim
            if not (text := text if is_kept else text.lstrip("\n")):
                return ""
            self._kind, self._breaks[kind] = kind, ""
        text = self._breaks[kind] + text
        self._breaks[kind] = text[len(shown := text.rstrip("\n")) :]
        self._kind = kind if shown else self._kind
        return shown
