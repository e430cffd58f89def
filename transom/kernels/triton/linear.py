# mypy: disable-error-code="untyped-decorator"
"""Products with one weight. When tiles are too few to fill the card, the inputs are split as well."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom.kernels.triton.fp8 import quantise
from transom.kernels.triton.launcher import Launcher, contiguous, launch_options
from transom.kernels.triton.product import Matrix, Product, first_rows, multiply, store_tile
from transom.kernels.triton.tuning import choose_linear_tiling, fills

# Programs that run together cover this many tiles of tokens, so both operands stay in the L2 cache.
BAND = tl.constexpr(16)
MIN_SPLIT_STEPS = 4
SPLITS_AT_ONCE, SUM_COLUMNS = tl.constexpr(8), tl.constexpr(512)


@triton.jit
def _finish(
    tile: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    first_column: tl.tensor,
    outputs: tl.constexpr,
) -> None:
    columns = first_column + tl.arange(0, tile.shape[1])[None, :]
    if bias is not None:
        tile += tl.load(bias + columns, columns < outputs).to(tl.float32)
    if residual is not None:
        pointers = residual + rows.to(tl.int64)[:, None] * outputs + columns
        tile += tl.load(pointers, real[:, None] & (columns < outputs)).to(tl.float32)
    store_tile(out, tile, rows, real, first_column, outputs)


@triton.jit(do_not_specialize=["tokens"])
def linear_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    g: tl.constexpr,
) -> None:
    """The grid is (tiles, splits). With splits, or with no `out`, it fills [tokens, splits, outputs]."""
    band, in_band = tl.program_id(0) // (BAND * g.columns), tl.program_id(0) % (BAND * g.columns)
    band_size = tl.minimum(tl.num_programs(0) // g.columns - band * BAND, BAND)
    rows = (band * BAND + in_band % band_size) * g.tile_tokens + tl.arange(0, g.tile_tokens)
    real = rows < tokens
    left, right = first_rows(in_band // band_size, g)
    split, splits = tl.program_id(1), tl.num_programs(1)
    start, stop = g.steps * split // splits, g.steps * (split + 1) // splits
    if g.coding != "fp8":  # with FP8, each product is awaited anyway, and the promise costs registers
        tl.assume(start < stop)  # under Triton 3.6, ptxas serialises the `wgmma` of a loop that might not run
    first, second = multiply(x, x_scales, rows, real, weight, scales, left, right, start, stop, g)
    if out is None or splits > 1:
        store_tile(partials, first, rows * splits + split, real, left, g.outputs)
        store_tile(partials, second, rows * splits + split, real, right, g.outputs)
    else:
        _finish(first, bias, residual, out, rows, real, left, g.outputs)
        _finish(second, bias, residual, out, rows, real, right, g.outputs)


@triton.jit
def sum_rows(rows: tl.tensor, count: tl.tensor, columns: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Add up `count` rows in a fixed order, loading several at once to overlap their latencies."""
    total = tl.full(columns.shape, 0.0, tl.float32)
    for start in range(0, count, SPLITS_AT_ONCE):
        for offset in tl.static_range(SPLITS_AT_ONCE):
            wanted = (columns < width) & (start + offset < count)
            total += tl.load(rows + (start + offset) * width + columns, wanted, other=0.0)
    return total


@triton.jit(do_not_specialize=["splits"])
def sum_splits_kernel(
    partials: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    outputs: tl.constexpr,
) -> None:
    """The grid is (tokens, tiles of outputs)."""
    token, first_column = tl.program_id(0), tl.program_id(1) * SUM_COLUMNS
    columns = first_column + tl.arange(0, SUM_COLUMNS)
    total = sum_rows(partials + token.to(tl.int64) * splits * outputs, splits, columns, outputs)
    row, real = tl.full([1], token, tl.int32), tl.full([1], True, tl.int1)
    _finish(total[None, :], bias, residual, out, row, real, first_column, outputs)


class TiledLinear:
    def __init__(self, launcher: Launcher, matrix: Matrix, bias: Tensor | None = None) -> None:
        self._launcher, self._matrix, self._bias = launcher, matrix, bias
        self._outputs = matrix.outputs

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out, residual = x.new_empty((len(x), self._outputs)), contiguous(residual)
        if not len(x):
            return out
        partials = self._multiply(x, residual, out)
        if (splits := partials.shape[1]) > 1:
            grid = (len(x), -(-self._outputs // SUM_COLUMNS.value))
            arguments = (partials, self._bias, residual, out, splits, self._outputs)
            self._launcher.launch(sum_splits_kernel, grid, *arguments)
        return out

    def partial_sums(self, x: Tensor) -> Tensor:
        """Float32 [tokens, splits, outputs], for a caller that adds them up in its own kernel."""
        return self._multiply(x, None, None)

    def _multiply(self, x: Tensor, residual: Tensor | None, out: Tensor | None) -> Tensor:
        launcher, matrix, tokens = self._launcher, self._matrix, len(x)
        g = matrix.configure(x.dtype, choose_linear_tiling(launcher.card, x.dtype, tokens, self._outputs))
        tiles = -(-tokens // g.tile_tokens) * g.columns
        splits = self._splits(tiles, g)
        partial_rows = tokens if out is None or splits > 1 else 0
        partials = x.new_empty((partial_rows, splits, self._outputs), dtype=torch.float32)
        activations = quantise(launcher, x.contiguous()) if g.takes_fp8 else (x.contiguous(), None)
        arguments = (*activations, matrix.elements, matrix.scales, self._bias, residual, out, partials)
        launcher.launch(linear_kernel, (tiles, splits), *arguments, tokens, g, **launch_options(g.tiling))
        return partials

    def _splits(self, tiles: int, g: Product) -> int:
        card = self._launcher.card
        if fills(card, tiles):
            return 1
        return max(1, min(card.multiprocessors * g.tiling.resident // tiles, g.steps // MIN_SPLIT_STEPS))
