"""What the formats share whose reasoning and calls stand between tags."""

from typing import ClassVar

from transom_router.formats.calls import Opening, Syntax
from transom_router.formats.format import Format
from transom_router.formats.grammars import Demand, Grammar
from transom_router.formats.lark import TEXT, Rules
from transom_router.formats.parser import Parser
from transom_router.formats.pieces import Brackets
from transom_router.formats.tag_parser import TagParser


class TaggedFormat(Format):
    spellings: ClassVar[tuple[str, ...]] = (*Brackets(), "<tool_response>", "</tool_response>")
    reader: ClassVar[type[TagParser]] = TagParser
    is_spaced: ClassVar[bool] = False  # its templates have line breaks after the reasoning

    @classmethod
    def knows_tools(cls, source: str) -> bool:
        return cls.brackets.call in source and "tools" in source

    def reasons(self, source: str) -> bool:
        return self.brackets.think.lstrip("<") in source or self.brackets.think in self.markers.ids

    def opening(self, prompt: str) -> Opening:
        """The tags also occur in instructions and in the history, so only the prompt's end counts."""
        end = prompt[-64:].rstrip()
        if end.endswith(self.brackets.think):
            return "reasoning"
        return "answer" if end.endswith(self.brackets.think_end) else "undecided"

    def closing(self, *, may_call: bool) -> str:
        return self.brackets.think_end

    def parser(self, syntax: Syntax) -> Parser | None:
        return self.reader(syntax) if syntax.tools or syntax.opening != "answer" else None

    def grammar(self, writer: Grammar, demand: Demand) -> str:
        rules, (think, think_end, call, _), ids = writer.rules, self.brackets, self.markers.ids
        if demand.is_forced:
            ways = [f"{rules.marker(call)} {self._calls(writer, demand)}"] if demand.chat.callable else []
            ways += [writer.answer(demand.answer)] if demand.answer and not demand.must_call else []
            # A gap would be part of the answer, which only JSON can bear.
            gap = r"/\n\n?/?" if self.is_spaced and not demand.is_verbatim else ""
            return f"{self._reasoning(rules, demand, gap)} ({' | '.join(ways)})"
        if not writer.binds_calls(demand, self.call_grammar):
            return ""
        calls = self._calls(writer, demand)
        if call not in ids:
            thinking = "".join(f" | {rules.marker(tag)}" for tag in (think, think_end) if tag in ids)
            return f"({TEXT}{thinking})* ({rules.through(call)} {calls})?"
        # No call begins within reasoning, where a thinking budget may end it at any point.
        thought = self._reasoning(rules, demand, "") if think_end in ids else ""
        return f"{thought} {TEXT}? ({rules.marker(call)} {calls})?"

    def _reasoning(self, rules: Rules, demand: Demand, gap: str) -> str:
        if (opening := demand.opening) == "answer":
            return ""
        thought = f"{rules.through(self.brackets.think_end)} {gap}"
        return thought if opening == "reasoning" else f"({rules.marker(self.brackets.think)} {thought})?"

    def _calls(self, writer: Grammar, demand: Demand) -> str:
        """From just after the first opening marker."""
        return writer.calls(demand, self.call_grammar, rf'"\n"? {writer.rules.marker(self.brackets.call)}')
