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
        assert live is not None
        # Domains may be machines apart, so each rank carries only its slice of their tokens across.
        live = _by_slice(live.view(data.size, -1), tensor.size)
        tokens = tensor.gather(data.gather(_slice(x, tensor.rank, live.shape[2])))
        # Every rank routes every domain's tokens, which costs less than a second exchange.
        outputs = self.experts(tokens, *self.router(tokens, live.flatten()))
        own = data.scatter_sum(tensor.scatter_sum(outputs))
        return tensor.gather(own)[: len(x)].add_(residual) if len(x) else residual


def _by_slice(live: Tensor, slices: int) -> Tensor:
    """[domains, span] to [slices, domains, slice length], the order in which the tokens are gathered."""
    if spare := -live.shape[1] % slices:
        live = F.pad(live, (0, spare))
    return live.view(len(live), slices, -1).transpose(0, 1)


def _slice(x: Tensor, index: int, length: int) -> Tensor:
    """Lines past the end of `x` are not live, so they may hold anything."""
    part = x[index * length : (index + 1) * length]
    if len(part) == length:
        return part
    padded = x.new_empty(length, x.shape[1])
    padded[: len(part)] = part
    return padded
