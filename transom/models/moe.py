"""A mixture of experts with a sigmoid router."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from transom.kernels.reference import Linear
from transom.models.layers import MLP


@dataclass(frozen=True, slots=True)
class MixtureOfExperts:
    router: Linear  # float32
    choice_bias: Tensor  # steers which experts are chosen, not their weights
    experts: Sequence[MLP]
    experts_per_token: int
    normalise: bool
    scale: float

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        affinity = self.router(x.float()).sigmoid()
        chosen = (affinity + self.choice_bias).topk(self.experts_per_token, dim=-1).indices
        shares = affinity.gather(1, chosen)
        if self.normalise:
            shares = shares / (shares.sum(dim=-1, keepdim=True) + 1e-20)

        # Sorted by expert, each one runs once, on one slice. Reading the counts waits for the device.
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        groups = x[order // self.experts_per_token].split(counts)
        outputs = torch.cat([self.experts[index](groups[index]) for index, size in enumerate(counts) if size])
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)
        out: Tensor = (by_token * (shares * self.scale)[..., None]).sum(dim=1).to(x.dtype)
        return out if residual is None else out.add_(residual)
