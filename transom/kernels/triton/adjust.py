# mypy: disable-error-code="untyped-decorator"
"""Applies penalties and grammar masks to logits, in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom.kernels.operands import Adjustments
from transom.kernels.triton.launcher import Launcher

BLOCK, WARPS = tl.constexpr(4096), 8


@triton.jit(
    do_not_specialize=["size", "draft_stride", "mask_stride"],
    do_not_specialize_on_alignment=["logits", "lines", "penalties", "occurrences", "drafts", "masks"],
)
def adjust_kernel(
    logits: tl.tensor,
    lines: tl.tensor,
    penalties: tl.tensor,
    occurrences: tl.tensor,
    drafts: tl.tensor,
    masks: tl.tensor,
    size: tl.tensor,
    draft_stride: tl.tensor,
    mask_stride: tl.tensor,
) -> None:
    """The grid is (adjusted lines, blocks of tokens)."""
    lines += 5 * tl.program_id(0)
    penalties += 3 * tl.program_id(0)
    logits += tl.load(lines) * size
    mask, slot = tl.load(lines + 1), tl.load(lines + 2)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + tokens, tokens < size, other=0.0)
    if slot >= 0:
        seen = tl.load(occurrences + slot * size + tokens, tokens < size, other=0)
        for depth in range(tl.load(lines + 4)):
            draft = tl.load(drafts + tl.load(lines + 3) * draft_stride + depth)
            seen += tl.where(tokens == draft.to(tl.int32), 2, 0)
        repetition = tl.load(penalties).to(tl.float32)
        x = tl.where(seen > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        x -= tl.load(penalties + 2).to(tl.float32) * (seen >> 1)
        x -= tl.where(seen > 1, tl.load(penalties + 1).to(tl.float32), 0.0)
    if mask >= 0:
        bits = tl.load(masks + mask * mask_stride + (tokens >> 3), tokens < size, other=0).to(tl.int32)
        x = tl.where((bits >> (tokens & 7)) & 1 != 0, x, -float("inf"))
    tl.store(logits + tokens, x, tokens < size)


def adjust(launcher: Launcher, logits: Tensor, adjustments: Adjustments) -> None:
    lines, size = adjustments.lines, logits.shape[1]
    # What is absent is never read, and a pointer of its type keeps the kernel to one variant.
    drafts = lines if adjustments.drafts is None else adjustments.drafts
    masks = lines.view(torch.uint8) if adjustments.masks is None else adjustments.masks
    assert logits.dtype == torch.float32 and logits.is_contiguous()
    assert drafts.shape[1] == 1 or drafts.stride(1) == 1
    tensors = (logits, lines, adjustments.penalties, adjustments.occurrences, drafts, masks)
    grid = (len(lines), -(-size // BLOCK.value))
    launcher.launch(adjust_kernel, grid, *tensors, size, drafts.stride(0), masks.stride(0), num_warps=WARPS)
