"""The bytes of the host tier, and their way to and from the device."""

import time
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from transom.checkpoint.spec import ModelSpec
from transom.engine.hardware.arena import allocate_arena
from transom.kernels.device import allocate_pinned, mark, side_stream, upload
from transom.kernels.reference import Kernels
from transom.kv.frames import ArenaSize
from transom.kv.layout import PoolName
from transom.wire.work import Copy, CopyEnded


class HostMemory:
    """On a GPU, copies run on streams of their own. They touch no page that a step in flight writes, and a
    step reads their pages only once they have ended."""

    def __init__(
        self,
        device_pools: Mapping[PoolName, Tensor],
        spec: ModelSpec,
        page_size: int,
        sizes: ArenaSize,
        kernels: Kernels,
    ) -> None:
        self._device_pools, self._kernels = device_pools, kernels
        self._device, dtype = device_pools["full"].device, device_pools["full"].dtype
        self.arena, self.pools = allocate_arena(
            spec, page_size, dtype, sizes, lambda values: allocate_pinned((values,), dtype, self._device)
        )

    @torch.inference_mode()
    def copy(self, copy: Copy) -> CopyEnded:
        """It blocks until the bytes have landed."""
        began, host, device = time.perf_counter(), self.pools[copy.pool], self._device_pools[copy.pool]
        with side_stream(self._device):
            if copy.upward:  # a request waits for these, so one kernel gathers them all
                targets, sources = (
                    upload(pages, np.int64, self._device) for pages in (copy.device_pages, copy.host_pages)
                )
                self._kernels.copy_pages(device.flatten(2), targets, host.flatten(2), sources)
            else:  # the copy engine takes none of the GPU's cores
                for source, target in zip(copy.device_pages, copy.host_pages, strict=True):
                    host[target].copy_(device[source], non_blocking=True)
            copied = mark(self._device)
        copied.block_thread()
        return CopyEnded(copy, time.perf_counter() - began)
