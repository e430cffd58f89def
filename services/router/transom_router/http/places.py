"""A router's places for requests, and the bounds on those that are still being prepared."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from transom_router.errors import ApiError, shutting_down

_PREPARING_SECONDS = 60  # beyond the queue's timeout, which media have to themselves

Value = TypeVar("Value")


class Places:
    def __init__(self, limit: int, queue_seconds: float) -> None:
        self.taken, self._limit, self._seconds = 0, limit, queue_seconds + _PREPARING_SECONDS
        self._deadlines, self._large, self._is_ending = set[asyncio.Timeout](), 0, False

    def check_room(self) -> None:
        if self.taken >= self._limit:
            raise ApiError(429, f"the server is at its limit of {self._limit} requests", code="overloaded")

    @contextmanager
    def take(self) -> Iterator[None]:
        self.check_room()
        self.taken += 1
        try:
            yield
        finally:
            self.taken -= 1

    async def prepare(self, work: Callable[[], Awaitable[Value]], *, is_large: bool) -> Value:
        """Large bodies leave a quarter of the places to others while they wait."""
        if is_large and self._large >= self._limit - self._limit // 4:
            raise ApiError(429, f"{self._large} large bodies are waiting for their turn", code="overloaded")
        self._deadlines.add(deadline := asyncio.timeout(self._seconds))
        self._large += is_large
        try:
            async with deadline:
                return await work()
        except TimeoutError:
            late = ApiError(429, f"its body waited {self._seconds:g} s for its turn", code="overloaded")
            raise shutting_down() if self._is_ending else late from None
        finally:
            self._deadlines.remove(deadline)
            self._large -= is_large

    def end_preparations(self) -> None:
        self._is_ending = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)
