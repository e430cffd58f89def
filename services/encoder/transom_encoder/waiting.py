"""Two ways for tasks to wait that asyncio lacks."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Budget:
    """A semaphore of amounts, first come first served. More than all of it counts as all of it."""

    def __init__(self, total: int) -> None:
        self._total = self._left = total
        self._turn, self._returned = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def take(self, amount: int) -> AsyncIterator[None]:
        amount = min(amount, self._total)
        async with self._turn:
            while self._left < amount:
                self._returned.clear()
                await self._returned.wait()
            self._left -= amount
        try:
            yield
        finally:
            self._left += amount
            self._returned.set()


class Shared(Generic[Value]):
    """Work that is done once for all who want it at the same time, and dropped when the last one leaves."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[Value]] = {}
        self._waiters: Counter[Hashable] = Counter()

    async def get(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, Value]]) -> Value:
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(work())
        self._waiters[key] += 1
        try:
            return await asyncio.shield(self._tasks[key])
        finally:
            self._waiters[key] -= 1
            if not self._waiters[key]:
                del self._waiters[key]
                self._tasks.pop(key).cancel()
