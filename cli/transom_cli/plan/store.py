"""Stands in for a shared store: bounded in bytes, least recently used out."""

from collections import OrderedDict

from transom.kv.layout import KVLayout, PoolName
from transom.scheduler.step import StoreCall


class SimulatedStore:
    def __init__(self, size_limit: int, layout: KVLayout) -> None:
        self._room, self._layout = size_limit, layout
        self._objects: OrderedDict[tuple[PoolName, bytes], int] = OrderedDict()

    def run(self, call: StoreCall) -> list[bool]:
        objects, size, found = self._objects, self._layout.page_bytes(call.pool), []
        for key in call.keys:
            found.append(there := (name := (call.pool, key)) in objects)
            if there:
                objects.move_to_end(name)
            elif call.op == "put":
                objects[name] = size
                self._room -= size
        while self._room < 0:
            self._room += objects.popitem(last=False)[1]
        return found
