"""Makes a piece's embeddings: from the cache, or by decoding in many readers while the device encodes."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import torch
from torch import Tensor

from transom.wire.messages import Embed
from transom_encoder.batcher import Batcher
from transom_encoder.cache import EmbeddingCache
from transom_encoder.item import Item
from transom_encoder.library import Library, SourceLost
from transom_encoder.metrics import Metrics
from transom_encoder.readers.pool import Readers
from transom_encoder.waiting import Budget, Shared

_DECODED_BYTES = 1 << 30  # waiting for the device, over all items


class Pipeline:
    def __init__(
        self, library: Library, cache: EmbeddingCache, batcher: Batcher, metrics: Metrics, readers: Readers
    ) -> None:
        self._library, self._cache, self._batcher, self._metrics = library, cache, batcher, metrics
        self._readers = readers
        self._decoded = Budget(_DECODED_BYTES)
        self._making: Shared[Tensor] = Shared()

    async def piece(self, wanted: Embed) -> Tensor:
        name = _name(wanted.key, f"piece {wanted.piece}")
        return await self._cached(name, wanted.rows, partial(self._assemble, wanted), counted=True)

    async def _cached(
        self, name: str, rows: int, make: Callable[[], Coroutine[Any, Any, Tensor]], *, counted: bool = False
    ) -> Tensor:
        async def find_or_make() -> Tensor:
            found = await asyncio.to_thread(self._cache.get, name, rows)
            if counted:
                self._metrics.lookups.labels("miss" if found is None else "hit").inc()
            if found is None:
                await asyncio.to_thread(self._cache.put, name, found := await make())
            return found

        return await self._making.get(name, find_or_make)

    async def _assemble(self, wanted: Embed) -> Tensor:
        item = await self._library.find(wanted)
        parts = item.pieces[wanted.piece] if 0 <= wanted.piece < len(item.pieces) else []
        if sum(part.stop - part.start for part in parts) != wanted.rows:
            raise SourceLost("this encoder cuts it into other pieces than the one that inspected it")
        tasks = {
            unit: asyncio.create_task(self._unit(item, wanted.key, unit))
            for unit in dict.fromkeys(part.unit for part in parts)
        }
        try:
            await asyncio.gather(*tasks.values())
        finally:
            for task in tasks.values():
                task.cancel()
        return torch.cat([tasks[part.unit].result()[part.start : part.stop] for part in parts])

    async def _unit(self, item: Item, key: bytes, index: int) -> Tensor:
        unit = item.plan.units[index]

        async def encode() -> Tensor:
            async with self._decoded.take(item.decoded_bytes(unit)):
                return await self._batcher.embed(unit, await item.decode(unit, self._readers))

        if item.visual and unit.samples is not None:  # a video's pieces share each stretch of its sound
            return await self._cached(_name(key, f"unit {index}"), unit.rows, encode)
        return await encode()


def _name(key: bytes, part: str) -> str:
    return hashlib.sha256(key + part.encode()).hexdigest()
