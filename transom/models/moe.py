"""A mixture of experts, of which each rank holds a run."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from transom.kernels.reference import Experts, Router
from transom.models.parallel import Mesh


@dataclass(frozen=True, slots=True)
class MixtureOfExperts:
    router: Router
    tally: Tensor  # tokens routed to each expert so far, on all ranks
    experts: Experts
    mesh: Mesh

    def __call__(self, x: Tensor, residual: Tensor, live: Tensor | None) -> Tensor:
        tensor, data = self.mesh.tensor, self.mesh.data
        if data.size == 1:
            return tensor.sum(self.experts(x, *self.router(x, live), None if tensor.rank else residual))
        # Every rank routes every domain's tokens, which costs less than a second exchange.
        assert live is not None
        tokens = data.gather(F.pad(x, (0, 0, 0, len(live) // data.size - len(x))))
        own = data.scatter_sum(self.experts(tokens, *self.router(tokens, live)))[: len(x)]
        return tensor.sum(own).add_(residual)
