"""The rules for one tool's calls in an XML form."""

import json
from typing import ClassVar

from transom_router.formats.call_grammar import BREAK, CallGrammar
from transom_router.formats.json_grammar import UNHEEDED, is_plain_text, text_limits
from transom_router.formats.json_schema import Parameter, Signature, Variant
from transom_router.formats.lark import ANY, Member, literal
from transom_router.formats.mended_json import WORDS
from transom_router.formats.patterns import terminal
from transom_router.formats.schema_branches import type_of
from transom_router.formats.xml_calls import XmlTags
from transom_router.request.base import Json
from transom_router.request.tools import CUSTOM_INPUT, InputGrammar

_UNHEEDED_AT_THE_ROOT = UNHEEDED | {"minProperties", "maxProperties", "propertyNames"}
_FIRST_CHARACTERS = {"integer": r"\-0-9", "number": r"\-0-9", "array": r"\[", "object": "{"}


class XmlCallGrammar(CallGrammar):
    takes_lark = True
    tags: ClassVar[XmlTags] = XmlTags()

    @property
    def _end(self) -> str:
        """Of a value."""
        return literal(self.tags.pad + self.tags.parameter_end)

    def _opener(self, name: str) -> str:
        return literal(self.tags.named(self.tags.parameter, name) + self.tags.pad)

    def rule(self, custom: InputGrammar | None) -> str:
        rules, tags = self._rules, self.tags
        head = f"{BREAK} {literal(tags.named(tags.function, self._function.name))}"
        if custom:
            value = self._custom_input(custom)
            return rules.rule(f"{head} {BREAK} {self._opener(CUSTOM_INPUT)} {value}")
        branches, variants = Signature() if self._is_free else self._reader.signature(self._schema)
        objects = [branch for branch in branches if type_of(branch) == "object"]
        ways = [self._parameters(branch, variant) for branch, variant in zip(objects, variants, strict=True)]
        if not ways:
            self._refuse_if_strict("no arguments meet the schema")
            anything = f"{literal(tags.parameter)} {rules.through(self._call_end)}"
            return rules.rule(
                f"{head} {BREAK} ({anything} | {literal(self.tags.function_end)} {self._close})"
            )
        self.is_exact = True
        either = rules.rule(" | ".join(dict.fromkeys(ways)))
        return rules.rule(f"{head} {BREAK} {either} {literal(self.tags.function_end)} {self._close}")

    def _custom_input(self, grammar: InputGrammar) -> str:
        """With all that follows it."""
        function_end = literal(self.tags.function_end)
        if grammar.syntax == "regex":
            self.is_exact = True
            text = self._text([terminal(grammar.definition, is_whole=True)])
            return f"{text} {BREAK} {function_end} {self._close}"
        # Its last terminal may take the closing tags for its own text, so they cannot be demanded after it.
        closers = f"({self._end} {BREAK})? ({function_end} {BREAK})? {self._rules.marker(self._call_end)}"
        return f"{self._rules.nested(grammar.definition)} {closers}"

    def _parameters(self, branch: Json, variant: Variant) -> str:
        rules, function, listed = self._rules, self._function, variant.parameters
        self._require_heeded(_UNHEEDED_AT_THE_ROOT & branch.keys())
        if not all(name in listed and listed[name].branches for name in variant.required):
            self._refuse_if_strict("the required properties must be listed, and take some value")
        is_open = branch.get("additionalProperties", bool(function.parameters) and "properties" not in branch)
        if not function.strict and ("allOf" in branch or (is_open and not listed)):
            opener, value = literal(self.tags.parameter), rules.through(self.tags.parameter_end)
            return rules.rule(rf"({opener} /[^<>\n]+>/ {value} {BREAK})*")
        members = [
            Member(
                rules.rule(f"{self._opener(name)} {self._value(parameter)} {BREAK}"),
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
                    return self._rules.through(self.tags.parameter_end)
                ways.append(self._text(limits))
        if words:
            ways.append(self._rules.rule(f"({' | '.join(words)}) {self._end}", "[lazy]"))
        if structured:
            ways.append(f"{self._json.either(structured)} {self._end}")
        return self._rules.rule(" | ".join(ways))

    def _text(self, limits: list[str]) -> str:
        closer = literal(self.tags.parameter_end)
        return self._rules.rule(f"({' & '.join(limits)} & ~({ANY} {closer} {ANY})) {self._end}", "[lazy]")

    def _require_heeded(self, keywords: set[str]) -> None:
        if keywords:
            self._refuse_if_strict(f"{min(keywords)} cannot be enforced there")


def _spellings(branch: Json) -> list[str]:
    values = (
        [branch["const"]] if "const" in branch else [True, False] if branch["type"] == "boolean" else [None]
    )
    words = [word for word, meaning in WORDS.items() if any(meaning is value for value in values)]
    return words or [values[0] if isinstance(values[0], str) else json.dumps(values[0], ensure_ascii=False)]
