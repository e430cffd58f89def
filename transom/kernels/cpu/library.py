"""Which C files make which library, and how their functions are called."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from transom.kernels.cpu.build import load_library
from transom.kernels.operands import FP8

_ELEMENT_FLAGS = {torch.float32: "-DELEMENT_BYTES=4", torch.bfloat16: "-DELEMENT_BYTES=2"}
# Each function takes pointers, then integers, then floats.
_ARGUMENT_COUNTS = {
    "start_threads": (0, 1, 0),
    "copy_pages": (4, 5, 0),
    "linear": (5, 5, 0),
    "quantise_panels": (3, 3, 0),
    "pack": (5, 3, 0),
    "route": (7, 4, 1),
    "experts": (11, 6, 2),
    "rms_norm": (4, 2, 1),
    "silu_gate": (2, 2, 0),
    "gelu_gate": (2, 2, 0),
    "rope_and_write": (8, 8, 1),
    "attention": (11, 8, 1),
    "sample": (6, 2, 0),
    "resolve": (16, 7, 0),
}
_functions: list[Any] = []  # of every library that is loaded


@cache
def common_library() -> ctypes.CDLL:
    """The thread pool that the others call, and what works on bytes of any type."""
    return _load(
        ["threads.c", "grid.c", "copy.c", "replay.c", "resolve.c"],
        [_ELEMENT_FLAGS[torch.float32]],
        shared_symbols=True,
    )


@cache
def token_library(dtype: torch.dtype) -> ctypes.CDLL:
    return _load(["linear.c", "pointwise.c"], [_ELEMENT_FLAGS[dtype]])


@cache
def variant_library(source: str, dtype: torch.dtype, *definitions: str) -> ctypes.CDLL:
    """What only some models need. A definition is `NAME=value`, for a build flag that `source` describes."""
    return _load([source], [_ELEMENT_FLAGS[dtype], *(f"-D{each}" for each in definitions)])


@cache
def int8_library() -> ctypes.CDLL:
    """One build reads inputs of either dtype."""
    return _load(["int8.c"], [_ELEMENT_FLAGS[torch.float32], "-ffp-contract=off"])


@cache
def int16_library() -> ctypes.CDLL:
    return _load(["int16.c"], [_ELEMENT_FLAGS[torch.bfloat16]])


@cache
def sample_library() -> ctypes.CDLL:
    return _load(["sample.c"], [_ELEMENT_FLAGS[torch.float32]])


@cache
def kv_library(
    source: str, dtype: torch.dtype, kv_dtype: torch.dtype, key_dim: int, value_dim: int, *flags: str
) -> ctypes.CDLL:
    assert kv_dtype in (dtype, FP8)
    layout = [f"-DFP8_KV={int(kv_dtype == FP8)}", f"-DKEY_DIM={key_dim}", f"-DVALUE_DIM={value_dim}"]
    # A fused multiply-add could move a key across an FP8 rounding boundary. Attention unrolls its own loops,
    # so -O3 would only take longer.
    tuning = ["-ffp-contract=off"] if source == "rope.c" else ["-O2", "-ftree-vectorize"]
    return _load([source], [*tuning, _ELEMENT_FLAGS[dtype], *layout, *flags])


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    assert tensor.is_contiguous()
    return tensor.data_ptr()


@dataclass(frozen=True, slots=True)
class KernelCall:
    function: Any
    arguments: tuple[Any, ...]

    def __call__(self) -> None:
        self.function(*self.arguments)


@contextmanager
def noting_calls(calls: list[Callable[[], object]]) -> Iterator[None]:
    """Add this thread's calls of kernels to `calls`. Their libraries must be loaded already."""
    thread, watched = threading.get_ident(), list(_functions)

    def note(result: None, function: Any, arguments: tuple[Any, ...]) -> None:
        if threading.get_ident() == thread:
            calls.append(KernelCall(function, arguments))

    for function in watched:
        function.errcheck = note  # ctypes' hook after each call
    try:
        yield
    finally:
        for function in watched:
            del function.errcheck
    assert len(watched) == len(_functions)


def _load(sources: Sequence[str], flags: Sequence[str], *, shared_symbols: bool = False) -> ctypes.CDLL:
    library = load_library(sources, flags, shared_symbols=shared_symbols)
    for name, (pointers, integers, floats) in _ARGUMENT_COUNTS.items():
        if function := getattr(library, name, None):
            function.restype = None
            function.argtypes = (
                [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers + [ctypes.c_float] * floats
            )
            _functions.append(function)
    return library
