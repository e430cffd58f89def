"""Where MiMo's checkpoints keep each head's Q, K and V rows, and their scales.

The rows were quantised in one [Q | K | V] chunk for each KV head of the full layers, in window layers too. A
chunk starts a new block of scales, and a block may span its last K rows and its first V rows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from transom.checkpoint.spec import AttentionShape, ModelSpec
from transom.errors import SetupError
from transom.quantisations.block_fp8 import BLOCK

if TYPE_CHECKING:
    from transom.models.weights import Rows, Weights


def _blocks(size: int) -> int:
    return -(-size // BLOCK)


def mimo_qkv(spec: ModelSpec, weights: Weights, name: str, shape: AttentionShape) -> list[Rows] | None:
    """None if they are stored as other families' are."""
    fused = spec.config.get("attention_projection_layout") == "fused_qkv"
    if weights.checkpoint.has(f"{name}.qkv_proj.weight", usually=fused) or (
        fused and not weights.checkpoint.has(f"{name}.q_proj.weight")
    ):
        return _fused(weights, name, spec.hidden_size, shape, spec.full.kv_heads)
    quirky_rows = shape.kv_heads * _blocks(shape.key_dim)
    if shape.kv_heads == spec.full.kv_heads and quirky_rows != _blocks(shape.kv_heads * shape.key_dim):
        scales = f"{name}.k_proj.weight_scale_inv"
        stored_rows = weights.checkpoint.rows(scales) or quirky_rows
        if weights.checkpoint.has(scales, usually="fp8" in spec.codings) and stored_rows == quirky_rows:
            return _split_after_quantising(weights, name, spec.hidden_size, shape)
    return None


def _fused(weights: Weights, name: str, hidden: int, shape: AttentionShape, chunks: int) -> list[Rows]:
    """V2.5 and Pro store the chunks as they are."""
    if shape.kv_heads % chunks:
        raise SetupError(f"config.json: {shape.kv_heads} window KV heads cannot be fused in {chunks} chunks")
    own = weights.mesh.tensor.heads(shape)
    parts = [
        (own.queries, shape.query_heads // chunks, shape.key_dim),
        (own.kv, shape.kv_heads // chunks, shape.key_dim),
        (own.kv, shape.kv_heads // chunks, shape.value_dim),
    ]
    size = sum(per_chunk * dim for _, per_chunk, dim in parts)
    whole = weights.matrix(f"{name}.qkv_proj", chunks * size, hidden, scale_rows=chunks * _blocks(size))
    runs, offset = [], 0
    for heads, per_chunk, dim in parts:
        for chunk in range(heads.start // per_chunk, (heads.stop - 1) // per_chunk + 1):
            rows = whole.cut(range(chunk, chunk + 1), size)._replace(grid_row=chunk * _blocks(size) * BLOCK)
            first, stop = (
                max(0, heads.start - chunk * per_chunk),
                min(per_chunk, heads.stop - chunk * per_chunk),
            )
            runs.append(rows.cut(range(offset + first * dim, offset + stop * dim)))
        offset += per_chunk * dim
    return runs


def _split_after_quantising(weights: Weights, name: str, hidden: int, shape: AttentionShape) -> list[Rows]:
    """Flash's full layers: the block that a head's K and V rows share is listed with the keys' scales."""
    own, heads = weights.mesh.tensor.heads(shape), shape.kv_heads
    key_dim, value_dim = shape.key_dim, shape.value_dim
    shared = min(value_dim, -key_dim % BLOCK)  # V rows in the keys' last block
    key_blocks, value_blocks = _blocks(key_dim), _blocks(value_dim - shared)
    q = weights.matrix(f"{name}.q_proj", shape.query_heads * key_dim, hidden)
    k = weights.matrix(f"{name}.k_proj", heads * key_dim, hidden, scale_rows=heads * key_blocks)
    v = weights.matrix(f"{name}.v_proj", heads * value_dim, hidden, scale_rows=heads * value_blocks)
    with_keys = v.storage and k.storage and v.storage._replace(scales=k.storage.scales)
    keys, values = [], []
    for head in own.kv:
        one, key_row = range(head, head + 1), head * key_blocks * BLOCK
        keys.append(k.cut(one, key_dim)._replace(grid_row=key_row))
        rows = v.cut(one, value_dim)
        values.append(rows.cut(range(shared))._replace(storage=with_keys, grid_row=key_row + key_dim))
        values.append(rows.cut(range(shared, value_dim))._replace(grid_row=head * value_blocks * BLOCK))
    return [q.cut(own.queries, key_dim), *keys, *values]
