"""The rules for one tool's calls. Line breaks between tags are optional, since templates differ in them."""

from abc import ABC, abstractmethod
from typing import ClassVar

from transom_router.errors import ApiError
from transom_router.formats.enforceable import enforceable
from transom_router.formats.json_grammar import AS_IN_TEMPLATES, JsonGrammar, Spacing
from transom_router.formats.json_schema import SchemaReader
from transom_router.formats.lark import Rules, literal
from transom_router.request.tools import CUSTOM_INPUT, Function, InputGrammar

BREAK = r'"\n"?'


class CallGrammar(ABC):
    takes_lark: ClassVar[bool] = False  # a custom tool's grammar, which cannot follow text that is escaped
    values: ClassVar[type[JsonGrammar]] = JsonGrammar
    spacing: ClassVar[Spacing] = AS_IN_TEMPLATES

    def __init__(self, rules: Rules, reader: SchemaReader, function: Function, *, is_free: bool) -> None:
        """A free call may have any arguments, and any slip."""
        self.is_exact = False  # whether the rule spells out every tag
        self._rules, self._reader, self._function, self._is_free = rules, reader, function, is_free
        self._schema = {} if is_free else enforceable(function.parameters, strict=function.strict)
        self._schema |= {"type": "object"}
        self._json = self.values(
            rules, self._schema, reader.count, self.spacing, strict=function.strict, is_call=True
        )
        self._call_end = rules.markers.brackets.call_end
        self._close = f"{BREAK} {rules.marker(self._call_end)}"

    @abstractmethod
    def rule(self, custom: InputGrammar | None) -> str:
        """For a whole call, but for an opening marker that all of the format's calls begin with."""

    def _arguments(self, custom: InputGrammar | None) -> str:
        """As one object."""
        schema = self._schema if self._function.parameters else {"const": {}}
        if custom:
            text = {"type": "string", "pattern": f"^(?:{custom.definition})$"}
            schema = {"properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        if not (arguments := self._json.value(schema)):
            self._refuse_if_strict("no arguments meet the schema")
            arguments = self._json.value({"type": "object"})
        self.is_exact = not self._is_free
        return arguments

    def _refuse_if_strict(self, cause: str) -> None:
        if self._function.strict:
            raise ApiError(400, f"in the strict {self._function.name!r}, {cause}")


class JsonCallGrammar(CallGrammar):
    how_to_call = 'To call it, write <tool_call>{"name": "its name", "arguments": {...}}</tool_call>'

    def rule(self, custom: InputGrammar | None) -> str:
        head = f'{{"name": {literal(self._function.name)}, "arguments": '
        return self._rules.rule(f'{BREAK} {literal(head)} {self._arguments(custom)} "}}" {self._close}')
