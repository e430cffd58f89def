"""A CPU's counterpart of a CUDA graph: a function's calls are noted once, and then repeated without it."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from transom.kernels.cpu.library import KernelCall, common_library, noting_calls
from transom.kernels.cpu.scratch import Scratch

_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
_CONVERSIONS = {"to", "float", "contiguous"}  # they return their input when there is nothing to do
_READ_NO_VALUES = {
    "__get__",
    "__len__",
    "data_ptr",
    "dim",
    "element_size",
    "is_contiguous",
    "numel",
    "size",
    "stride",
}


class Tape:
    """Making it runs the function without its products. It must work on fixed buffers and read no values."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._recording = _Recording()
        with _skipping_products(), self._recording, noting_calls(self._recording.calls):
            function()
        # C repeats each run of kernels, so that Python's lock is free for the scheduler meanwhile.
        self._calls: list[Callable[[], object]] = []
        for _, run in groupby(self._recording.calls, type):
            calls = list(run)
            kernels = [call for call in calls if isinstance(call, KernelCall)]
            self._calls += [_as_one_call(kernels)] if kernels else calls

    def __call__(self) -> None:
        for call in self._calls:
            call()


@contextmanager
def _skipping_products() -> Iterator[None]:
    common_library().skip_grids(ctypes.c_int64(True))
    try:
        yield
    finally:
        common_library().skip_grids(ctypes.c_int64(False))


class _NativeCall(ctypes.Structure):
    """`call` of replay.c."""

    _fields_ = (("function", ctypes.c_void_p), ("words", ctypes.c_int64 * 32), ("floats", ctypes.c_float * 8))


def _as_one_call(calls: Sequence[KernelCall]) -> Callable[[], object]:
    table = (_NativeCall * len(calls))()
    for entry, call in zip(table, calls, strict=True):
        function, arguments = call.function, call.arguments
        words = len(arguments) - function.argtypes.count(ctypes.c_float)
        entry.function = ctypes.cast(function, ctypes.c_void_p)
        entry.words[:words] = [value or 0 for value in arguments[:words]]
        entry.floats[: len(arguments) - words] = arguments[words:]
    return partial(common_library().replay, table, ctypes.c_int64(len(calls)))


class _Recording(TorchFunctionMode):
    """Kernels are noted with bare addresses, so every tensor that is made here must stay allocated."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self._scratch = Scratch()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(function, *args, **(kwargs or {}))
        result, name = call(), function.__name__
        if name in _READ_NO_VALUES and not isinstance(result, Tensor):  # most calls, so they leave first
            return result
        if name in _ALLOCATIONS:
            return self._scratch.lease(result)
        in_place = bool(args) and result is args[0] and name not in _CONVERSIONS
        if in_place or name == "__setitem__" or "out" in call.keywords:
            self.calls.append(call)
        elif args and _is_view(result, args[0]):
            pass
        elif isinstance(result, Tensor):
            self.calls.append(lambda: result.copy_(call()))
        else:
            raise RuntimeError(f"{name} reads values, which a replay would not read again")
        return result


def _is_view(result: object, source: object) -> bool:
    if isinstance(result, tuple) and result:
        return all(_is_view(part, source) for part in result)
    return (
        isinstance(result, Tensor)
        and isinstance(source, Tensor)
        and result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    )
