"""Other routers' ways of choosing a prefill worker, to compare with.

Decoders are chosen as usual, but a prompt never borrows from one.
"""

import random
from itertools import count

from transom.kv.images import WholeImages
from transom.kv.match import Match
from transom.kv.resume import Resume
from transom_cli.plan.settings import PolicyName
from transom_router.fleet.members import Fleet
from transom_router.fleet.placement import Placer, Quote
from transom_router.fleet.worker import Domain


class _Baseline(Placer):
    borrows = False


class RoundRobin(_Baseline):
    def __init__(self, fleet: Fleet) -> None:
        super().__init__(fleet)
        self._turns = count()

    def pick_prefiller(self, quotes: list[Quote]) -> Quote:
        return quotes[next(self._turns) % len(quotes)]


class LeastLoaded(_Baseline):
    """The fewest prompt tokens left to compute, with ties broken at random."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(fleet)
        self._rng = random.Random(0)

    def pick_prefiller(self, quotes: list[Quote]) -> Quote:
        def load(quote: Quote) -> tuple[int, float]:
            return sum(job.length - job.position for job in quote.domain.jobs.values()), self._rng.random()

        return min(quotes, key=load)


class FullKVAffinity(_Baseline):
    """Transom's own score, but it credits full KV whether or not the window survives."""

    def expect_of_prefiller(
        self, prefiller: Domain, matches: list[Match], length: int, images: WholeImages
    ) -> Resume:
        return super().expect_of_prefiller(
            prefiller, [Match(m.full, m.full) for m in matches], length, images
        )


POLICIES: dict[PolicyName, type[Placer]] = {
    "transom": Placer,
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "full-kv-affinity": FullKVAffinity,
}
