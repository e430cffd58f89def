"""One generated sequence: its tokens, what they say, and where it ends."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from transom.wire.messages import FinishReason, Score, Tokens
from transom_router.fleet.flight import Flight
from transom_router.formats.parser import Parser
from transom_router.formats.pieces import Markers, Piece, merged
from transom_router.generation.custom_input import CustomInputs
from transom_router.generation.text import Detokenizer, StopScanner

Finish = Literal["stop", "length", "tool_calls"]
_CERTAIN = Score(0.0, 1, [])
_MOST_TRAILING_BYTES = 3  # of one character


class ThinkingBudget(NamedTuple):
    tokens: int  # with the tags
    closing: Sequence[int]


@dataclass(slots=True)  # one is made for each token, and a named tuple takes twice as long
class Delta:
    choice: int
    pieces: list[Piece]
    token_ids: list[int]
    scores: Sequence[Score]
    finish: Finish | None


@dataclass(eq=False, slots=True, kw_only=True)
class Choice(Flight):
    """A sequence that a client asked for. The dispatcher sees only the `Flight` in it."""

    index: int
    detokenizer: Detokenizer
    stops: StopScanner
    parser: Parser | None = None
    custom_inputs: CustomInputs | None = None
    budget: ThinkingBudget | None = None
    may_fill_context: bool = False  # only the context bounds it
    was_steered: bool = False  # its last tokens are not its worker's, which must go on from them
    markers: Markers = field(default_factory=lambda: Markers({}))
    stands_for_prompt: bool = True  # a prompt counts once, by the first of its choices
    wants_output: bool = True  # a worker always samples a token, even if only the prompt is to be scored
    output: list[int] = field(default_factory=list)  # what the client gets of the generated tokens
    prompt_scores: Sequence[Score] = ()
    reasoning_tokens: int = 0
    finish: Finish | None = None

    def extend(self, update: Tokens) -> Delta:
        """Take the worker's next tokens. Any after a stop string, the only call or a budget are dropped."""
        pieces: list[Piece] = []
        known, parser, scores = len(self.output), self.parser, update.scores
        self.prompt_scores, self.was_steered = self.prompt_scores or update.prompt_scores, False
        finish = update.finish if self.wants_output else "length"
        for token in update.ids if self.wants_output else ():
            self._take(token, pieces)
            if self.stops.matched or (parser and parser.is_done):
                finish = "stop"
                break
            if self.budget and self._has_spent(self.budget):
                scores = scores and [
                    *scores[: len(self.output) - known],
                    *[_CERTAIN] * len(self.budget.closing),
                ]
                self._close_reasoning(self.budget, pieces)
                finish = None
                break
        if finish and not self.stops.matched:
            self._read(self.detokenizer.flush(), pieces, finish)
            pieces.append(Piece("text", self.stops.flush()))
        if self.custom_inputs:
            pieces = list(self.custom_inputs.unwrap(pieces, last=bool(finish)))
        self.finish = finish and self._why_ended(finish)
        ids = self.output[known:]
        return Delta(self.index, merged(pieces), ids, scores[: len(ids)], self.finish)

    def _take(self, token: int, pieces: list[Piece]) -> None:
        self.output.append(token)
        parser = self.parser
        was_reasoning = parser and parser.is_reasoning
        if token not in self.sampling.stop_token_ids:
            text = self.detokenizer.push(token)
            self._read(self.markers.sign(token, text) if parser else text, pieces)
        if parser and (was_reasoning or parser.is_reasoning):
            self.reasoning_tokens += 1

    def _has_spent(self, budget: ThinkingBudget) -> bool:
        """It stops early at a whole character, since a grammar allows the tag nowhere else."""
        left = budget.tokens - self.reasoning_tokens - len(budget.closing)
        if left > _MOST_TRAILING_BYTES or not (self.parser and self.parser.is_reasoning):
            return False
        has_room = len(self.output) + len(budget.closing) < self.sampling.max_tokens
        if not has_room or self.parser.is_weighing or self.output[-1] in self.sampling.stop_token_ids:
            return False
        return not self.detokenizer.is_within_character or (left <= 0 and not self.grammar)

    def _close_reasoning(self, budget: ThinkingBudget, pieces: list[Piece]) -> None:
        for token in budget.closing:
            self._take(token, pieces)
        self.generated[:] = array("I", self.output)
        self.budget, self.was_steered = None, True

    def _read(self, text: str, pieces: list[Piece], finish: FinishReason | None = None) -> None:
        """Stop strings apply to the answer's text alone."""
        may_stop = len(self.output) > self.sampling.min_tokens
        if not self.parser:
            pieces.append(Piece("text", self.stops.push(text, may_stop=may_stop)))
            return
        for piece in self.parser.push(text, last=bool(finish), is_cut=finish == "length"):
            if piece.kind == "text":
                pieces.append(Piece("text", self.stops.push(piece.text, may_stop=may_stop)))
                if self.stops.matched:
                    return
            else:
                pieces += [Piece("text", self.stops.flush()), piece]

    def _why_ended(self, finish: FinishReason) -> Finish:
        if self.stops.matched:
            return "stop"
        called = self.parser and self.parser.calls and not self.parser.in_call
        return "tool_calls" if called and finish == "stop" else finish
