"""The state of every page in one pool."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, KeysView

from transom.wire.messages import PoolUse


class PagePool:
    """A page is free, pinned by requests, cached under its key, or quarantined.

    Cached pages are evicted oldest first, except that a kept page is not evicted at all.
    """

    def __init__(self, total: int, on_evict: Callable[[bytes], None] = lambda key: None) -> None:
        self.total = total
        self.page_of: dict[bytes, int] = {}
        self.pins = [0] * total
        self.free = list(reversed(range(total)))
        self.quarantined: set[int] = set()
        self.changed: set[bytes] = set()  # keys that came or went since routers were last told
        self.allocations = 0
        self._key_of: dict[int, bytes] = {}
        self._keeps = [0] * total
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._pinned = 0
        self._on_evict = on_evict

    @property
    def keys(self) -> KeysView[bytes]:
        return self.page_of.keys()

    @property
    def available(self) -> int:
        """Pages that are free or only cached."""
        return self.total - self._pinned - len(self.quarantined)

    @property
    def can_allocate(self) -> bool:
        return bool(self.free or self._evictable)

    def use(self) -> PoolUse:
        free = len(self.free)
        return PoolUse(self.total, free, self.available - free, self._pinned, len(self.quarantined))

    def allocate(self) -> int:
        if not self.free:
            self.evict(next(iter(self._evictable)))
        self.allocations += 1
        return self.pin(self.free.pop())

    def evict(self, page: int) -> None:
        del self._evictable[page]
        key = self._key_of.pop(page)
        del self.page_of[key]
        self.changed.add(key)
        self.free.append(page)
        self._on_evict(key)

    def pin(self, page: int) -> int:
        if self.pins[page] == 0:
            self._pinned += 1
            self._evictable.pop(page, None)
        self.pins[page] += 1
        return page

    def unpin(self, page: int) -> None:
        assert self.pins[page] > 0
        self.pins[page] -= 1
        if self.pins[page] == 0:
            self._pinned -= 1
            self._settle(page)

    def publish(self, page: int, key: bytes) -> None:
        """Make a finished page findable. If a twin got there first, that one counts as just used."""
        if (twin := self.page_of.get(key)) is None:
            self.page_of[key], self._key_of[page] = page, key
            self.changed.add(key)
        elif twin in self._evictable:
            self._evictable.move_to_end(twin)

    def touch(self, keys: Iterable[bytes]) -> None:
        """Count those of these pages that are cached as just used, the last one most recently."""
        for page in filter(self._evictable.__contains__, map(self.page_of.get, keys)):
            self._evictable.move_to_end(page)  # type: ignore[arg-type]

    def keep(self, page: int) -> None:
        self._keeps[page] += 1
        self._evictable.pop(page, None)

    def unkeep(self, page: int) -> None:
        self._keeps[page] -= 1
        self._settle(page)

    def quarantine(self, page: int) -> None:
        """Withhold a pinned, unpublished page that a transfer may still be writing, even once unpinned."""
        assert self.pins[page] == 1 and page not in self._key_of
        self.quarantined.add(page)

    def lift_quarantine(self, page: int, key: bytes | None = None) -> None:
        """With a key, the transfer filled the page."""
        self.quarantined.remove(page)
        if key:
            self.publish(page, key)
        self._settle(page)

    def _settle(self, page: int) -> None:
        if self.pins[page] or self._keeps[page] or page in self.quarantined:
            return
        if page in self._key_of:
            self._evictable[page] = None
        else:
            self.free.append(page)
