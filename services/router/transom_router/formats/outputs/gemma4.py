r"""Gemma 4's format. Keys are bare, and nothing in a string is escaped, so arguments are not JSON.

<|channel>thought\n...<channel|><|tool_call>call:NAME{KEY:<|"|>text<|"|>,KEY:1}<tool_call|><|tool_response>
"""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from transom_router.formats.call_grammar import CallGrammar
from transom_router.formats.calls import CallReader, Opening, Syntax
from transom_router.formats.cursor import Cursor, CutError, Emit, Reading
from transom_router.formats.format import Sample
from transom_router.formats.grammars import Demand, Grammar
from transom_router.formats.json_grammar import JsonGrammar, Spacing, is_plain_text, text_limits
from transom_router.formats.json_schema import Signature
from transom_router.formats.lark import ANY, TEXT, Rules, literal
from transom_router.formats.mended_json import Mender, quote
from transom_router.formats.parser import Parser
from transom_router.formats.pieces import Brackets, Kind, Markers
from transom_router.formats.results import with_named_results
from transom_router.formats.tag_parser import TrimmingParser
from transom_router.formats.tagged import TaggedFormat
from transom_router.request.base import Json
from transom_router.request.tools import CUSTOM_INPUT, InputGrammar

_BRACKETS = Brackets("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>")
_QUOTE, _TURN, _STOPS = '<|"|>', "<|turn>", ("<turn|>", "<|tool_response>")
_THOUGHT, _MODEL, _CALL = "thought\n", "model\n", "call:"
_BARE_KEY = r"[^\s\x22',:={}\[\]()<>](?: *[^\s\x22,:={}<>])*"
# It may have colons if the last of them is just before a string or an object.
_KEY = re.compile(rf"{_BARE_KEY}(?:(?::{_BARE_KEY})+(?=:\Z)|(?=:))")
_NAME = re.compile(r"[\w.:/-]+")
_MOST_NAME_CHARACTERS = 300


class _Arguments(Mender):
    """It also reads JSON's strings and bare words. Only the format's own strings keep a control token."""

    def __init__(self, cursor: Cursor, markers: Markers, keys: Collection[str]) -> None:
        super().__init__(cursor, (markers.call, markers.call_end), markers.drop)
        self._markers, [self._quote], self._keys = markers, markers.seen(_QUOTE), keys

    def value(self, emit: Emit) -> Reading[None]:
        if (yield from self._cursor.take_spaced(self._quote)):
            emit('"')
            yield from self._read_text(lambda text: emit(quote(text)[1:-1]))
            emit('"')
        else:
            yield from super().value(emit)

    def _key(self, emit: Emit) -> Reading[None]:
        """The template writes any key bare, so the tool's own are tried first."""
        cursor = self._cursor
        if (yield from cursor.take(self._quote)):
            yield from self._read_text(emit)
            return
        ahead = yield from cursor.peek(_MOST_NAME_CHARACTERS, (self._quote, "{", *self._stops))
        known = (len(key) for key in self._keys if ahead.startswith(f"{key}:"))
        if length := max(known, default=found.end() if (found := _KEY.match(ahead)) else 0):
            emit(self._spell(cursor.skip(length)))
        else:
            yield from super()._key(emit)

    def _read_text(self, emit: Emit) -> Reading[None]:
        """One that is left open ends with its call, if the output ends there or another call begins."""
        cursor, markers = self._cursor, self._markers
        tags = (self._quote, "}" + markers.call_end, markers.call_end)
        while tag := (yield from cursor.before(tags, lambda text: emit(markers.spell(text)))):
            start = cursor.mark()
            cursor.skip(len(tag))
            if tag == self._quote:
                return
            if (yield from cursor.sees(markers.call)) or (yield from cursor.has_stopped()):
                cursor.rewind(start)
                return
            emit(markers.spell(tag))
        yield from cursor.has_stopped()


class _Call(CallReader):
    def read(self, *, is_bare: bool) -> Reading[None]:
        """From its name."""
        cursor, syntax, markers = self._cursor, self._syntax, self._markers
        head = yield from cursor.peek(_MOST_NAME_CHARACTERS, ("{", "(", markers.call, markers.call_end))
        name = syntax.offered(markers.drop(head).strip())
        if name not in syntax.tools and (is_bare or not _NAME.fullmatch(name)):
            return
        start = cursor.mark()
        cursor.skip(len(head))
        opener = yield from cursor.take("{", "(")
        if (is_bare and name in syntax.held) or not (opener or (yield from cursor.sees(markers.call_end))):
            cursor.rewind(start)
            return
        self._begin(name)
        yield from cursor.take("{")  # around JSON, which has braces of its own
        keys = {key for variant in syntax.tools.get(name, Signature()).variants for key in variant.parameters}
        yield from _Arguments(cursor, markers, keys).object(self._arguments, ")" if opener == "(" else "}")
        self.is_whole = True
        while (yield from cursor.take("}")):
            pass


