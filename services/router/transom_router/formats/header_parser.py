"""Reads an output that is a series of messages, each with a header that says what it is and whom it is for.

    HEADER<|message|>BODY<END><|start|>assistant HEADER<|message|>BODY<STOP>

Models garble headers often. So a header is searched for what is known in it, and the rest is passed over.
"""

import re
from abc import abstractmethod
from contextlib import suppress
from typing import ClassVar, Literal, NamedTuple

from transom_router.formats.calls import Syntax
from transom_router.formats.cursor import Cursor, CutError, Emit, Reading
from transom_router.formats.parser import Parser

START, MESSAGE = "<|start|>", "<|message|>"
ROLE = "assistant"
_MOST_HEADER_CHARACTERS = 512
_NAME = re.compile(r"[\w.:/-]*\w")
_CUT_WORD = re.compile(r"[\w.:/<|-]*")
_OTHER_ROLES = ("user", "system", "developer", "tool")


class Route(NamedTuple):
    kind: Literal["text", "reasoning"]  # of a body that is no call
    recipient: str = ""


class HeaderParser(Parser):
    end: ClassVar[str]  # of a message that others follow
    stops: ClassVar[tuple[str, ...]]
    openers: ClassVar[tuple[str, ...]] = ()  # markers of a header which show that one has begun
    others: ClassVar[tuple[str, ...]] = ()  # its other markers
    words: ClassVar[tuple[str, ...]] = ()  # its keywords
    namespace: ClassVar[str] = ""  # before the name of a tool

    def __init__(self, syntax: Syntax) -> None:
        super().__init__(syntax)
        seen = syntax.markers.seen
        self._start, self._message, self._end = seen(START, MESSAGE, self.end)
        self._ends, self._inner = seen(self.end, *self.stops), seen(*self.openers, *self.others)
        self._said = set[str]()

    @abstractmethod
    def _route(self, header: str) -> Route:
        """Each marker in the header has become NUL characters."""

    @abstractmethod
    def _read_calls(self, body: Cursor, recipient: str, say: Emit) -> Reading[None]:
        """What it leaves unread is shown as the route's kind."""

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        if self._syntax.opening == "answer":
            yield from self._read_body(Route("text"))
        while not self.is_done and (yield from cursor.peek(1)):
            if tag := (yield from cursor.take(*self._ends)):
                self._has_stopped = tag in self.stops
            elif route := (yield from self._read_header()):
                yield from self._read_body(route)
            else:
                self._has_stopped = True

    def _read_header(self) -> Reading[Route | None]:
        """None if the model has gone on as another author, which ends its answer."""
        cursor, start = self._cursor, self._cursor.mark()
        if not (
            tag := (yield from cursor.take_spaced(self._start, self._message, *self._inner, "to=", ROLE))
        ):
            return Route("text")
        if tag != self._start:
            cursor.rewind(start)
        start, followers = cursor.mark(), (self._message, self._start, *self._ends)
        header = cursor.skip(len((yield from cursor.peek(_MOST_HEADER_CHARACTERS, followers))))
        for marker in self._inner:
            header = header.replace(marker, "\0" * len(marker))
        if tag == self._start and self._is_anothers(header):
            return None
        # Without its marker, the body begins where the known words end.
        keywords = "|".join((ROLE, *self.words))
        known = re.match(rf"(?:[\s\0]|(?:{keywords})(?![a-z])|to=[\w.:/-]*)*", header)
        assert known
        is_cut = not (yield from cursor.peek(1)) and cursor.is_cut
        if (yield from cursor.take(self._message)) or (is_cut and _CUT_WORD.fullmatch(header, known.end())):
            return self._route(header)
        # It was a false start if another message follows, or may yet follow a channel that has no name.
        is_nameless = "\0" in known[0] and not any(word in known[0] for word in self.words)
        may_be_followed = is_nameless and (is_cut or len(header) == _MOST_HEADER_CHARACTERS)
        is_abandoned = may_be_followed or (yield from cursor.sees(self._end, self._start))
        cursor.rewind(start)
        cursor.skip(known.end())
        route = self._route(known[0])
        return route._replace(kind="reasoning") if is_abandoned and "final" not in known[0] else route

    def _is_anothers(self, header: str) -> bool:
        """Before any call, a tool in the author's place is a garbled recipient, unless it answers."""
        author = _NAME.match(header.lstrip())
        if not author or author[0] == "to" or author[0].startswith((ROLE, *self.words)):
            return False
        return author[0] in _OTHER_ROLES or self.calls > 0 or f"to={ROLE}" in header

    def _recipient(self, header: str) -> str:
        """The last one that is named. Whatever clings to the name of a tool is left off."""
        tools, prefix = self._syntax.tools, re.escape(self.namespace) or "(?!)"
        after_name = re.compile(rf"(?:{'|'.join(self.words)})?(?![\w-]|\.\w)")
        for found in reversed([*re.finditer(rf"\bto\s*=\s*|(?<![\w.])(?={prefix})", header)]):
            whole = header[found.end() :]
            for rest in (whole.removeprefix(self.namespace), whole):
                for end in range(len(rest), 0, -1):
                    if rest[:end] in tools and after_name.match(rest, end):
                        return rest[:end]
            if (name := _NAME.match(whole.removeprefix(self.namespace))) and name[0] != ROLE:
                return self._syntax.offered(name[0])
        return ""

    def _read_body(self, route: Route) -> Reading[None]:
        """It gets a cursor of its own, so no reader of calls can run past the message's end."""
        markers, body = self._syntax.markers, Cursor()
        reading = self._read_message(body, route)
        strays = [sign for sign in (self._message, *self._inner) if not markers.drop(sign)]

        def feed(text: str) -> None:
            for sign in strays:
                text = text.replace(sign, "")
            body.feed(text)
            next(reading, None)

        tag = yield from self._cursor.before((self._start, *markers.seen(*self.openers), *self._ends), feed)
        body.ended, body.is_cut = True, self._cursor.is_cut and not tag
        feed("")
        self.is_reasoning = False

    def _read_message(self, body: Cursor, route: Route) -> Reading[None]:
        gap = "\n" if route.kind in self._said else ""

        def say(text: str) -> None:
            nonlocal gap
            if text := self._syntax.markers.drop(text):
                self._emit(route.kind, gap + text)
                self._said.add(route.kind)
                gap = ""

        if route.recipient and self._syntax.tools:
            with suppress(CutError):
                yield from self._read_calls(body, route.recipient, say)
        if not (self.is_done or self.in_call):
            self.is_reasoning = route.kind == "reasoning"
            yield from body.until((), say)
