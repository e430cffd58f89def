# mypy: disable-error-code="untyped-decorator, no-any-return"
"""Unpacks a tile of a 4-bit weight in registers. It needs no instruction that an A100 lacks."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from transom.kernels.operands import NIBBLE_GROUP

GROUP = tl.constexpr(NIBBLE_GROUP)
WORD_BYTES = 4
# A float32's sign, its two lowest bits of exponent, and its highest of mantissa.
FP4_BITS = tl.constexpr(0x81C00000 - (1 << 32))


def scales_in_words(scales: Tensor) -> Tensor:
    """From [..., outputs, groups] to [..., words, outputs, groups in a word].

    Triton pipelines no load of under four bytes, so the kernel reads whole words, of neighbouring rows.
    """
    scales = scales if scales.itemsize <= WORD_BYTES else scales.to(torch.float32)
    in_word = WORD_BYTES // scales.itemsize
    words = F.pad(scales, (0, -scales.shape[-1] % in_word)).unflatten(-1, (-1, in_word))
    return words.transpose(-2, -3).contiguous()


@triton.jit
def _levels(pairs: tl.tensor, g: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of the low and the high code in each sign-extended byte, by placing their bits in a float32."""
    if g.coding == "fp4":
        low = ((pairs << 28 >> 6) & FP4_BITS).to(tl.float32, bitcast=True) * 2.0**126
        high = ((pairs << 18) & FP4_BITS).to(tl.float32, bitcast=True) * 2.0**126
    else:  # the last place of 2 ** 23 is worth one, and that of 2 ** 19 a sixteenth
        low = (pairs & 0x0F | (127 + 23) << 23).to(tl.float32, bitcast=True) - (2.0**23 + 8)
        high = (pairs & 0xF0 | (127 + 19) << 23).to(tl.float32, bitcast=True) - (2.0**19 + 8)
    return low, high


@triton.jit
def _load_scales(
    scales: tl.tensor, real: tl.tensor, first_row: tl.tensor, first_input: tl.tensor, g: tl.constexpr
) -> tl.tensor:
    """Float32 [tile outputs, groups in a tile]."""
    bits: tl.constexpr = scales.dtype.element_ty.primitive_bitwidth
    groups = first_input // GROUP + tl.arange(0, g.tile_inputs // GROUP)[None, :]
    mask = real[:, None]
    if g.inputs % g.tile_inputs != 0:
        mask &= groups < g.inputs // GROUP
    origin = scales.to(tl.pointer_type(tl.int32)) + first_row
    words = tl.load(
        origin + (groups // (32 // bits) * g.outputs + tl.arange(0, g.tile_outputs)[:, None]), mask, other=0
    )
    words >>= groups % (32 // bits) * bits
    if g.coding == "fp4":
        factors = ((words & 0xFF) << 23).to(tl.float32, bitcast=True)
    elif bits == 16:
        factors = words.to(tl.int16).to(scales.dtype.element_ty, bitcast=True).to(tl.float32)
    else:
        factors = words.to(tl.float32, bitcast=True)
    return factors


@triton.jit
def load_nibbles(
    codes: tl.tensor,
    scales: tl.tensor,
    real: tl.tensor,
    first_row: tl.tensor,
    first_input: tl.tensor,
    g: tl.constexpr,
) -> tl.tensor:
    """Float32 [tile outputs, tile inputs], with zeros beyond the weight."""
    rows, columns = tl.arange(0, g.tile_outputs)[:, None], tl.arange(0, g.tile_inputs // 2)[None, :]
    mask = real[:, None]
    if g.inputs % g.tile_inputs != 0:
        mask &= columns < (g.inputs - first_input) // 2
    origin = codes + (tl.cast(first_row, tl.int64) * g.row_size + first_input // 2)
    pairs = tl.load(origin + (rows * g.row_size + columns), mask, other=0).to(tl.int8).to(tl.int32)
    factors = _load_scales(scales, real, first_row, first_input, g)[:, :, None]
    factors = factors.broadcast_to(g.tile_outputs, g.tile_inputs // GROUP, GROUP // 2).reshape(pairs.shape)
    low, high = _levels(pairs, g)
    return tl.interleave(low * factors, high * factors)
