# mypy: disable-error-code="untyped-decorator"
"""Attention for requests with a few queries: programs are shared out in proportion to each one's keys."""

import triton
import triton.language as tl

from transom.kernels.triton.block import Batch, Layer, Partials, Run, Work, attend_block, zero_spare_tokens
from transom.kernels.triton.plan import MAX_REQUESTS, skipped_keys


@triton.jit
def _find_split(
    batch: Batch,
    plan: tl.tensor,
    planned: tl.tensor,
    requests: tl.tensor,
    slot: tl.tensor,
    shared_slots: tl.tensor,
    g: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The slot's request (`requests` or more if it is spare), and its first slot, blocks of rows and splits.

    A block gets its share of `shared_slots`, rounded down, and at least one. So all fit in `shared_slots`
    and a slot for each block, whatever the lengths. Only rows that are there make blocks.
    """
    each = tl.arange(0, MAX_REQUESTS)
    present = each < requests
    starts = tl.load(batch.query_starts + each, present, other=0)
    stops = tl.load(batch.query_starts + each + 1, present, other=0)
    keys = tl.where(stops > starts, tl.load(batch.lengths + each, present, other=0), 0)
    keys -= skipped_keys(plan, planned, each)
    blocks = tl.maximum(tl.cdiv((stops - starts) * g.group, g.rows), 1)
    most_splits = tl.minimum(keys, g.window) // g.min_split_keys
    splits = most_splits * shared_slots // tl.maximum(tl.sum(most_splits * blocks), shared_slots)
    splits = tl.maximum(splits, 1)
    earlier = tl.cumsum(blocks * splits) <= slot
    request = tl.sum(earlier.to(tl.int32))
    first_slot, own = tl.sum(tl.where(earlier, blocks * splits, 0)), each == request
    return request, first_slot, tl.sum(tl.where(own, blocks, 0)), tl.sum(tl.where(own, splits, 0))


# Whatever changes from step to step is unspecialised, so that no step can cause a compilation.
@triton.jit(
    do_not_specialize=["table_stride", "planned", "requests", "row_blocks", "shared_slots", "tokens"],
    do_not_specialize_on_alignment=["query_starts", "lengths", "first_positions", "table_rows", "page_table"],
)
def decode_kernel(
    layer: Layer,
    sinks: tl.tensor,
    partials: Partials,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    first_positions: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    plan: tl.tensor,
    planned: tl.tensor,
    requests: tl.tensor,
    row_blocks: tl.tensor,
    shared_slots: tl.tensor,
    tokens: tl.tensor,
    g: tl.constexpr,
) -> None:
    """The grid is (slots * KV heads). With no shared slots, each request has `row_blocks` of its own."""
    owned_tokens = tl.load(query_starts + requests)
    batch = Batch(query_starts, lengths, first_positions, table_rows, page_table, table_stride)
    slot, kv_head = tl.program_id(0) // g.kv_heads, tl.program_id(0) % g.kv_heads

    request, first_slot, splits = slot // row_blocks, slot - slot % row_blocks, 1
    if g.long_range and shared_slots > 0:
        request = requests
        # The grid allows for every draft. What this step's tokens cannot need leaves without a search.
        if slot < shared_slots + requests + owned_tokens * g.group // g.rows:
            request, first_slot, row_blocks, splits = _find_split(
                batch, plan, planned, requests, slot, shared_slots, g
            )
    if request < requests:
        # Neighbouring programs read the same keys, so the L2 cache serves all but the first.
        row_block, split = (slot - first_slot) % row_blocks, (slot - first_slot) // row_blocks
        describes = ((shared_slots > 0) | (request < planned)) & (row_block == 0)
        run = Run(tl.where(describes, request, -1), row_blocks * g.rows)
        first_slot += row_block * splits
        skipped = skipped_keys(plan, planned, request) if g.long_range else 0
        work = Work(request, kv_head, row_block * g.rows, split, splits, run, first_slot, skipped)
        # Decoding waits on memory, so masks are free, and one loop fills the load pipeline only once.
        attend_block(layer, sinks, partials, batch, None, work, False, g)
    zero_spare_tokens(layer.out, owned_tokens, tokens, g)
