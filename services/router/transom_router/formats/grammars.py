"""The parts of which an output format writes its grammars: an answer's format, and the calls of tools."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from llguidance.gbnf_to_lark import gbnf_to_lark

from transom_router.errors import ApiError
from transom_router.formats.call_grammar import CallGrammar
from transom_router.formats.calls import Opening
from transom_router.formats.enforceable import enforceable
from transom_router.formats.json_grammar import JsonGrammar, Spacing
from transom_router.formats.json_schema import SchemaReader
from transom_router.formats.lark import Rules, literal
from transom_router.formats.patterns import PatternError, terminal
from transom_router.formats.pieces import Markers
from transom_router.request.answer_format import AnswerFormat
from transom_router.request.chat import ChatPrompt
from transom_router.request.tools import Function, InputGrammar

_GBNF = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)


class Demand(NamedTuple):
    """What a request asks of an output."""

    chat: ChatPrompt
    answer: AnswerFormat | None
    opening: Opening
    may_steer: bool  # a grammar may keep the model to switches that its template lacks
    has_budget: bool

    @property
    def thinks(self) -> bool:
        return self.chat.template_variables().get("enable_thinking") is not False

    @property
    def must_call(self) -> bool:
        return self.chat.tool_choice.mode == "required"

    @property
    def is_forced(self) -> bool:
        return self.must_call or self.answer is not None

    @property
    def is_verbatim(self) -> bool:
        return self.chat.continue_final_message or (self.answer is not None and self.answer.kind != "json")


class Grammar:
    def __init__(self, markers: Markers, *, is_loose: bool = False) -> None:
        """In a loose one, tools that are not strict may have any arguments."""
        self.held = set[str]()  # the tools in whose calls it allows no slip
        self.rules, self._reader, self._is_loose = Rules(markers), SchemaReader(), is_loose

    def for_text(self, answer: AnswerFormat | None) -> str:
        return self.rules.finish(self.answer(answer)) if answer else ""

    def binds_calls(self, demand: Demand, form: type[CallGrammar]) -> bool:
        """Whether the calls that a model chooses to make need a grammar."""
        functions = demand.chat.callable
        is_bound = any(function.strict or self._input_grammar(function, form) for function in functions)
        return is_bound or bool(demand.chat.tool_choice.names)

    def _input_grammar(self, function: Function, form: type[CallGrammar]) -> InputGrammar | None:
        """A custom tool's, if it can be enforced."""
        if self._is_loose or not (grammar := function.input_grammar):
            return None
        if grammar.syntax == "lark":
            return grammar if form.takes_lark else None
        with suppress(PatternError):
            terminal(f"^(?:{grammar.definition})$")
            return grammar
        return None

    def answer(self, answer: AnswerFormat) -> str:
        rules = self.rules
        with _blaming(answer.param):
            if answer.kind == "choice":
                return rules.terminal(" | ".join(map(literal, answer.value)))
            if answer.kind == "regex":
                return rules.terminal(terminal(answer.value, is_whole=True))
            if answer.kind == "grammar":
                return rules.nested(_in_lark(answer.value))
            schema, spacing = (
                enforceable(answer.value, strict=answer.strict),
                Spacing.flexible(answer.whitespace),
            )
            writer = JsonGrammar(
                rules, schema, self._reader.count, spacing, strict=answer.strict, is_call=False
            )
            if not (rule := writer.value(schema)):
                raise ApiError(400, "nothing meets the schema")
            return rule

    def calls(self, demand: Demand, form: type[CallGrammar], separator: str) -> str:
        """Empty if no tool may be called."""
        rules, chat, ways = self.rules, demand.chat, list[str]()
        holds_all = not self._is_loose and (demand.is_forced or any(each.strict for each in chat.callable))
        for function in chat.callable:
            custom = self._input_grammar(function, form)
            is_bound = function.strict or custom or holds_all
            with _blaming("tools"):
                call = form(rules, self._reader, function, is_free=not is_bound)
                ways.append(call.rule(custom))
            if call.is_exact:
                self.held.add(function.name)
        if not ways:
            return ""
        either = rules.rule(" | ".join(ways))
        return either if chat.calls_once else f"{either} ({separator} {either})*"


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except (ApiError, PatternError) as error:
        raise ApiError(400, f"{param}: {str(error).removeprefix('tools: ')}", param=param) from None


def _in_lark(grammar: str) -> str:
    """vLLM and SGLang also take llama.cpp's GBNF."""
    try:
        return gbnf_to_lark(grammar) if _GBNF.search(grammar) else grammar
    except Exception as error:  # it raises that very class
        raise ApiError(400, f"it is not valid GBNF: {str(error)[:300]}") from None
