"""One tier of a cache domain: both pools, their prefix index, and the pages that each request holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from transom.kv.frames import ArenaSize
from transom.kv.layout import KVLayout, PoolName
from transom.kv.match import Match, match_pages
from transom.kv.pool import PagePool
from transom.kv.retention import Reason, Retention, fixed_boundaries


@dataclass(eq=False, slots=True)
class PageTable:
    """The receipt for a request's pins."""

    keys: Sequence[bytes]  # the request's own list, which grows as it generates
    full: list[int]
    shared: int  # leading full pages that came from the cache, and must not be written
    window: list[int]
    window_start: int  # the page index of window[0]
    window_claim: int
    boundaries: dict[int, Reason]  # page counts at which to retain the window
    # Page indices that a load or a hand-over must fill.
    unfilled_full: list[int] = field(default_factory=list)
    unfilled_window: list[int] = field(default_factory=list)
    first_exact_window: int = 0  # earlier window pages only serve a rebuild, and are never published
    handed_over: int = 0  # leading pages that their prefiller writes to the lower tiers
    finished: int = 0  # leading pages whose KV is whole and published
    next_change: int = 0  # until this position is committed, no page is finished or slides out

    @property
    def window_end(self) -> int:
        return self.window_start + len(self.window)

    @property
    def first_own(self) -> int:
        return self.unfilled_full[0] if self.unfilled_full else self.shared

    @property
    def window_share(self) -> int:
        return max(self.window_claim, len(self.window))


