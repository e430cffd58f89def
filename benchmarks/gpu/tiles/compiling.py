"""Runs in the compiling workers, which see no GPU. What they compile is in Triton's cache for the timer."""

import torch
from torch import Tensor

from benchmarks.gpu.tiles.trial import Workload
from transom.kernels.check_products import Operands
from transom.kernels.triton.audit import CompilingKernels, resource_usage, why_serialised
from transom.kernels.triton.tuning import Card


class Blanks(Operands):
    """Operands with shapes and no values."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.device = dtype, torch.device("meta")

    def normal(self, *size: int) -> Tensor:
        return torch.empty(size, device=self.device)


def find_flaw(card: Card, entry: str, workloads: tuple[Workload, ...], dtype: torch.dtype) -> str | None:
    """Compile the workloads, and say what is wrong with the first flawed variant of the entry's tiling."""
    kernels, tiling = CompilingKernels(card.capability), card.tables[entry]
    kernels.card = card
    for workload in workloads:
        workload.prepare(Blanks(dtype)).bind(kernels)()
    for binary, constants in kernels.compiled.values():
        if binary.name == "merge_kernel" or getattr(constants, "tiling", None) != tiling:
            continue
        if card.room_for(binary.metadata.shared) < tiling.resident:
            return f"{binary.name} takes too much shared memory: {binary.metadata.shared} bytes"
        if spilled := resource_usage(binary.asm["cubin"])["STACK"]:
            return f"{binary.name} spills {spilled} bytes"
        if reason := why_serialised(binary):
            return f"{binary.name} has its wgmma serialised {reason}"
    return None
