"""The memory that a rank lends to Mooncake. Nobody can list what a segment holds, so its owner looks."""

import mmap
import os
import struct
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from transom.transport.store.objects import HEADER_BYTES, SIGNATURE, SPARE, identify

NOTE = struct.Struct("<III2x")  # in a header's spare bytes: the family, the depth and the second of writing
_SCANNED_BYTES = 16 << 20  # at once, since a search holds the GIL


class Held(NamedTuple):
    depth: int
    name: str
    size: int


class LentMemory:
    def __init__(self, size: int) -> None:
        self._size, self._file = size, os.memfd_create("transom-store")
        os.ftruncate(self._file, size)
        self._segments: list[str] = []

    def mount(self, client: Any, protocol: str) -> int:
        """Return Mooncake's status."""
        result = client.mount_segment(f"/proc/self/fd/{self._file}", self._size, 0, protocol)
        self._segments = result.get("segment_ids", [])
        return int(result["ret"])

    def close_to_writers(self, client: Any, seconds: float) -> None:
        """It stays readable for that long."""
        client.unmount_segment(self._segments, int(seconds) + 1)

    def families(self, deadline: float) -> dict[int, list[Held]]:
        """The latest written first, each from its start. Some of the objects have since been evicted."""
        members, written_at = defaultdict[int, set[Held]](set), defaultdict[int, int](int)
        for header in self._headers(deadline):
            if identity := identify(header):
                family, depth, second = NOTE.unpack(header[SPARE])
                members[family].add(Held(depth, *identity))
                written_at[family] = max(written_at[family], second)
        return {family: sorted(members[family]) for family in sorted(members, key=lambda f: -written_at[f])}

    def _headers(self, deadline: float) -> Iterator[bytes]:
        with mmap.mmap(self._file, self._size, prot=mmap.PROT_READ) as memory:
            for start, end in self._written():
                if time.monotonic() > deadline:
                    return
                end = min(end, self._size - HEADER_BYTES) + len(SIGNATURE) - 1
                while (start := memory.find(SIGNATURE, start, end)) >= 0:
                    yield memory[start : start + HEADER_BYTES]
                    start += 1

    def _written(self) -> Iterator[tuple[int, int]]:
        """Reading the rest would only allocate it."""
        end = 0
        while True:
            try:
                start = os.lseek(self._file, end, os.SEEK_DATA)
            except OSError:
                return
            end = os.lseek(self._file, start, os.SEEK_HOLE)
            yield from ((at, min(end, at + _SCANNED_BYTES)) for at in range(start, end, _SCANNED_BYTES))
