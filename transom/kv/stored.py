"""What one worker believes the shared store to hold, of one pool. Only a read can tell for sure."""

from collections import OrderedDict
from collections.abc import Iterable, KeysView

_MOST_KEYS = 1 << 18


class StoredKeys:
    def __init__(self) -> None:
        self.seen_at: OrderedDict[bytes, float] = OrderedDict()
        self.changed: set[bytes] = set()  # keys that came or went since routers were last told

    @property
    def keys(self) -> KeysView[bytes]:
        return self.seen_at.keys()

    def note(self, keys: Iterable[bytes], now: float) -> None:
        for key in keys:
            if self.seen_at.pop(key, None) is None:
                self.changed.add(key)
            self.seen_at[key] = now
        while len(self.seen_at) > _MOST_KEYS:
            self.changed.add(self.seen_at.popitem(last=False)[0])

    def forget(self, keys: Iterable[bytes]) -> None:
        self.changed.update(key for key in keys if self.seen_at.pop(key, None) is not None)
