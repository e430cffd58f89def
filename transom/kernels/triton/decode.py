# mypy: disable-error-code="untyped-decorator"
"""Attention for requests with a few queries: programs are shared out in proportion to each one's keys."""

import triton
import triton.language as tl

from transom.kernels.triton.block import Batch, Layer, Partials, Work, attend_block, zero_spare_tokens

# Every program plans the whole batch in one vector. Larger batches fill a card without splitting.
MAX_SPLIT_REQUESTS = tl.constexpr(512)


@triton.jit
def _find_split(
    batch: Batch, requests: tl.tensor, slot: tl.tensor, shared_slots: tl.tensor, g: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The slot's request (`requests` or more if it is spare), that request's first slot, and its splits.

    A request gets its share of `shared_slots`, rounded down, and at least one. So all fit in
    `shared_slots + requests`, whatever the lengths.
    """
    each = tl.arange(0, MAX_SPLIT_REQUESTS)
    present = each < requests
    starts = tl.load(batch.query_starts + each, present, other=0)
    stops = tl.load(batch.query_starts + each + 1, present, other=0)
    keys = tl.where(stops > starts, tl.load(batch.lengths + each, present, other=0), 0)
    most_splits = tl.minimum(keys, g.window) // g.min_split_keys
    splits = most_splits * shared_slots // tl.maximum(tl.sum(most_splits), shared_slots)
    splits = tl.maximum(splits, 1)
    earlier = tl.cumsum(splits) <= slot
    request = tl.sum(earlier.to(tl.int32))
    return request, tl.sum(tl.where(earlier, splits, 0)), tl.sum(tl.where(each == request, splits, 0))


# Whatever changes from step to step is unspecialised, so that no step can cause a compilation.
@triton.jit(
    do_not_specialize=["table_stride", "requests", "shared_slots", "tokens"],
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
    requests: tl.tensor,
    shared_slots: tl.tensor,
    tokens: tl.tensor,
    g: tl.constexpr,
) -> None:
    """The grid is ((requests + shared slots) * KV heads, blocks of rows in a request)."""
    owned_tokens = tl.load(query_starts + requests)
    batch = Batch(query_starts, lengths, first_positions, table_rows, page_table, table_stride)
    slot, kv_head = tl.program_id(0) // g.kv_heads, tl.program_id(0) % g.kv_heads
    row_block, row_blocks = tl.program_id(1), tl.num_programs(1)

    request, first_slot, splits, described = slot, slot, 1, -1
    if g.long_range and shared_slots > 0:
        request, first_slot, splits = _find_split(batch, requests, slot, shared_slots, g)
        described = request * row_blocks + row_block
    if request < requests:
        split = slot - first_slot
        first_slot = first_slot * row_blocks + row_block * splits
        work = Work(request, kv_head, row_block * g.rows, split, splits, described, first_slot)
        # Decoding waits on memory, so masks are free, and one loop fills the load pipeline only once.
        attend_block(layer, sinks, partials, batch, None, work, False, g)
    zero_spare_tokens(layer.out, owned_tokens, tokens, g)
