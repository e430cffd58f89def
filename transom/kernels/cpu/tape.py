"""A CPU's counterpart of a CUDA graph: a function's calls are noted once, and then repeated without it."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from transom.kernels.cpu.library import noting_calls

_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
_CONVERSIONS = {"to", "float", "contiguous"}  # they return their input when there is nothing to do
_READ_NO_VALUES = {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "size", "stride"}


class Tape:
    """The function must work on fixed buffers. If it turns out to read values, it is simply run each time."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._is_recorded = False
        self._whole: _Recording | None = None

    def __call__(self) -> None:
        if self._whole:
            for call in self._whole.calls:
                call()
        elif self._is_recorded:
            self._function()
        else:
            recording = _Recording()
            with recording, noting_calls(recording.calls):
                self._function()
            self._is_recorded, self._whole = True, recording if recording.is_whole else None


class _Recording(TorchFunctionMode):
    """Kernels are noted with bare addresses, so every tensor that is made here must stay allocated."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self.is_whole = True
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(function, *args, **(kwargs or {}))
        result, name = call(), function.__name__
        if name in _ALLOCATIONS:
            return self._reused(result)
        in_place = bool(args) and result is args[0] and name not in _CONVERSIONS
        if in_place or name == "__setitem__" or "out" in call.keywords:
            self.calls.append(call)
        elif args and _is_view(result, args[0]):
            pass
        elif isinstance(result, Tensor):
            self.calls.append(lambda: result.copy_(call()))
        elif name not in _READ_NO_VALUES:
            self.is_whole = False
        return result

    def _reused(self, like: Tensor) -> Tensor:
        """Layers take turns with the same few buffers, which keeps a tape small and in the cache."""
        if not like.nbytes:
            return like
        free = self._free[like.nbytes]
        block = free.pop() if free else torch.empty(like.nbytes, dtype=torch.uint8).numpy()
        lease = block[:]  # it lives as long as any view of the tensor does
        weakref.finalize(lease, free.append, block)
        return torch.from_numpy(lease).view(like.dtype).view(like.shape)


def _is_view(result: object, source: object) -> bool:
    if isinstance(result, tuple) and result:
        return all(_is_view(part, source) for part in result)
    return (
        isinstance(result, Tensor)
        and isinstance(source, Tensor)
        and result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    )
