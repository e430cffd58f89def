"""The smallest pieces of a model, which hide how it is split among ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.kernels.reference import Linear
from transom.models.parallel import Group

Norm = Callable[..., Tensor]


@dataclass(frozen=True, slots=True)
class Summed:
    """A product whose inputs are split among ranks."""

    linear: Linear
    group: Group

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.group.sum(self.linear(x, None if self.group.rank else residual))


@dataclass(frozen=True, slots=True)
class SideBySide:
    linears: Sequence[Linear]

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = torch.cat([linear(x) for linear in self.linears], dim=1)
        return out if residual is None else out.add_(residual)


@dataclass(frozen=True, slots=True)
class Embedding:
    """A rank's run of the vocabulary."""

    table: Tensor
    first: int
    group: Group
    dtype: torch.dtype
    scale: float = 1.0

    def __call__(self, tokens: Tensor) -> Tensor:
        if self.group.size == 1:
            x = self.table[tokens].to(self.dtype)
        else:
            own = (tokens - self.first).clamp(0, len(self.table) - 1)
            x = self.group.sum(self.table[own].to(self.dtype) * (own + self.first == tokens)[:, None])
        return x if self.scale == 1.0 else x.mul_(self.scale)


@dataclass(frozen=True, slots=True)
class Head:
    linear: Linear
    vocab_size: int
    group: Group
    cap: float | None = None  # logits are squeezed into this range either way

    def __call__(self, x: Tensor) -> Tensor:
        """Float32 logits for the whole vocabulary."""
        logits = self.linear(x)
        if (ranks := self.group.size) > 1:
            padded = F.pad(logits, (0, -(-self.vocab_size // ranks) - logits.shape[1]))
            by_rank = self.group.gather(padded).unflatten(0, (ranks, -1))
            logits = by_rank.transpose(0, 1).flatten(1)[:, : self.vocab_size].contiguous()
        logits = logits.float()
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits
