"""A CPU's counterpart of a CUDA graph: a function's calls are noted once, and then repeated without it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from transom.kernels.cpu.library import noting_calls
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
    """Making it runs the function, which must work on fixed buffers and read no values."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._recording = _Recording()
        with self._recording, noting_calls(self._recording.calls):
            function()

    def __call__(self) -> None:
        for call in self._recording.calls:
            call()


class _Recording(TorchFunctionMode):
    """Kernels are noted with bare addresses, so every tensor that is made here must stay allocated."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self._scratch = Scratch()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(function, *args, **(kwargs or {}))
        result, name = call(), function.__name__
        if name in _ALLOCATIONS:
            return self._scratch.lease(result)
        in_place = bool(args) and result is args[0] and name not in _CONVERSIONS
        if in_place or name == "__setitem__" or "out" in call.keywords:
            self.calls.append(call)
        elif args and _is_view(result, args[0]):
            pass
        elif isinstance(result, Tensor):
            self.calls.append(lambda: result.copy_(call()))
        elif name not in _READ_NO_VALUES:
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
