# mypy: disable-error-code="untyped-decorator, no-any-return"
"""One program's share of attention: a block of rows of one request and KV head, over one split of its keys.

Rows pack the query heads that share a KV head: row r is head `r % group` of token `r // group`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from transom.kernels.triton.tiles import History, Queries, Softmax, attend_tiles, load_columns

# Stands in for minus infinity as a peak, so that a row with no visible key yet does not become NaN.
NO_PEAK = tl.constexpr(-1e30)
FLOAT16_MAX = tl.constexpr(65504.0)
LOG2_E = tl.constexpr(1.4426950408889634)


class Layer(NamedTuple):
    queries: tl.tensor
    key_pool: tl.tensor
    value_pool: tl.tensor  # Triton reserves the name `values` in tuples
    out: tl.tensor
    page_stride: tl.tensor
    head_stride: tl.tensor
    scale: tl.tensor


class Partials(NamedTuple):
    """What split blocks leave for the merge kernel. A block's splits take consecutive slots."""

    outputs: tl.tensor  # float32 [slots, kv heads, rows, value width]
    log_totals: tl.tensor  # float32 [slots, kv heads, rows]
    runs: tl.tensor  # int32 [runs, 4]: first row, rows to merge, first slot, splits


class Batch(NamedTuple):
    query_starts: tl.tensor
    lengths: tl.tensor
    first_positions: tl.tensor
    table_rows: tl.tensor
    page_table: tl.tensor
    table_stride: tl.tensor


class Lookahead(NamedTuple):
    counts: tl.tensor  # int32 [tokens]
    present: tl.tensor  # decided at run time, so that a step with an image needs no variant of its own


class Run(NamedTuple):
    """Blocks that are merged together: one of a prompt's, or all of a decoding request's."""

    number: tl.tensor  # where in `Partials.runs` to describe it, or -1 if that is not this block's job
    most_rows: tl.tensor


class Work(NamedTuple):
    request: tl.tensor
    kv_head: tl.tensor
    first_row: tl.tensor  # within the request; a block past its last row does nothing
    split: tl.tensor
    splits: tl.tensor
    run: Run
    first_slot: tl.tensor
    skipped: tl.tensor  # the first keys, which the prefix kernel reads


