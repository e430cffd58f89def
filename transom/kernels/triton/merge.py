# mypy: disable-error-code="untyped-decorator"
"""Combines the splits of each block. Those with one split and no shared prefix are already in the output."""

import triton
import triton.language as tl

from transom.kernels.triton import plan as at
from transom.kernels.triton.block import NO_PEAK, Partials, head_indices
from transom.kernels.triton.tuning import MERGE

SPLITS_AT_ONCE = tl.constexpr(MERGE.keys)


@triton.jit(do_not_specialize=["first_shared_row", "planned"])
def merge_kernel(
    partials: Partials,
    first_shared_row: tl.tensor,
    plan: tl.tensor,
    planned: tl.tensor,
    out: tl.tensor,
    g: tl.constexpr,
) -> None:
    """The grid is (runs, KV heads, programs that share a run's rows). A planned run is a request."""
    description, kv_head = partials.runs + 4 * tl.program_id(0), tl.program_id(1)
    step_row, row_count = tl.load(description), tl.load(description + 1)
    first_slot, splits = tl.load(description + 2), tl.load(description + 3)
    columns = tl.arange(0, g.value_width)
    # Wider values would spill registers.
    at_once: tl.constexpr = max(1, SPLITS_AT_ONCE * 128 // max(g.value_width, 128))
    for row in range(tl.program_id(2), row_count, tl.num_programs(2)):
        token, shares = (step_row + row) // g.group, tl.program_id(0) < planned
        parts = splits + tl.load(plan + at.PARTS + token, shares, other=0)
        first_part = tl.load(plan + at.FIRST_PART + token, shares, other=0)
        part_stride = tl.load(plan + at.PART_STRIDE + token, shares, other=0)
        peak = tl.full([], NO_PEAK, tl.float32)
        total = tl.full([], 0.0, tl.float32)
        weighted = tl.full([g.value_width], 0.0, tl.float32)
        for start in range(0, parts, at_once):
            each = start + tl.arange(0, at_once)
            slots = (
                (first_slot + row // g.rows * splits + each) * g.kv_heads + kv_head
            ) * g.rows + row % g.rows
            shared = ((first_part + (each - splits) * part_stride) * g.kv_heads + kv_head) * g.group
            slots = tl.where(each < splits, slots, first_shared_row + shared + row % g.group)
            log_totals = tl.load(partials.log_totals + slots, each < parts, other=-float("inf"))
            pointers = partials.outputs + slots[:, None] * g.value_width + columns[None, :]
            outputs = tl.load(pointers, (each < parts)[:, None], other=0.0)
            new_peak = tl.maximum(peak, tl.max(log_totals))
            weights, decay = tl.exp2(log_totals - new_peak), tl.exp2(peak - new_peak)
            peak = new_peak
            total = total * decay + tl.sum(weights)
            weighted = weighted * decay + tl.sum(weights[:, None] * outputs, 0)
        target = out + head_indices(step_row + row, kv_head, g) * g.value_dim + columns
        tl.store(target, (weighted / total).to(out.dtype.element_ty), columns < g.value_dim)
