"""How evenly tokens spread over a worker's experts and ranks."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from transom.kernels.device import download
from transom.models.moe import MixtureOfExperts
from transom.models.parallel import Group
from transom.wire.status import ExpertUse


class ExpertMeter:
    """Every rank routes every token, so any one of them knows the load of all."""

    def __init__(self, mixtures: Sequence[MixtureOfExperts]) -> None:
        self.use: ExpertUse | None = None
        self._tallies = [mixture.tally for mixture in mixtures]
        ranks, experts = mixtures[0].mesh.world.size, len(self._tallies[0])
        self._firsts = [Group(rank, ranks).share(experts).start for rank in range(ranks)]
        self._totals = np.zeros(ranks, np.int64)

    @torch.inference_mode()
    def measure(self) -> Callable[[], None]:
        """Take the counts since the last time. The returned function waits for them, and updates `use`."""
        counts = download(torch.stack(self._tallies))
        torch._foreach_zero_(self._tallies)

        def finish() -> None:
            if (by_expert := np.array(counts())).any():
                by_rank = np.add.reduceat(by_expert, self._firsts, axis=1)
                self._totals += by_rank.sum(axis=0)
                self.use = ExpertUse(self._totals.tolist(), _balance(by_rank), _balance(by_expert))

        return finish


def _balance(loads: NDArray[np.int64]) -> float:
    busy = loads[loads.any(axis=1)]
    return float((busy.mean(axis=1) / busy.max(axis=1)).mean())
