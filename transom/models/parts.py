"""Loads the parts that families have in common, cut down to a rank's share."""

from collections.abc import Callable

import torch
from torch import Tensor

from transom.checkpoint.spec import AttentionShape, ModelSpec
from transom.kernels.operands import SCALE_BLOCK
from transom.kernels.reference import Linear
from transom.models.layers import MLP, Embedding, Head
from transom.models.weights import Weights


def split_qkv(weights: Weights, name: str, hidden: int, shape: AttentionShape) -> Linear:
    own = weights.mesh.tensor.heads(shape)
    parts = [
        ("q", shape.query_heads, own.queries, shape.key_dim),
        ("k", shape.kv_heads, own.kv, shape.key_dim),
        ("v", shape.kv_heads, own.kv, shape.value_dim),
    ]
    return weights.linear(
        [
            weights.matrix(f"{name}.{part}_proj", heads * dim, hidden).cut(span, dim)
            for part, heads, span, dim in parts
        ]
    )


def attention_output(weights: Weights, name: str, hidden: int, shape: AttentionShape) -> Linear:
    heads, dim = weights.mesh.tensor.heads(shape).queries, shape.value_dim
    rows = weights.matrix(name, hidden, shape.query_heads * dim, usually_fp8=False)
    return weights.summed_linear(rows, range(heads.start * dim, heads.stop * dim))


def gated_mlp(
    weights: Weights, name: str, hidden: int, width: int, gate: Callable[[Tensor], Tensor] | None = None
) -> MLP:
    ups = [weights.matrix(f"{name}.{part}_proj", width, hidden) for part in ("gate", "up")]
    down = weights.matrix(f"{name}.down_proj", hidden, width)
    inner = weights.mesh.tensor.share(width, SCALE_BLOCK if down.scales else 1)
    output = weights.summed_linear(down, inner)
    return MLP(weights.linear([up.cut(inner) for up in ups]), gate or weights.kernels.silu_gate, output)


def embedding_and_head(
    spec: ModelSpec, weights: Weights, name: str, *, tied: bool, head: str = "lm_head", scale: float = 1.0
) -> tuple[Embedding, Head]:
    """`tied` is the family's default for configs that do not say."""
    tied, has = spec.config.get("tie_word_embeddings", tied), weights.checkpoint.has
    group, vocab, hidden = weights.mesh.tensor, spec.vocab_size, spec.hidden_size
    run = -(-vocab // group.size)
    own = range(vocab)[group.rank * run : (group.rank + 1) * run]
    if tied and not has(f"{name}.weight") and has(f"{head}.weight"):
        name = head  # a writer may keep either name of a shared tensor
    table = weights.tensor(f"{name}.weight", vocab, hidden, share=own)
    if tied and not has(f"{head}.weight"):  # as in transformers, a stored head wins over the flag
        linear = weights.kernels.linear(table, None, weights.dtype)
    else:
        linear = weights.linear([weights.matrix(head, vocab, hidden, usually_fp8=False).cut(own)])
    rounded = torch.tensor(scale).to(weights.dtype).item()  # as it was in training
    return Embedding(table, own.start, group, weights.dtype, rounded), Head(linear, vocab, group)
