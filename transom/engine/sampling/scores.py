"""Log probabilities. They are the model's own: no bias, penalty, grammar or temperature changes them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from transom.kernels.device import download, upload
from transom.wire.messages import Score
from transom.wire.work import Row

_LEAST = -9999.0  # JSON has no infinity
_LINES = 256  # scored at a time, since a whole step's would take gigabytes

Scores = Callable[[], list[Score]]


def score_prompt(row: Row, states: Tensor, head: Callable[[Tensor], Tensor]) -> Scores:
    """`states` are the row's own."""
    assert row.scoring is not None
    first, targets, top = row.scoring
    tokens, states = upload(targets, np.int64, states.device), states[first : first + len(targets)]
    parts = [
        _score(head(lines), chosen, top)
        for lines, chosen in zip(states.split(_LINES), tokens.split(_LINES), strict=True)
    ]
    return lambda: [score for part in parts for score in part()]


class OutputScores:
    """The logits must last until `of`. The sampler leaves them alone when a row asks for scores."""

    def __init__(self, rows: Sequence[Row], logits: Tensor) -> None:
        lines = [(row, number, depth) for number, row in enumerate(rows) for depth in range(1 + row.drafts)]
        self._wanted = [
            (row.slot, row.sampling.logprobs, line, number, depth)
            for line, (row, number, depth) in enumerate(lines)
            if row.sampling and row.sampling.logprobs is not None
        ]
        self._places = upload([wanted[2:] for wanted in self._wanted], np.int64, logits.device)
        self._logits = logits

    def of(self, sampled: Tensor) -> Callable[[], dict[int, list[Score]]]:
        """By slot, with scores to spare for the drafts that were rejected."""
        tokens = sampled[self._places[:, 1], self._places[:, 2]].clamp(min=0)
        wanted, most = self._wanted, max(w[1] for w in self._wanted)
        parts = [
            _score(self._logits[lines], chosen, most)
            for lines, chosen in zip(self._places[:, 0].split(_LINES), tokens.split(_LINES), strict=True)
        ]

        def by_slot() -> dict[int, list[Score]]:
            found: dict[int, list[Score]] = {}
            scores = [score for part in parts for score in part()]
            for (slot, top, *_), score in zip(wanted, scores, strict=True):
                found.setdefault(slot, []).append(score._replace(top=score.top[:top]))
            return found

        return by_slot


def _score(logits: Tensor, tokens: Tensor, top: int) -> Scores:
    logprobs = logits.log_softmax(-1)
    own = logprobs.nan_to_num_(_LEAST, neginf=_LEAST).gather(1, tokens[:, None])
    best = logprobs.topk(min(top, logprobs.shape[1]))
    ranks = 1 + logprobs.gt_(own).sum(1, keepdim=True).long()  # summing bools would copy them to int64
    values, numbers = (
        download(torch.cat([own, best.values], 1)),
        download(torch.cat([ranks, best.indices], 1)),
    )
    return lambda: [
        Score(logprob, rank, list(zip(others, theirs, strict=True)))
        for (logprob, *theirs), (rank, *others) in zip(values(), numbers(), strict=True)
    ]
