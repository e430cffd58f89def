"""Stands in for CUDA graphs in tests and rehearsals on a CPU, and is as unforgiving.

It notes a function's operators, collectives and kernel launches once, and repeats only those, so whatever a
capture would freeze stays frozen. All its recordings share their scratch, and leave it full of NaN.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._C._distributed_c10d import FakeWork, Work
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from transom.engine.step.graph_plan import GraphPlan, plan_graphs, run_again
from transom.kernels.cpu.library import noting_calls
from transom.kernels.cpu.scratch import Scratch
from transom.kernels.reference import Kernels

_POISON = 0xFF  # NaN as any float, and -1 as any integer
_INDEXING = {"index", "index_put", "index_put_"}


class CaptureError(RuntimeError):
    pass


def plan_strictly(kernels: Kernels, *arguments: Any, **options: Any) -> GraphPlan | None:
    """In place of `plan_graphs`, it records the steps whose Python would be run again."""
    plan = plan_graphs(kernels, *arguments, **options)
    return plan._replace(record=StrictRecorder(kernels)) if plan and plan.record is run_again else plan


class StrictRecorder:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._scratch = kernels, _Scratch()

    def __call__(self, function: Callable[[], object]) -> Callable[[], object]:
        recording = _Recording(self._scratch)
        launch = partial(recording.launch, getattr(self._kernels, "launch", None))  # only Triton's have one
        with (
            patch.object(self._kernels, "launch", launch, create=True),
            noting_calls(recording.calls),
            _NoHostReads(),
            recording,
        ):
            function()
        return recording.replay


def refuse_host_work(operator: Any, arguments: Any) -> None:
    """Raise for an operator that makes a GPU wait for the host, or the host for a GPU."""
    name = operator.overloadpacket.__name__
    if name in _INDEXING:
        reads = any(index.dtype == torch.bool for index in _tensors(arguments[1]))
    else:
        reads = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
            operator.tags
        )
    if reads:
        raise CaptureError(f"{name} reads values on the host")
    if name == "lift_fresh":  # a tensor was made from the host's data
        raise CaptureError(f"{name} copies between the host and the device")


class _NoHostReads(TorchFunctionMode):
    """On a CPU, these never reach an operator."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("tolist", "numpy", "__array__", "cpu"):
            raise CaptureError(f"{function.__name__} reads values on the host")
        return function(*args, **(kwargs or {}))


class _Scratch(Scratch):
    def __init__(self) -> None:
        super().__init__()
        self.blocks: dict[int, NDArray[np.uint8]] = {}  # by address

    def lease(self, like: Tensor) -> Tensor:
        storage = (leased := super().lease(like)).untyped_storage()
        if leased.nbytes and storage.data_ptr() not in self.blocks:
            memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
            self.blocks[storage.data_ptr()] = np.asarray(memory)
        return leased

    def unleased(self, tensor: Tensor) -> Tensor:
        """The same bytes, without a hold on their block."""
        if (block := self.blocks.get(tensor.untyped_storage().data_ptr())) is None:
            return tensor
        values = torch.from_numpy(block).view(tensor.dtype)
        return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Recording(TorchDispatchMode):
    def __init__(self, scratch: _Scratch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], object]] = []
        self._scratch = scratch
        self._addresses: set[int] = set()

    def replay(self) -> None:
        for call in self.calls:
            call()
        for address in self._addresses:
            self._scratch.blocks[address].fill(_POISON)

    def launch(self, launch: Any, *args: Any, **kwargs: Any) -> None:
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
        ):  # the interpreter has tensors of its own
            self.calls.append(self._bound(launch, args, kwargs))
            self.calls[-1]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        refuse_host_work(operator, args)
        result, call = operator(*args, **kwargs), self._bound(operator, args, kwargs)
        if operator.namespace == "c10d":
            self.calls.append(lambda: _wait(call()))
            _wait(result)  # here, since gloo copies tensors as it waits, and that must not be noted again
            result = tree_map_only(torch.ScriptObject, lambda _: FakeWork().boxed(), result)
        elif operator._schema.is_mutable:
            self.calls.append(call)
        elif _addresses(result).isdisjoint(_addresses(args)):  # not a view
            is_empty = "empty" in operator.__name__
            result = tree_map_only(Tensor, partial(self._lease, filled=not is_empty), result)
            if not is_empty:
                outputs = [*map(self._scratch.unleased, _tensors(result))]
                self.calls.append(lambda: torch._foreach_copy_(outputs, _tensors(call())))
        return result

    def _lease(self, tensor: Tensor, *, filled: bool) -> Tensor:
        leased = self._scratch.lease(tensor)
        self._addresses |= _addresses(leased)
        return leased.copy_(tensor) if filled else leased

    def _bound(self, function: Any, args: Any, kwargs: Any) -> Callable[[], object]:
        args, kwargs = tree_map_only(Tensor, self._scratch.unleased, (args, kwargs))
        return partial(function, *args, **kwargs)


def _wait(collective: object) -> None:
    Work.unbox(tree_leaves(collective)[-1]).wait()


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _addresses(tree: object) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(tree) if tensor.nbytes}
