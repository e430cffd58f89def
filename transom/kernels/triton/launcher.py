"""What the launch code of every kernel needs from the back end."""

from typing import Any, Protocol

from torch import Tensor

from transom.kernels.paged import PagedBatch
from transom.kernels.triton.tables import ProductTiling, Tiling
from transom.kernels.triton.tuning import Card


class Launcher(Protocol):
    card: Card

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: int) -> None: ...


def launch_options(tiling: Tiling | ProductTiling) -> dict[str, int]:
    """The register cap is a thread's share of the register file when `resident` programs run."""
    registers = min(255, 65536 // (32 * tiling.warps * tiling.resident))
    return {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": registers}


def batch_arguments(batch: PagedBatch) -> tuple[Tensor | int, ...]:
    # Not passed as one tuple, since Triton specialises a tuple's members on their alignment.
    table = batch.page_table
    return batch.query_starts, batch.lengths, batch.first_positions, batch.table_rows, table, table.stride(0)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
