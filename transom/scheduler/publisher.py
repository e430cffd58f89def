"""Writes pages to the store in the background, and keeps those that are in use from ageing out of it."""

from collections.abc import Callable, Sequence
from itertools import islice, takewhile

from transom.kv.layout import POOLS, PoolName, Tier
from transom.scheduler.backoff import Backoff
from transom.scheduler.step import StoreCall, StoreEnded, batch_pages
from transom.scheduler.tiers import Tiers

_REFRESH_SECONDS = 30
_MOST_BACKLOG = 1 << 16
_MOST_TOUCHES = 2048  # in one call


class Publisher:
    """The backlog holds keys, not pages, so a slow store pins only the batch under way.

    A key counts as stored from the moment it is offered: by the time a router acts on that, it will be.
    """

    def __init__(self, tiers: Tiers, clock: Callable[[], float]) -> None:
        self.backoff = Backoff()
        self.written_bytes = 0
        self._tiers, self._clock = tiers, clock
        self._backlog: dict[PoolName, dict[bytes, None]] = {pool: {} for pool in POOLS}
        self._stale: dict[PoolName, dict[bytes, None]] = {pool: {} for pool in POOLS}

    @property
    def unwritten(self) -> int:
        """Pages that are worth waiting for before the worker stops."""
        if self.backoff.problem:
            return 0
        return sum(map(len, self._backlog.values())) + sum(len(call.pages) for call in self.backoff.calls)

    def offer(self, pool: PoolName, keys: Sequence[bytes]) -> None:
        stored, now = self._tiers.stored[pool], self._clock()
        backlog, stale, seen_at = self._backlog[pool], self._stale[pool], stored.seen_at
        new = [key for key in keys if key not in seen_at][: max(0, _MOST_BACKLOG - len(backlog))]
        backlog.update(dict.fromkeys(new))
        if not self.backoff.problem:
            old = [key for key in keys if now - seen_at.get(key, now) > _REFRESH_SECONDS]
            stale.update(dict.fromkeys(old[: max(0, _MOST_BACKLOG - len(stale))]))
            stored.note(new + old, now)

    def take_calls(self) -> list[StoreCall]:
        backoff = self.backoff
        if backoff.calls or (backoff.problem and not backoff.may_retry(self._clock())):
            return []
        # Windows go first: they are few, and are evicted soonest.
        call = self._next_put("window") or self._next_put("full") or self._next_touch()
        backoff.calls.update([call] if call else [])
        return [call] if call else []

    def end(self, ended: StoreEnded) -> None:
        call, tiers, was_sick = ended.call, self._tiers, self.backoff.problem
        if not self.backoff.record(ended, self._clock()):
            return
        # An overdue write may yet read its pages, but after their checksums, so it can only store a miss.
        for page in reversed(call.pages):
            tiers.caches[call.tier].pools[call.pool].unpin(page)
        if ended.error:
            if call.op == "put":
                self._backlog[call.pool] = dict.fromkeys(call.keys) | self._backlog[call.pool]
            for pool, keys in self._backlog.items():
                tiers.stored[pool].forget(keys)
            return
        self.backoff.problem = None
        if was_sick:
            for pool, keys in self._backlog.items():
                tiers.stored[pool].note(keys, self._clock())
        if call.op == "put":
            tiers.stored[call.pool].note(call.keys, self._clock())
            self.written_bytes += ended.found.count(False) * tiers.device.layout.page_bytes(call.pool)
        else:
            gone = [key for key, found in zip(call.keys, ended.found, strict=True) if not found]
            tiers.stored[call.pool].forget(gone)
            self.offer(call.pool, gone)

    def _next_put(self, pool: PoolName) -> StoreCall | None:
        tiers, backlog = self._tiers, self._backlog[pool]
        if not backlog:
            return None
        evicted = list(takewhile(lambda key: not tiers.holds(pool, key), backlog))
        tiers.stored[pool].forget(evicted)
        for key in evicted:
            del backlog[key]
        if (key := next(iter(backlog), b"")) in tiers.saving[pool] or not key:
            return None
        tier: Tier = "host" if key in tiers.host.pools[pool].page_of else "device"
        source = tiers.caches[tier].pools[pool]
        most = batch_pages(tiers.device.layout.page_bytes(pool), source.total)
        keys = list(islice(takewhile(source.page_of.__contains__, backlog), most))
        for key in keys:
            del backlog[key]
        return StoreCall("put", pool, keys, tier, [source.pin(source.page_of[key]) for key in keys])

    def _next_touch(self) -> StoreCall | None:
        for pool, stale in self._stale.items():
            if keys := list(islice(stale, _MOST_TOUCHES)):
                for key in keys:
                    del stale[key]
                return StoreCall("touch", pool, keys)
        return None