class _Parser(TrimmingParser):
    """The model may think again after a call or after text, and may leave out either end of the channel."""

    _bare_openers = (_CALL,)

    def _shown(self, kind: Kind, text: str) -> str:
        return super()._shown(kind, text if kind == "arguments" else self._syntax.markers.drop(text))

    def _read(self) -> Reading[None]:
        cursor, syntax, markers = self._cursor, self._syntax, self._syntax.markers
        [turn], stops = markers.seen(_TURN), [stop for stop in _STOPS if stop not in markers.ids]
        if syntax.opening in ("undecided", "outside"):
            yield from cursor.take_spaced(turn + _MODEL)
            empty = [_THOUGHT + markers.think_end]
            empty += [] if syntax.thinks else [markers.think + empty[0]]  # which no budget may cut
            if not (yield from cursor.take_spaced(*empty)) and syntax.thinks and not syntax.is_forced:
                self.is_reasoning = bool((yield from cursor.take(_THOUGHT)))
        while not self.is_done:
            if (yield from cursor.take(markers.think)):
                yield from cursor.take(_THOUGHT, _THOUGHT.strip())
                self.is_reasoning = True
            yield from self._read_reasoning()
            yield from self._read_answer(markers.think, *stops)
            self._has_stopped = bool((yield from cursor.sees(*stops)))
            if not (yield from cursor.peek(1)):
                break
        self._end_text()

    def _read_inside(self, emit: Callable[[Kind, str], None], *, is_bare: bool) -> Reading[CallReader]:
        call = _Call(self._cursor, self._syntax, emit)
        opener = yield from self._cursor.take_spaced(*((_CALL,) if is_bare else (_CALL, ":")))
        if not is_bare or (opener and not self._is_prose):
            with suppress(CutError):
                yield from call.read(is_bare=is_bare)
        return call


class _Values(JsonGrammar):
    """What cannot be written here is left to llguidance, and so comes as JSON."""

    any_key = f"/{_BARE_KEY}/"

    def _needs_rules(self, text: str) -> bool:
        return True

    def _key(self, name: str) -> str:
        return literal(name) if re.fullmatch(_BARE_KEY, name) else super()._key(name)

    def _keys(self, branches: Sequence[Json]) -> str:
        quoted = super()._keys(branches)
        return f"({self.any_key} | {quoted})" if branches == [{"type": "string"}] else quoted

    def _constant(self, branch: Json) -> str:
        return self._branch(branch) or self._compiled(branch)

    def _branch(self, branch: Json) -> str:
        rules, mark = self._rules, self._rules.marker(_QUOTE)
        if isinstance(text := branch.get("const"), str) and _QUOTE not in text:
            return rules.rule(f"{mark} {literal(text) if text else ''} {mark}")
        if branch.get("type") != "string" or not is_plain_text(branch):
            return super()._branch(branch)
        if not (limits := " & ".join(text_limits(branch))):
            return f"{mark} {rules.through(_QUOTE)}"
        if _QUOTE in rules.markers.ids:
            return f"{mark} {rules.terminal(limits)} {mark}"
        return f"{mark} {rules.rule(f'({limits} & ~({ANY} {mark} {ANY})) {mark}', '[lazy]')}"


class _CallGrammar(CallGrammar):
    takes_lark = True
    values, spacing = _Values, Spacing({"whitespace_flexible": False})

    def rule(self, custom: InputGrammar | None) -> str:
        rules, mark = self._rules, self._rules.marker(_QUOTE)
        if custom and custom.syntax == "lark":
            arguments = f'"{{{CUSTOM_INPUT}:" {mark} {rules.nested(custom.definition)} {mark} "}}"'
        else:
            arguments = self._arguments(custom)
        return rules.rule(
            f"{literal(_CALL + self._function.name)} {arguments} {rules.marker(self._call_end)}"
        )


class Gemma4(TaggedFormat):
    spellings = (*_BRACKETS, _QUOTE, _TURN, *_STOPS, "<tool_response|>", "<|tool>", "<tool|>", "<|think|>")
    brackets, stops = _BRACKETS, (*_STOPS, "<eos>")
    how_to_call = "To call it, make a tool call of the form call:NAME{KEY:VALUE}"
    call_grammar, reader = _CallGrammar, _Parser

    @classmethod
    def fits(cls, sample: Sample) -> bool:
        return _BRACKETS.call in sample.source

    def fit_messages(self, messages: list[Json]) -> list[Json]:
        return with_named_results(messages)

    def opening(self, prompt: str) -> Opening:
        """After the results of a turn that had text beside its calls, the template ends the model's turn."""
        end = prompt[-64:].rstrip()
        return "outside" if end.endswith(_STOPS[0]) else super().opening(end.removesuffix(_THOUGHT.strip()))

    def parser(self, syntax: Syntax) -> Parser:
        return self.reader(syntax)

    def grammar(self, writer: Grammar, demand: Demand) -> str:
        """Outside its turn, a free model could stop at once, or speak as the user. After a tool's result,
        the template writes no empty thought to keep it from reasoning."""
        rules, whole, is_outside = writer.rules, super().grammar(writer, demand), demand.opening == "outside"
        forbids_thought = not demand.thinks and demand.opening in ("undecided", "outside")
        if not whole and demand.may_steer and (is_outside or forbids_thought):
            tags = (_BRACKETS.call, _BRACKETS.call_end, _QUOTE, *(_BRACKETS[:2] if demand.thinks else ()))
            thought = self._reasoning(rules, demand, "") if forbids_thought else ""
            whole = f"{thought} ({' | '.join([TEXT, *map(rules.marker, tags)])}){'+' if is_outside else '*'}"
        return f"({rules.marker(_TURN)} {literal(_MODEL)})? ({whole})" if whole and is_outside else whole

    def _reasoning(self, rules: Rules, demand: Demand, gap: str) -> str:
        """As its parser reads it, with or without the opener."""
        usual, (think, end) = super()._reasoning(rules, demand, gap), map(rules.marker, _BRACKETS[:2])
        if demand.opening in ("answer", "reasoning") or (demand.thinks and demand.is_forced):
            return usual
        if not demand.thinks:
            return f"({think}? {literal(_THOUGHT)} {end})?"
        return f"({usual} | {rules.terminal(f'{literal(_THOUGHT)} {ANY}')} {end})"
