"""Stands in for a directory: bounded in bytes, least recently used out, and a prefix's end first."""

import math
from heapq import heappop, heappush

from transom.kv.layout import KVLayout, PoolName
from transom.wire.work import StoreCall

_Name = tuple[PoolName, bytes]


class SimulatedStore:
    def __init__(self, size_limit: int, layout: KVLayout) -> None:
        self._room, self._layout = size_limit, layout
        self._stamps: dict[_Name, int] = {}
        self._horizon = -math.inf  # the highest stamp that has had to go
        self._oldest: list[tuple[int, _Name]] = []  # each object once, with a stamp that it has had

    def run(self, call: StoreCall) -> list[bool]:
        if call.op == "reorder":
            return [True] * len(call.keys)
        stamps, names = self._stamps, [(call.pool, key) for key in call.keys]
        found = [name in stamps for name in names]
        for name, stamp in zip(names, call.stamps(), strict=False):
            if name in stamps:
                stamps[name] = max(stamps[name], stamp)
            elif call.op == "put" and stamp > self._horizon:
                stamps[name] = stamp
                heappush(self._oldest, (stamp, name))
                self._room -= self._layout.page_bytes(call.pool)
        while self._room < 0:
            stamp, name = heappop(self._oldest)
            if stamp < stamps[name]:
                heappush(self._oldest, (stamps[name], name))
            else:
                self._horizon = stamps.pop(name)
                self._room += self._layout.page_bytes(name[0])
        return found

    def refused(self, call: StoreCall) -> list[int]:
        """Of a call that has just run."""
        keys = call.keys if call.op == "put" else []
        return [place for place, key in enumerate(keys) if (call.pool, key) not in self._stamps]
