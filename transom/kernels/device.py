"""The little that differs between a CPU and a GPU: copies that do not wait, and memory."""

import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from transom.errors import SetupError
from transom.kernels.operands import FP8

_HOST_TIMES_DEVICE, _HOST_SHARE_OF_RAM = 3, 1 / 16  # so that eight ranks take half of a machine
_thread = threading.local()

Recorder = Callable[[Callable[[], object]], Callable[[], object]]


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0) + local_rank
    if index >= (count := torch.cuda.device_count()):
        asker = f"rank {local_rank} of --tp and --dp" if local_rank else f"--device {name}"
        raise SetupError(f"{asker} needs GPU {index}, but PyTorch sees {count} GPUs")
    return torch.device("cuda", index)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def choose_kv_dtype(name: str, activations: torch.dtype) -> torch.dtype:
    return FP8 if name == "fp8" else activations


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_fp8(device: torch.device, subject: str) -> None:
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (9, 0):
        raise SetupError(
            f"{subject} needs a GPU of sm_90 or newer, such as an H100, "
            f"and {torch.cuda.get_device_name(device)} is sm_{capability[0]}{capability[1]}"
        )


def use_in_this_thread(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton launches on the thread's current device


def default_host_memory(device: torch.device, kv_memory: int) -> int:
    """Host memory copies the device's pages, so it is of use only if it is the larger."""
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        ram = min(ram, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    memory = min(_HOST_TIMES_DEVICE * kv_memory, int(ram * _HOST_SHARE_OF_RAM))
    return memory if device.type == "cuda" and memory > kv_memory else 0


def allocate_pinned(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can reach. PyTorch's pinning would round its size up to a power of two."""
    tensor = torch.empty(shape, dtype=dtype)
    if device.type == "cuda" and tensor.numel():
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
        weakref.finalize(tensor, runtime.cudaHostUnregister, tensor.data_ptr())
    return tensor


def side_stream(device: torch.device) -> AbstractContextManager[object]:
    """Within it, this thread's work on the device runs beside the model's."""
    if device.type == "cpu":
        return nullcontext()
    if not hasattr(_thread, "stream"):
        _thread.stream = torch.cuda.Stream(device)
    return torch.cuda.stream(_thread.stream)


class Mark(NamedTuple):
    """A point in a stream of work. A CPU does its work at once, so there is never anything to wait for."""

    event: torch.cuda.Event | None

    def block_thread(self) -> None:
        if self.event:
            self.event.synchronize()


def mark(device: torch.device) -> Mark:
    if device.type != "cuda":
        return Mark(None)
    event = torch.cuda.Event(blocking=True)
    event.record()
    return Mark(event)


def cuda_recorder(device: torch.device) -> Recorder:
    """It turns functions over fixed buffers into CUDA graphs, which share one memory pool."""
    gc.collect()  # a dead engine's graphs, since streams are used again
    # Freeing a graph frees its stream's cuBLAS workspace, so only graphs that die together share a stream.
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(function: Callable[[], object]) -> Callable[[], object]:
        function()  # kernels compile, and NCCL connects, on first use
        graph = torch.cuda.CUDAGraph()
        with _no_collection(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            function()
        graph.replay()  # the first launch takes device memory
        return graph.replay

    return record


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing any graph during a capture would spoil it (pytorch/pytorch#161037)."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def upload(values: Any, dtype: type[np.generic], device: torch.device) -> Tensor:
    """Copy an array or nested lists to the device, without waiting for the step in flight."""
    tensor = torch.from_numpy(np.array(values, dtype=dtype, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def download(tensor: Tensor) -> Callable[[], list[Any]]:
    """Start a copy to the host. The returned function waits for it, and so for all work queued before."""
    if not tensor.is_cuda:
        return tensor.tolist
    host = tensor.to("cpu", non_blocking=True)
    copied = mark(tensor.device)

    def wait() -> list[Any]:
        copied.block_thread()
        return host.tolist()

    return wait
