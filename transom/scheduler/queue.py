"""The order in which a worker computes prompts, and which of them wait for another's prefix."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from operator import attrgetter
from typing import Protocol, TypeVar

from transom.kv.layout import KVLayout
from transom.kv.retention import Reason
from transom.scheduler.meter import Meter
from transom.scheduler.request import Request
from transom.scheduler.tiers import Tiers

_LARGE_SHARE, _MOST_HANDOVER_SECONDS = 1 / 32, 0.5
_BACKLOG_STRETCH, _LIKE_COST = 1.5, 4


class Prompt(Protocol):
    @property
    def keys(self) -> Sequence[bytes]: ...
    @property
    def length(self) -> int: ...
    @property
    def position(self) -> int:
        """Where computing goes on from."""


Leader = TypeVar("Leader", bound=Prompt)


def find_leader(
    keys: Sequence[bytes], usable: int, others: Iterable[Leader], layout: KVLayout
) -> tuple[Leader | None, int]:
    """The prompt that will compute the most of `keys` beyond their `usable` pages, and how far that goes."""
    leader = None
    for other in others:
        first = max(usable, other.position // layout.page_size)
        end = min(len(keys), len(other.keys), layout.reusable_pages(other.length))
        if first < end and keys[first] == other.keys[first]:
            leader, usable = other, _first_difference(keys, other.keys, first, end)
    return leader, usable


def _first_difference(ours: Sequence[bytes], theirs: Sequence[bytes], first: int, end: int) -> int:
    """Keys are chained, so once they differ they never agree again."""
    return bisect_left(range(end), True, lo=first, key=lambda page: ours[page] != theirs[page])


def backlog_allowance(seconds: float, queued: Iterable[float]) -> float:
    """How much later a prompt of `seconds` is due for those that were `queued` before it, of like cost or less.

    Without it, a long backlog would make every cold prompt overdue, and cache hits would wait behind them all.
    """
    return _BACKLOG_STRETCH * sum(other for other in queued if other <= _LIKE_COST * seconds)


class PromptQueue:
    """Every request whose prompt is unfinished, seated or not.

    A prompt is due at its arrival plus `patience` times its own computing time, and the earliest due runs
    first. So cheap prompts overtake costly ones, but none that arrives after one is due can overtake it.
    """

    def __init__(self, tiers: Tiers, meter: Meter, patience: float, clock: Callable[[], float]) -> None:
        self.prompts: dict[Request, float] = {}  # in order of arrival, with their allowances for the backlog
        self.changed: dict[Request, None] = {}
        self._tiers, self._meter, self._patience, self._clock = tiers, meter, patience, clock
        self._passer: Request | None = None  # the last large prompt to be seated
        self._passer_computed_at = 0.0

    def add(self, request: Request) -> None:
        self.prompts[request] = 0.0
        self.rank(request)

    def remove(self, request: Request) -> None:
        if request in self.prompts:
            del self.prompts[request]
            self.changed[request] = None

    def start(self, request: Request, position: int) -> None:
        """The request will compute from `position`, which settles when it is due."""
        request.due = request.arrived_at
        if not (request.ticket.attempt or request.was_preempted):  # those have waited once already
            request.due += self._patience * self._meter.rates.prompt_seconds(position, request.length)
            request.due += self.prompts[request]
        request.position, request.leader = position, None
        self.changed[request] = None

    def advance(self, request: Request, position: int) -> None:
        if self._is_large(request):
            self._passer = request
        if request is self._passer:
            self._passer_computed_at = self._clock()
        request.position = position
        self.changed[request] = None
        if position >= request.prefilled:
            self.remove(request)

    def backlog_seconds(self) -> float:
        return sum(self._meter.rates.prompt_seconds(r.position, r.length) for r in self.prompts)

    def in_order(self) -> list[Request]:
        """A request that waits for another's prefix lends that one its turn."""
        for request in self.prompts:
            leader = request.leader
            if leader and (leader not in self.prompts or leader.position >= request.position):
                self.rank(request)
        turns = {}
        for request in sorted(self.prompts, key=attrgetter("due")):
            while request.leader:
                request = request.leader
            turns[request] = True
        if self._tiers.device.is_overloaded:
            large = [request for request in turns if not request.seat and self._is_large(request)]
            for request in large[0 if self._is_passing() else 1 :]:
                del turns[request]
        return list(turns)

    def _is_large(self, request: Request) -> bool:
        cache = self._tiers.device
        if request.sampling:
            return False
        pages = cache.layout.pages_for(request.length - request.position)
        return (
            pages > _LARGE_SHARE * cache.full.total
            and request.length - request.position > 2 * self._meter.rates.chunk_size
        )

    def _is_passing(self) -> bool:
        """Under overload, large prompts pass one at a time, each in the pages of the one before it.

        The wait for a decoder to take the last one is short, since that decoder may be full.
        """
        if not (self._passer and self._passer.seat):
            return False
        return (
            self._passer in self.prompts or self._clock() - self._passer_computed_at < _MOST_HANDOVER_SECONDS
        )

    def rank(self, request: Request) -> None:
        if request.pulls_kv:
            self.start(request, request.length - 1)
            return
        page_size, resume = self._tiers.device.layout.page_size, self._tiers.choose(request)
        self._tiers.expect(request, resume.pages)  # so that its hit outlasts its wait
        earlier = list(takewhile(lambda other: other is not request, self.prompts))
        if self._patience:
            seconds = self._meter.rates.prompt_seconds
            self.prompts[request] = backlog_allowance(
                seconds(resume.start * page_size, request.length),
                (seconds(other.position, other.length) for other in earlier),
            )
        self.start(request, resume.start * page_size)
        if request.was_preempted:
            return
        leader, shared = find_leader(request.reusable_keys, resume.pages, earlier, request.layout)
        if leader:
            request.leader, request.position = leader, shared * page_size
            (leader.seat.pages.boundaries if leader.seat else leader.branches)[shared] = Reason.BRANCH
