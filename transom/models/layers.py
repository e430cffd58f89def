"""The parts of a pre-norm decoder. A family's file only fills them with weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.kernels.paged import LayerKV, PagedBatch
from transom.kernels.reference import Kernels, Linear
from transom.models.moe import MixtureOfExperts
from transom.models.parallel import Group
from transom.models.rope import Rope

Norm = Callable[..., Tensor]


@dataclass(frozen=True, slots=True)
class StepInputs:
    tokens: Tensor
    positions: Tensor
    full: PagedBatch
    window: PagedBatch
    live: Tensor | None = None  # with padding, which tokens are real: an equal span for each cache domain
    wants_output: bool = True  # otherwise only the KV matters
    depth: int | None = None  # only this many window layers need the right KV, and nothing else is wanted
    media: tuple[Tensor, Tensor] | None = None  # which tokens an encoder embedded, and a line for every token
    rotations: dict[Rope, Tensor] = field(default_factory=dict, init=False)

    def rotation(self, rope: Rope) -> Tensor:
        if rope not in self.rotations:
            self.rotations[rope] = rope.rotation(self.positions)
        return self.rotations[rope]


@dataclass(frozen=True, slots=True)
class Summed:
    """A product whose inputs are split among ranks."""

    linear: Linear
    group: Group

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.group.sum(self.linear(x, None if self.group.rank else residual))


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

    def __call__(self, x: Tensor) -> Tensor:
        """Float32 logits for the whole vocabulary."""
        logits = self.linear(x)
        if (ranks := self.group.size) > 1:
            padded = F.pad(logits, (0, -(-self.vocab_size // ranks) - logits.shape[1]))
            by_rank = self.group.gather(padded).unflatten(0, (ranks, -1))
            logits = by_rank.transpose(0, 1).flatten(1)[:, : self.vocab_size].contiguous()
        return logits.float()


@dataclass(frozen=True, slots=True)
class Attention:
    kernels: Kernels
    qkv: Linear
    out: Linear
    scale: float
    window: int | None = None
    rope: Rope | None = None
    sinks: Tensor | None = None
    value_scale: float = 1.0

    def write(self, x: Tensor, kv: LayerKV, step: StepInputs) -> Tensor:
        """Store the tokens' KV and return their queries."""
        rotation = step.rotation(self.rope) if self.rope else None
        return self.kernels.rope_and_write(
            self.qkv(x), rotation, kv, step.window if self.window else step.full
        )

    def read(self, queries: Tensor, kv: LayerKV, batch: PagedBatch, residual: Tensor) -> Tensor:
        mixed = self.kernels.attention(queries, kv, batch, self.scale, self.window, self.sinks).flatten(1)
        return self.out(mixed if self.value_scale == 1.0 else mixed.mul_(self.value_scale), residual)


class FeedForward(Protocol):
    def __call__(self, x: Tensor, residual: Tensor, live: Tensor | None, /) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class MLP:
    up: Linear
    activation: Callable[[Tensor], Tensor]
    down: Linear

    def __call__(self, x: Tensor, residual: Tensor, live: Tensor | None) -> Tensor:
        return self.down(self.activation(self.up(x)), residual)


@dataclass(frozen=True, slots=True)
class Block:
    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward

    def write(self, x: Tensor, kv: LayerKV, step: StepInputs) -> Tensor:
        return self.attention.write(self.attention_norm(x), kv, step)

    def finish(
        self, x: Tensor, queries: Tensor, kv: LayerKV, batch: PagedBatch, live: Tensor | None
    ) -> Tensor:
        x = self.attention.read(queries, kv, batch, x)
        return self.feed_forward(self.feed_forward_norm(x), x, live)


@dataclass(frozen=True, slots=True)
class DraftLayer:
    """Layer k joins the main model's state at t with token t + k + 1, and guesses the token after that."""

    embedding_norm: Norm
    state_norm: Norm
    projection: Linear
    block: Block
    norm: Norm

    def join(self, embedded: Tensor, states: Tensor) -> Tensor:
        return self.projection(torch.cat([self.embedding_norm(embedded), self.state_norm(states)], dim=1))


@dataclass(frozen=True, slots=True)
class Decoder:
    embedding: Embedding
    blocks: Sequence[Block]
    norm: Norm
    head: Head
    draft_layers: Sequence[DraftLayer] = ()
    position_embeddings: Tensor | None = None

    @property
    def mixtures(self) -> list[MixtureOfExperts]:
        return [
            block.feed_forward for block in self.blocks if isinstance(block.feed_forward, MixtureOfExperts)
        ]

    def __call__(self, step: StepInputs, kv: Sequence[LayerKV]) -> Tensor:
        """Write the step's KV, and return the states before the final norm."""
        x = self.embedding(step.tokens)
        if step.media:
            x = torch.where(step.media[0][:, None], step.media[1].to(x.dtype), x)
        if self.position_embeddings is not None:
            x += self.position_embeddings[step.positions].to(x.dtype)
        window_layers = 0
        for block, layer_kv in zip(self.blocks, kv, strict=False):
            queries, windowed = block.write(x, layer_kv, step), block.attention.window is not None
            window_layers += windowed
            if step.depth is not None and window_layers >= step.depth:
                continue  # later layers still write, since the kernels need visible KV to be finite
            if step.wants_output or block is not self.blocks[-1]:
                x = block.finish(x, queries, layer_kv, step.window if windowed else step.full, step.live)
        return x

    def serve_experts(self, live: Tensor) -> None:
        """With no tokens of its own, a rank still runs its experts for the other cache domains."""
        nothing = self.embedding.table[:0].to(self.embedding.dtype)
        for mixture in self.mixtures:
            mixture(nothing, nothing, live)
