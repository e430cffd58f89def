"""Reads one tool call, in MiMo's XML form or in the common JSON form, and streams its arguments as JSON.

<function=NAME><parameter=KEY>VALUE</parameter>...</function>
{"name": NAME, "arguments": {...}}
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain, repeat

from pydantic_core import from_json

from transom_router.formats.cursor import Cursor, Emit, Reading
from transom_router.formats.json_schema import Parameter, Signature
from transom_router.formats.pieces import Kind, Markers

FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END = "<function=", "</function>", "<parameter=", "</parameter>"
_JSON_HEAD = re.compile(r'\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')
_ENDS_IN_A_STRING = re.compile(r'\s*[\[{][^"]*+(?:"(?:[^"\\]++|\\.)*+"[^"]*+)*+"', re.DOTALL)
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class CallReader:
    def __init__(
        self,
        cursor: Cursor,
        tools: Mapping[str, Signature],
        markers: Markers,
        emit: Callable[[Kind, str], None],
    ) -> None:
        self._cursor, self._tools, self._markers, self._emit = cursor, tools, markers, emit

    def read(self) -> Reading[bool | str]:
        """Whether the call's arguments are complete. If it is no call after all, the text that was read."""
        spaces = yield from self._cursor.spaces()
        if not (opening := (yield from self._cursor.take(FUNCTION, "{"))):
            return spaces
        outcome = yield from (self._read_json() if opening == "{" else self._read_xml())
        return spaces + opening + outcome if isinstance(outcome, str) else outcome

    def _arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def _close(self) -> Reading[None]:
        yield from self._cursor.spaces()
        yield from self._cursor.take(self._markers.call_end)

    def _read_name(self) -> Reading[tuple[str, str]]:
        name = list[str]()
        end = yield from self._cursor.until((">", "\n"), name.append)
        return "".join(name), end

    def _read_xml(self) -> Reading[bool | str]:
        name, end = yield from self._read_name()
        if end != ">" or not name.strip():
            return name + end
        self._emit("call", name.strip())
        self._arguments("{")
        if not (tag := (yield from self._read_parameters(self._tools.get(name.strip(), Signature())))):
            return False
        self._arguments("}")
        if tag == FUNCTION_END:
            yield from self._close()
        return True

    def _read_parameters(self, signature: Signature) -> Reading[str]:
        """Return the tag that ends them, if any. From a value whose type depends on the others, all wait
        for the call's end: in another order, the call would miss the cache when it is sent back."""
        texts, late, separators = dict[str, str](), list[str](), chain([""], repeat(", "))
        yield from self._cursor.spaces()
        tag: str | None = yield from self._cursor.take(PARAMETER, FUNCTION_END, self._markers.call_end)
        while tag == PARAMETER:
            name, end = yield from self._read_name()
            if not end:
                return ""
            emit: Emit = self._arguments
            name = name.strip()
            if late or signature.depends_on_others(name):
                late.append(name)
                emit = _discard
            else:
                emit(f"{next(separators)}{_quote(name)}: ")
            texts[name], tag = yield from self._read_value(signature.parameter(name), emit)
        if late and tag is not None:
            parameters = signature.settle(texts)
            for name in late:
                value = parameters[name].to_json(texts[name])
                self._arguments(f"{next(separators)}{_quote(name)}: {value}")
        return tag or ""

    def _read_value(self, parameter: Parameter, emit: Emit) -> Reading[tuple[str, str | None]]:
        """Return it and the next tag. A closing tag with no other tag after it is part of the value."""
        cursor, read, sent = self._cursor, list[str](), 0

        def add(text: str) -> None:
            nonlocal sent
            read.append(self._markers.spell(text))
            if sent or (parameter.is_mostly_text and parameter.must_be_text("".join(read))):
                emit(_quote("".join(read[sent:]))[bool(sent) : -1])
                sent = len(read)

        while (yield from cursor.until([PARAMETER_END], add)):
            if parameter.types & {"array", "object"} and _ENDS_IN_A_STRING.match("".join(read)):
                add(PARAMETER_END)
                continue
            spaces = yield from cursor.spaces()
            tag = yield from cursor.take(PARAMETER, FUNCTION_END, self._markers.call_end)
            if tag or (cursor.ended and not cursor.text):
                emit('"' if sent else parameter.to_json("".join(read)))
                return "".join(read), tag
            add(PARAMETER_END + spaces)
        return "".join(read), None

    def _read_json(self) -> Reading[bool | str]:
        seen = list[str]()
        tag = yield from self._next_brace(seen.append)
        if tag == "{" and (head := _JSON_HEAD.fullmatch("".join(seen))):
            self._emit("call", head[1])
            self._arguments("{")
            if (yield from self._rest_of_object(self._arguments, 1)) != "}":
                return False
            if (yield from self._rest_of_object(_discard, 1)) == "}":
                yield from self._close()
            return True
        # With its fields in another order, it cannot be streamed.
        seen.append(tag)
        if tag == "{" and (tag := (yield from self._rest_of_object(seen.append, 2))) != "}":
            seen.append(tag)
        if not (call := _whole_call("{" + self._markers.spell("".join(seen)))):
            return "".join(seen)
        self._emit("call", call[0])
        self._arguments(call[1])
        yield from self._close()
        return True

    def _rest_of_object(self, emit: Emit, depth: int) -> Reading[str]:
        while (tag := (yield from self._next_brace(emit))) in ("{", "}"):
            emit(tag)
            if not (depth := depth + (1 if tag == "{" else -1)):
                break
        return tag

    def _next_brace(self, emit: Emit) -> Reading[str]:
        """Outside strings. The call's closing marker ends the search too."""
        cursor = self._cursor

        def quoted(text: str) -> None:  # weak models leave line breaks bare
            emit(text.translate(_ESCAPES) if emit == self._arguments else text)

        while (tag := (yield from cursor.until(('"', "{", "}", self._markers.call_end), emit))) == '"':
            emit(tag)
            while (tag := (yield from cursor.until(('"', "\\"), quoted))) == "\\":
                emit(tag + (yield from cursor.character()))
            emit(tag)
        return tag


def _discard(text: str) -> None:
    pass


def _whole_call(text: str) -> tuple[str, str] | None:
    with suppress(ValueError):
        call = from_json(text, allow_inf_nan=False)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if name and isinstance(name, str):
            return name, arguments if isinstance(arguments, str) else json.dumps(
                arguments, ensure_ascii=False
            )
    return None
