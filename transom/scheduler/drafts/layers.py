"""Decides whether a step runs the draft layers, by timing steps both ways."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from transom.settings.engine import Drafting
from transom.wire.work import Row, Step

# A few steps of each period go the way that seems slower, so that its time and acceptance stay known.
_PERIOD_STEPS, _TRIAL_STEPS = 256, range(12, 18)
_TIMED_STEPS = 5
_REMEMBERED_STEPS = 16


@dataclass(slots=True)
class _BatchSize:
    """Sizes within a factor of two count as one."""

    steps: int = 0
    plain: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED_STEPS))
    drafting: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED_STEPS))


class DraftPolicy:
    """Drafting pays when it multiplies a step's tokens by more than its time."""

    def __init__(self, mode: Drafting, layers: int) -> None:
        self._mode, self._layers = mode, layers
        self._sizes: defaultdict[int, _BatchSize] = defaultdict(_BatchSize)
        self._yields: deque[float] = deque(maxlen=_REMEMBERED_STEPS)  # tokens a row, in steps that verified

    @property
    def accepted_in_a_row(self) -> float:
        return sum(self._yields) / len(self._yields) - 1 if self._yields else 0

    def choose(self, rows: Sequence[Row], decided: bool | None = None) -> int:
        """How many tokens to draft for each of these rows that samples."""
        if not self._layers or self._mode == "never" or not any(row.sampling for row in rows):
            return 0
        if decided is not None:
            return self._layers if decided else 0
        size = self._sizes[len(rows).bit_length()]
        size.steps += 1
        on_trial = size.steps % _PERIOD_STEPS in _TRIAL_STEPS
        return self._layers if self._mode == "always" or self._pays(size) != on_trial else 0

    def count_step(self, step: Step, result: Sequence[Sequence[int]], seconds: float) -> None:
        if not self._layers:
            return
        rows = step.rows
        verified = [len(own) for row, own in zip(rows, result, strict=True) if row.drafts and not row.guesses]
        if verified:
            self._yields.append(sum(verified) / len(verified))
        only_decodes = not [row for row in rows if row.guesses or not row.sampling or len(row.tokens) > 1]
        if step.drafting == bool(verified) and only_decodes:
            size = self._sizes[len(step.rows).bit_length()]
            (size.drafting if verified else size.plain).append(seconds)

    def _pays(self, size: _BatchSize) -> bool:
        if not (size.plain and size.drafting):
            return True
        return median(size.plain) * (1 + self.accepted_in_a_row) >= median(size.drafting)
