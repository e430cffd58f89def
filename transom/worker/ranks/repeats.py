"""Most rows are the very one that their slot had in the last step, so other ranks get only the slot."""

from collections.abc import Sequence
from dataclasses import dataclass

from transom.wire.work import Launch, Outline, Row, Step


@dataclass(frozen=True, slots=True)
class ShortLaunch:
    rows: list[Row | int]
    drafting: bool
    outlines: Sequence[Outline]


class LastRows:
    """Each end of a line keeps one for a cache domain, and passes every launch through it in order."""

    def __init__(self) -> None:
        self._by_slot: dict[int, Row] = {}

    def shorten(self, launch: Launch) -> ShortLaunch:
        last, step = self._by_slot.get, launch.step
        rows = [row.slot if last(row.slot) is row else self._keep(row) for row in step.rows]
        return ShortLaunch(rows, step.drafting, launch.outlines)

    def restore(self, launch: ShortLaunch) -> Launch:
        rows = [self._by_slot[row] if isinstance(row, int) else self._keep(row) for row in launch.rows]
        return Launch(Step(rows, launch.drafting), launch.outlines)

    def _keep(self, row: Row) -> Row:
        if row.history is None and len(row.tokens) == 1:  # others are large, and never repeat
            self._by_slot[row.slot] = row
        return row
