"""Reads a call in the common JSON form."""

from functools import cached_property

from transom_router.formats.calls import CallReader
from transom_router.formats.cursor import Cursor, Emit, Reading, discard
from transom_router.formats.mended_json import QUOTES, Mender, quote

_ARGUMENTS = ("arguments", "parameters", "args")
_OF_THE_CALL = ("id", "type")


class JsonCall(CallReader):
    def read(self) -> Reading[None]:
        """From just after its brace."""
        self._early = list[str]()  # arguments that came before the name, which every API sends first
        self._beside = dict[str, list[str]]()  # fields that are the arguments if no object holds those
        self._has_arguments = self._is_wrapped = False
        yield from self._json.members(self._read_field)
        if self.name and not self._has_arguments:
            fields = (f"{quote(key)}: {''.join(value)}" for key, value in self._beside.items())
            self._arguments(f"{{{', '.join(fields)}}}")
            self.is_whole = True
        while self.name and (yield from self._cursor.take("}")):
            pass

    @cached_property
    def _json(self) -> Mender:
        return self._mender()

    def _read_field(self, key: str) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.spaces()
        opener = yield from cursor.sees("{", *QUOTES)
        if key == "function" and opener == "{" and not (self.name or self._is_wrapped):  # as in OpenAI's API
            self._is_wrapped = bool(cursor.skip(1))
            yield from self._json.members(self._read_field)
        elif key == "name" and opener in QUOTES and not self.name:
            name = list[str]()
            yield from self._json.string(cursor.skip(1), name.append)
            if stripped := self._tool_named("".join(name)):
                self._begin(stripped)
                self._arguments("".join(self._early))
        elif key in _ARGUMENTS and opener and not self._has_arguments:
            self._has_arguments, emit = True, self._arguments if self.name else self._early.append
            yield from (self._json.value(emit) if opener == "{" else self._read_quoted(emit))
            self.is_whole = True
        else:
            is_kept = key not in (*_ARGUMENTS, *_OF_THE_CALL) and key not in self._beside
            yield from self._json.value(self._beside.setdefault(key, []).append if is_kept else discard)

    def _read_quoted(self, emit: Emit) -> Reading[None]:
        """Arguments that were given as a string of JSON."""
        inner = Cursor()

        def read() -> Reading[None]:
            yield from inner.until(("{",), discard)
            yield from Mender(inner, (), str).object(emit)

        def feed(text: str) -> None:
            inner.feed(text)
            next(reading, None)

        reading = read()
        yield from self._json.string(self._cursor.skip(1), feed)
        inner.ended = True
        feed("")
