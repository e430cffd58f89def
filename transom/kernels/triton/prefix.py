# mypy: disable-error-code="untyped-decorator"
"""Attention over shared prefixes: the rows of several requests go through the same pages together.

It leaves partial results, which the merge kernel adds to those of each request's own tail.
"""

import triton
import triton.language as tl

from transom.kernels.triton import plan as at
from transom.kernels.triton.block import NO_PEAK, Layer, Partials, attend_split, load_queries, store_partial
from transom.kernels.triton.tiles import History, Softmax


@triton.jit(do_not_specialize=["first_row", "table_stride"], do_not_specialize_on_alignment=["page_table"])
def prefix_kernel(
    layer: Layer,
    partials: Partials,
    first_row: tl.tensor,
    plan: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    g: tl.constexpr,
) -> None:
    """One wave of programs shares out the plan's tasks. From `first_row` on, `partials` is [parts, heads]."""
    tasks = tl.load(plan + at.TASK_COUNT) * g.kv_heads
    # What the compiler would hoist out of this loop spills on Blackwell.
    for index in tl.range(tl.program_id(0), tasks, tl.num_programs(0), disable_licm=True):
        task, kv_head = plan + at.TASKS + index // g.kv_heads * at.TASK_FIELDS, index % g.kv_heads
        block, split, splits = tl.load(task), tl.load(task + 1), tl.load(task + 2)
        line, count = plan + tl.load(plan + at.BLOCK_START + block), tl.load(plan + at.BLOCK_TOKENS + block)
        # Spare rows repeat the last real one, so they need no mask until the store.
        rows = tl.minimum(tl.arange(0, g.rows), count * g.group - 1)
        tokens = tl.load(line + at.TOKEN + rows // g.group)
        heads = ((tokens * g.kv_heads + kv_head) * g.group + rows % g.group).to(tl.int64)
        last_keys = tl.load(line + at.TOKEN_KEYS + rows // g.group) - 1
        queries = load_queries(layer, heads, tl.full([g.rows], 0, tl.int32), last_keys, g)

        # The block's first token shares the most, so its table holds the pages of all.
        last, last_common = tl.load(line + at.TOKEN_KEYS) - 1, tl.load(line + at.TOKEN_KEYS + count - 1) - 1
        pages = page_table + tl.load(line + at.TOKEN_TABLE_ROW).to(tl.int64) * table_stride
        head = tl.cast(kv_head, tl.int64) * layer.head_stride
        history = History(layer.key_pool + head, layer.value_pool + head, layer.page_stride, pages, 0, last)
        softmax = Softmax(  # a sink is counted with the tail
            tl.full([g.rows], NO_PEAK, tl.float32),
            tl.full([g.rows], 0.0, tl.float32),
            tl.full([g.rows, g.value_width], 0.0, tl.float32),
        )
        softmax = attend_split(softmax, queries, history, 0, last_common, split, splits, g.unmask_interior, g)

        rows = tl.arange(0, g.rows)
        parts = ((tl.load(task + 3) + rows // g.group) * g.kv_heads + kv_head) * g.group + rows % g.group
        store_partial(softmax, partials, first_row + parts, rows < count * g.group, g)
