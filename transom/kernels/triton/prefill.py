# mypy: disable-error-code="untyped-decorator"
"""Attention for requests with any number of queries: each program finds its block of a ragged batch."""

import triton
import triton.language as tl

from transom.kernels.triton.block import (
    Batch,
    Layer,
    Lookahead,
    Partials,
    Run,
    Work,
    attend_block,
    zero_spare_tokens,
)


@triton.jit
def _find_block(
    query_starts: tl.tensor, requests: tl.tensor, block: tl.tensor, g: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The block's request, and its first row there.

    Request i starts at block `rows before it // rows + i`, which leaves room for each one's partial block.
    """
    origin = tl.load(query_starts)
    low, high, low_start = 0, requests, 0
    while high - low > 1:
        middle = (low + high) // 2
        middle_start = (tl.load(query_starts + middle) - origin) * g.group // g.rows + middle
        reached = middle_start <= block
        low = tl.where(reached, middle, low)
        low_start = tl.where(reached, middle_start, low_start)
        high = tl.where(reached, high, middle)
    return low, (block - low_start) * g.rows


# Whatever changes from step to step is unspecialised, so that no step can cause a compilation.
@triton.jit(
    do_not_specialize=["table_stride", "has_lookahead", "first_request", "stop_request", "tokens"],
    do_not_specialize_on_alignment=[
        "query_starts",
        "lengths",
        "first_positions",
        "table_rows",
        "page_table",
        "lookahead",
    ],
)
def prefill_kernel(
    layer: Layer,
    sinks: tl.tensor,
    partials: Partials,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    first_positions: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    lookahead: tl.tensor,
    has_lookahead: tl.tensor,
    first_request: tl.tensor,
    stop_request: tl.tensor,
    tokens: tl.tensor,
    g: tl.constexpr,
) -> None:
    """The grid is (blocks * KV heads, most splits), with blocks an upper bound."""
    owned_tokens = tl.load(query_starts + stop_request)
    # Later blocks see more keys; starting them first shortens the tail of the launch.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    block = index // g.kv_heads
    request, first_row = _find_block(query_starts + first_request, stop_request - first_request, block, g)
    request += first_request

    split, splits, most_splits = 0, 1, 1
    if g.long_range:
        split, most_splits = tl.program_id(1), tl.num_programs(1)
        keys = tl.minimum(tl.load(lengths + request), g.window)
        splits = tl.minimum(tl.maximum(keys // g.min_split_keys, 1), most_splits)
    run = Run(tl.where(most_splits > 1, block, -1), g.rows)
    work = Work(request, index % g.kv_heads, first_row, split, splits, run, block * most_splits, 0)
    batch = Batch(query_starts, lengths, first_positions, table_rows, page_table, table_stride)
    attend_block(
        layer, sinks, partials, batch, Lookahead(lookahead, has_lookahead), work, g.unmask_interior, g
    )
    zero_spare_tokens(layer.out, owned_tokens, tokens, g)
