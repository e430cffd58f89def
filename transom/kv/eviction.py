"""What a cached thing is worth, and which of them goes next."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

Item = TypeVar("Item")
_MOST_AGEING = 8


class Worth(NamedTuple):
    ageing: float  # how fast it grows old: its bytes for each token that it saves, over its chance of reuse
    passing: bool = False  # under overload it yields to the conversations that are held
    guess: bool = False  # no request is known to be coming for it


HELD = Worth(1)
SPENT = Worth(math.inf, guess=True)


def ageing_for(cost: float, saving: float) -> int:
    """The nearest power of two, so that a few queues hold everything."""
    return min(_MOST_AGEING, 1 << round(math.log2(max(1, cost / max(1, saving)))))


class Ranking(Generic[Item]):
    """Things of one kind that may be evicted: a queue for each worth, oldest first."""

    def __init__(self, clock: Callable[[], float], evict: Callable[[Item], None]) -> None:
        self.queues: defaultdict[Worth, OrderedDict[Item, float]] = defaultdict(OrderedDict)
        self.worths: dict[Item, Worth] = {}
        self.passing: dict[Item, None] = {}  # the last one goes first
        self.evict, self._clock = evict, clock

    def add(self, items: Sequence[Item], worth: Worth) -> None:
        """Each item depends on those before it, so the last will go first."""
        self.queues[worth].update(dict.fromkeys(reversed(items), self._clock()))
        self.worths.update(dict.fromkeys(items, worth))
        if worth.passing:
            self.passing.update(dict.fromkeys(items))

    def discard(self, item: Item) -> None:
        if worth := self.worths.pop(item, None):
            del self.queues[worth][item]
            if worth.passing:
                del self.passing[item]


def evictions(rankings: Sequence[Ranking[Any]], now: float, horizon: float) -> Iterator[None]:
    """Evict one thing at each step.

    Whatever has been idle beyond the `horizon` has probably ended, and goes first, by weighted age. With a
    horizon of 0 that is the whole rule. Next go the newest of the conversations that pass through, so the
    older ones may last until their next turn. Guesses follow, and the held conversations come last.
    """

    def urgency(ranking: Ranking[Any], worth: Worth) -> tuple[bool, bool, float]:
        age = now + 1 - next(iter(ranking.queues[worth].values()))
        ended = age * (worth.ageing if worth.guess else 1) > horizon
        return ended, worth.guess and not ended, age * worth.ageing

    while True:
        heads = [(ranking, worth) for ranking in rankings for worth, queue in ranking.queues.items() if queue]
        ranking, worth = max(heads, key=lambda head: urgency(*head))
        passers = next((other for other in rankings if other.passing), None)
        if passers and not urgency(ranking, worth)[0]:
            ranking, item = passers, next(reversed(passers.passing))
            worth, from_head = ranking.worths[item], False
        else:
            item, from_head = next(iter(ranking.queues[worth])), True
        queue = ranking.queues[worth]
        released_at, line = queue[item], queue if from_head else ranking.passing
        # One request's pages go together, without a new comparison for each.
        while queue.get(item) == released_at:
            ranking.evict(item)
            yield
            item = next(iter(line) if from_head else reversed(line), None)
