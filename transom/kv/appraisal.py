"""Prices what requests leave in an arena, and what a chunk may evict to borrow window pages."""

from math import ceil, log2

from transom.kv.arena import Arena
from transom.kv.eviction import Worth
from transom.kv.layout import KVLayout
from transom.kv.match import Match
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
        self.largest = arena  # of the tiers. What that one holds is held.
        self._passage = 0.0  # the pages of the largest recent prompt that was not held

    def frames_in_use(self) -> float:
        """By running requests, and for their chunks."""
        arena = self._arena
        return len(arena.full.busy) + len(arena.window.busy) + self._most_lent / arena.window.per_frame

    def conversation(self, visit: Visit, match: Match, pages: int, *, handover: bool) -> Worth:
        """One that returns is held if it was found, or if that still leaves room for others to pass."""
        own = pages - visit.common
        ageing = _ageing(own + self._window_cost, own)  # a short one is mostly window
        # Full pages that lost their window spare only a hand-over's reads.
        is_stranded = not handover and 2 * match.usable < match.full + visit.common
        if visit.follows and not (visit.was_missed(match.full) or is_stranded):
            return Worth(ageing)
        self._passage = max(own, _PASSAGE_FADING * self._passage)
        needed = pages - match.full + self._passage + 2 * self._window_cost
        lent = self._most_lent if self.largest is self._arena else 0
        is_held = visit.follows and needed <= self.largest.yielding(ageing, lent)
        return Worth(ageing, passing=not is_held)

    def dearness(self, distance: int) -> int:
        """A window saves the `distance` from the one before it, or a rebuild if that is shorter."""
        return _ageing(self._window_cost, min(distance, self._layout.replay_pages or distance))

    def spare_ends(self, prompt: int, answer: int, common: int, answers_kept: float) -> tuple[int, ...]:
        """Of the windows at a prompt's end and at its answer's, those that save too little beside the other.

        The next turn goes on from the answer's end with a chance of `answers_kept`, else from the prompt's.
        """
        layout, own = self._layout, max(1, answer - common)
        at_prompt = (1 - answers_kept) * min(prompt - common, layout.replay_pages or prompt)
        at_answer = answers_kept * min(answer - prompt, layout.replay_pages or answer)
        cost = self._window_cost * min(1, (answer - prompt) / max(1, layout.window_pages))  # they overlap
        if min(at_prompt, at_answer) * (own + self._window_cost) >= cost * own:
            return ()
        return (answer,) if at_answer <= at_prompt else (prompt - 1, prompt)

    def loan(self, wanted: int, claimed: int, lent: int) -> int:
        """Window pages for a chunk, beyond the `claimed`. The two chunks in flight get half each."""
        spare = self._arena.spare_windows(min(2 * wanted, self._most_cleared) - lent) - claimed
        budget = max(self._most_lent, spare + lent)
        return max(0, min(self._arena.room("window"), ceil(budget / 2), ceil(budget) - lent))


def _ageing(cost: float, saving: float) -> int:
    """The nearest power of two, so that a few queues hold everything."""
    return min(_MOST_AGEING, 1 << round(log2(max(1, cost / max(1, saving)))))
