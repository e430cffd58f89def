"""Tells routers what a domain caches and what it has queued: all of it once, then numbered changes."""

from collections.abc import Iterable

from transom.kv.cache import KVCache
from transom.kv.pool import PagePool
from transom.scheduler.queue import PromptQueue
from transom.scheduler.request import Request
from transom.wire.messages import Changes, Message, PoolChanges, Queued


class Feed:
    def __init__(self, domain: int, cache: KVCache, queue: PromptQueue) -> None:
        self._domain, self._cache, self._queue = domain, cache, queue
        self._watchers: dict[str, bool] = {}  # whether each has had its snapshot
        self._announced: set[Request] = set()
        self._number = 0

    def watch(self, client: str) -> None:
        self._watchers[client] = False

    def forget(self, client: str) -> None:
        self._watchers.pop(client, None)

    def flush(self, now: float) -> list[tuple[str, Message]]:
        messages: list[tuple[str, Message]] = []
        if self._cache.full.changed or self._cache.window.changed or self._queue.changed:
            changes = self._take_changes(now)
            messages += [(client, changes) for client, current in self._watchers.items() if current]
        if not all(self._watchers.values()):
            full, window = (PoolChanges(list(pool.page_of), []) for pool in self._cache.pools.values())
            queued = _describe(self._queue.prompts, set(), now)
            snapshot = Changes(self._domain, self._number, full, window, queued, [], snapshot=True)
            messages += [(client, snapshot) for client, current in self._watchers.items() if not current]
            self._watchers = dict.fromkeys(self._watchers, True)
        return messages

    def _take_changes(self, now: float) -> Changes:
        changed, self._queue.changed = self._queue.changed, {}
        present = [request for request in changed if request in self._queue.prompts]
        gone = [request for request in changed if request not in self._queue.prompts]
        queued = _describe(present, self._announced, now)
        self._announced.update(present)
        self._announced.difference_update(gone)
        self._number += 1
        full, window = map(_take_pool_changes, self._cache.pools.values())
        return Changes(self._domain, self._number, full, window, queued, [r.ticket for r in gone])


def _take_pool_changes(pool: PagePool) -> PoolChanges:
    changed, pool.changed = pool.changed, set()
    added = list(filter(pool.page_of.__contains__, changed))
    return PoolChanges(added, list(changed.difference(added)))


def _describe(requests: Iterable[Request], announced: set[Request], now: float) -> list[Queued]:
    return [
        Queued(r.ticket, r.length, r.position, r.due - now, [] if r.pulls_kv or r in announced else r.keys[:])
        for r in requests
    ]
