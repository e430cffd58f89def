"""Writes the grammar, in llguidance's Lark, that holds an output to its schema or to its tools."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from transom_router.errors import ApiError
from transom_router.formats.calls import FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END
from transom_router.formats.json_schema import Parameter, Signature
from transom_router.formats.mended_json import WORDS
from transom_router.formats.parser import Opening
from transom_router.formats.pieces import Markers
from transom_router.formats.schema_branches import keyword
from transom_router.formats.text_formats import FORMATS
from transom_router.request.answer_format import SchemaFormat
from transom_router.request.base import Json
from transom_router.request.chat import ChatPrompt
from transom_router.request.tools import Function

_MOST_CHARACTERS = 4 << 20
_MOST_PATTERN_CHARACTERS = 2000  # a long pattern compiles quickly, and then slows every step
_ANY = "/(?s:.*)/"
# Unbounded whitespace is where a weak model gets stuck. Arguments are spaced as templates show them.
_ANSWER_SPACING = {"whitespace_pattern": r"[ \n\t]{1,40}"}
_ARGUMENT_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
# In XML calls, these would go unheeded on the schema itself and on a parameter that is text.
_UNHEEDED = {"not", "if", "allOf", "dependencies", "dependentRequired", "dependentSchemas"}
_UNHEEDED |= {"minProperties", "maxProperties", "patternProperties", "propertyNames"}
_FIRST_CHARACTERS = {"integer": r"\-0-9", "number": r"\-0-9", "array": r"\[", "object": "{"}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Grammar:
    def __init__(self, markers: Markers, *, xml_calls: bool = False, is_loose: bool = False) -> None:
        """In a loose one, tools that are not strict may have any arguments."""
        self._marker_ids, self._xml_calls, self._is_loose = markers.ids, xml_calls, is_loose
        self._rules: dict[str, str] = {}  # their names, by their text
        self._size = 0
        self.held = set[str]()

    def for_text(self, answer: SchemaFormat | None) -> str:
        return self._finish(self._answer(answer)) if answer else ""

    def for_chat(
        self,
        chat: ChatPrompt,
        signatures: Mapping[str, Signature],
        answer: SchemaFormat | None,
        opening: Opening,
    ) -> str:
        functions, (mode, names, _) = chat.callable, chat.tool_choice
        if answer or mode == "required":
            ways = [f"{self._marker('<tool_call>')} {self._calls(chat, signatures)}"] if functions else []
            ways += [self._answer(answer)] if answer and mode != "required" else []
            return self._finish(f"{self._reasoning(opening)} ({' | '.join(ways)})")
        if not (names or any(function.strict for function in functions)):
            return ""
        others = [f"<[{token}]>" for marker, token in self._marker_ids.items() if "think" in marker]
        free = self._rule(f"({' | '.join(['/(?s:.+)/', *others])})*")
        opener = self._marker if "<tool_call>" in self._marker_ids else self._through
        return self._finish(f"{free} ({opener('<tool_call>')} {self._calls(chat, signatures)})?")

    def _finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + text for text, name in self._rules.items())])

    def _rule(self, body: str, option: str = "") -> str:
        self._size += len(body)
        if self._size > _MOST_CHARACTERS:
            raise ApiError(400, f"the schemas make a grammar of over {_MOST_CHARACTERS >> 20} MiB")
        return self._rules.setdefault(f"{option}: {body}", f"r{len(self._rules)}")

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
        gap = "" if self._xml_calls else r" /\n\n?/?"  # as each form's templates have it
        thought = self._through("</think>") + gap
        return thought if opening == "reasoning" else f"({self._marker('<think>')} {thought})?"

    def _answer(self, answer: SchemaFormat) -> str:
        return self._json(answer.value, _ANSWER_SPACING, strict=answer.strict)

    def _json(self, schema: Json, spacing: Json, *, strict: bool) -> str:
        options = spacing | {"lenient": not strict, "coerce_one_of": not strict}
        return self._rule(f"%json {json.dumps(_screen(schema, strict=strict) | {'x-guidance': options})}")

    def _calls(self, chat: ChatPrompt, signatures: Mapping[str, Signature]) -> str:
        """From just after the first opening marker."""
        calls = [
            self._xml_call(f, signatures[f.name]) if self._xml_calls else self._json_call(f)
            for f in chat.callable
        ]
        call = self._rule(f"({' | '.join(calls)}) {self._marker('</tool_call>')}")
        return call if chat.calls_once else rf'{call} ("\n"? {self._marker("<tool_call>")} {call})*'

    def _json_call(self, function: Function) -> str:
        head = f'\n{{"name": {_literal(function.name)}, "arguments": '
        schema = {} if self._is_loose and not function.strict else function.parameters
        schema = schema | {"type": "object"} if function.parameters else {"const": {}}
        arguments = self._json(schema, _ARGUMENT_SPACING, strict=function.strict)
        return self._rule(rf'{_literal(head)} {arguments} "}}\n"')

    def _xml_call(self, function: Function, signature: Signature) -> str:
        steps, (branches, variants) = [_literal(f"\n{FUNCTION}{function.name}>\n")], signature
        root = branches[0] if len(branches) == 1 else {"allOf": []}
        parameters = variants[0].parameters if variants else {}
        required = root["required"] if isinstance(root.get("required"), list) else []
        if function.strict:
            _require_heeded(function, root)
            if not all(isinstance(name, str) and name in parameters for name in required):
                raise ApiError(
                    400, f"tools: the strict {function.name!r} must list its properties", param="tools"
                )
        others = root.get("additionalProperties", bool(function.parameters) and "properties" not in root)
        if function.strict or not (self._is_loose or "allOf" in root or (others and not parameters)):
            for name, parameter in parameters.items():
                step = self._rule(
                    rf'{_literal(f"{PARAMETER}{name}>")} {self._value(parameter, function)} "\n"'
                )
                steps.append(step if name in required else f"{step}?")
        else:
            steps.append(rf'({_literal(PARAMETER)} /[^<>\n]+>/ {self._through(PARAMETER_END)} "\n")*')
        return self._rule(" ".join([*steps, _literal(f"{FUNCTION_END}\n")]))

    def _value(self, parameter: Parameter, function: Function) -> str:
        """With its closing tag."""
        words, ways, structured, end = list[str](), list[str](), list[Json](), _literal(PARAMETER_END)
        # Text that begins as another of its types would be read as one, without that type's limits.
        firsts = "".join(
            _FIRST_CHARACTERS.get(kind, "") for kind in sorted(parameter.types) if function.strict
        )
        for branch in parameter.branches or [{"type": "string"}]:
            if "const" in branch or branch["type"] in ("boolean", "null"):
                words += map(_literal, _spellings(branch))
            elif branch["type"] != "string":
                structured.append(branch)
            else:
                _require_heeded(function, branch)
                limits = _text_limits(_screen(branch, strict=function.strict))
                if function.strict and (pattern := FORMATS.get(keyword(branch, "format", str))):
                    limits.append(f"/{regex_to_lark(pattern, 'dw')}/")
                if not (limits := limits + ([rf"{_ANY} & ~/\s*[{firsts}](?s:.*)/"] if firsts else [])):
                    return self._through(PARAMETER_END)
                ways.append(self._rule(f"({' & '.join(limits)} & ~({_ANY} {end} {_ANY})) {end}", "[lazy]"))
        if words:
            ways.append(self._rule(f"({' | '.join(words)}) {end}", "[lazy]"))
        if structured:
            value = self._json(
                _detach(structured, function.parameters), _ARGUMENT_SPACING, strict=function.strict
            )
            ways.append(f"{value} {end}")
        return self._rule(" | ".join(ways))


def _require_heeded(function: Function, schema: Json) -> None:
    if function.strict and (keywords := _UNHEEDED & schema.keys()):
        named = "alternatives or allOf" if min(keywords) == "allOf" else min(keywords)
        raise ApiError(
            400, f"tools: {named} cannot be enforced there in the strict {function.name!r}", param="tools"
        )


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
        body = re.sub(r"(?<!\\)\$\Z", "", pattern)
        before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", body != pattern))
        limits.append(f"/{before}(?:{regex_to_lark(body.removeprefix('^'), 'dw')}){after}/")
    return limits


def _screen(schema: Any, *, strict: bool) -> Any:
    """A schema that is not strict loses the patterns that cannot be enforced."""
    if isinstance(schema, list):
        return [_screen(item, strict=strict) for item in schema]
    if not isinstance(schema, dict):
        return schema
    screened = {key: _screen(value, strict=strict) for key, value in schema.items()}
    if isinstance(pattern := schema.get("pattern"), str):
        if not strict and (len(pattern) > _MOST_PATTERN_CHARACTERS or _BEYOND_REGULAR.search(pattern)):
            del screened["pattern"]
        elif len(pattern) > _MOST_PATTERN_CHARACTERS:
            raise ApiError(400, f"a schema's pattern may have at most {_MOST_PATTERN_CHARACTERS} characters")
    return screened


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
