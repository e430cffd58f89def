"""The files that an encoder has inspected lately, by key. One that a request still needs is never dropped."""

import resource
from collections import OrderedDict
from collections.abc import Callable

from transom.errors import MediaError
from transom_encoder.item import Item

_MOST_ITEMS, _FILES_PER_ITEM = 8192, 4


class SpoolFull(Exception):
    pass


class Spool:
    def __init__(self, limit: int, claim_seconds: float, clock: Callable[[], float]) -> None:
        """A claim lapses after `claim_seconds`, since its router may have died."""
        self._limit, self._claim_seconds, self._clock = limit, claim_seconds, clock
        self._items: OrderedDict[bytes, Item] = OrderedDict()  # least recently used first
        self._claims: OrderedDict[str, tuple[float, set[bytes]]] = OrderedDict()  # the first to lapse first
        self._size = 0
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._most_items = min(_MOST_ITEMS, most_files // _FILES_PER_ITEM)

    def get(self, key: bytes) -> Item | None:
        if item := self._items.get(key):
            self._items.move_to_end(key)
        return item

    def add(self, key: bytes, item: Item, claim: str | None = None) -> None:
        """An item without a claim was borrowed for a request that is under way, so it is never refused."""
        now = self._clock()
        while self._claims and next(iter(self._claims.values()))[0] < now:
            self._claims.popitem(last=False)
        if key not in self._items:
            if not self._make_room(item) and claim is not None:
                raise self._refusal(item, claim)
            self._items[key], self._size = item, self._size + item.size
        if claim is not None:
            self._claims.setdefault(claim, (now + self._claim_seconds, set()))[1].add(key)

    def release(self, claim: str) -> None:
        self._claims.pop(claim, None)

    def _fits(self, item: Item) -> bool:
        return self._size + item.size <= self._limit and len(self._items) < self._most_items

    def _make_room(self, item: Item) -> bool:
        claimed = set() if self._fits(item) else {key for _, keys in self._claims.values() for key in keys}
        while not self._fits(item):
            if (oldest := next((key for key in self._items if key not in claimed), None)) is None:
                return False
            self._size -= self._items.pop(oldest).size
        return True

    def _refusal(self, item: Item, claim: str) -> Exception:
        _, own = self._claims.get(claim, (0.0, set()))
        if item.size + sum(self._items[key].size for key in own) > self._limit:
            return MediaError(f"the request's media take over {self._limit:,} bytes to keep (--media-spool)")
        return SpoolFull("the encoder's spool is full of files that other requests need")
