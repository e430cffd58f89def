"""Prices what requests leave in an arena, and what a chunk may evict to borrow window pages."""

from math import ceil, log2

from transom.kv.arena import Arena
from transom.kv.eviction import Worth
from transom.kv.layout import KVLayout
from transom.kv.returns import Visit

_MOST_AGEING = 8
_PASSAGE_FADING = 0.9  # with each prompt that is not held
# Smaller chunks would wait on the weights. Larger ones gain less than the hits that they would cost.
_MOST_LENT_TOKENS, _MOST_LENT_SHARE = 4096, 1 / 16
_MOST_CLEARED_SHARE = 1 / 2  # until something returns, all seems to have ended, system prompts included


class Appraiser:
    def __init__(self, arena: Arena, layout: KVLayout) -> None:
        self._arena, self._layout, size = arena, layout, arena.size
        self._window_cost = layout.window_pages * size.full_per_frame / size.window_per_frame  # in full pages
        self._most_lent = min(_MOST_LENT_SHARE * size.numbers("window"), layout.pages_for(_MOST_LENT_TOKENS))
        self._most_cleared = int(_MOST_CLEARED_SHARE * size.numbers("window"))
        self._passage = 0.0  # the pages of the largest recent prompt that was not held

    def conversation(self, visit: Visit, cached: int, pages: int) -> Worth:
        """One that returns is held if it was found, or if that still leaves room for others to pass."""
        own = pages - visit.common
        ageing = _ageing(own + self._window_cost, own)  # a short one is mostly window
        if visit.follows and not visit.was_missed(cached):
            return Worth(ageing)
        self._passage = max(own, _PASSAGE_FADING * self._passage)
        needed = pages - cached + self._passage + 2 * self._window_cost
        is_held = visit.follows and needed <= self._arena.yielding(
            ageing, self._layout.window_pages, self._most_lent
        )
        return Worth(ageing, passing=not is_held)

    def dearness(self, distance: int) -> int:
        """A window saves the `distance` from the one before it, or a rebuild if that is shorter."""
        return _ageing(self._window_cost, min(distance, self._layout.replay_pages or distance))

    def loan(self, wanted: int, claimed: int, lent: int) -> int:
        """Window pages for a chunk, beyond the `claimed`. The two chunks in flight get half each."""
        spare = self._arena.spare_windows(min(2 * wanted, self._most_cleared) - lent) - claimed
        budget = max(self._most_lent, spare + lent)
        return max(0, min(self._arena.room("window"), ceil(budget / 2), ceil(budget) - lent))


def _ageing(cost: float, saving: float) -> int:
    """The nearest power of two, so that a few queues hold everything."""
    return min(_MOST_AGEING, 1 << round(log2(max(1, cost / max(1, saving)))))
