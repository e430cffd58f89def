# mypy: disable-error-code="untyped-decorator, no-any-return"
"""The inner loop of every product with a weight: a tile of tokens times two tiles of the weight's rows.

The two are an expert's gate and up rows, or else neighbours. Scaled FP8 needs a temporary as large as each
product, so taking them in turn lets a program own twice the outputs that would otherwise fit its registers.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom.kernels.operands import SCALE_BLOCK, Fp8Weight, NibbleWeight, Weight
from transom.kernels.triton.fp8 import BLOCK, quantise_rows
from transom.kernels.triton.nibbles import load_nibbles, scales_in_words
from transom.kernels.triton.tables import MIN_TILE, ProductTiling
from transom.kernels.triton.tiles import load_columns

PACKED = ("fp4", "int4")


class Matrix(NamedTuple):
    """A weight of [..., outputs, inputs] as the kernels take it."""

    elements: Tensor
    scales: Tensor | None
    scale_rows: int  # 0 but for FP8
    coding: str  # "plain", "fp8", "fp4" or "int4"

    @classmethod
    def prepare(cls, weight: Weight, dtype: torch.dtype) -> "Matrix":
        if isinstance(weight, Fp8Weight):
            return cls(weight.values, weight.scales, weight.scale_rows, "fp8")
        if isinstance(weight, NibbleWeight):
            return cls(weight.codes, scales_in_words(weight.scales), 0, weight.coding)
        return cls(weight.to(dtype).contiguous(), None, 0, "plain")

    @property
    def packed(self) -> bool:
        return self.coding in PACKED

    @property
    def outputs(self) -> int:
        return self.elements.shape[-2]

    @property
    def inputs(self) -> int:
        return self.elements.shape[-1] * (2 if self.packed else 1)

    def configure(self, dtype: torch.dtype, tiling: ProductTiling, gated: bool = False) -> "Product":
        return _configure(
            self.outputs, self.inputs, self.coding, self.scale_rows, dtype == torch.float32, gated, tiling
        )


@dataclass(frozen=True, eq=False)  # hashed by identity, because Triton hashes it at every launch
class Product:
    outputs: int
    inputs: int
    coding: str
    packed: bool  # two inputs to a byte
    row_size: int  # in stored elements
    scale_rows: int
    gated: bool
    tiling: ProductTiling
    tile_tokens: int
    tile_outputs: int  # of each of the two tiles
    tile_inputs: int
    columns: int  # programs that share a tile of tokens
    overlap: int  # outputs that the last of them repeats, so that it needs no masks, which cost registers
    steps: int
    scale_blocks: int
    tile_scales: int  # scales that cover a tile of the weight, or 0 if each row looks up its own
    # Tensor cores want 64 rows but only 16 columns, so with few tokens the weight supplies the rows.
    # So does a packed weight, since only the rows can come from registers.
    transposed: bool
    # With few tokens, each program quantises them for itself in less time than a launch takes.
    quantises: bool
    takes_fp8: bool  # the activations arrive quantised


@cache
def _configure(
    outputs: int, inputs: int, coding: str, scale_rows: int, exact: bool, gated: bool, tiling: ProductTiling
) -> Product:
    fp8_cores, few = bool(scale_rows) and not exact, tiling.tokens <= MIN_TILE
    packed, scale_blocks = coding in PACKED, -(-inputs // SCALE_BLOCK)
    tile_inputs = 32 if exact else SCALE_BLOCK if fp8_cores or (packed and few) else 64
    tile_scales = -(-tiling.outputs // scale_rows) if scale_rows else 0
    if tile_scales > 2 or (tile_scales and gated and outputs // 2 % min(scale_rows, tiling.outputs)):
        tile_scales = 0
    span = 2 * tiling.outputs
    whole_blocks = 0 < scale_rows <= tiling.outputs and not outputs % scale_rows
    may_overlap = not gated and outputs > span and (packed or whole_blocks)
    return Product(
        outputs=outputs,
        inputs=inputs,
        coding=coding,
        packed=packed,
        row_size=inputs // 2 if packed else inputs,
        scale_rows=scale_rows,
        gated=gated,
        tiling=tiling,
        tile_tokens=tiling.tokens,
        tile_outputs=tiling.outputs,
        tile_inputs=tile_inputs,
        columns=-(-outputs // span),
        overlap=-outputs % span if may_overlap else 0,
        steps=-(-inputs // tile_inputs),
        scale_blocks=scale_blocks,
        tile_scales=tile_scales,
        transposed=(few or packed) and not exact,
        quantises=fp8_cores and few,
        takes_fp8=fp8_cores and not few,
    )


@triton.jit
def first_rows(column: tl.tensor, g: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where in the weight a program's two tiles start."""
    if g.gated:
        left = column * g.tile_outputs
    else:
        left = column * (2 * g.tile_outputs)
        if g.overlap:
            left = tl.minimum(left, g.outputs - 2 * g.tile_outputs)
    return left, left + (g.outputs // 2 if g.gated else g.tile_outputs)


@triton.jit
def _weight_scales(scales: tl.tensor, first_row: tl.tensor, g: tl.constexpr) -> tl.tensor:
    """Each row's scale. Built from scalars where it can be, which spares a register for every column."""
    rows = tl.arange(0, g.tile_outputs)
    if g.tile_scales == 0:
        each = tl.load(scales + tl.minimum(first_row + rows, g.outputs - 1) // g.scale_rows * g.scale_blocks)
    else:
        group, last = first_row // g.scale_rows, (g.outputs - 1) // g.scale_rows
        each = tl.load(scales + tl.minimum(group, last) * g.scale_blocks).broadcast_to(g.tile_outputs)
        if g.tile_scales == 2:
            later = tl.load(scales + tl.minimum(group + 1, last) * g.scale_blocks)
            each = tl.where(rows < g.scale_rows, each, later)
    return each


@triton.jit
def _load_elements(
    weight: tl.tensor, real: tl.tensor, first_row: tl.tensor, first_input: tl.tensor, g: tl.constexpr
) -> tl.tensor:
    # A scalar origin plus fixed offsets takes fewer registers than a pointer for every load.
    origin = weight + (tl.cast(first_row, tl.int64) * g.inputs + first_input)
    rows, columns = tl.arange(0, g.tile_outputs), tl.arange(0, g.tile_inputs)[None, :]
    mask = real[:, None]
    if g.inputs % g.tile_inputs != 0:
        mask &= first_input + columns < g.inputs
    return tl.load(origin + (rows.to(tl.int64)[:, None] * g.inputs + columns), mask, other=0.0)


@triton.jit
def _add_product(
    total: tl.tensor,
    x: tl.tensor,
    token_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    first_row: tl.tensor,
    first_input: tl.tensor,
    g: tl.constexpr,
) -> tl.tensor:
    rows = tl.arange(0, g.tile_outputs)
    real = tl.full([g.tile_outputs], True, tl.int1)
    if (g.outputs + g.overlap) % (2 * g.tile_outputs) != 0:
        real = first_row + rows < g.outputs
    if g.packed:
        tile = load_nibbles(weight, scales, real, first_row, first_input, g).to(x.dtype)
    else:
        tile = _load_elements(weight, real, first_row, first_input, g).to(x.dtype)
    if g.transposed:
        left, right = tile, tl.trans(x)
    else:
        left, right = x, tl.trans(tile)
    if g.coding != "fp8":
        total = tl.dot(left, right, total, input_precision="ieee")
    else:
        row_scales = _weight_scales(scales + first_input // BLOCK, first_row, g)
        if g.transposed:
            factors = row_scales[:, None] * token_scales[None, :]
        else:
            factors = token_scales[:, None] * row_scales[None, :]
        # Hopper sums FP8 products with too few bits, so only one block's are summed on the tensor cores.
        total += tl.dot(left, right, input_precision="ieee") * factors
    return total


@triton.jit
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    first_row: tl.tensor,
    second_row: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    g: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Multiply the `real` ones of x's `rows` by two tiles of the weight, giving [tokens, outputs] twice."""
    if g.transposed:
        first = tl.full([g.tile_outputs, g.tile_tokens], 0.0, tl.float32)
    else:
        first = tl.full([g.tile_tokens, g.tile_outputs], 0.0, tl.float32)
    second = first
    pointers = x + rows.to(tl.int64) * g.inputs
    for step in range(start, stop):
        first_input = step * g.tile_inputs
        tile = load_columns(pointers, real, first_input, g.tile_inputs, g.inputs)
        if g.quantises:
            tile, token_scales = quantise_rows(tile)
        elif g.takes_fp8:
            token_scales = tl.load(x_scales + rows * g.scale_blocks + step, real, other=0.0)
        else:
            token_scales = tl.full([g.tile_tokens], 1.0, tl.float32)
        first = _add_product(first, tile, token_scales, weight, scales, first_row, first_input, g)
        second = _add_product(second, tile, token_scales, weight, scales, second_row, first_input, g)
    if g.transposed:
        first, second = tl.trans(first), tl.trans(second)
    return first, second


@triton.jit
def store_tile(
    out: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    first_column: tl.tensor,
    width: tl.constexpr,
) -> None:
    columns = first_column + tl.arange(0, tile.shape[1])[None, :]
    pointers = out + rows.to(tl.int64)[:, None] * width + columns
    tl.store(pointers, tile.to(out.dtype.element_ty), real[:, None] & (columns < width))
