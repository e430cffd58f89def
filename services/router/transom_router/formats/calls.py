"""What the readers of calls share."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from transom_router.formats.cursor import Cursor
from transom_router.formats.json_schema import Signature
from transom_router.formats.mended_json import Mender
from transom_router.formats.pieces import Kind, Markers

# Where the prompt leaves the model. It is "outside" if the template has not opened the model's turn.
Opening = Literal["answer", "reasoning", "undecided", "outside"]
_TAG = re.compile(r"<[^<>]*>?|>")


@dataclass(frozen=True, slots=True)
class Syntax:
    markers: Markers
    opening: Opening
    tools: Mapping[str, Signature]
    calls_once: bool = False
    is_forced: bool = False  # a grammar allows only calls, or an answer in some format
    held: Collection[str] = ()  # the tools in whose calls a grammar allows no slip
    is_verbatim: bool = False  # the text goes on from the prompt's, or has a format in which spaces count
    thinks: bool = True  # the request has not turned reasoning off

    def offered(self, name: str) -> str:
        """Models put namespaces of their own before the name of a tool."""
        tails = (tool for tool in self.tools if name.endswith((f".{tool}", f":{tool}", f"/{tool}")))
        return name if name in self.tools else max(tails, key=len, default=name)


class CallReader:
    """Reads one call, and streams its arguments as JSON. What turns out to be no call emits nothing."""

    def __init__(self, cursor: Cursor, syntax: Syntax, emit: Callable[[Kind, str], None]) -> None:
        self.name = ""
        self.is_whole = False  # its arguments are
        self._cursor, self._syntax, self._markers, self._emit = cursor, syntax, syntax.markers, emit

    def _tool_named(self, written: str) -> str:
        """No tool's name has angle brackets, so a control token that strayed into one is left off."""
        return self._syntax.offered(next(filter(None, map(str.strip, _TAG.split(written))), ""))

    def _begin(self, name: str) -> None:
        self.name = name
        self._emit("call", name)

    def _arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def _mender(self, *stops: str) -> Mender:
        markers = self._markers
        return Mender(self._cursor, (*stops, markers.call, markers.call_end), markers.spell)
