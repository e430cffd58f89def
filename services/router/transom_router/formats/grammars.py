"""Writes the grammar that holds an output to its format or to its tools."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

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


class Grammar:
    def __init__(self, markers: Markers, *, xml_calls: bool = False, is_loose: bool = False) -> None:
        """In a loose one, tools that are not strict may have any arguments."""
        self.held = set[str]()  # the tools in whose calls it allows no slip
        self._marker_ids, self._xml_calls, self._is_loose = markers.ids, xml_calls, is_loose
        self._rules, self._reader = Rules(markers), SchemaReader()

    def for_text(self, answer: AnswerFormat | None) -> str:
        return self._rules.finish(self._answer(answer)) if answer else ""

    def for_chat(self, chat: ChatPrompt, answer: AnswerFormat | None, opening: Opening) -> str:
        rules, functions, (mode, names, _) = self._rules, chat.callable, chat.tool_choice
        if answer or mode == "required":
            ways = [f"{rules.marker('<tool_call>')} {self._calls(chat, is_forced=True)}"] if functions else []
            ways += [self._answer(answer)] if answer and mode != "required" else []
            # As each form's templates have it. It would be part of the answer, which only JSON can bear.
            is_spaced = not self._xml_calls and (not answer or answer.kind == "json")
            gap = r"/\n\n?/?" if is_spaced else ""
            return rules.finish(f"{self._reasoning(opening, gap)} ({' | '.join(ways)})")
        if not (names or any(function.strict or self._input_grammar(function) for function in functions)):
            return ""
        calls = self._calls(chat, is_forced=False)
        if "<tool_call>" not in self._marker_ids:
            thinking = "".join(
                f" | <[{id_}]>" for marker, id_ in self._marker_ids.items() if "think" in marker
            )
            return rules.finish(f"(/(?s:.+)/{thinking})* ({rules.through('<tool_call>')} {calls})?")
        # No call begins within reasoning, where a thinking budget may end it at any point.
        thought = self._reasoning(opening, "") if "</think>" in self._marker_ids else ""
        return rules.finish(f"{thought} /(?s:.+)/? ({rules.marker('<tool_call>')} {calls})?")

    def _input_grammar(self, function: Function) -> InputGrammar | None:
        """A custom tool's, if it can be enforced. In JSON, its text is escaped, which Lark cannot follow."""
        if self._is_loose or not (grammar := function.input_grammar):
            return None
        if grammar.syntax == "lark":
            return grammar if self._xml_calls else None
        with suppress(PatternError):
            terminal(f"^(?:{grammar.definition})$")
            return grammar
        return None

    def _reasoning(self, opening: Opening, gap: str) -> str:
        if opening == "answer":
            return ""
        thought = f"{self._rules.through('</think>')} {gap}"
        return thought if opening == "reasoning" else f"({self._rules.marker('<think>')} {thought})?"

    def _answer(self, answer: AnswerFormat) -> str:
        rules = self._rules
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

    def _calls(self, chat: ChatPrompt, *, is_forced: bool) -> str:
        """From just after the first opening marker."""
        rules, ways = self._rules, list[str]()
        holds_all = not self._is_loose and (is_forced or any(function.strict for function in chat.callable))
        for function in chat.callable:
            custom = self._input_grammar(function)
            is_bound = function.strict or custom or holds_all
            with _blaming("tools"):
                call = CallGrammar(rules, self._reader, function, is_free=not is_bound)
                ways.append(call.as_xml(custom) if self._xml_calls else call.as_json(custom))
            if call.is_exact:
                self.held.add(function.name)
        either = rules.rule(" | ".join(ways))
        return either if chat.calls_once else rf'{either} ("\n"? {rules.marker("<tool_call>")} {either})*'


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
