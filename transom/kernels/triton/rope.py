# mypy: disable-error-code="untyped-decorator, no-any-return"
"""Norms and rotates heads, and writes keys and values to their slots, in one pass over the projection."""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from transom.kernels.triton.fp8 import to_fp8
from transom.kernels.triton.geometry import padded

HEADS_AT_ONCE, VALUES_AT_ONCE = 8, 2048  # more would spill registers
WARPS = 1


@dataclass(frozen=True, eq=False)  # hashed by identity, because Triton hashes it at every launch
class RopeGeometry:
    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    page_size: int
    pairs: int  # rotated pairs of dimensions
    # Tile extents, which must be powers of two.
    heads: int
    pair_width: int
    rest_width: int
    value_width: int
    query_programs: int
    kv_programs: int


@cache
def configure_rope(qkv_width: int, key_shape: tuple[int, ...], value_dim: int, pairs: int) -> RopeGeometry:
    kv_heads, page_size, key_dim = key_shape
    query_heads = (qkv_width - kv_heads * value_dim) // key_dim - kv_heads
    heads = max(1, min(HEADS_AT_ONCE, VALUES_AT_ONCE // padded(max(key_dim, value_dim))))
    return RopeGeometry(
        query_heads=query_heads,
        kv_heads=kv_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        page_size=page_size,
        pairs=pairs,
        heads=heads,
        pair_width=padded(pairs),
        rest_width=padded(key_dim - 2 * pairs),
        value_width=padded(value_dim),
        query_programs=-(-query_heads // heads),
        kv_programs=-(-kv_heads // heads),
    )


@triton.jit
def _store(target: tl.tensor, content: tl.tensor, mask: tl.tensor) -> None:
    if target.dtype.element_ty.is_fp8():
        content = to_fp8(content)
    tl.store(target, content, mask)


@triton.jit
def _squares(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    return tl.sum(wide * wide, 1, keep_dims=True)


@triton.jit
def _normed(x: tl.tensor, factors: tl.tensor, gains: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return (x.to(tl.float32) * factors * tl.load(gains, wanted, other=0.0)).to(x.dtype)


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    real: tl.tensor,
    rotation: tl.tensor,
    token: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    g: tl.constexpr,
) -> None:
    """`source`, `target` and `real` are [heads, 1]. All loads come before any store, so they overlap."""
    rest = 2 * g.pairs + tl.arange(0, g.rest_width)[None, :]
    pair = tl.arange(0, g.pair_width)[None, :]
    paired = real & (pair < g.pairs)
    unrotated = tl.load(source + rest, real & (rest < g.key_dim), other=0.0)
    low = tl.load(source + pair, paired, other=0.0)
    high = tl.load(source + g.pairs + pair, paired, other=0.0)
    if gains is not None:
        factors = tl.rsqrt((_squares(low) + _squares(high) + _squares(unrotated)) / g.key_dim + eps)
        low = _normed(low, factors, gains + pair, pair < g.pairs)
        high = _normed(high, factors, gains + g.pairs + pair, pair < g.pairs)
        unrotated = _normed(unrotated, factors, gains + rest, rest < g.key_dim)
    if g.pairs > 0:
        cos = tl.load(rotation + token * 2 * g.pairs + pair, pair < g.pairs, other=0.0)
        sin = tl.load(rotation + token * 2 * g.pairs + g.pairs + pair, pair < g.pairs, other=0.0)
        low, high = low.to(tl.float32), high.to(tl.float32)
        _store(target + pair, (low * cos - high * sin).to(unrotated.dtype), paired)
        _store(target + g.pairs + pair, (high * cos + low * sin).to(unrotated.dtype), paired)
    _store(target + rest, unrotated, real & (rest < g.key_dim))


@triton.jit(do_not_specialize_on_alignment=["write_slots"])
def rope_kernel(
    qkv: tl.tensor,
    rotation: tl.tensor,
    write_slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_stride: tl.tensor,
    head_stride: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    eps: tl.tensor,
    norms_values: tl.constexpr,
    g: tl.constexpr,
) -> None:
    """The grid is (tokens, query programs + KV programs)."""
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source = qkv + token * ((g.query_heads + g.kv_heads) * g.key_dim + g.kv_heads * g.value_dim)
    if part < g.query_programs:
        heads = part * g.heads + tl.arange(0, g.heads)[:, None]
        target = queries + (token * g.query_heads + heads) * g.key_dim
        _rotate_heads(
            source + heads * g.key_dim, target, heads < g.query_heads, rotation, token, query_gains, eps, g
        )
    elif g.kv_heads > 0:
        slot = tl.load(write_slots + token)
        if slot >= 0:
            heads = (part - g.query_programs) * g.heads + tl.arange(0, g.heads)[:, None]
            real = heads < g.kv_heads
            page_start = slot // g.page_size * page_stride + heads.to(tl.int64) * head_stride
            in_page = slot % g.page_size
            columns = tl.arange(0, g.value_width)[None, :]
            value_mask = real & (columns < g.value_dim)
            value_source = source + (g.query_heads + g.kv_heads) * g.key_dim + heads * g.value_dim
            new_values = tl.load(value_source + columns, value_mask, other=0.0)
            if norms_values:
                factors = tl.rsqrt(_squares(new_values) / g.value_dim + eps)
                new_values = (new_values.to(tl.float32) * factors).to(new_values.dtype)
            key_source = source + (g.query_heads + heads) * g.key_dim
            key_target = keys + page_start + in_page * g.key_dim
            _rotate_heads(key_source, key_target, real, rotation, token, key_gains, eps, g)
            _store(values + page_start + in_page * g.value_dim + columns, new_values, value_mask)
