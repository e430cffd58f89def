"""One generated sequence: its tokens, what they say, and where it ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from transom.wire.messages import FinishReason, Score, Tokens
from transom_router.fleet.flight import Flight
from transom_router.formats.parser import Parser
from transom_router.formats.pieces import Markers, Piece, merged
from transom_router.generation.text import Detokenizer, StopScanner

Finish = Literal["stop", "length", "tool_calls"]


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
    markers: Markers = field(default_factory=lambda: Markers({}))
    stands_for_prompt: bool = True  # a prompt counts once, by the first of its choices
    wants_output: bool = True  # a worker always samples a token, even if only the prompt is to be scored
    output: list[int] = field(default_factory=list)  # what the client gets of the generated tokens
    prompt_scores: Sequence[Score] = ()
    reasoning_tokens: int = 0
    finish: Finish | None = None

    def extend(self, update: Tokens) -> Delta:
        """Take the worker's next tokens. Any that follow a stop string or the only call are dropped."""
        pieces: list[Piece] = []
        known, parser = len(self.output), self.parser
        self.prompt_scores = self.prompt_scores or update.prompt_scores
        finish = update.finish if self.wants_output else "length"
        for token in update.ids if self.wants_output else ():
            self.output.append(token)
            was_reasoning = parser and parser.is_reasoning
            if token not in self.sampling.stop_token_ids:
                text = self.detokenizer.push(token)
                self._read(self.markers.sign(token, text) if parser else text, pieces)
            if parser and (was_reasoning or parser.is_reasoning):
                self.reasoning_tokens += 1
            if self.stops.matched or (parser and parser.is_done):
                finish = "stop"
                break
        if finish and not self.stops.matched:
            self._read(self.detokenizer.flush(), pieces, last=True)
            pieces.append(Piece("text", self.stops.flush()))
        self.finish = finish and self._why_ended(finish)
        ids = self.output[known:]
        return Delta(self.index, merged(pieces), ids, update.scores[: len(ids)], self.finish)

    def _read(self, text: str, pieces: list[Piece], *, last: bool = False) -> None:
        """Stop strings apply to the answer's text alone."""
        may_stop = len(self.output) > self.sampling.min_tokens
        if not self.parser:
            pieces.append(Piece("text", self.stops.push(text, may_stop=may_stop)))
            return
        for piece in self.parser.push(text, last=last):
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
