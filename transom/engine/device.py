"""The little that differs between a CPU and a GPU: copies that do not wait, and memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transom.engine.config import GPU_MEMORY_SHARE
from transom.errors import SetupError

_CPU_KV_BYTES = 2 << 30


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise SetupError(f"--device {name} was asked for, but PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def use_in_this_thread(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton launches on the thread's current device


def default_kv_memory(device: torch.device, share: float) -> int:
    """Call it with the weights loaded. `share` is this worker's part of the GPU."""
    if device.type == "cpu":
        return _CPU_KV_BYTES
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowance = total * share * GPU_MEMORY_SHARE - torch.cuda.memory_reserved(device)
    return max(0, int(min(allowance, free * GPU_MEMORY_SHARE)))


def upload(values: Any, dtype: type[np.generic], device: torch.device) -> Tensor:
    """Copy an array or nested lists to the device, without waiting for the step in flight."""
    tensor = torch.from_numpy(np.array(values, dtype=dtype, order="C"))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], list[int]]:
    """Start a copy to the host. The returned function waits for it, and so for all work queued before."""
    if tensor.device.type == "cpu":
        return tensor.tolist
    host = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.Event(blocking=True)
    copied.record()

    def wait() -> list[int]:
        copied.synchronize()
        return host.tolist()

    return wait
