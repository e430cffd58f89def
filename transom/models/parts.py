"""What a family builds its model from, cut down to a rank's share. Tensors have transformers' usual names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.checkpoint.spec import AttentionShape, Config, KVSlot, ModelSpec
from transom.errors import SetupError
from transom.kernels.operands import HeadNorms
from transom.kernels.reference import Linear
from transom.models.layer_inputs import LayerInputs, Mixer
from transom.models.layers import (
    MLP,
    Attention,
    Block,
    Decoder,
    DraftLayer,
    ExpertsBeside,
    FeedForward,
    NormedOutput,
    RepeatedKeys,
)
from transom.models.mixture_parts import MixtureParts
from transom.models.moe import MixtureOfExperts
from transom.models.pieces import Embedding, Head, Norm
from transom.models.rope import Rope
from transom.models.weights import Rows, Weights

# The text model's stem and its head's name, in the layouts that transformers writes for a model with towers.
_NESTED_LAYOUTS = [("language_model.model", "language_model.lm_head"), ("model.language_model", "lm_head")]


@dataclass(frozen=True)
class Parts:
    spec: ModelSpec
    weights: Weights
    eps: float
    norm_offset: float = 0.0  # added to the stored weights of norms

    def text_model_names(self) -> tuple[str, str]:
        """Its stem and its head's name, wherever a checkpoint with towers keeps them."""
        has, nested = self.weights.checkpoint.has, "text_config" in self.spec.config
        for stem, head in _NESTED_LAYOUTS:
            if has(f"{stem}.norm.weight", usually=nested and head == "lm_head"):
                return stem, head
        return "model", "lm_head"

    def layers(self, stem: str) -> list[tuple[str, KVSlot]]:
        slots = self.spec.kv_slots[: len(self.spec.windowed_layers)]
        return [(f"{stem}.{layer}", slot) for layer, slot in enumerate(slots)]

    def rope(self, parameters: Config, shape: AttentionShape) -> Rope:
        return Rope(parameters, shape.key_dim, self.weights.device)

    def norm(self, name: str, size: int = 0) -> Norm:
        return self.norm_by(self._gains(name, size or self.spec.hidden_size))

    def norm_by(self, gains: Tensor) -> Norm:
        return partial(self.weights.kernels.rms_norm, weight=gains, eps=self.eps)

    def head_norms(self, name: str, slot: KVSlot, *, of_values: bool = False) -> HeadNorms:
        size = self.spec.shape(slot.windowed).key_dim
        queries = self._gains(f"{name}.q_norm", size)
        keys = self._gains(f"{name}.k_norm", size) if slot.is_own else queries
        return HeadNorms(queries, keys, self.eps, of_values)

    def weightless_head_norms(self, slot: KVSlot) -> HeadNorms:
        ones = torch.ones(self.spec.shape(slot.windowed).key_dim, device=self.weights.device)
        return HeadNorms(ones, ones, self.eps)

    def _gains(self, name: str, size: int) -> Tensor:
        return self.weights.tensor(f"{name}.weight", size).float() + self.norm_offset

    def attention(
        self,
        name: str,
        slot: KVSlot,
        *,
        rope: Rope | None = None,
        scale: float | None = None,
        norms: HeadNorms | None = None,
        sinks: str | None = None,
        keys_are_values: bool = False,
        qkv: Sequence[Rows] | None = None,
        out: str = "o_proj",
        plain_out: bool = False,
    ) -> Attention:
        """`qkv` stands in for separate projections. With `plain_out`, `out` is published unquantised."""
        weights, shape, hidden = self.weights, self.spec.shape(slot.windowed), self.spec.hidden_size
        own, dim = weights.mesh.tensor.heads(shape), shape.value_dim
        projections = "q" if not slot.is_own else "qk" if keys_are_values else "qkv"
        linear = weights.linear(qkv or [self._projection(name, part, shape) for part in projections])
        rows = weights.matrix(f"{name}.{out}", hidden, shape.query_heads * dim, usually_plain=plain_out)
        return Attention(
            weights.kernels,
            qkv=RepeatedKeys(linear, len(own.kv) * dim) if projections == "qk" else linear,
            out=weights.summed_linear(rows, range(own.queries.start * dim, own.queries.stop * dim)),
            scale=shape.key_dim**-0.5 if scale is None else scale,
            window=shape.window,
            rope=rope,
            norms=norms,
            sinks=weights.tensor(f"{name}.{sinks}", shape.query_heads, share=own.queries).float()
            if sinks
            else None,
            writes=slot.is_own,
        )

    def attention_gate(self, name: str, slot: KVSlot) -> Linear:
        return self.weights.linear([self._projection(name, "gate", self.spec.shape(slot.windowed))])

    def _projection(self, name: str, part: str, shape: AttentionShape) -> Rows:
        own = self.weights.mesh.tensor.heads(shape)
        heads, span = (shape.query_heads, own.queries) if part in ("q", "gate") else (shape.kv_heads, own.kv)
        dim = shape.value_dim if part in ("v", "gate") else shape.key_dim
        return self.weights.matrix(f"{name}.{part}_proj", heads * dim, self.spec.hidden_size).cut(span, dim)

    def gated_mlp(self, name: str, width: int, *, gelu: bool = False) -> MLP:
        weights, hidden = self.weights, self.spec.hidden_size
        ups = [weights.matrix(f"{name}.{part}_proj", width, hidden) for part in ("gate", "up")]
        down = weights.matrix(f"{name}.down_proj", hidden, width)
        inner = weights.mesh.tensor.share(width, down.input_unit)
        output = weights.summed_linear(down, inner)
        return MLP(weights.gated_linear([up.cut(inner) for up in ups], gelu=gelu), output)

    def gelu_mlp(self, up: str, down: str, width: int) -> MLP:
        weights, hidden = self.weights, self.spec.hidden_size
        rows = weights.matrix(down, hidden, width)
        inner = weights.mesh.tensor.share(width, rows.input_unit)
        first = weights.linear([weights.matrix(up, width, hidden).cut(inner)])
        return MLP(lambda x: F.gelu(first(x), approximate="tanh"), weights.summed_linear(rows, inner))

    def mixture(self, experts: int) -> MixtureParts:
        return MixtureParts(self.weights, self.spec.hidden_size, experts)

    def beside(self, name: str, mixture: MixtureOfExperts) -> ExpertsBeside:
        return ExpertsBeside(mixture, *(self.norm(f"{name}.post_feedforward_layernorm_{i}") for i in (1, 2)))

    def block(
        self, name: str, attention: Attention, feed_forward: FeedForward, *, norms: Sequence[Norm] = ()
    ) -> Block:
        """A norm comes before each half."""
        first, second = norms or (self.norm(f"{name}.{at}_layernorm") for at in ("input", "post_attention"))
        return Block(first, attention, second, feed_forward)

    def sandwich(
        self, name: str, attention: Attention, feed_forward: FeedForward, output_eps: float | None = None
    ) -> Block:
        """A norm comes before and after each half."""
        after = self if output_eps is None else replace(self, eps=output_eps)
        return Block(
            self.norm(f"{name}.input_layernorm"),
            replace(
                attention, out=NormedOutput(attention.out, after.norm(f"{name}.post_attention_layernorm"))
            ),
            self.norm(f"{name}.pre_feedforward_layernorm"),
            feed_forward,
            output_norm=after.norm(f"{name}.post_feedforward_layernorm"),
        )

    def draft_layer(self, name: str, block: Block) -> DraftLayer:
        hidden = self.spec.hidden_size
        projection = self.weights.matrix(f"{name}.eh_proj", hidden, 2 * hidden, usually_plain=True)
        embedded, state, final = (
            self.norm(f"{name}.{part}") for part in ("enorm", "hnorm", "final_layernorm")
        )
        return DraftLayer(embedded, state, self.weights.linear([projection]), block, final)

    def layer_inputs(self, stem: str, width: int) -> LayerInputs:
        weights, config, hidden = self.weights, self.spec.config, self.spec.hidden_size
        names = [name for name, _ in self.layers(f"{stem}.layers")]
        vocab, all_widths = config["vocab_size_per_layer_input"], len(names) * width

        def linear(module: str, outputs: int, inputs: int) -> Linear:
            return weights.linear([weights.matrix(module, outputs, inputs)])

        return LayerInputs(
            self._embedding(f"{stem}.embed_tokens_per_layer", vocab, all_widths, width**0.5),
            linear(f"{stem}.per_layer_model_projection", all_widths, hidden),
            self.norm(f"{stem}.per_layer_projection_norm", width),
            media_token=config.get("pad_token_id") or 0,
            mixers=[
                Mixer(
                    linear(f"{name}.per_layer_input_gate", width, hidden),
                    weights.kernels.gelu_gate,
                    linear(f"{name}.per_layer_projection", hidden, width),
                    self.norm(f"{name}.post_per_layer_input_norm"),
                )
                for name in names
            ],
        )

    def decoder(
        self,
        stem: str,
        blocks: Sequence[Block],
        *,
        head: str = "lm_head",
        table: str = "embed_tokens",
        scale: float = 1.0,
        norm: Norm | None = None,
    ) -> Decoder:
        """`scale` multiplies the embeddings."""
        weights, vocab, hidden = self.weights, self.spec.vocab_size, self.spec.hidden_size
        tied, has = self.spec.is_tied, weights.checkpoint.has
        name = f"{stem}.{table}"
        if tied and not has(f"{name}.weight") and has(f"{head}.weight"):
            name = head  # a writer may keep either name of a shared tensor
        embedding = self._embedding(name, vocab, hidden, scale)
        # As in transformers, a stored head wins over the flag. Quantisers often store a copy of the table.
        if tied and (not has(f"{head}.weight") or weights.is_copy(f"{head}.weight", f"{name}.weight")):
            linear = weights.kernels.linear(embedding.table, None, weights.dtype)
        else:
            own = range(embedding.first, embedding.first + len(embedding.table))
            linear = weights.linear([weights.matrix(head, vocab, hidden, usually_plain=True).cut(own)])
        return Decoder(
            embedding, blocks, norm or self.norm(f"{stem}.norm"), Head(linear, vocab, embedding.group)
        )

    def _embedding(self, name: str, vocab: int, width: int, scale: float) -> Embedding:
        weights, group = self.weights, self.weights.mesh.tensor
        if weights.matrix(name, vocab, width, usually_plain=True).storage:
            raise SetupError(f"{name} is quantised, and embeddings must be unquantised")
        run = -(-vocab // group.size)
        own = range(vocab)[group.rank * run : (group.rank + 1) * run]
        rounded = torch.tensor(scale).to(weights.dtype).item()  # as it was in training
        table = weights.tensor(f"{name}.weight", vocab, width, share=own)
        return Embedding(table, own.start, group, weights.dtype, rounded)
