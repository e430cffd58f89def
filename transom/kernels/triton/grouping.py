# mypy: disable-error-code="untyped-decorator"
"""Finds, once in a step, the decode requests whose page tables start alike, and plans their joint reads.

Four launches run in the order of this file, each on what the last left in the plan. Where nothing is shared,
the first reads two entries of each table, and the programs of the others leave at once.
"""

import triton
import triton.language as tl

from transom.kernels.triton import plan as at
from transom.kernels.triton.block import Batch
from transom.kernels.triton.plan import MAX_BLOCKS, MAX_REQUESTS

# Blocks are split only to fill the card, so a short split's partial results compete with nothing.
MIN_SPLIT_KEYS = tl.constexpr(128)
_BATCH_TENSORS = ["query_starts", "lengths", "first_positions", "table_rows", "page_table"]


@triton.jit
def _queries(query_starts: tl.tensor, request: tl.tensor, present: tl.tensor) -> tl.tensor:
    starts = tl.load(query_starts + request, present, other=0)
    return tl.load(query_starts + request + 1, present, other=0) - starts


@triton.jit
def _shareable(
    batch: Batch, request: tl.tensor, requests: tl.tensor, page_size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A request's table, and how many of its pages every query sees whole. Later entries may be stale."""
    present = request < requests
    queries = _queries(batch.query_starts, request, present)
    past = tl.load(batch.lengths + request, present, other=0) - queries
    sees_start = tl.load(batch.first_positions + request, present, other=0) == 0
    row = tl.load(batch.table_rows + request, present, other=0).to(tl.int64)
    pages = tl.where((queries > 0) & sees_start, past // page_size, 0)
    return batch.page_table + row * batch.table_stride, pages


@triton.jit
def _agree(tables: tl.tensor, own_table: tl.tensor, entries: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    entries += tl.full([MAX_REQUESTS], 0, tl.int32)
    return wanted & (
        tl.load(tables + entries, wanted, other=0) == tl.load(own_table + entries, wanted, other=0)
    )


@triton.jit(
    do_not_specialize=[
        "table_stride",
        "requests",
        "least_pages",
        "least_requests",
        "page_size",
        "block_tokens",
    ],
    do_not_specialize_on_alignment=_BATCH_TENSORS,
)
def match_kernel(
    plan: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    first_positions: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    requests: tl.tensor,
    least_pages: tl.tensor,
    least_requests: tl.tensor,
    page_size: tl.tensor,
    block_tokens: tl.tensor,
) -> None:
    """Each request chooses the depth that saves it the most: a long prefix with few, or a short with many."""
    batch = Batch(query_starts, lengths, first_positions, table_rows, page_table, table_stride)
    request, each = tl.program_id(0), tl.arange(0, MAX_REQUESTS)
    own_table, own_pages = _shareable(batch, request, requests, page_size)
    tables, pages = _shareable(batch, each, requests, page_size)
    pages = tl.minimum(pages, own_pages)
    long_enough = pages >= least_pages
    alike = _agree(tables, own_table, 0, long_enough) & _agree(
        tables, own_table, least_pages - 1, long_enough
    )
    if tl.sum(alike.to(tl.int32)) >= least_requests:
        # Tables that part hardly ever meet again, so a bisection finds where. `leader_kernel` makes sure.
        common, most = tl.where(alike, least_pages, 0), tl.where(alike, pages, 0)
        while tl.max(most - common) > 0:
            middle, is_open = (common + most + 1) // 2, common < most
            same = _agree(tables, own_table, middle - 1, is_open)
            common, most = tl.where(same, middle, common), tl.where(is_open & ~same, middle - 1, most)

        queries = _queries(query_starts, each, each < requests)
        depth, best_depth, best_saved = own_pages, 0, 0
        while depth * page_size > best_saved:
            inside = common >= depth
            count = tl.sum(inside.to(tl.int32))
            passes = tl.cdiv(tl.sum(tl.where(inside, queries, 0)), block_tokens)
            saved = (depth.to(tl.int64) * page_size * (count - passes) // count).to(tl.int32)
            # A full block takes about as long to multiply as to load, so only halving the passes is a gain.
            better = (count >= least_requests) & (2 * passes <= count) & (saved >= best_saved)
            best_depth, best_saved = tl.where(better, depth, best_depth), tl.where(better, saved, best_saved)
            depth = tl.max(tl.where(inside, 0, common))
        tl.store(plan + at.DEPTH + request, best_depth)
        tl.store(plan + at.SAVED + request, best_saved)


@triton.jit(
    do_not_specialize=["table_stride", "requests", "page_size"], do_not_specialize_on_alignment=_BATCH_TENSORS
)
def leader_kernel(
    plan: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    first_positions: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    requests: tl.tensor,
    page_size: tl.tensor,
) -> None:
    """Of those that share its depth, each request follows the first that saves the most."""
    batch = Batch(query_starts, lengths, first_positions, table_rows, page_table, table_stride)
    request, each = tl.program_id(0), tl.arange(0, MAX_REQUESTS)
    depth = tl.load(plan + at.DEPTH + request)
    if depth > 0:
        own_table, _ = _shareable(batch, request, requests, page_size)
        tables, pages = _shareable(batch, each, requests, page_size)
        inside = _agree(tables, own_table, depth - 1, _agree(tables, own_table, 0, pages >= depth))
        saved = tl.where(inside, tl.load(plan + at.SAVED + each), -1)
        leader = tl.min(tl.where(saved == tl.max(saved), each, MAX_REQUESTS))
        table, common = _shareable(batch, leader, requests, page_size)[0], depth
        for start in range(0, depth, MAX_REQUESTS):
            same = _agree(table, own_table, start + each, start + each < depth)
            common = tl.minimum(common, tl.min(tl.where(same, depth, start + each)))
        tl.store(plan + at.LEADER + request, leader)
        tl.store(plan + at.COMMON + request, common * page_size)


@triton.jit(
    do_not_specialize=["requests", "least_saved", "block_tokens"],
    do_not_specialize_on_alignment=["query_starts", "table_rows"],
)
def line_kernel(
    plan: tl.tensor,
    query_starts: tl.tensor,
    table_rows: tl.tensor,
    requests: tl.tensor,
    least_saved: tl.tensor,
    block_tokens: tl.tensor,
    most_queries: tl.constexpr,
) -> None:
    """Each request puts its tokens in the line. Short sharers come last, so their blocks end early."""
    request, each = tl.program_id(0), tl.arange(0, MAX_REQUESTS)
    keys, leader = tl.load(plan + at.COMMON + request), tl.load(plan + at.LEADER + request)
    if keys > 0:
        all_keys, leaders = tl.load(plan + at.COMMON + each), tl.load(plan + at.LEADER + each)
        # Only where tables part and meet again can a leader fail to lead itself.
        led = (tl.load(plan + at.LEADER + leaders) == leaders) & (tl.load(plan + at.COMMON + leaders) > 0)
        shares = led & (all_keys > 0)
        queries = _queries(query_starts, each, shares & (each < requests))
        ahead = (all_keys > keys) | ((all_keys == keys) & (each < request))
        group_start = tl.sum(tl.where(leaders < leader, queries, 0))
        group_tokens = tl.sum(tl.where(leaders == leader, queries, 0))
        places = tl.sum(tl.where((leaders == leader) & ahead, queries, 0)) + tl.arange(0, most_queries)
        # This leaves room for each earlier group's partial block.
        first_block = group_start // block_tokens + tl.sum(
            (shares & (leaders == each) & (each < leader)).to(tl.int32)
        )
        fits = first_block + tl.cdiv(group_tokens, block_tokens) <= MAX_BLOCKS
        saved = tl.sum(tl.load(plan + at.SAVED + each, shares, other=0).to(tl.int64))
        if (group_tokens > 0) & fits & (saved >= least_saved):
            tokens = tl.load(query_starts + request) + tl.arange(0, most_queries)
            real = tokens < tl.load(query_starts + request + 1)
            tl.store(plan + at.SKIPPED + request, keys)
            tl.store(plan + at.TOKEN + group_start + places, tokens, real)
            tl.store(plan + at.TOKEN_KEYS + group_start + places, keys, real)
            tl.store(plan + at.TOKEN_TABLE_ROW + group_start + places, tl.load(table_rows + request), real)
            blocks, opens = first_block + places // block_tokens, real & (places % block_tokens == 0)
            tl.store(plan + at.BLOCK_START + blocks, group_start + places, opens)
            tl.store(plan + at.BLOCK_TOKENS + blocks, tl.minimum(group_tokens - places, block_tokens), opens)


@triton.jit(do_not_specialize=["shared_slots"])
def tasks_kernel(plan: tl.tensor, shared_slots: tl.tensor) -> None:
    """Each block takes a share of `shared_slots` by its length, rounded down, and at least one."""
    block, each = tl.program_id(0), tl.arange(0, MAX_BLOCKS)
    start, count = tl.load(plan + at.BLOCK_START + block), tl.load(plan + at.BLOCK_TOKENS + block)
    if count > 0:
        counts = tl.load(plan + at.BLOCK_TOKENS + each)
        keys = tl.load(plan + at.TOKEN_KEYS + tl.load(plan + at.BLOCK_START + each), counts > 0, other=0)
        most_splits = keys // MIN_SPLIT_KEYS
        all_splits = most_splits * shared_slots // tl.maximum(tl.sum(most_splits), shared_slots)
        all_splits = tl.where(counts > 0, tl.maximum(all_splits, 1), 0)
        splits = tl.sum(tl.where(each == block, all_splits, 0))
        first_task = tl.sum(tl.where(each < block, all_splits, 0))
        first_part = tl.sum(tl.where(each < block, all_splits * counts, 0))
        tl.store(plan + at.TASK_COUNT, tl.sum(all_splits))

        tokens = tl.load(plan + at.TOKEN + start + each, each < count, other=0)
        tl.store(plan + at.FIRST_PART + tokens, first_part + each, each < count)
        tl.store(plan + at.PART_STRIDE + tokens, count, each < count)
        tl.store(plan + at.PARTS + tokens, splits, each < count)
        for first in range(0, splits, MAX_BLOCKS):
            split = first + each
            task = plan + at.TASKS + (first_task + split) * at.TASK_FIELDS
            tl.store(task, block, split < splits)
            tl.store(task + 1, split, split < splits)
            tl.store(task + 2, splits, split < splits)
            tl.store(task + 3, first_part + split * count, split < splits)
