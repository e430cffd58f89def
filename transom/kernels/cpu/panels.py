"""Puts weights into the panels that `linear.h`, `codes.h` and `integer_panels.h` describe."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.kernels.cpu.huge_pages import HugePages
from transom.kernels.cpu.library import address, int8_library, int16_library, token_library, variant_library
from transom.kernels.operands import NIBBLE_GROUP, SCALE_BLOCK, Fp8Weight, NibbleWeight, Weight, plain

_SCALES = {
    torch.uint8: "POWERS_OF_TWO",
    torch.bfloat16: "BFLOAT16",
    torch.float16: "FLOAT16",
    torch.float32: "FLOAT32",
}
_QUAD = 4  # inputs whose codes are read together


class Matrix(ctypes.Structure):
    """`matrix` of linear.h. It owns its panels."""

    _fields_ = (
        ("panels", ctypes.c_void_p),
        ("plane_bytes", ctypes.c_int64),
        ("panel_bytes", ctypes.c_int64),
        ("row_bytes", ctypes.c_int64),
        ("prepare_row", ctypes.c_void_p),
        ("sum_panel", ctypes.c_void_p),
    )

    def __init__(
        self, storage: Tensor, library: ctypes.CDLL, inputs: int, panel_bytes: int, plane_bytes: int = 0
    ) -> None:
        functions = (ctypes.cast(each, ctypes.c_void_p) for each in (library.prepare_row, library.sum_panel))
        row_bytes = library.row_bytes(ctypes.c_int64(inputs))
        super().__init__(address(storage), plane_bytes, panel_bytes, row_bytes, *functions)
        self.storage, self.address = storage, ctypes.addressof(self)


def _plane_bytes(used: int) -> int:
    """Large planes are padded, so that they do not compete for the same sets of a cache."""
    return used + (512 - used) % 4096 if used >= 32768 else used


def shape_of(weight: Weight) -> tuple[int, ...]:
    if isinstance(weight, NibbleWeight):
        return *weight.codes.shape[:-1], 2 * weight.codes.shape[-1]
    return tuple((weight.values if isinstance(weight, Fp8Weight) else weight).shape)


class Packer:
    """Prepares weights for activations of `dtype`. With `int8`, it quantises those that are not yet."""

    def __init__(self, dtype: torch.dtype, memory: HugePages, *, int8: bool = False) -> None:
        self.library, self.dtype, self._memory, self._int8 = token_library(dtype), dtype, memory, int8
        self.panel_width: int = self.library.panel_width()
        self._planes: int = self.library.plane_count()

    def weight(self, weight: Weight, *, gated: bool = False, spare_inputs: int = 0) -> Matrix:
        """Pack [..., outputs, inputs]. `gated` outputs are gate rows, then up rows. Spare inputs get 0."""
        if isinstance(weight, Tensor) and self._int8:
            return self._quantised(int8_library(), weight, gated)
        if isinstance(weight, Tensor) and self.library.multiplies_int16():
            return self._quantised(int16_library(), weight, gated)
        if isinstance(weight, Tensor) or shape_of(weight)[-1] % _QUAD:
            return self._plain(plain(weight), gated, spare_inputs)
        return self._coded(weight, gated, spare_inputs)

    def bias(self, bias: Tensor | None, *, gated: bool = False) -> Tensor | None:
        return None if bias is None else self._in_order(bias.to(self.dtype)[..., None], gated).contiguous()

    def _in_order(self, rows: Tensor, gated: bool, padding: int = 0) -> Tensor:
        """Make whole panels of the last dimension but one."""
        if not gated:
            return F.pad(rows, (0, 0, 0, -rows.shape[-2] % self.panel_width), value=padding)
        # A panel holds gates beside the values that they gate, so the activation needs no pass of its own.
        lanes, halves = self.panel_width // 2, rows.unflatten(-2, (2, -1))
        padded = F.pad(halves, (0, 0, 0, -halves.shape[-2] % lanes), value=padding)
        paired: Tensor = padded.unflatten(-2, (-1, lanes)).transpose(-4, -3).flatten(-4, -2)
        return paired

    def _plain(self, weight: Tensor, gated: bool, spare_inputs: int) -> Matrix:
        # Widening bfloat16 is exact, so such weights stay narrow in float32 too, and half the bytes are read.
        narrow = torch.bfloat16 in (self.dtype, weight.dtype)
        rows = self._in_order(weight.to(torch.bfloat16 if narrow else torch.float32), gated)
        step = 2 if self.library.multiplies_pairs() else 1
        spare_inputs += -(rows.shape[-1] + spare_inputs) % (step * self._planes)
        if spare_inputs:
            rows = F.pad(rows, (0, spare_inputs))
        inputs = rows.shape[-1]
        # [panel, half, lane, round, plane, input of a step]
        source = rows.reshape(
            -1, 2, self.panel_width // 2, inputs // step // self._planes, self._planes, step
        )
        ordered = source.permute(4, 0, 3, *((2, 1) if narrow and step == 1 else (1, 2)), 5)
        panel_bytes = inputs // self._planes * self.panel_width * rows.itemsize
        plane_bytes = _plane_bytes(len(source) * panel_bytes)
        storage = self._memory.empty(self._planes, plane_bytes // rows.itemsize, dtype=rows.dtype)
        storage[:, : ordered[0].numel()].view(ordered.shape).copy_(ordered)
        library = variant_library("plain.c", self.dtype, f"WEIGHT_BYTES={rows.itemsize}")
        return Matrix(storage, library, inputs, panel_bytes, plane_bytes)

    def _row_numbers(self, weight: Weight, gated: bool) -> Tensor:
        """The row for each output of each panel, or -1. C then moves each weight straight to its place."""
        leading = torch.Size(shape_of(weight)[:-1])
        return self._in_order(torch.arange(leading.numel()).view(*leading, 1), gated, padding=-1).flatten()

    def _quantised(self, library: ctypes.CDLL, weight: Tensor, gated: bool) -> Matrix:
        """Its inputs are padded to whole spans, which covers any spare ones."""
        inputs, rows = weight.shape[-1], self._row_numbers(weight, gated)
        source = (weight if weight.dtype == torch.bfloat16 else weight.float()).contiguous()
        count, panel_bytes = len(rows) // self.panel_width, library.panel_bytes(ctypes.c_int64(inputs))
        plane_bytes, scale_bytes = (
            _plane_bytes(count * panel_bytes),
            library.scale_bytes(ctypes.c_int64(inputs)),
        )
        storage = self._memory.empty(self._planes * plane_bytes + count * scale_bytes)
        matrix = Matrix(storage, library, inputs, panel_bytes, plane_bytes)
        library.quantise_panels(
            address(source), address(rows), matrix.address, source.itemsize, count, inputs
        )
        return matrix

    def _coded(self, weight: Fp8Weight | NibbleWeight, gated: bool, spare_inputs: int) -> Matrix:
        *experts, outputs, inputs = shape_of(weight)
        scales = weight.scales if weight.scales.dtype in _SCALES else weight.scales.float()
        if isinstance(weight, Fp8Weight):
            coding, codes, scale_rows, group = "FP8", weight.values, weight.scale_rows, SCALE_BLOCK
            assert scales.dtype == torch.float32
        else:
            coding, codes, scale_rows, group = weight.coding.upper(), weight.codes, 1, NIBBLE_GROUP
            assert (scales.dtype == torch.uint8) == (coding == "FP4")
            assert inputs % group == spare_inputs == 0
        assert codes.element_size() == 1
        assert scales.shape == (*experts, -(-outputs // scale_rows), -(-inputs // group))
        rows = self._row_numbers(weight, gated)
        real = rows.clamp(min=0)
        rows_of_scales = real // outputs * scales.shape[-2] + real % outputs // scale_rows
        library = variant_library(
            "coded.c", self.dtype, f"CODING={coding}", f"SCALES={_SCALES[scales.dtype]}"
        )
        panel_bytes = library.panel_bytes(ctypes.c_int64(inputs + spare_inputs))
        panels = self._memory.empty(len(rows) // self.panel_width, panel_bytes)
        library.pack(
            *map(address, (codes, scales, rows, rows_of_scales, panels)), len(panels), inputs, panel_bytes
        )
        return Matrix(panels, library, inputs + spare_inputs, panel_bytes)
