"""The rules for one tool's calls. Line breaks between tags are optional, since templates differ in them."""

import json

from transom_router.errors import ApiError
from transom_router.formats.calls import FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END
from transom_router.formats.enforceable import enforceable
from transom_router.formats.json_grammar import (
    AS_IN_TEMPLATES,
    UNHEEDED,
    JsonGrammar,
    is_plain_text,
    text_limits,
)
from transom_router.formats.json_schema import Parameter, SchemaReader, Signature, Variant
from transom_router.formats.lark import ANY, Member, Rules, literal
from transom_router.formats.mended_json import WORDS
from transom_router.formats.patterns import terminal
from transom_router.formats.schema_branches import type_of
from transom_router.request.base import Json
from transom_router.request.tools import CUSTOM_INPUT, Function, InputGrammar

_BREAK, _END = r'"\n"?', literal(PARAMETER_END)
_UNHEEDED_AT_THE_ROOT = UNHEEDED | {"minProperties", "maxProperties", "propertyNames"}
_FIRST_CHARACTERS = {"integer": r"\-0-9", "number": r"\-0-9", "array": r"\[", "object": "{"}


class CallGrammar:
    """Each rule runs from just after the opening marker through the closing one."""

    def __init__(self, rules: Rules, reader: SchemaReader, function: Function, *, is_free: bool) -> None:
        """A free call may have any arguments, and any slip."""
        self.is_exact = False  # whether the rule spells out every tag
        self._rules, self._reader, self._function, self._is_free = rules, reader, function, is_free
        self._schema = {} if is_free else enforceable(function.parameters, strict=function.strict)
        self._schema |= {"type": "object"}
        self._json = JsonGrammar(
            rules, self._schema, reader.count, AS_IN_TEMPLATES, strict=function.strict, is_call=True
        )
        self._close = f"{_BREAK} {rules.marker('</tool_call>')}"

    def as_json(self, custom: InputGrammar | None) -> str:
        function = self._function
        schema = self._schema if function.parameters else {"const": {}}
        if custom:
            text = {"type": "string", "pattern": f"^(?:{custom.definition})$"}
            schema = {"properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        if not (arguments := self._json.value(schema)):
            self._refuse_if_strict("no arguments meet the schema")
            arguments = self._json.value({"type": "object"})
        self.is_exact = not self._is_free
        head = f'{{"name": {literal(function.name)}, "arguments": '
        return self._rules.rule(f'{_BREAK} {literal(head)} {arguments} "}}" {self._close}')

    def as_xml(self, custom: InputGrammar | None) -> str:
        rules, function = self._rules, self._function
        head = f"{_BREAK} {literal(f'{FUNCTION}{function.name}>')}"
        if custom:
            value = self._custom_input(custom)
            return rules.rule(f"{head} {_BREAK} {literal(f'{PARAMETER}{CUSTOM_INPUT}>')} {value}")
        branches, variants = Signature() if self._is_free else self._reader.signature(self._schema)
        objects = [branch for branch in branches if type_of(branch) == "object"]
        ways = [self._parameters(branch, variant) for branch, variant in zip(objects, variants, strict=True)]
        if not ways:
            self._refuse_if_strict("no arguments meet the schema")
            anything = f"{literal(PARAMETER)} {rules.through('</tool_call>')}"
            return rules.rule(f"{head} {_BREAK} ({anything} | {literal(FUNCTION_END)} {self._close})")
        self.is_exact = True
        either = rules.rule(" | ".join(dict.fromkeys(ways)))
        return rules.rule(f"{head} {_BREAK} {either} {literal(FUNCTION_END)} {self._close}")

    def _custom_input(self, grammar: InputGrammar) -> str:
        """With all that follows it."""
        function_end = literal(FUNCTION_END)
        if grammar.syntax == "regex":
            self.is_exact = True
            text = self._text([terminal(grammar.definition, is_whole=True)])
            return f"{text} {_BREAK} {function_end} {self._close}"
        # Its last terminal may take the closing tags for its own text, so they cannot be demanded after it.
        closers = f"({_END} {_BREAK})? ({function_end} {_BREAK})? {self._rules.marker('</tool_call>')}"
        return f"{self._rules.nested(grammar.definition)} {closers}"

    def _parameters(self, branch: Json, variant: Variant) -> str:
        rules, function, listed = self._rules, self._function, variant.parameters
        self._require_heeded(_UNHEEDED_AT_THE_ROOT & branch.keys())
        if not all(name in listed and listed[name].branches for name in variant.required):
            self._refuse_if_strict("the required properties must be listed, and take some value")
        is_open = branch.get("additionalProperties", bool(function.parameters) and "properties" not in branch)
        if not function.strict and ("allOf" in branch or (is_open and not listed)):
            return rules.rule(rf"({literal(PARAMETER)} /[^<>\n]+>/ {rules.through(PARAMETER_END)} {_BREAK})*")
        members = [
            Member(
                rules.rule(f"{literal(f'{PARAMETER}{name}>')} {self._value(parameter)} {_BREAK}"),
                name in variant.required,
            )
            for name, parameter in listed.items()
            if parameter.branches or name in variant.required
        ]
        return rules.in_any_order(members, "")

    def _value(self, parameter: Parameter) -> str:
        """With its closing tag."""
        words, ways, structured, strict = list[str](), list[str](), list[Json](), self._function.strict
        # Text that begins as another of its types would be read as one, without that type's limits.
        firsts = "".join(_FIRST_CHARACTERS.get(kind, "") for kind in sorted(parameter.types) if strict)
        for branch in parameter.branches or [{"type": "string"}]:
            if "const" in branch or branch["type"] in ("boolean", "null"):
                words += map(literal, _spellings(branch))
            elif branch["type"] != "string":
                structured.append(branch)
            else:
                if not is_plain_text(branch):
                    self._require_heeded(UNHEEDED & branch.keys())
                if not (
                    limits := text_limits(branch) + ([rf"{ANY} & ~/\s*[{firsts}](?s:.*)/"] if firsts else [])
                ):
                    return self._rules.through(PARAMETER_END)
                ways.append(self._text(limits))
        if words:
            ways.append(self._rules.rule(f"({' | '.join(words)}) {_END}", "[lazy]"))
        if structured:
            ways.append(f"{self._json.either(structured)} {_END}")
        return self._rules.rule(" | ".join(ways))

    def _text(self, limits: list[str]) -> str:
        return self._rules.rule(f"({' & '.join(limits)} & ~({ANY} {_END} {ANY})) {_END}", "[lazy]")

    def _require_heeded(self, keywords: set[str]) -> None:
        if keywords:
            self._refuse_if_strict(f"{min(keywords)} cannot be enforced there")

    def _refuse_if_strict(self, cause: str) -> None:
        if self._function.strict:
            raise ApiError(400, f"in the strict {self._function.name!r}, {cause}")


def _spellings(branch: Json) -> list[str]:
    values = (
        [branch["const"]] if "const" in branch else [True, False] if branch["type"] == "boolean" else [None]
    )
    words = [word for word, meaning in WORDS.items() if any(meaning is value for value in values)]
    return words or [values[0] if isinstance(values[0], str) else json.dumps(values[0], ensure_ascii=False)]
