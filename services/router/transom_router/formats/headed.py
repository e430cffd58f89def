"""What the formats share whose output is a series of messages with headers."""

from collections.abc import Mapping
from typing import ClassVar

from transom_router.formats.call_grammar import CallGrammar
from transom_router.formats.calls import Opening, Syntax
from transom_router.formats.format import Format
from transom_router.formats.grammars import Demand, Grammar
from transom_router.formats.header_parser import MESSAGE, ROLE, START, HeaderParser
from transom_router.formats.lark import TEXT, Rules
from transom_router.formats.parser import Parser


class HeadedFormat(Format):
    """Their templates cannot turn reasoning off, and no token marks a call. So a grammar does both."""

    reader: ClassVar[type[HeaderParser]]
    # The headers of reasoning, of text before calls, and of the answer.
    thought: ClassVar[tuple[str, ...]]
    preamble: ClassVar[tuple[str, ...]]
    final: ClassVar[tuple[str, ...]]
    # For a model that may reason freely, if it may then write a call as it does a thought.
    thinking_call_grammar: ClassVar[type[CallGrammar] | None] = None
    effort_name: ClassVar[str]  # in the template
    nearest_efforts: ClassVar[Mapping[str, str]]  # for those that the model was not trained to

    def reads_effort(self, source: str) -> bool:
        return self.effort_name in source

    def effort_variables(self, effort: str) -> dict[str, str]:
        return {self.effort_name: self.nearest_efforts.get(effort, effort)}

    def opening(self, prompt: str) -> Opening:
        return "answer" if prompt.endswith("".join((*self.final, MESSAGE))) else "undecided"

    def closing(self, *, may_call: bool) -> str:
        return "".join((self.reader.end, START, ROLE, *(() if may_call else (*self.final, MESSAGE))))

    @property
    def call_token(self) -> None:
        return None

    @property
    def can_forbid_calls(self) -> bool:
        return True

    def parser(self, syntax: Syntax) -> Parser:
        return self.reader(syntax)

    def grammar(self, writer: Grammar, demand: Demand) -> str:
        rules, chat = writer.rules, demand.chat
        forbids_calls = chat.toolbox.listed and not chat.callable
        # After a budget's closing, the model must not begin to reason again.
        limits_thought = not demand.thinks or (demand.has_budget and chat.callable)
        is_steered = demand.may_steer and demand.opening != "answer" and (forbids_calls or limits_thought)
        if not (demand.is_forced or is_steered or writer.binds_calls(demand, self.call_grammar)):
            return ""
        form = (None if limits_thought else self.thinking_call_grammar) or self.call_grammar
        start = f"{rules.marker(START)} {rules.marker(ROLE)}"
        calls = writer.calls(demand, form, f"{rules.marker(self.reader.end)} {start}")
        text, goes_on = f"{TEXT}?", f"{rules.through(self.reader.end)} {start}"
        if demand.opening == "answer":
            return f"{text} | {goes_on} {calls}" if calls else text
        ways = [calls] if calls else []
        if calls and not demand.is_forced:
            ways.append(f"{_header(rules, self.preamble)} {goes_on} {calls}")
        if not demand.must_call:
            kind = self._json_kind(rules) if demand.answer and demand.answer.kind == "json" else ""
            answer = writer.answer(demand.answer) if demand.answer else text
            ways.append(f"{_header(rules, self.final, kind)} {answer}")
        thought = f"({_header(rules, self.thought)} {goes_on})?" if demand.thinks else ""
        return f"{'' if chat.add_generation_prompt else start} {thought} ({' | '.join(ways)})"

    def _json_kind(self, rules: Rules) -> str:
        """The rule for what a header may say of a body that is JSON."""
        return ""


def _header(rules: Rules, parts: tuple[str, ...], kind: str = "") -> str:
    return " ".join((*map(rules.marker, parts), kind, rules.marker(MESSAGE)))
