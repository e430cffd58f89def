"""Writes the grammar, in llguidance's Lark, that holds an output to its schema or to its tools."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import regex_to_lark

from transom_router.bodies.base import Json
from transom_router.bodies.openai import ChatPrompt
from transom_router.bodies.tools import Function, SchemaFormat
from transom_router.errors import ApiError
from transom_router.json_schema import WORDS, Parameter, branches_of, parameters_of
from transom_router.output.calls import FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END
from transom_router.output.parser import Opening
from transom_router.output.pieces import Markers

_MOST_CHARACTERS = 4 << 20
_ANY = "/(?s:.*)/"
# Unbounded whitespace is where a weak model gets stuck. Arguments are spaced as templates show them.
_ANSWER_SPACING = {"whitespace_pattern": r"[ \n\t]{1,40}"}
_ARGUMENT_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Grammar:
    def __init__(self, markers: Markers, *, xml_calls: bool = False) -> None:
        self._marker_ids, self._xml_calls = markers.ids, xml_calls
        self._rules: dict[str, str] = {}  # their names, by their text
        self._size = 0

    def for_text(self, answer: SchemaFormat | None) -> str:
        return self._finish(self._answer(answer)) if answer else ""

    def for_chat(self, chat: ChatPrompt, answer: SchemaFormat | None, opening: Opening) -> str:
        functions, (mode, names, _) = chat.callable, chat.tool_choice
        if answer or mode == "required":
            ways = [f"{self._marker('<tool_call>')} {self._calls(chat)}"] if functions else []
            ways += [self._answer(answer)] if answer and mode != "required" else []
            return self._finish(f"{self._reasoning(opening)} ({' | '.join(ways)})")
        if not (names or any(function.strict for function in functions)):
            return ""
        others = [f"<[{token}]>" for marker, token in self._marker_ids.items() if "think" in marker]
        free = self._rule(f"({' | '.join(['/(?s:.+)/', *others])})*")
        opener = self._marker if "<tool_call>" in self._marker_ids else self._through
        return self._finish(f"{free} ({opener('<tool_call>')} {self._calls(chat)})?")

    def _finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + text for text, name in self._rules.items())])

    def _rule(self, body: str, option: str = "") -> str:
        if (text := f"{option}: {body}") not in self._rules:
            self._rules[text], self._size = f"r{len(self._rules)}", self._size + len(text)
            if self._size > _MOST_CHARACTERS:
                raise ApiError(400, f"the schemas make a grammar of over {_MOST_CHARACTERS >> 20} MiB")
        return self._rules[text]

    def _marker(self, marker: str) -> str:
        return f"<[{self._marker_ids[marker]}]>" if marker in self._marker_ids else _literal(marker)

    def _through(self, tag: str) -> str:
        """Any text, up to and with the tag."""
        if tag in self._marker_ids:
            return f"/(?s:.+)/? {self._marker(tag)}"
        return self._rule(f"{_ANY} {_literal(tag)}", "[lazy]")

    def _reasoning(self, opening: Opening) -> str:
        if opening == "answer":
            return ""
        thought = self._through("</think>") + (
            "" if self._xml_calls else r" /\n\n?/?"
        )  # as templates space it
        return thought if opening == "reasoning" else f"({self._marker('<think>')} {thought})?"

    def _answer(self, answer: SchemaFormat) -> str:
        return self._json(answer.value, _ANSWER_SPACING, strict=answer.strict)

    def _json(self, schema: Json, spacing: Json, *, strict: bool) -> str:
        options = spacing | {"lenient": not strict, "coerce_one_of": not strict}
        return self._rule(
            f"%json {json.dumps((schema if strict else _loosen(schema)) | {'x-guidance': options})}"
        )

    def _calls(self, chat: ChatPrompt) -> str:
        """From just after the first opening marker."""
        write = self._xml_call if self._xml_calls else self._json_call
        call = self._rule(f"({' | '.join(map(write, chat.callable))}) {self._marker('</tool_call>')}")
        return call if chat.calls_once else rf'{call} ("\n"? {self._marker("<tool_call>")} {call})*'

    def _json_call(self, function: Function) -> str:
        head = f'\n{{"name": {_literal(function.name)}, "arguments": '
        schema = function.parameters | {"type": "object"} if function.parameters else {"const": {}}
        arguments = self._json(schema, _ARGUMENT_SPACING, strict=function.strict)
        return self._rule(rf'{_literal(head)} {arguments} "}}\n"')

    def _xml_call(self, function: Function) -> str:
        schema, steps = function.parameters, [_literal(f"\n{FUNCTION}{function.name}>\n")]
        match branches_of(schema, schema):
            case [{"properties": dict()} as branch] if "allOf" not in branch:
                required = branch["required"] if isinstance(branch.get("required"), list) else []
                for name, parameter in parameters_of(schema).items():
                    value = self._value(parameter, function)
                    step = self._rule(rf'{_literal(f"{PARAMETER}{name}>")} {value} "\n"')
                    steps.append(step if name in required else f"{step}?")
            case branches if function.strict and (len(branches) != 1 or "allOf" in schema):
                raise ApiError(
                    400, f"tools: the strict {function.name!r} must list its properties", param="tools"
                )
            case _ if schema and schema.get("additionalProperties") is not False:
                steps.append(rf'({_literal(PARAMETER)} /[^<>\n]+>/ {self._through(PARAMETER_END)} "\n")*')
        return self._rule(" ".join([*steps, _literal(f"{FUNCTION_END}\n")]))

    def _value(self, parameter: Parameter, function: Function) -> str:
        """With its closing tag."""
        ways, structured = list[str](), list[Json]()
        for branch in parameter.branches or [{"type": "string"}]:
            if "const" in branch or branch["type"] in ("boolean", "null"):
                ways += [_literal(spelling + PARAMETER_END) for spelling in _spellings(branch)]
            elif branch["type"] != "string":
                structured.append(branch)
            elif limits := _text_limits(branch if function.strict else _loosen(branch)):
                end = _literal(PARAMETER_END)
                ways.append(self._rule(f"({' & '.join(limits)} & ~({_ANY} {end} {_ANY})) {end}", "[lazy]"))
            else:
                return self._through(PARAMETER_END)
        if structured:
            value = self._json(
                _detach(structured, function.parameters), _ARGUMENT_SPACING, strict=function.strict
            )
            ways.append(f"{value} {_literal(PARAMETER_END)}")
        return self._rule(" | ".join(ways))


def _spellings(branch: Json) -> list[str]:
    values = (
        [branch["const"]] if "const" in branch else [True, False] if branch["type"] == "boolean" else [None]
    )
    words = [word for word, meaning in WORDS.items() if any(meaning is value for value in values)]
    return words or [values[0] if isinstance(values[0], str) else json.dumps(values[0], ensure_ascii=False)]


def _text_limits(branch: Json) -> list[str]:
    least, most = (n if type(n := branch.get(key)) is int else "" for key in ("minLength", "maxLength"))
    limits = [f"/(?s:.{{{least or 0},{most}}})/"] if least or most != "" else []
    if isinstance(pattern := branch.get("pattern"), str):
        before, after = (
            "" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", pattern[-1:] == "$")
        )
        limits.append(
            f"/{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}){after}/"
        )
    return limits


def _loosen(schema: Any) -> Any:
    """Without the patterns that llguidance refuses even when it is lenient."""
    if isinstance(schema, list):
        return [*map(_loosen, schema)]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _loosen(value)
        for key, value in schema.items()
        if not (key == "pattern" and isinstance(value, str) and _BEYOND_REGULAR.search(value))
    }


def _detach(branches: Sequence[Json], root: Json) -> Json:
    """A schema of its own, in which references still reach all of the root."""
    schema = {"anyOf": list(branches)}
    if '"$ref": "#' not in (text := json.dumps(schema)):
        return schema
    detached: Json = json.loads(
        f'{text[:-1]}, "$defs": {{"root": {json.dumps(root)}}}}}'.replace(
            '"$ref": "#', '"$ref": "#/$defs/root'
        )
    )
    return detached
