# mypy: disable-error-code="untyped-decorator"
"""The inner loop of both attention kernels: an online softmax over tiles of paged KV."""

from typing import NamedTuple

import triton
import triton.language as tl


class Softmax(NamedTuple):
    """Running state, in base-2 logits."""

    peak: tl.tensor  # [rows]
    total: tl.tensor  # [rows], the sum of 2 ** (logit - peak)
    weighted: tl.tensor  # [rows, value width], the values under those weights


class Queries(NamedTuple):
    pointers: tl.tensor  # [rows]
    front: tl.tensor  # [rows, key front]
    back: tl.tensor  # [rows, key back]
    first_keys: tl.tensor  # [rows], the first position that each sees
    last_keys: tl.tensor  # [rows], and the last
    scale: tl.tensor  # from a product to a base-2 logit


class History(NamedTuple):
    """One KV head of one request. Anything outside `first` to `last` may be NaN, or a stale table entry."""

    key_pool: tl.tensor
    value_pool: tl.tensor
    page_stride: tl.tensor
    pages: tl.tensor  # the request's row of the page table
    first: tl.tensor
    last: tl.tensor


@triton.jit
def load_columns(
    rows: tl.tensor, wanted: tl.tensor, start: tl.tensor, width: tl.constexpr, size: tl.constexpr
) -> tl.tensor:
    """Load `width` columns of rows that have `size`, with zeros for the excess and for unwanted rows."""
    columns = start + tl.arange(0, width)[None, :]
    mask = wanted[:, None]
    if size % width != 0:
        mask &= columns < size
    return tl.load(rows[:, None] + columns, mask, other=0.0)


@triton.jit
def _between(positions: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """One comparison in place of two: as unsigned, a position before `first` is far beyond `last`."""
    return (positions - first).to(tl.uint32) <= (last - first).to(tl.uint32)


@triton.jit
def _look_up(history: History, tile: tl.tensor, g: tl.constexpr) -> tl.tensor:
    """The tile's page, or each key's page when pages are smaller than tiles."""
    positions = tile * g.tile
    if g.page_size < g.tile:
        positions += tl.arange(0, g.tile)
    return tl.load(history.pages + positions // g.page_size, positions <= history.last, other=0)


@triton.jit
def _products(queries: Queries, keys: tl.tensor, written: tl.tensor, g: tl.constexpr) -> tl.tensor:
    if g.exact:
        # Without tensor cores a thread holds whole rows of both operands, which fit only in slices.
        products = tl.full([g.rows, g.tile], 0.0, tl.float32)
        every_row = tl.full([g.rows], True, tl.int1)
        for start in range(0, g.key_dim, 32):
            query_slice = load_columns(queries.pointers, every_row, start, 32, g.key_dim)
            key_slice = load_columns(keys, written, start, 32, g.key_dim).to(tl.float32)
            products = tl.dot(query_slice, tl.trans(key_slice), products, input_precision="ieee")
    else:
        front = load_columns(keys, written, 0, g.key_front, min(g.key_dim, g.key_front))
        products = tl.dot(queries.front, tl.trans(front.to(queries.front.dtype)))
        if g.key_back > 0:
            back = load_columns(keys + g.key_front, written, 0, g.key_back, g.key_dim - g.key_front)
            products = tl.dot(queries.back, tl.trans(back.to(queries.back.dtype)), products)
    return products


@triton.jit
def attend_tiles(
    softmax: Softmax,
    queries: Queries,
    history: History,
    start: tl.tensor,
    stop: tl.tensor,
    gap_start: tl.tensor,
    gap: tl.tensor,
    masked: tl.constexpr,
    g: tl.constexpr,
) -> Softmax:
    """Add the tiles from `start` to `stop`, less `gap` of them at `gap_start`.

    The gap lets one masked loop take both edges of a range, whose interior another loop takes unmasked.
    """
    peak, total, weighted = softmax
    tile = tl.where(start == gap_start, start + gap, start)
    page = _look_up(history, tile, g)
    for _ in range(stop - start - gap):
        positions = tile * g.tile + tl.arange(0, g.tile)
        if g.page_size < g.tile:
            in_page = tl.arange(0, g.tile) % g.page_size
        else:
            in_page = tile % (g.page_size // g.tile) * g.tile + tl.arange(0, g.tile)
        page_start = page.to(tl.int64) * history.page_stride
        # Reading the table a tile ahead keeps it out of the load pipeline's critical path.
        tile = tl.where(tile + 1 == gap_start, tile + 1 + gap, tile + 1)
        page = _look_up(history, tile, g)

        written = tl.full([g.tile], True, tl.int1)
        if masked:  # loads as well as scores, since zero times NaN is NaN
            written = _between(positions, history.first, history.last)
        products = _products(queries, history.key_pool + page_start + in_page * g.key_dim, written, g)
        if masked:
            visible = _between(positions[None, :], queries.first_keys[:, None], queries.last_keys[:, None])
            products = tl.where(visible, products, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(products, 1) * queries.scale)
        weights = tl.exp2(products * queries.scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        value_rows = history.value_pool + page_start + in_page * g.value_dim
        values = load_columns(value_rows, written, 0, g.value_width, g.value_dim).to(queries.front.dtype)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
    return Softmax(peak, total, weighted)
