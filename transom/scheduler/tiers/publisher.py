"""Writes pages to the store in the background, and keeps those that are in use from ageing out of it."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, islice, takewhile
from operator import not_

from transom.kv.cache import PageTable
from transom.kv.layout import POOLS, PoolName, Tier
from transom.scheduler.tiers.backoff import Backoff
from transom.scheduler.tiers.lookup import Tiers
from transom.scheduler.tiers.prefixes import Prefix, Prefixes, remember
from transom.wire.messages import Home
from transom.wire.work import StoreCall, StoreEnded, batch_pages

_FRESH_SECONDS, _REFRESH_SECONDS = 1, 30
_REFRESH_GROWTH = 1.125
_MOST_BACKLOG = 1 << 16
_MOST_TOUCHES = 512  # in one call

_Run = tuple[Prefix, range]  # page indices


class Publisher:
    """The backlog holds keys, not pages, so a slow store pins only the batch under way.

    A key counts as stored from the moment it is offered: by the time a router acts on that, it will be. A
    prefix's pages are written only after those before them have been touched, so that none seems newer.
    """

    def __init__(self, tiers: Tiers, clock: Callable[[], float]) -> None:
        self.backoff = Backoff()
        self.written_bytes = 0
        self._tiers, self._clock = tiers, clock
        self._date = time.time if clock is time.monotonic else clock  # other machines must understand it
        self._prefixes = Prefixes()
        self._latest: Prefix | None = None  # whose windows the cache is about to retain
        self._backlog: dict[PoolName, dict[bytes, tuple[Prefix, int]]] = {pool: {} for pool in POOLS}
        self._stale: dict[Prefix, range] = {}
        self._unordered: dict[Prefix, range] = {}
        self._used_at: dict[tuple[PoolName, bytes], float] = {}
        self._runs: list[_Run] = []  # of the call under way
        self._chores = deque([self._next_touch, self._next_write, self._next_reorder])

    @property
    def unwritten(self) -> int:
        """Pages that are worth waiting for before the worker stops. A prefix to be touched counts as one."""
        if self.backoff.problem:
            return 0
        waiting = sum(map(len, self._backlog.values())) + len(self._stale) + len(self._unordered)
        return waiting + sum(len(call.keys) for call in self.backoff.calls)

    def follow(self, table: PageTable) -> None:
        self._prefixes.open(table)

    def home_of(self, table: PageTable) -> Home | None:
        return self._prefixes.home_of(table)

    def join(self, table: PageTable, home: Home) -> None:
        self._prefixes.join(table, home)

    def offer_full(self, keys: Sequence[bytes], first: int) -> None:
        self._latest = prefix = self._prefixes.finishing(keys, first) if keys else None
        if prefix is None:
            return
        if not prefix.pages:
            believed = self._tiers.stored["full"].seen_at.__contains__
            prefix.fork = len([*takewhile(believed, prefix.keys[: first + len(keys)])])
            self._prefixes.place(prefix, handed_over=first)
            prefix.pages = max(first, prefix.fork)
            self._refresh(prefix)
        elif (age := self._date() - prefix.used_at) > _REFRESH_SECONDS or (
            age > _FRESH_SECONDS and prefix.pages > _REFRESH_GROWTH * prefix.pages_then
        ):
            self._refresh(prefix)
            remember(self._unordered, prefix, range(prefix.pages))
        new, prefix.pages = range(prefix.pages, first + len(keys)), first + len(keys)
        self._owe("full", prefix, new)

    def offer_window(self, keys: Sequence[bytes]) -> None:
        if (prefix := self._latest) is None:
            return
        is_fresh = abs(self._date() - self._used_at.get(("window", keys[-1]), -math.inf)) < _FRESH_SECONDS
        if not (is_fresh and all(key in self._tiers.stored["window"].seen_at for key in keys)):
            remember(self._used_at, ("window", keys[-1]), self._date())
            end = prefix.keys.index(keys[-1]) + 1
            self._owe("window", prefix, range(end - len(keys), end))

    def close(self, table: PageTable) -> None:
        """Call it before the cache retains the request's last window."""
        self._latest = prefix = self._prefixes.close(table)
        if prefix and prefix.pages:
            if self._date() - prefix.used_at > _FRESH_SECONDS:
                self._refresh(prefix)
            remember(self._used_at, ("full", prefix.keys[prefix.pages - 1]), prefix.used_at)
            remember(self._unordered, prefix, range(prefix.pages))

    def take_calls(self) -> list[StoreCall]:
        backoff = self.backoff
        if backoff.calls or (backoff.problem and not backoff.may_retry(self._clock())):
            return []
        if self._stale or self._unordered or any(self._backlog.values()):
            for _ in range(len(self._chores)):  # they take turns
                self._chores.rotate(-1)
                if call := self._chores[-1]():
                    backoff.calls.add(call)
                    return [call]
        return []

    def end(self, ended: StoreEnded) -> None:
        call, tiers, was_sick = ended.call, self._tiers, self.backoff.problem
        if not self.backoff.record(ended, self._clock()):
            return
        # An overdue write may yet read its pages, but after their checksums, so it can only store a miss.
        tiers.caches[call.tier].pools[call.pool].unpin_all(call.pages)
        if ended.error:
            self._take_back(call)
            return
        if was_sick and (call.op == "put" or not any(self._backlog.values())):  # a full disk takes touches
            self.backoff.problem = None
            for pool, keys in self._backlog.items():
                tiers.stored[pool].note(keys, self._clock())
        if call.op == "put":
            self._end_put(ended)
        elif call.op == "touch":
            self._end_touch(ended)

    def _refresh(self, prefix: Prefix) -> None:
        """Count its whole chain as used now. Requests that come together touch what they share once."""
        now, start, keys = self._date(), 0, prefix.keys
        if prefix.fork:
            name: tuple[PoolName, bytes] = "full", keys[prefix.fork - 1]
            if 0 <= now - (then := self._used_at.get(name, -math.inf)) < _FRESH_SECONDS:
                now, start = then, prefix.fork
            remember(self._used_at, name, now)
        prefix.used_at, prefix.pages_then, prefix.reach = now, prefix.pages, math.inf
        start = min(start, self._stale[prefix].start) if prefix in self._stale else start
        if start < prefix.pages or self._stale:  # it may rely on a touch that is still to come
            remember(self._stale, prefix, range(start, prefix.pages))

    def _owe(self, pool: PoolName, prefix: Prefix, pages: Sequence[int]) -> None:
        backlog = self._backlog[pool]
        pages = pages[: max(0, _MOST_BACKLOG - len(backlog))]
        owed = {prefix.keys[index]: (prefix, index) for index in pages if index < prefix.reach}
        backlog.update(owed)
        if not self.backoff.problem:
            self._tiers.stored[pool].note(owed, self._clock())

    def _take_back(self, call: StoreCall) -> None:
        if call.op == "put":
            self._backlog[call.pool] = (
                dict(zip(call.keys, self._pages(), strict=True)) | self._backlog[call.pool]
            )
        else:  # this is also how it learns that the store is well again
            prefixes = [*(prefix for prefix, _ in self._runs), *self._stale]
            self._stale = {prefix: range(prefix.pages) for prefix in prefixes}
            if call.op == "reorder":  # that touch leaves its start the oldest
                remember(self._unordered, prefixes[0], range(prefixes[0].pages))
        for pool, keys in self._backlog.items():
            self._tiers.stored[pool].forget(keys)

    def _end_put(self, ended: StoreEnded) -> None:
        call, refused = ended.call, set(ended.refused)
        stored = self._tiers.stored[call.pool]
        stored.note(call.keys, self._clock())
        stored.forget(call.keys[place] for place in refused)
        written = sum(not (found or place in refused) for place, found in enumerate(ended.found))
        self.written_bytes += written * self._tiers.device.layout.page_bytes(call.pool)
        for place, (prefix, index) in enumerate(self._pages() if call.pool == "full" else ()):
            if place in refused:
                prefix.reach = min(prefix.reach, index)
            elif index >= prefix.shared:
                prefix.anchor = call.keys[place]

    def _end_touch(self, ended: StoreEnded) -> None:
        """What the store has lost is written again."""
        answers = iter(ended.found)
        self._tiers.stored["full"].note(compress(ended.call.keys, ended.found), self._clock())
        self._tiers.stored["full"].forget(compress(ended.call.keys, map(not_, ended.found)))
        for prefix, pages in self._runs:
            found = [*islice(answers, len(pages))]
            self._owe("full", prefix, [*compress(pages, map(not_, found))])
            if (last := next(compress(pages[::-1], found[::-1]), -1)) >= prefix.shared:
                prefix.anchor = prefix.keys[last]

    def _pages(self) -> Iterator[tuple[Prefix, int]]:
        return ((prefix, index) for prefix, pages in self._runs for index in pages)

    def _next_write(self) -> StoreCall | None:
        """Windows go first: they are few, and are evicted soonest."""
        return self._next_put("window") or self._next_put("full")

    def _next_put(self, pool: PoolName) -> StoreCall | None:
        tiers, backlog = self._tiers, self._backlog[pool]

        def is_void(key: bytes) -> bool:
            return not tiers.holds(pool, key) or backlog[key][1] >= backlog[key][0].reach

        void = list(takewhile(is_void, backlog))
        tiers.stored[pool].forget(void)
        for key in void:
            del backlog[key]
        if (key := next(iter(backlog), b"")) in tiers.saving[pool] or not key:
            return None
        tier: Tier = "host" if key in tiers.host.pools[pool].page_of else "device"
        source = tiers.caches[tier].pools[pool]

        def is_ready(key: bytes) -> bool:
            return key in source.page_of and backlog[key][0] not in self._stale and not is_void(key)

        most = batch_pages(tiers.device.layout.page_bytes(pool), source.total)
        if not (keys := list(islice(takewhile(is_ready, backlog), most))):
            return None
        runs: list[_Run] = []
        for prefix, index in map(backlog.pop, keys):
            follows = runs and runs[-1][0] is prefix and runs[-1][1].stop == index
            runs.append((prefix, range(runs.pop()[1].start if follows else index, index + 1)))
        source.pin_all(pages := [source.page_of[key] for key in keys])
        return self._describe(StoreCall("put", pool, keys, tier, pages), runs)

    def _next_touch(self) -> StoreCall | None:
        runs, room = [], _MOST_TOUCHES
        while self._stale:
            prefix, pages = next(iter(self._stale.items()))
            if pages and not room:
                break
            runs.append((prefix, pages[:room]))
            if rest := pages[room:]:
                self._stale[prefix] = rest
            else:
                del self._stale[prefix]
            room -= len(pages[:room])
        keys = [key for prefix, pages in runs for key in prefix.keys[pages.start : pages.stop]]
        return self._describe(StoreCall("touch", "full", keys), runs) if keys else None

    def _next_reorder(self) -> StoreCall | None:
        """Once its last page is written, a prefix is gone through from its end."""
        for prefix, pages in islice(self._unordered.items(), 1):
            last = prefix.keys[pages.stop - 1]
            if prefix in self._stale or any(last in backlog for backlog in self._backlog.values()):
                break
            if rest := pages[:-_MOST_TOUCHES]:
                self._unordered[prefix] = rest
            else:
                del self._unordered[prefix]
            self._runs = [(prefix, pages[len(rest) :])]
            return StoreCall("reorder", "full", list(prefix.keys[len(rest) : pages.stop]))
        return None

    def _describe(self, call: StoreCall, runs: list[_Run]) -> StoreCall:
        """A window page counts as deeper than any full page that its windows need."""
        beyond = self._tiers.device.layout.window_pages if call.pool == "window" else 0
        call.spans = [prefix.span(pages.start + beyond, len(pages)) for prefix, pages in runs if pages]
        self._runs = runs
        return call