class KVCache:
    """Full pages for all of a request's known tokens are taken at admission, so a prompt never stalls.

    Window pages are taken step by step, against a claim big enough to advance one token. Claims never
    exceed the pool, so every admitted request can go on once copies under way have ended. Larger chunks
    borrow what is unclaimed.
    """

    def __init__(self, layout: KVLayout, sizes: ArenaSize) -> None:
        self.layout, self.size = layout, sizes
        self.window = PagePool(sizes.window)
        self.retention = Retention(self.window)
        self.full = PagePool(sizes.full, on_evict=self.retention.drop)
        self.pools: dict[PoolName, PagePool] = {"full": self.full, "window": self.window}
        # For writing to lower tiers: full pages with the index of the first, and whole windows.
        self.on_finish: Callable[[Sequence[bytes], int], None] = lambda keys, first: None
        self.on_retain: Callable[[Sequence[bytes], Reason], None] = lambda keys, reason: None
        self._window_shares = 0

    @property
    def window_room(self) -> int:
        return self.window.total - self._window_shares - len(self.window.quarantined)

    def match(self, keys: Sequence[bytes], tokens: int) -> Match:
        full, window = self.full.page_of, self.window.page_of
        candidates = keys[: self.layout.reusable_pages(tokens)]
        present = map(full.__contains__, candidates)
        return match_pages(present, lambda page: keys[page] in window, self.layout.window_pages)[0]

    def open(
        self,
        keys: Sequence[bytes],
        match: Match,
        *,
        position: int,
        tokens: int,
        limit: int,
        headroom: int = 0,
        kept_as: Reason | None = None,
        handover: bool = False,
    ) -> PageTable | None:
        """Admit a request of `tokens` that may grow to `limit`, leaving `headroom` full pages for others.

        It reuses `match.usable` pages, of which a lower tier may have to fill some; `kept_as` is why that
        tier kept the window. It goes on from `position`: the end of those pages, further if a `handover`
        fills the gap, or earlier to rebuild the window.
        """
        layout, page_of = self.layout, self.full.page_of
        cached = [*map(page_of.get, keys[: match.usable])]
        cached += takewhile(lambda page: page is not None, map(page_of.get, keys[match.usable : match.full]))
        pinned = sum(page is not None and self.full.pins[page] > 0 for page in cached)
        rebuilds = position < match.usable * layout.page_size
        behind = layout.window_behind(position)
        behind = range(behind.stop, behind.stop) if rebuilds else behind
        claim = min(layout.window_pages + 1, layout.pages_for(limit)) if layout.window else 0
        if layout.pages_for(tokens) - pinned + headroom > self.full.available:
            return None
        if claim > self.window_room or len(behind) > self.window.available:
            return None

        whole = keys[behind.start : min(behind.stop, position // layout.page_size)]
        found = {
            index: self.window.pin(self.window.page_of[key])
            for index, key in enumerate(whole, behind.start)
            if key in self.window.page_of
        }
        for page in cached:
            if page is not None:
                self.full.pin(page)
        table = PageTable(keys, [], len(cached), [], behind.start, claim, {})
        table.handed_over = position // layout.page_size if handover else 0
        self._note_reuse(table, match, kept_as, rebuilds=rebuilds)
        cached += [None] * (layout.pages_for(tokens) - len(cached))
        table.full = [self.full.allocate() if page is None else page for page in cached]
        table.unfilled_full = [index for index, page in enumerate(cached[: table.shared]) if page is None]
        table.window = [found[index] if index in found else self.allocate("window") for index in behind]
        table.unfilled_window = [index for index in behind if index not in found]
        table.first_exact_window = match.usable - layout.window_pages if rebuilds else 0
        self._window_shares += table.window_share
        return table

    def spare(self, pool: PoolName) -> int:
        """Pages that can be taken without holding up an admitted request."""
        return self.full.available if pool == "full" else min(self.window.available, self.window_room)

    def allocate(self, pool: PoolName) -> int:
        while pool == "window" and not self.window.can_allocate:
            self.retention.drop_oldest()
        return self.pools[pool].allocate()

    def reserve(self, pool: PoolName) -> int:
        """A page in quarantine, for a transfer that no request waits on and nobody can cancel."""
        page = self.allocate(pool)
        self.pools[pool].quarantine(page)
        self.pools[pool].unpin(page)
        return page

    def expect_resumes(self, table: PageTable, prompt_tokens: int) -> None:
        """Retain windows at fixed positions and at the prompt's end, as the request passes them."""
        end = self.layout.reusable_pages(prompt_tokens)
        likely = dict.fromkeys(fixed_boundaries(self.layout.window_pages, end), Reason.GUESS)
        # One page of slack, since a chat template rewrites a prompt's last few tokens in the next turn.
        likely |= {end - 1: Reason.END, end: Reason.END}
        table.boundaries = likely | table.boundaries

    def grow(self, table: PageTable, end: int) -> int | None:
        """Take pages up to position `end`. Return how far they reach, or None if no full page is left."""
        pages = self.layout.pages_for(end)
        while len(table.full) < pages:
            if not self.full.available:
                return None
            table.full.append(self.full.allocate())
        if self.layout.window is None:
            return end
        while table.window_end < pages:
            if not self.window.available:
                break
            if len(table.window) >= table.window_claim:
                if self.window_room < 1:
                    break
                self._window_shares += 1
            table.window.append(self.allocate("window"))
        return min(end, table.window_end * self.layout.page_size)

    def advance(self, table: PageTable, committed: int, provisional: int = 0) -> None:
        """KV before `committed` is final: publish its pages, and release window pages that slid out.

        The draft layers will write its last `provisional` positions again, once more tokens are known.
        """
        finished = (committed - provisional) // self.layout.page_size
        if finished > table.finished:
            for index in range(max(table.finished, table.first_own), finished):
                self.full.publish(table.full[index], table.keys[index])
            for index in range(
                max(table.window_start, table.first_exact_window), min(finished, table.window_end)
            ):
                self.window.publish(table.window[index - table.window_start], table.keys[index])
            first, table.finished = max(table.finished, table.handed_over), finished
            self.on_finish(table.keys[first:finished], first)
            for boundary in sorted(table.boundaries):
                if boundary <= finished:
                    self._retain(table, boundary, table.boundaries.pop(boundary))
        expired = self.layout.window_behind(committed).start - table.window_start
        if expired > 0:
            self._window_shares -= table.window_share
            for page in table.window[:expired]:
                self.window.unpin(page)
            del table.window[:expired]
            table.window_start += expired
            self._window_shares += table.window_share
        table.next_change = (table.finished + 1) * self.layout.page_size
        if window := self.layout.window:
            table.next_change = min(
                table.next_change, (table.window_start + 1) * self.layout.page_size + window - 1
            )

    def close(self, table: PageTable) -> None:
        """Release a request's pages, retaining the window where it stopped."""
        self._retain(table, table.finished, Reason.END)
        self._window_shares -= table.window_share
        for page in table.window:
            self.window.unpin(page)
        for index in reversed(range(table.first_own, table.finished)):
            self.full.publish(table.full[index], table.keys[index])
        # Deepest first, so that a prefix outlives the pages that depend on it.
        for page in reversed(table.full):
            self.full.unpin(page)

    def _note_reuse(self, table: PageTable, match: Match, kept_as: Reason | None, *, rebuilds: bool) -> None:
        if match.full > match.usable or rebuilds:
            table.boundaries[match.full] = Reason.BRANCH
        # Going on from an end is a conversation's next turn. Going on from anywhere else shows sharing.
        if match.usable and Reason.END not in (kept_as, self.retention.reason(table.keys[match.usable - 1])):
            reason = Reason.BRANCH if match.full == match.usable else Reason.GUESS
            if not self._retain(table, match.usable, reason):
                table.boundaries[match.usable] = reason  # once it is loaded
        self.retention.supersede(table.keys[: match.usable])

    def _retain(self, table: PageTable, boundary: int, reason: Reason) -> bool:
        keys = table.keys[max(0, boundary - self.layout.window_pages) : max(0, boundary)]
        if not (keys and all(key in self.window.page_of for key in keys)):
            return False
        self.retention.retain(keys[-1], [self.window.page_of[key] for key in keys], reason)
        if boundary > table.handed_over:
            self.on_retain(keys, reason)
        return True