@triton.jit
def head_indices(rows: tl.tensor, kv_head: tl.tensor, g: tl.constexpr) -> tl.tensor:
    """Where the step's packed rows lie in a tensor of [tokens * query heads, ...]."""
    return ((rows // g.group * g.kv_heads + kv_head) * g.group + rows % g.group).to(tl.int64)


@triton.jit
def _start_softmax(sinks: tl.tensor, rows: tl.tensor, work: Work, g: tl.constexpr) -> Softmax:
    peak = tl.full([g.rows], NO_PEAK, tl.float32)
    total = tl.full([g.rows], 0.0, tl.float32)
    if sinks is not None:
        logits = tl.load(sinks + work.kv_head * g.group + rows % g.group) * LOG2_E
        logits = tl.where(work.split == 0, logits, -float("inf"))  # a sink counts once
        peak = tl.maximum(peak, logits)
        total = tl.exp2(logits - peak)
    return Softmax(peak, total, tl.full([g.rows, g.value_width], 0.0, tl.float32))


@triton.jit
def _first_key(position: tl.tensor, first_position: tl.tensor, g: tl.constexpr) -> tl.tensor:
    return tl.maximum(first_position, position - g.window + 1)


@triton.jit
def _last_key(past: tl.tensor, query: tl.tensor, first_token: tl.tensor, ahead: Lookahead) -> tl.tensor:
    """`query` counts within its request. The result never falls from one query to the next."""
    position = past + query
    if ahead is not None:
        position += tl.load(ahead.counts + first_token + query, ahead.present != 0, other=0)
    return position


@triton.jit
def _to_float16(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x.to(tl.float32), -FLOAT16_MAX, FLOAT16_MAX).to(tl.float16)


@triton.jit
def load_queries(
    layer: Layer, heads: tl.tensor, first_keys: tl.tensor, last_keys: tl.tensor, g: tl.constexpr
) -> Queries:
    pointers = layer.queries + heads * g.key_dim
    every_row = tl.full([g.rows], True, tl.int1)
    front = load_columns(pointers, every_row, 0, g.key_front, min(g.key_dim, g.key_front))
    back = front
    if g.key_back > 0:
        back = load_columns(pointers + g.key_front, every_row, 0, g.key_back, g.key_dim - g.key_front)
    if layer.key_pool.dtype.element_ty.is_fp8() and not g.exact:
        # FP8 widens to float16 in one instruction a pair, and to bfloat16 in several.
        front, back = _to_float16(front), _to_float16(back)
    return Queries(pointers, front, back, first_keys, last_keys, layer.scale * LOG2_E)


@triton.jit
def attend_split(
    softmax: Softmax,
    queries: Queries,
    history: History,
    first_common: tl.tensor,
    last_common: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    unmask_interior: tl.constexpr,
    g: tl.constexpr,
) -> Softmax:
    """Every row sees every key from `first_common` to `last_common`."""
    first_tile = history.first // g.tile
    tiles = history.last // g.tile + 1 - first_tile
    start = first_tile + tiles * split // splits
    stop = first_tile + tiles * (split + 1) // splits
    interior_start, interior = -1, 0
    if unmask_interior:
        interior_start = tl.maximum(start, (first_common + g.tile - 1) // g.tile)
        interior = tl.maximum(tl.minimum(stop, (last_common + 1) // g.tile) - interior_start, 0)
        softmax = attend_tiles(
            softmax, queries, history, interior_start, interior_start + interior, -1, 0, False, g
        )
    return attend_tiles(softmax, queries, history, start, stop, interior_start, interior, True, g)


@triton.jit
def _is_merged(work: Work) -> tl.tensor:
    return (work.splits > 1) | (work.skipped > 0)


@triton.jit
def _finish(softmax: Softmax) -> tuple[tl.tensor, tl.tensor]:
    """The result, and the logarithm of its weight."""
    total = tl.where(softmax.total > 0, softmax.total, 1.0)  # a row may see nothing in its split
    return softmax.weighted * (1 / total)[:, None], softmax.peak + tl.log2(total)


@triton.jit
def store_partial(
    softmax: Softmax, partials: Partials, rows: tl.tensor, real: tl.tensor, g: tl.constexpr
) -> None:
    result, log_total = _finish(softmax)
    columns = tl.arange(0, g.value_width)[None, :]
    tl.store(partials.outputs + rows[:, None] * g.value_width + columns, result, real[:, None])
    tl.store(partials.log_totals + rows, log_total, real)


@triton.jit
def _store(
    softmax: Softmax,
    out: tl.tensor,
    partials: Partials,
    step_row: tl.tensor,
    row_count: tl.tensor,
    work: Work,
    g: tl.constexpr,
) -> None:
    rows, columns = tl.arange(0, g.rows), tl.arange(0, g.value_width)[None, :]
    real = rows < row_count
    if g.long_range and _is_merged(work):
        slots = ((work.first_slot + work.split) * g.kv_heads + work.kv_head) * g.rows + rows
        store_partial(softmax, partials, slots, real, g)
    else:
        result, _ = _finish(softmax)
        pointers = out + head_indices(step_row + rows, work.kv_head, g)[:, None] * g.value_dim + columns
        tl.store(pointers, result.to(out.dtype.element_ty), real[:, None] & (columns < g.value_dim))


@triton.jit
def attend_block(
    layer: Layer,
    sinks: tl.tensor,
    partials: Partials,
    batch: Batch,
    ahead: Lookahead,
    work: Work,
    unmask_interior: tl.constexpr,
    g: tl.constexpr,
) -> None:
    first_token = tl.load(batch.query_starts + work.request)
    tokens = tl.load(batch.query_starts + work.request + 1) - first_token
    past = tl.load(batch.lengths + work.request) - tokens
    first_position = tl.maximum(tl.load(batch.first_positions + work.request), work.skipped)
    pages = batch.page_table + tl.load(batch.table_rows + work.request).to(tl.int64) * batch.table_stride
    step_row = first_token * g.group + work.first_row
    row_count = tl.minimum(tokens * g.group - work.first_row, g.rows)

    if g.long_range and (work.run.number >= 0) & (work.kv_head == 0) & (work.split == 0):
        description = partials.runs + 4 * work.run.number
        run_rows = tl.minimum(tokens * g.group - work.first_row, work.run.most_rows)
        tl.store(description, step_row)
        tl.store(description + 1, tl.where(_is_merged(work), run_rows, 0))
        tl.store(description + 2, work.first_slot)
        tl.store(description + 3, work.splits)

    if (row_count > 0) & (work.split < work.splits):
        # Spare rows repeat the last real one, so they need no mask until the store.
        rows = work.first_row + tl.minimum(tl.arange(0, g.rows), row_count - 1)
        heads = head_indices(first_token * g.group + rows, work.kv_head, g)
        first_keys = _first_key(past + rows // g.group, first_position, g)
        queries = load_queries(
            layer, heads, first_keys, _last_key(past, rows // g.group, first_token, ahead), g
        )
        first_query, last_query = work.first_row // g.group, (work.first_row + row_count - 1) // g.group
        first_key = _first_key(past + first_query, first_position, g)
        last_key = _last_key(past, last_query, first_token, ahead)
        first_common = _first_key(past + last_query, first_key, g)
        last_common = _last_key(past, first_query, first_token, ahead)
        head = work.kv_head.to(tl.int64) * layer.head_stride
        history = History(
            layer.key_pool + head, layer.value_pool + head, layer.page_stride, pages, first_key, last_key
        )
        softmax = _start_softmax(sinks, rows, work, g)
        softmax = attend_split(
            softmax, queries, history, first_common, last_common, work.split, work.splits, unmask_interior, g
        )
        _store(softmax, layer.out, partials, step_row, row_count, work, g)


@triton.jit
def zero_spare_tokens(out: tl.tensor, first: tl.tensor, stop: tl.tensor, g: tl.constexpr) -> None:
    """Share out among all programs the tokens that no request owns, as in a batch padded for a graph."""
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    token_size = g.kv_heads * g.group * g.value_dim
    for token in range(first + program, stop, tl.num_programs(0) * tl.num_programs(1)):
        for start in range(0, token_size, 1024):
            offsets = start + tl.arange(0, 1024)
            tl.store(out + tl.cast(token, tl.int64) * token_size + offsets, 0.0, offsets < token_size)
