"""The parts of a pre-norm decoder. A family's file only fills them with weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from transom.kernels.paged import LayerKV, PagedBatch
from transom.kernels.reference import Kernels, Linear
from transom.models.rope import Rope
from transom.models.weights import Norm, Weights
from transom.spec import AttentionShape, ModelSpec


@dataclass(frozen=True, slots=True)
class StepInputs:
    tokens: Tensor
    positions: Tensor
    full: PagedBatch
    window: PagedBatch
    sampled_rows: Tensor  # the tokens whose logits are wanted
    depth: int | None = None  # only this many window layers need the right KV, and nothing else is wanted
    rotations: dict[Rope, Tensor] = field(default_factory=dict)

    def rotation(self, rope: Rope) -> Tensor:
        if rope not in self.rotations:
            self.rotations[rope] = rope.rotation(self.positions)
        return self.rotations[rope]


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

    def read(self, queries: Tensor, kv: LayerKV, step: StepInputs) -> Tensor:
        batch = step.window if self.window else step.full
        mixed = self.kernels.attention(queries, kv, batch, self.scale, self.window, self.sinks).flatten(1)
        return mixed if self.value_scale == 1.0 else mixed.mul_(self.value_scale)


class FeedForward(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class MLP:
    up: Linear
    activation: Callable[[Tensor], Tensor]
    down: Linear

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down(self.activation(self.up(x)), residual)


def gated_mlp(weights: Weights, name: str, hidden: int, width: int) -> MLP:
    gate_and_up = weights.linear(hidden, {f"{name}.gate_proj": width, f"{name}.up_proj": width})
    return MLP(gate_and_up, weights.kernels.silu_gate, weights.linear(width, {f"{name}.down_proj": hidden}))


def qkv_projection(weights: Weights, name: str, hidden: int, shape: AttentionShape) -> Linear:
    sizes = {
        f"{name}.q_proj": shape.query_heads * shape.key_dim,
        f"{name}.k_proj": shape.kv_heads * shape.key_dim,
        f"{name}.v_proj": shape.kv_heads * shape.value_dim,
    }
    return weights.linear(hidden, sizes)


@dataclass(frozen=True, slots=True)
class Block:
    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward


@dataclass(frozen=True, slots=True)
class Decoder:
    dtype: torch.dtype
    embeddings: Tensor
    blocks: Sequence[Block]
    norm: Norm
    head: Linear
    position_embeddings: Tensor | None = None

    def __call__(self, step: StepInputs, kv: Iterable[LayerKV]) -> Tensor | None:
        """Write the step's KV, and return float32 logits if any are wanted. `kv` is read just in time."""
        x = self.embeddings[step.tokens].to(self.dtype)
        if self.position_embeddings is not None:
            x += self.position_embeddings[step.positions].to(self.dtype)
        window_layers = 0
        for block, layer_kv in zip(self.blocks, kv, strict=True):
            queries = block.attention.write(block.attention_norm(x), layer_kv, step)
            window_layers += block.attention.window is not None
            if step.depth is not None and window_layers >= step.depth and block is not self.blocks[-1]:
                continue  # later layers still write, since the kernels need visible KV to be finite
            if block is self.blocks[-1] and not len(step.sampled_rows):
                return None  # nothing would read the rest of the last layer
            x = block.attention.out(block.attention.read(queries, layer_kv, step), x)
            x = block.feed_forward(block.feed_forward_norm(x), x)
        return self.head(self.norm(x[step.sampled_rows])).float()


def embeddings_and_head(spec: ModelSpec, weights: Weights, name: str, *, tied: bool) -> tuple[Tensor, Linear]:
    """`tied` is the family's default for configs that do not say."""
    tied = spec.config.get("tie_word_embeddings", tied)
    if tied and f"{name}.weight" not in weights and "lm_head.weight" in weights:
        name = "lm_head"  # a writer may keep either name of a shared tensor
    embeddings = weights.tensor(f"{name}.weight", spec.vocab_size, spec.hidden_size)
    if tied and "lm_head.weight" not in weights:  # as in transformers, a stored head wins over the flag
        return embeddings, weights.pack(embeddings)
    return embeddings, weights.linear(spec.hidden_size, {"lm_head": spec.vocab_size})
