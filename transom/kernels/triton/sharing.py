"""Launches the kernels that plan a step's shared prefixes, and the one that reads them."""

from torch import Tensor

from transom.kernels.paged import MAX_DECODE_TOKENS, LayerKV, PagedBatch
from transom.kernels.triton.block import Layer, Partials
from transom.kernels.triton.geometry import Geometry, padded
from transom.kernels.triton.grouping import leader_kernel, line_kernel, match_kernel, tasks_kernel
from transom.kernels.triton.launcher import Launcher, batch_arguments, launch_options
from transom.kernels.triton.plan import MAX_BLOCKS, MAX_REQUESTS, plan_size
from transom.kernels.triton.prefix import prefix_kernel


def make_plan(
    launcher: Launcher, batch: PagedBatch, kv: LayerKV, g: Geometry, any_gain: bool
) -> Tensor | None:
    """`g` is the prefill kernel's geometry, whose tall tiles the prefix kernel uses too."""
    least, requests = launcher.card.tables.sharing.least, planned_requests(batch)
    block_tokens, slots = g.rows // g.group, _shared_slots(launcher, g)
    if requests < least.requests or block_tokens < 2:
        return None
    key_bytes = g.kv_heads * (g.key_dim + g.value_dim) * kv.keys.element_size()
    least_saved = 0 if any_gain else (least.saved_mib << 20) // key_bytes
    least_pages = -(-least.prefix_keys // g.page_size)
    plan = batch.lengths.new_zeros(plan_size(slots))
    tables, grid = (plan, *batch_arguments(batch), requests), (requests,)
    launcher.launch(match_kernel, grid, *tables, least_pages, least.requests, g.page_size, block_tokens)
    launcher.launch(leader_kernel, grid, *tables, g.page_size)
    sizes = (requests, least_saved, block_tokens, padded(MAX_DECODE_TOKENS))
    launcher.launch(line_kernel, grid, plan, batch.query_starts, batch.table_rows, *sizes)
    blocks = min(MAX_BLOCKS.value, _most_tokens(batch) // block_tokens + requests)
    launcher.launch(tasks_kernel, (blocks,), plan, slots)
    return plan


def planned_requests(batch: PagedBatch) -> int:
    return int(min(batch.decode_requests, MAX_REQUESTS.value))


def partial_rows(launcher: Launcher, batch: PagedBatch, g: Geometry) -> int:
    """A token has a partial result for each split of its block: one, and its share of the slots."""
    return (_most_tokens(batch) * g.group + _shared_slots(launcher, g) * g.rows) * g.kv_heads


def attend_prefixes(
    launcher: Launcher, layer: Layer, partials: Partials, first_row: int, batch: PagedBatch, g: Geometry
) -> None:
    grid, table = (launcher.card.multiprocessors * g.tiling.resident,), batch.page_table
    arguments = (layer, partials, first_row, batch.prefixes, table, table.stride(0), g)
    launcher.launch(prefix_kernel, grid, *arguments, **launch_options(g.tiling))


def _shared_slots(launcher: Launcher, g: Geometry) -> int:
    return max(1, launcher.card.multiprocessors * g.tiling.resident // g.kv_heads)


def _most_tokens(batch: PagedBatch) -> int:
    return min(len(batch.write_slots), planned_requests(batch) * batch.decode_query_len)
