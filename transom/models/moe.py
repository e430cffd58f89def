"""A mixture of experts, of which each rank holds a run."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from transom.kernels.reference import Experts, Router
from transom.models.parallel import Mesh
from transom.models.pieces import Norm


@dataclass(frozen=True, slots=True)
class MixtureOfExperts:
    router: Router
    tally: Tensor  # tokens routed to each expert so far, on all ranks
    experts: Experts
    mesh: Mesh
    router_norm: Norm | None = None  # where the router and the experts see the input differently
    experts_norm: Norm | None = None

    def __call__(self, x: Tensor, residual: Tensor | None, live: Tensor | None) -> Tensor:
        tensor, data = self.mesh.tensor, self.mesh.data
        if data.size == 1:
            return tensor.sum(self._run(x, live, None if tensor.rank else residual))
        assert live is not None
        # Domains may be machines apart, so each rank carries only its slice of their tokens across.
        live = _by_slice(live.view(data.size, -1), tensor.size)
        tokens = tensor.gather(data.gather(_slice(x, tensor.rank, live.shape[2])))
        # Every rank routes every domain's tokens, which costs less than a second exchange.
        outputs = self._run(tokens, live.flatten(), None)
        own = data.scatter_sum(tensor.scatter_sum(outputs))
        if not len(x):
            return x
        out = tensor.gather(own)[: len(x)]
        return out if residual is None else out.add_(residual)

    def _run(self, x: Tensor, live: Tensor | None, residual: Tensor | None) -> Tensor:
        chosen, shares = self.router(self.router_norm(x) if self.router_norm else x, live)
        return self.experts(self.experts_norm(x) if self.experts_norm else x, chosen, shares, residual)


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
