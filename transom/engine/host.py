"""The bytes of the host tier, and their way to and from the device."""

import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from transom.engine.device import allocate_pinned, mark, side_stream, upload
from transom.kernels.reference import Kernels
from transom.kv.layout import PoolName, PoolSizes
from transom.scheduler.step import Copy, SaveEnded


class HostMemory:
    """On a GPU, copies run on streams of their own. They only touch pages that no earlier step still uses."""

    def __init__(
        self,
        device_pools: Mapping[PoolName, Tensor],
        sizes: PoolSizes,
        windowed_layers: Sequence[bool],
        kernels: Kernels,
    ) -> None:
        self._device_pools, self._kernels = device_pools, kernels
        self._device = device_pools["full"].device
        self.pools: dict[PoolName, Tensor] = {
            name: allocate_pinned((getattr(sizes, name), *pool.shape[1:]), pool.dtype, self._device)
            for name, pool in device_pools.items()
        }
        self._layers: list[tuple[PoolName, int]] = [
            ("window" if windowed else "full", windowed_layers[:layer].count(windowed))
            for layer, windowed in enumerate(windowed_layers)
        ]

    @torch.inference_mode()
    def copy(self, save: Copy) -> SaveEnded:
        """A page is one run of bytes, so the copy engine moves it without taking any of the GPU's cores."""
        began, host, device = time.perf_counter(), self.pools[save.pool], self._device_pools[save.pool]
        with side_stream(self._device):
            for source, target in zip(save.device_pages, save.host_pages, strict=True):
                host[target].copy_(device[source], non_blocking=True)
            copied = mark(self._device)
        copied.block_thread()
        return SaveEnded(save, time.perf_counter() - began)

    def load(self, loads: Sequence[Copy]) -> Iterator[None]:
        """Yield once for each layer of the model, when it may run. The copies run ahead of the layers."""
        if not loads:
            yield from (None for _ in self._layers)
            return
        landed = []
        with side_stream(self._device):
            pages = {name: self._page_numbers(loads, name) for name in self.pools}
            for name, layer in self._layers:
                targets, sources = pages[name]
                if len(targets):
                    device, host = self._device_pools[name][:, :, layer], self.pools[name][:, :, layer]
                    self._kernels.copy_pages(device, targets, host, sources)
                landed.append(mark(self._device))
        for copied in landed:
            copied.block_stream()
            yield

    def _page_numbers(self, loads: Sequence[Copy], pool: PoolName) -> tuple[Tensor, Tensor]:
        targets = [page for load in loads if load.pool == pool for page in load.device_pages]
        sources = [page for load in loads if load.pool == pool for page in load.host_pages]
        return upload(targets, np.int64, self._device), upload(sources, np.int64, self._device)
