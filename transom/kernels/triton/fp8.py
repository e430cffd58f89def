# mypy: disable-error-code="untyped-decorator"
"""Rounding to FP8, and the quantisation of activations: one scale for each token and 128 inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom.kernels.operands import FP8, FP8_MAX, SCALE_BLOCK
from transom.kernels.triton.launcher import Launcher

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LARGEST = tl.constexpr(FP8_MAX)
BLOCK = tl.constexpr(SCALE_BLOCK)
BLOCKS_AT_ONCE = tl.constexpr(16)


@triton.jit
def _round_by_hand(x: tl.tensor) -> tl.tensor:
    """The interpreter's own conversion drops carries, and mishandles ties, overflow and subnormals."""
    bits = x.to(tl.int32, bitcast=True)
    size = tl.minimum(tl.abs(x), LARGEST)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 - 6)
    # This number's last place is one FP8 step, so adding it rounds, and leaves the count of steps there.
    rounder = ((exponent + 20) << 23).to(tl.float32, bitcast=True)
    steps = (size + rounder).to(tl.int32, bitcast=True) & 31
    code = tl.where(x == x, (exponent - (127 - 6)) * 8 + steps, 127)
    return (code | (bits >> 24) & 128).to(tl.uint8).to(tl.float8e4nv, bitcast=True)


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """The nearest FP8 value, saturating."""
    return _round_by_hand(x.to(tl.float32)) if INTERPRETED else x.to(tl.float32).to(tl.float8e4nv)


@triton.jit
def quantise_rows(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """FP8 values, and each row's scale."""
    wide = x.to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(wide), 1), 1e-30)
    stretch = tl.div_rn(tl.full(peak.shape, LARGEST, tl.float32), peak)
    return to_fp8(wide * stretch[:, None]), peak * (1 / LARGEST)


@triton.jit(do_not_specialize=["blocks"])
def quantise_kernel(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, blocks: tl.tensor, inputs: tl.constexpr
) -> None:
    per_token: tl.constexpr = (inputs + BLOCK - 1) // BLOCK
    each = tl.program_id(0) * BLOCKS_AT_ONCE + tl.arange(0, BLOCKS_AT_ONCE)
    columns = (each % per_token * BLOCK)[:, None] + tl.arange(0, BLOCK)[None, :]
    offsets = (each // per_token).to(tl.int64)[:, None] * inputs + columns
    real = (each < blocks)[:, None] & (columns < inputs)
    rounded, block_scales = quantise_rows(tl.load(x + offsets, real, other=0.0))
    tl.store(out + offsets, rounded, real)
    tl.store(scales + each, block_scales, each < blocks)


def allocate_quantised(like: Tensor, rows: int, width: int) -> tuple[Tensor, Tensor]:
    scales = like.new_empty((rows, -(-width // SCALE_BLOCK)), dtype=torch.float32)
    return like.new_empty((rows, width), dtype=FP8), scales


def quantise(launcher: Launcher, x: Tensor) -> tuple[Tensor, Tensor]:
    out, scales = allocate_quantised(x, *x.shape)
    grid = (-(-scales.numel() // BLOCKS_AT_ONCE.value),)
    launcher.launch(quantise_kernel, grid, x, out, scales, scales.numel(), x.shape[1])
    return out, scales
