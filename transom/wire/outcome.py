"""How a piece of work ended, and how the ends of its parts make one."""

from collections.abc import Sequence
from dataclasses import dataclass

from transom.wire.work import (
    Compile,
    Copy,
    CopyEnded,
    Ended,
    Read,
    ReadEnded,
    StepResult,
    StoreEnded,
    Transfer,
)


@dataclass(frozen=True, slots=True)
class Outcome:
    step: StepResult | None = None
    found: Sequence[bool] = ()  # of a store call
    seconds: float = 0.0  # of a copy
    error: str | None = None
    stopped: bool = True  # otherwise bytes may still move, and another outcome follows if they stop
    tainted: bool = False
    refused: Sequence[int] = ()

    def of(self, work: Transfer) -> Ended:
        if isinstance(work, Compile):
            return work
        if isinstance(work, Copy):
            return CopyEnded(work, self.seconds)
        if isinstance(work, Read):
            return ReadEnded(work.id, self.error, self.stopped)
        return StoreEnded(work, self.found, self.error, self.stopped, self.tainted, self.refused)


class Join:
    """Nothing is said until every part has been heard, since the others may be writing to the same pages."""

    def __init__(self, parts: int) -> None:
        self._parts = parts
        self._outcomes: dict[int, Outcome] = {}
        self._error: str | None = None

    def add(self, part: int, outcome: Outcome) -> Outcome | None:
        """Return the whole's outcome when it is first known, and again once all parts have stopped."""
        repeated = len(self._outcomes) == self._parts
        self._outcomes[part], self._error = outcome, self._error or outcome.error
        outcomes = self._outcomes.values()
        stopped = all(each.stopped for each in outcomes)
        if len(outcomes) < self._parts or (repeated and not stopped):
            return None
        if repeated:  # the lateness is known, and what the parts found in the end is still news
            self._error = next((each.error for each in outcomes if each.error), None)
        return Outcome(
            step=next((each.step for each in outcomes if each.step), None),
            found=() if self._error else [*map(all, zip(*(each.found for each in outcomes), strict=True))],
            seconds=max(each.seconds for each in outcomes),
            error=self._error,
            stopped=stopped,
            tainted=any(each.tainted for each in outcomes),
            refused=tuple(sorted({place for each in outcomes for place in each.refused})),
        )
