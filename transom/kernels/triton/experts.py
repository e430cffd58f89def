# mypy: disable-error-code="untyped-decorator, no-any-return"
"""A layer's experts: two grouped products over sorted choices, then each token's weighted sum.

Intermediate results have a row for each choice. Rows of experts that are held elsewhere are never touched.
"""

import triton
import triton.language as tl
from torch import Tensor

from transom.kernels.operands import ExpertForm
from transom.kernels.triton.fp8 import allocate_quantised, quantise, quantise_rows
from transom.kernels.triton.launcher import Launcher, contiguous, launch_options
from transom.kernels.triton.pointwise import gated, tile_shape
from transom.kernels.triton.product import Matrix, Product, first_rows, multiply, store_tile
from transom.kernels.triton.sort import Blocks, sort_choices
from transom.kernels.triton.tuning import MAX_EXPERT_TOKENS, choose_expert_tilings

Activations = tuple[Tensor, Tensor | None]  # with their scales, if they are FP8


@triton.jit
def _biased(tile: tl.tensor, bias: tl.tensor, first_row: tl.tensor, g: tl.constexpr) -> tl.tensor:
    rows = first_row + tl.arange(0, g.tile_outputs)
    return tile + tl.load(bias + rows, rows < g.outputs, other=0.0)[None, :]


@triton.jit
def _store_hidden(
    out: tl.tensor,
    out_scales: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    g: tl.constexpr,
) -> None:
    width: tl.constexpr = g.outputs // 2
    if out_scales is not None:  # the tile is exactly one block of the next product's inputs
        if width % g.tile_outputs != 0:
            hidden = tl.where(column * g.tile_outputs + tl.arange(0, g.tile_outputs) < width, hidden, 0.0)
        hidden, scales = quantise_rows(hidden)
        tl.store(out_scales + rows * g.columns + column, scales, rows >= 0)
    store_tile(out, hidden, rows, rows >= 0, column * g.tile_outputs, width)


@triton.jit
def grouped_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    blocks: Blocks,
    scales_per_expert: tl.constexpr,
    choices_per_row: tl.constexpr,
    gate: tl.constexpr,
    limit: tl.constexpr,
    slope: tl.constexpr,
    g: tl.constexpr,
) -> None:
    """One wave of programs shares out the tiles in use, so the worst case costs nothing unless it occurs."""
    for tile in range(tl.program_id(0), tl.load(blocks.used) * g.columns, tl.num_programs(0)):
        block, column = tile // g.columns, tile % g.columns
        choices = tl.load(blocks.choices + block * g.tile_tokens + tl.arange(0, g.tile_tokens))
        expert = tl.load(blocks.experts + block).to(tl.int64)
        weight = weights + expert * g.outputs * g.row_size
        scales = weight_scales
        if weight_scales is not None:
            scales += expert * scales_per_expert
        left, right = first_rows(column, g)
        rows, real = choices // choices_per_row, choices >= 0
        first, second = multiply(x, x_scales, rows, real, weight, scales, left, right, 0, g.steps, g)
        if biases is not None:
            first = _biased(first, biases + expert * g.outputs, left, g)
            second = _biased(second, biases + expert * g.outputs, right, g)
        if g.gated:
            _store_hidden(out, out_scales, gated(first, second, gate, limit, slope), choices, column, g)
        else:
            store_tile(out, first, choices, real, left, g.outputs)
            store_tile(out, second, choices, real, right, g.outputs)


@triton.jit(
    do_not_specialize=["tokens", "first", "stop"], do_not_specialize_on_alignment=["chosen", "shares"]
)
def combine_kernel(
    outputs: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    choices: tl.constexpr,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    total = tl.full([tile_rows, tile_columns], 0.0, tl.float32)
    for place in tl.static_range(choices):
        choice = rows * choices + place
        expert = tl.load(chosen + choice, rows < tokens, other=-1)
        held = (expert >= first) & (expert < stop)
        output = tl.load(outputs + choice * width + columns, held & (columns < width), other=0.0)
        total += tl.load(shares + choice, held, other=0.0) * output.to(tl.float32)
    real = (rows < tokens) & (columns < width)
    if residual is not None:
        total += tl.load(residual + rows * width + columns, real).to(tl.float32)
    tl.store(out + rows * width + columns, total.to(out.dtype.element_ty), real)


class GroupedExperts:
    def __init__(
        self, launcher: Launcher, gate_and_up: Matrix, down: Matrix, first: int, form: ExpertForm
    ) -> None:
        self._launcher, self._gate_and_up, self._down, self._first = launcher, gate_and_up, down, first
        self._held, self._hidden, self._width = len(down.elements), down.outputs, down.inputs
        self._form = form

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor, residual: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape)
        x, chosen, shares = x.contiguous(), chosen.contiguous(), shares.contiguous()
        for start in range(0, len(x), MAX_EXPERT_TOKENS):
            part = slice(start, start + MAX_EXPERT_TOKENS)
            added = contiguous(None if residual is None else residual[part])
            self._combine(self._outputs(x[part], chosen[part]), chosen[part], shares[part], added, out[part])
        return out

    def _outputs(self, x: Tensor, chosen: Tensor) -> Tensor:
        launcher, count = self._launcher, chosen.numel()
        up_tiling, down_tiling = choose_expert_tilings(launcher.card, x.dtype, len(x))
        up = self._gate_and_up.configure(x.dtype, up_tiling, gated=True)
        down = self._down.configure(x.dtype, down_tiling)
        blocks = sort_choices(launcher, chosen, self._first, self._held, up.tile_tokens)
        inputs: Activations = quantise(launcher, x) if up.takes_fp8 else (x, None)
        hidden: Activations
        if down.takes_fp8:
            hidden = allocate_quantised(x, count, self._width)
        else:
            hidden = x.new_empty((count, self._width)), None
        outputs = x.new_empty((count, self._hidden))
        self._multiply(inputs, self._gate_and_up, hidden, blocks, chosen.shape[1], up)
        self._multiply(hidden, self._down, (outputs, None), blocks, 1, down)
        return outputs

    def _multiply(
        self, x: Activations, matrix: Matrix, out: Activations, blocks: Blocks, per_row: int, g: Product
    ) -> None:
        wave = self._launcher.card.multiprocessors * g.tiling.resident
        grid = (min(wave, len(blocks.experts) * g.columns),)
        form = self._form
        biases = form.gate_and_up_bias if g.gated else form.down_bias
        gate = (form.gate, float(form.limit), float(form.slope)) if g.gated else (None, None, None)
        scales_per_expert = 0 if matrix.scales is None else matrix.scales.shape[1:].numel()
        tensors = (*x, matrix.elements, matrix.scales, contiguous(biases), *out, blocks)
        arguments = (*tensors, scales_per_expert, per_row, *gate, g)
        self._launcher.launch(grouped_kernel, grid, *arguments, **launch_options(g.tiling))

    def _combine(
        self, outputs: Tensor, chosen: Tensor, shares: Tensor, residual: Tensor | None, out: Tensor
    ) -> None:
        tokens, choices = chosen.shape
        rows, columns = tile_shape(self._hidden)
        grid = (-(-tokens // rows), -(-self._hidden // columns))
        numbers = (tokens, self._first, self._first + self._held, choices, self._hidden, rows, columns)
        self._launcher.launch(combine_kernel, grid, outputs, chosen, shares, residual, out, *numbers)
