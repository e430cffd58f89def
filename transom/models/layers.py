"""The layers of a pre-norm decoder. A family's file only chooses among them, through `Parts`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from transom.kernels.operands import HeadNorms
from transom.kernels.paged import LayerKV, PagedBatch
from transom.kernels.reference import Kernels, Linear
from transom.models.layer_inputs import LayerInputs
from transom.models.moe import MixtureOfExperts
from transom.models.pieces import Embedding, Head, Norm
from transom.models.rope import Rope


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
class NormedOutput:
    linear: Linear
    norm: Norm

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.norm(self.linear(x), residual=residual)


@dataclass(frozen=True, slots=True)
class RepeatedKeys:
    """Keys and values come from one projection. Norms and the rotation then make them differ."""

    queries_and_keys: Linear
    key_width: int

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = self.queries_and_keys(x, residual)
        return torch.cat([out, out[:, -self.key_width :]], dim=1)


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
    norms: HeadNorms | None = None
    writes: bool = True  # otherwise it reads the KV of an earlier layer, and `qkv` gives only queries

    def write(self, x: Tensor, kv: LayerKV, step: StepInputs) -> Tensor:
        """Store the tokens' KV and return their queries."""
        rotation = step.rotation(self.rope) if self.rope else None
        target = kv if self.writes else LayerKV(kv.keys[:, :0], kv.values[:, :0])
        batch = step.window if self.window else step.full
        return self.kernels.rope_and_write(self.qkv(x), rotation, target, batch, self.norms)

    def read(
        self, queries: Tensor, kv: LayerKV, batch: PagedBatch, residual: Tensor, gate: Tensor | None
    ) -> Tensor:
        mixed = self.kernels.attention(queries, kv, batch, self.scale, self.window, self.sinks).flatten(1)
        if gate is not None:
            mixed.mul_(gate.sigmoid_())
        return self.out(mixed if self.value_scale == 1.0 else mixed.mul_(self.value_scale), residual)


class FeedForward(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None, live: Tensor | None, /) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class MLP:
    up: Callable[[Tensor], Tensor]  # with its activation
    down: Linear

    def __call__(self, x: Tensor, residual: Tensor | None, live: Tensor | None) -> Tensor:
        return self.down(self.up(x), residual)


@dataclass(frozen=True, slots=True)
class ExpertsBeside:
    """Experts that run beside a block's MLP. Each output has its own norm before the two are added."""

    mixture: MixtureOfExperts
    mlp_norm: Norm
    own_norm: Norm

    def __call__(self, state: Tensor, from_mlp: Tensor, live: Tensor | None) -> Tensor:
        return self.own_norm(self.mixture(state, None, live), residual=self.mlp_norm(from_mlp))


@dataclass(frozen=True, slots=True)
class Block:
    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward
    output_norm: Norm | None = None  # of the feed-forward half, before it is added to the state
    beside: ExpertsBeside | None = None  # only with an `output_norm`
    output_scale: Tensor | None = None
    attention_gate: Linear | None = None  # its sigmoid multiplies what attention mixes

    def write(self, x: Tensor, kv: LayerKV, step: StepInputs) -> Tensor:
        return self.attention.write(self.attention_norm(x), kv, step)

    def finish(
        self, x: Tensor, queries: Tensor, kv: LayerKV, batch: PagedBatch, live: Tensor | None
    ) -> Tensor:
        gate = self.attention_gate(self.attention_norm(x)) if self.attention_gate else None
        x = self.attention.read(queries, kv, batch, x, gate)
        if self.output_norm is None:
            return self.feed_forward(self.feed_forward_norm(x), x, live)
        update = self.feed_forward(self.feed_forward_norm(x), None, live)
        return self.output_norm(self.beside(x, update, live) if self.beside else update, residual=x)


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
    layer_inputs: LayerInputs | None = None
    embedding_norm: Norm | None = None

    @property
    def mixtures(self) -> list[MixtureOfExperts]:
        halves = (block.beside.mixture if block.beside else block.feed_forward for block in self.blocks)
        return [half for half in halves if isinstance(half, MixtureOfExperts)]

    def __call__(self, step: StepInputs, kv: Sequence[LayerKV]) -> Tensor:
        """Write the step's KV, and return the states before the final norm."""
        x = self.embedding(step.tokens)
        if self.embedding_norm:
            x = self.embedding_norm(x)
        if step.media:
            x = torch.where(step.media[0][:, None], step.media[1].to(x.dtype), x)
        if self.position_embeddings is not None:
            x += self.position_embeddings[step.positions].to(x.dtype)
        is_media = step.media[0] if step.media else None
        inputs = self.layer_inputs(step.tokens, x, is_media) if self.layer_inputs else None
        writers, window_layers = sum(block.attention.writes for block in self.blocks), 0
        for layer, (block, layer_kv) in enumerate(zip(self.blocks, kv, strict=False)):
            queries, windowed = block.write(x, layer_kv, step), block.attention.window is not None
            window_layers += windowed
            if layer == writers - 1 and not step.wants_output:
                break
            if step.depth is not None and window_layers >= step.depth:
                continue  # later layers still write, since the kernels need visible KV to be finite
            x = block.finish(x, queries, layer_kv, step.window if windowed else step.full, step.live)
            if self.layer_inputs and inputs is not None:
                x = self.layer_inputs.mixers[layer](x, inputs[:, layer])
            if block.output_scale is not None:
                x.mul_(block.output_scale)
        return x

    def serve_experts(self, live: Tensor) -> None:
        """With no tokens of its own, a rank still runs its experts for the other cache domains."""
        nothing = self.embedding.table[:0].to(self.embedding.dtype)
        for mixture in self.mixtures:
            mixture(nothing, nothing, live)
