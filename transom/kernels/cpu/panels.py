"""Puts weights into the panels that `linear.h` and `codes.h` describe."""

import ctypes
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.kernels.cpu.library import address, token_library, variant_library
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
        ("panel_bytes", ctypes.c_int64),
        ("weight_bytes", ctypes.c_int64),
        ("multiply_panel", ctypes.c_void_p),
        ("sum_coded", ctypes.c_void_p),
    )

    def __init__(self, panels: Tensor, multiply_panel: Any, sum_coded: Any = None) -> None:
        size = panels.element_size()
        panel_bytes = panels.shape[1:].numel() * size
        functions = (ctypes.cast(each, ctypes.c_void_p) for each in (multiply_panel, sum_coded))
        super().__init__(address(panels), panel_bytes, size, *functions)
        self.storage, self.address = panels, ctypes.addressof(self)


def shape_of(weight: Weight) -> tuple[int, ...]:
    if isinstance(weight, NibbleWeight):
        return *weight.codes.shape[:-1], 2 * weight.codes.shape[-1]
    return tuple((weight.values if isinstance(weight, Fp8Weight) else weight).shape)


class Packer:
    """Prepares weights for activations of `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.library, self.dtype = token_library(dtype), dtype
        self.panel_width: int = self.library.panel_width()

    def weight(self, weight: Weight, *, gated: bool = False, spare_inputs: int = 0) -> Matrix:
        """Pack [..., outputs, inputs]. `gated` outputs are gate rows, then up rows. Spare inputs get 0."""
        if isinstance(weight, Tensor) or shape_of(weight)[-1] % _QUAD:
            return Matrix(self._plain(plain(weight), gated, spare_inputs), self.library.multiply_panel)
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

    def _plain(self, weight: Tensor, gated: bool, spare_inputs: int) -> Tensor:
        # Widening bfloat16 is exact, so such weights stay narrow in float32 too, and half the bytes are read.
        narrow = torch.bfloat16 in (self.dtype, weight.dtype)
        rows = self._in_order(weight.to(torch.bfloat16 if narrow else torch.float32), gated)
        if self.library.multiplies_pairs():
            spare_inputs += (rows.shape[-1] + spare_inputs) % 2
        if spare_inputs:
            rows = F.pad(rows, (0, spare_inputs))
        if self.library.multiplies_pairs():
            return rows.reshape(-1, self.panel_width, rows.shape[-1] // 2, 2).transpose(1, 2).contiguous()
        halves = rows.reshape(-1, 2, self.panel_width // 2, rows.shape[-1])
        return (halves.permute(0, 3, 2, 1) if narrow else halves.permute(0, 3, 1, 2)).contiguous()

    def _coded(self, weight: Fp8Weight | NibbleWeight, gated: bool, spare_inputs: int) -> Matrix:
        """Only the rows' numbers are put in order here. C moves each code once, straight to its place."""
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
        numbers = torch.arange(codes.shape[:-1].numel()).view(*experts, outputs, 1)
        rows = self._in_order(numbers, gated, padding=-1).flatten()
        real = rows.clamp(min=0)
        rows_of_scales = real // outputs * scales.shape[-2] + real % outputs // scale_rows
        library = variant_library(
            "coded.c", self.dtype, f"CODING={coding}", f"SCALES={_SCALES[scales.dtype]}"
        )
        panel_bytes = library.coded_panel_bytes(inputs + spare_inputs)
        panels = torch.empty(len(rows) // self.panel_width, panel_bytes, dtype=torch.uint8)
        library.pack(
            *map(address, (codes, scales, rows, rows_of_scales, panels)), len(panels), inputs, panel_bytes
        )
        return Matrix(panels, self.library.multiply_panel, library.sum_panel)
