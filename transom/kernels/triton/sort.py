# mypy: disable-error-code="untyped-decorator"
"""Sorts a step's choices by expert into blocks of equal size. A choice is `token * choices + place`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom.kernels.triton.launcher import Launcher

CHOICES_AT_ONCE, WARPS = tl.constexpr(2048), 8


class Blocks(NamedTuple):
    used: tl.tensor  # int32 [1]
    experts: tl.tensor  # int32 [blocks], counted from the first that is held
    choices: tl.tensor  # int32 [blocks, size]; -1 fills an expert's last block


@triton.jit(do_not_specialize=["count", "first"], do_not_specialize_on_alignment=["chosen"])
def sort_kernel(
    chosen: tl.tensor, blocks: Blocks, count: tl.tensor, first: tl.tensor, size: tl.constexpr
) -> None:
    """The grid is (experts held). They claim blocks in any order, which no result depends on."""
    expert, offsets = tl.program_id(0), tl.arange(0, CHOICES_AT_ONCE)
    matches = tl.full([CHOICES_AT_ONCE], 0, tl.int32)
    for start in range(0, count, CHOICES_AT_ONCE):
        each = start + offsets
        matches += (tl.load(chosen + each, each < count, other=-1) == first + expert).to(tl.int32)
    total = tl.sum(matches)
    if total > 0:
        needed = (total + size - 1) // size
        first_block = tl.atomic_add(blocks.used, needed, sem="relaxed")
        for start in range(0, needed, CHOICES_AT_ONCE):
            tl.store(blocks.experts + first_block + start + offsets, expert, start + offsets < needed)
        slot = first_block * size
        spare = total + tl.arange(0, size)
        tl.store(blocks.choices + slot + spare, -1, spare < needed * size)
        for start in range(0, count, CHOICES_AT_ONCE):
            each = start + offsets
            mine = tl.load(chosen + each, each < count, other=-1) == first + expert
            tl.store(blocks.choices + slot + tl.cumsum(mine.to(tl.int32)) - 1, each, mine)
            slot += tl.sum(mine.to(tl.int32))


def sort_choices(launcher: Launcher, chosen: Tensor, first: int, held: int, size: int) -> Blocks:
    count = chosen.numel()
    most = min(count, count // size + held)
    blocks = Blocks(
        used=chosen.new_zeros(1, dtype=torch.int32),
        experts=chosen.new_empty((most,), dtype=torch.int32),
        choices=chosen.new_empty((most, size), dtype=torch.int32),
    )
    launcher.launch(sort_kernel, (held,), chosen, blocks, count, first, size, num_warps=WARPS)
    return blocks
