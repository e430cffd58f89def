# mypy: disable-error-code="untyped-decorator, no-any-return"
"""RMS norm and the gated activations. Each reads its input once and works in float32."""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from transom.kernels.triton.geometry import padded
from transom.kernels.triton.launcher import Launcher, contiguous

TILE = 1024  # one 16-byte load of bfloat16 for each thread of four warps
# The tanh form of GELU is x * sigmoid(x * (LINEAR + CUBIC * x * x)).
GELU_LINEAR = tl.constexpr(1.5957691216057308)
GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


def tile_shape(width: int) -> tuple[int, int]:
    """Narrow rows share a program."""
    columns = min(padded(width), TILE)
    return TILE // columns, columns


@triton.jit(do_not_specialize=["tokens"])
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns = tl.arange(0, tile_columns)[None, :]
    offsets, real = rows * width + columns, (rows < tokens) & (columns < width)
    wide = tl.load(x + offsets, real, other=0.0).to(tl.float32)
    gains = tl.load(weight + columns, columns < width, other=0.0)
    result = wide * tl.rsqrt(tl.sum(wide * wide, 1) / width + eps)[:, None] * gains
    if residual is not None:
        result += tl.load(residual + offsets, real).to(tl.float32)
    tl.store(out + offsets, result.to(out.dtype.element_ty), real)


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, kind: tl.constexpr, limit: tl.constexpr, slope: tl.constexpr
) -> tl.tensor:
    """As `ExpertForm` describes it."""
    if kind == "capped":
        gate, up = tl.minimum(gate, limit), tl.clamp(up, -limit, limit) + 1
        opening = tl.sigmoid(slope * gate)
    elif kind == "gelu":
        opening = tl.sigmoid(gate * (GELU_LINEAR + GELU_CUBIC * gate * gate))
    else:
        opening = tl.sigmoid(gate)
    return gate * opening * up


@triton.jit(do_not_specialize=["tokens"])
def gate_kernel(
    gate_and_up: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    kind: tl.constexpr,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    gates, real = gate_and_up + rows * (2 * width) + columns, (rows < tokens) & (columns < width)
    gate = tl.load(gates, real).to(tl.float32)
    up = tl.load(gates + width, real).to(tl.float32)
    tl.store(out + rows * width + columns, gated(gate, up, kind, 0.0, 1.0).to(out.dtype.element_ty), real)


def rms_norm(launcher: Launcher, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[-1]
    tokens, columns = x.numel() // width, padded(width)
    rows, warps = max(1, TILE // columns), min(max(4, columns // 512), 16)
    if tokens:
        tensors = (x.contiguous(), weight, contiguous(residual), out)
        numbers = (tokens, float(eps), width, rows, columns)
        launcher.launch(norm_kernel, (-(-tokens // rows),), *tensors, *numbers, num_warps=warps)
    return out


def gate(launcher: Launcher, gate_and_up: Tensor, kind: Literal["silu", "gelu"]) -> Tensor:
    width = gate_and_up.shape[-1] // 2
    out = gate_and_up.new_empty((*gate_and_up.shape[:-1], width))
    tokens, (rows, columns) = out.numel() // width, tile_shape(width)
    if tokens:
        grid = (-(-tokens // rows), -(-width // columns))
        launcher.launch(gate_kernel, grid, gate_and_up.contiguous(), out, tokens, kind, width, rows, columns)
    return out
