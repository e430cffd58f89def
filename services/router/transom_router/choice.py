"""One generated sequence: its tokens, their text, and where it ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transom.wire.media import Media
from transom.wire.messages import FinishReason, Sampling
from transom_router.report import KVReport
from transom_router.text import Detokenizer, StopScanner


class Delta(NamedTuple):
    choice: int
    text: str
    token_ids: list[int]
    finish: FinishReason | None


@dataclass(eq=False, slots=True)
class Choice:
    index: int
    prompt: list[int]
    sampling: Sampling
    salt: str
    detokenizer: Detokenizer
    stops: StopScanner
    stands_for_prompt: bool = True  # a prompt counts once, by the first of its choices
    media: Sequence[Media] = ()
    output: list[int] = field(default_factory=list)
    finish: FinishReason | None = None
    report: KVReport = field(default_factory=KVReport)

    def extend(self, tokens: Sequence[int], finish: FinishReason | None) -> Delta:
        """Take the worker's next tokens. Any that follow a stop string are dropped."""
        known, text = len(self.output), ""
        for token in tokens:
            self.output.append(token)
            if token not in self.sampling.stop_token_ids:
                text += self._scan(self.detokenizer.push(token))
            if self.stops.stopped:
                break
        if finish and not self.stops.stopped:
            text += self._scan(self.detokenizer.flush()) + self.stops.flush()
        self.finish = "stop" if self.stops.stopped else finish
        return Delta(self.index, text, self.output[known:], self.finish)

    def _scan(self, text: str) -> str:
        return self.stops.push(text, may_stop=len(self.output) > self.sampling.min_tokens)
