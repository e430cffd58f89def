"""Which cache domains of a fleet hold which pages in which tier, as their workers report it."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain, count, product, repeat

from transom.kv.layout import POOLS, TIERS, PoolName, Tier
from transom.kv.match import Match, match_pages

_REMEMBERED_MASKS = 1 << 14


class FleetIndex:
    """Each domain has one bit for each tier, so one scan of a prompt's keys matches it against them all."""

    def __init__(self) -> None:
        self._holders: dict[PoolName, dict[bytes, int]] = {pool: {} for pool in POOLS}
        # So that leaving needs no scan of the rest.
        self._held: dict[int, dict[tuple[Tier, PoolName], set[bytes]]] = {}
        self._stores: dict[int, str] = {}
        self._regroup()

    def join(self, store: str = "") -> int:
        """Return the new domain's number. What one domain sees in a store, all that name it can read."""
        member = next(member for member in count() if member not in self._held)
        self._held[member] = {shelf: set() for shelf in product(TIERS, POOLS)}
        self._stores[member] = store
        self._regroup()
        return member

    def leave(self, member: int) -> None:
        for (tier, pool), keys in self._held[member].items():
            self.remove(member, tier, pool, list(keys))
        del self._held[member], self._stores[member]
        self._regroup()

    def add(self, member: int, tier: Tier, pool: PoolName, keys: Sequence[bytes]) -> None:
        holders, mask = self._holders[pool], _bit(member, tier)
        self._held[member][tier, pool].update(keys)
        for key in keys:
            holders[key] = holders.get(key, 0) | mask

    def remove(self, member: int, tier: Tier, pool: PoolName, keys: Iterable[bytes]) -> None:
        holders, held, mask = self._holders[pool], self._held[member][tier, pool], _bit(member, tier)
        for key in keys:
            if key in held:
                held.remove(key)
                if others := holders.pop(key) ^ mask:
                    holders[key] = others

    def match(
        self, keys: Sequence[bytes], window_pages: int, given: int = 0, allows: Callable[[int], bool] = bool
    ) -> list[list[Match]]:
        """For each domain, its match with the device alone, with host memory too, and with the store too.

        The full KV of the first `given` pages counts as present everywhere.
        """
        full, window, reach, tiers = self._holders["full"], self._holders["window"], self._reach, len(TIERS)
        domains = tiers * (max(self._held, default=0) + 1)
        matches = match_pages(
            chain(repeat((1 << domains) - 1, given), map(reach, map(full.get, keys[given:], repeat(0)))),
            lambda page: reach(window.get(keys[page], 0)),
            window_pages,
            domains,
            allows,
        )
        return [matches[first : first + tiers] for first in range(0, len(matches), tiers)]

    def _regroup(self) -> None:
        devices = sum(_bit(member, "device") for member in self._held)
        stores = [
            sum(_bit(member, "store") for member, name in self._stores.items() if name == store)
            for store in set(self._stores.values()) - {""}
        ]

        @lru_cache(_REMEMBERED_MASKS)
        def reach(holders: int) -> int:
            """From who holds a page to who can reach it, counting each tier with those above."""
            for sharing in stores:
                holders |= sharing if holders & sharing else 0
            holders |= (holders & devices) << 1
            return holders | (holders & devices << 1) << 1

        self._reach = reach


def _bit(member: int, tier: Tier) -> int:
    return 1 << len(TIERS) * member + TIERS.index(tier)
