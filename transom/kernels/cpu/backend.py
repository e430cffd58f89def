"""Passes tensors to the C kernels."""

import ctypes
from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.kernels.cpu.build import load_library
from transom.kernels.paged import LayerKV, PagedBatch
from transom.kernels.reference import Kernels, Linear

# Each function takes pointers, then integers, then floats.
_ARGUMENT_COUNTS = {
    "linear": (5, 4, 0),
    "rms_norm": (3, 2, 1),
    "silu_gate": (2, 2, 0),
    "copy_pages": (4, 5, 0),
    "rope_and_write": (6, 7, 0),
    "attention": (10, 8, 1),
}


@cache
def _thread_pool() -> ctypes.CDLL:
    return load_library(["threads.c"], ["-DELEMENT_BYTES=4"], shared_symbols=True)


@cache
def _library(flags: tuple[str, ...], dtype: torch.dtype, head_dims: tuple[int, int] | None) -> ctypes.CDLL:
    flags += (f"-DELEMENT_BYTES={ {torch.float32: 4, torch.bfloat16: 2}[dtype] }",)
    if head_dims is None:
        library = load_library(["linear.c", "pointwise.c", "copy.c"], flags)
    else:
        flags += (f"-DKEY_DIM={head_dims[0]}", f"-DVALUE_DIM={head_dims[1]}")
        library = load_library(["attention.c", "rope.c"], flags)
    for name, (pointers, integers, floats) in _ARGUMENT_COUNTS.items():
        if function := getattr(library, name, None):
            function.restype = None
            function.argtypes = (
                [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers + [ctypes.c_float] * floats
            )
    return library


def _address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    assert tensor.is_contiguous()
    return tensor.data_ptr()


class PackedLinear:
    """A weight in the panels that `linear.c` describes."""

    def __init__(self, library: ctypes.CDLL, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._multiply = library.linear
        self._outputs, self._inputs = weight.shape
        self._bias = None if bias is None else bias.to(dtype)
        # Widening bfloat16 is exact, so such weights stay narrow in float32 too, and half the bytes are read.
        narrow = torch.bfloat16 in (dtype, weight.dtype)
        weight = weight.to(torch.bfloat16 if narrow else torch.float32)
        width = library.panel_width()
        halves = F.pad(weight, (0, 0, 0, -self._outputs % width)).view(-1, 2, width // 2, self._inputs)
        self._panels = (halves.permute(0, 3, 2, 1) if narrow else halves.permute(0, 3, 1, 2)).contiguous()
        self._dtype = dtype

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, inputs = x.shape
        assert inputs == self._inputs
        x = x.float()
        out = torch.empty(rows, self._outputs, dtype=self._dtype)
        pointers = map(_address, (x, self._panels, self._bias, residual, out))
        self._multiply(*pointers, rows, inputs, self._outputs, self._panels.element_size())
        return out


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, threads: int, compiler_flags: Sequence[str] = ()) -> None:
        self._flags = tuple(compiler_flags)
        _thread_pool().start_threads(ctypes.c_int64(threads))

    def linear(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Linear:
        return PackedLinear(_library(self._flags, dtype, None), weight, bias, dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        _library(self._flags, x.dtype, None).rms_norm(*map(_address, (x, weight, out)), *x.shape, eps)
        return out

    def silu_gate(self, gate_and_up: Tensor) -> Tensor:
        tokens, width = gate_and_up.shape
        out = gate_and_up.new_empty(tokens, width // 2)
        _library(self._flags, out.dtype, None).silu_gate(_address(gate_and_up), _address(out), *out.shape)
        return out

    def copy_pages(self, target: Tensor, target_pages: Tensor, source: Tensor, source_pages: Tensor) -> None:
        _, heads, run = target.shape
        _library(self._flags, target.dtype, None).copy_pages(
            *(target.data_ptr(), _address(target_pages), source.data_ptr(), _address(source_pages)),
            *(
                len(target_pages),
                heads,
                *(size * target.element_size() for size in (*target.stride()[:2], run)),
            ),
        )

    def rope_and_write(self, qkv: Tensor, rotation: Tensor | None, kv: LayerKV, batch: PagedBatch) -> Tensor:
        _, kv_heads, page_size, key_dim = kv.keys.shape
        value_dim = kv.values.shape[-1]
        tokens, width = qkv.shape
        query_heads = (width - kv_heads * value_dim) // key_dim - kv_heads
        queries = qkv.new_empty(tokens, query_heads, key_dim)
        _library(self._flags, qkv.dtype, (key_dim, value_dim)).rope_and_write(
            *map(_address, (qkv, rotation, batch.write_slots, queries)),
            *(kv.keys.data_ptr(), kv.values.data_ptr()),
            *(tokens, query_heads, kv_heads, 0 if rotation is None else rotation.shape[1] // 2),
            *(page_size, *kv.keys.stride()[:2]),
        )
        return queries

    def attention(
        self,
        queries: Tensor,
        kv: LayerKV,
        batch: PagedBatch,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        _, kv_heads, page_size, value_dim = kv.values.shape
        tokens, query_heads, key_dim = queries.shape
        out = queries.new_empty(tokens, query_heads, value_dim)
        _library(self._flags, out.dtype, (key_dim, value_dim)).attention(
            *(_address(queries), kv.keys.data_ptr(), kv.values.data_ptr(), _address(sinks), _address(out)),
            *map(_address, (batch.query_starts, batch.lengths, batch.first_positions, batch.table_rows)),
            *(batch.page_table.data_ptr(), batch.lengths.shape[0], query_heads, kv_heads),
            *(page_size, *kv.keys.stride()[:2], batch.page_table.stride(0), window or 0, scale),
        )
        return out
