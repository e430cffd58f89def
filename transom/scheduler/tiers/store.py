"""A scheduler's two dealings with the shared store, which fail and back off separately."""

from collections.abc import Callable, Collection
from typing import Protocol

from transom.scheduler.meter import Meter
from transom.scheduler.request import Request
from transom.scheduler.tiers.fetcher import Fetcher
from transom.scheduler.tiers.lookup import Tiers
from transom.scheduler.tiers.publisher import Publisher
from transom.wire.status import StoreUse
from transom.wire.work import StoreCall, StoreEnded


class Ordering(Protocol):
    """The prompt queue, which itself needs the tiers."""

    def rank(self, request: Request) -> None: ...
    def in_order(self) -> list[Request]: ...


class StoreTraffic:
    def __init__(
        self, tiers: Tiers, queue: Ordering, meter: Meter, clock: Callable[[], float], timeout: float
    ) -> None:
        self.fetcher = Fetcher(tiers, meter, clock, timeout, queue.rank)
        self._publisher, self._queue = Publisher(tiers, clock), queue
        tiers.publisher = self._publisher

    def advance(self, waiting: Collection[Request]) -> None:
        if self.fetcher.fetches:
            self.fetcher.advance([request for request in self._queue.in_order() if request in waiting])

    def take_calls(self) -> list[StoreCall]:
        return self.fetcher.take_calls() + self._publisher.take_calls()

    def end(self, ended: StoreEnded) -> None:
        (self._publisher if ended.call in self._publisher.backoff.calls else self.fetcher).end(ended)

    def use(self) -> StoreUse:
        fetcher, publisher = self.fetcher, self._publisher
        return StoreUse(
            read_problem=fetcher.backoff.problem,
            write_problem=publisher.backoff.problem,
            unwritten_pages=publisher.unwritten,
            read_bytes=fetcher.read_bytes,
            written_bytes=publisher.written_bytes,
            failed_reads=fetcher.backoff.failures,
            failed_writes=publisher.backoff.failures,
            abandoned_fetches=fetcher.abandoned,
            missing_pages=fetcher.missing_pages,
        )
