"""Per-layer embeddings: a token brings a short vector for each layer, which gates an update of its state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from transom.kernels.reference import Linear
from transom.models.pieces import Embedding, Norm


@dataclass(frozen=True, slots=True)
class Mixer:
    gate: Linear
    activation: Callable[[Tensor], Tensor]
    projection: Linear
    norm: Norm

    def __call__(self, x: Tensor, inputs: Tensor) -> Tensor:
        gated = self.activation(torch.cat([self.gate(x), inputs], dim=1))
        return self.norm(self.projection(gated), residual=x)


@dataclass(frozen=True, slots=True)
class LayerInputs:
    embedding: Embedding
    projection: Linear
    norm: Norm
    media_token: int  # stands for the tokens that an encoder embedded
    mixers: Sequence[Mixer]

    def __call__(self, tokens: Tensor, embedded: Tensor, is_media: Tensor | None) -> Tensor:
        """Return [tokens, layers, width]."""
        if is_media is not None:
            tokens = tokens.masked_fill(is_media, self.media_token)
        looked_up, projected = (
            self.embedding(tokens),
            self.projection(embedded).mul_(embedded.shape[1] ** -0.5),
        )
        by_layer = len(tokens) * len(self.mixers), -1
        joined = self.norm(projected.view(by_layer), residual=looked_up.view(by_layer))
        return joined.mul_(0.5**0.5).view(len(tokens), len(self.mixers), -1)
