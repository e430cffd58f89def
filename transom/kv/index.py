"""Which cache domains of a fleet hold which pages, as their workers report it."""

from collections.abc import Iterable, Sequence
from itertools import count, repeat

from transom.kv.layout import PoolName
from transom.kv.match import Match, match_pages

_POOLS: tuple[PoolName, ...] = ("full", "window")


class FleetIndex:
    """Each domain has one bit, so one scan of a prompt's keys matches it against them all."""

    def __init__(self) -> None:
        self._holders: dict[PoolName, dict[bytes, int]] = {pool: {} for pool in _POOLS}
        self._held: dict[int, dict[PoolName, set[bytes]]] = {}  # so that leaving needs no scan of the rest

    def join(self) -> int:
        """Return the new domain's bit."""
        bit = next(bit for bit in count() if bit not in self._held)
        self._held[bit] = {pool: set() for pool in _POOLS}
        return bit

    def leave(self, bit: int) -> None:
        for pool in _POOLS:
            self.remove(bit, pool, list(self._held[bit][pool]))
        del self._held[bit]

    def add(self, bit: int, pool: PoolName, keys: Sequence[bytes]) -> None:
        holders, mask = self._holders[pool], 1 << bit
        self._held[bit][pool].update(keys)
        for key in keys:
            holders[key] = holders.get(key, 0) | mask

    def remove(self, bit: int, pool: PoolName, keys: Iterable[bytes]) -> None:
        holders, held, mask = self._holders[pool], self._held[bit][pool], 1 << bit
        for key in keys:
            if key in held:
                held.remove(key)
                if others := holders.pop(key) ^ mask:
                    holders[key] = others

    def match(self, keys: Sequence[bytes], window_pages: int) -> list[Match]:
        """Indexed by bit."""
        full, window = self._holders["full"], self._holders["window"]
        return match_pages(
            map(full.get, keys, repeat(0)),
            lambda page: window.get(keys[page], 0),
            window_pages,
            domains=max(self._held, default=0) + 1,
        )
