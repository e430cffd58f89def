"""Memory for weights, in huge pages where Linux grants them: a step reads every weight once."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_SLAB_BYTES, _LINE_BYTES = 64 << 20, 64


class HugePages:
    """Small matrices share a slab, which lives as long as they do. What is never written costs nothing."""

    def __init__(self) -> None:
        self._slab: mmap.mmap | None = None
        self._used = 0

    def empty(self, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        # Linux may have no huge pages, or no memory, which PyTorch then reports as callers expect.
        with suppress(OSError):
            if size:
                slab, offset = (_map(size), 0) if size > _SLAB_BYTES // 4 else self._share(size)
                return torch.frombuffer(slab, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)
        return torch.empty(shape, dtype=dtype)

    def _share(self, size: int) -> tuple[mmap.mmap, int]:
        if self._slab is None or self._used + size > _SLAB_BYTES:
            self._slab, self._used = _map(_SLAB_BYTES), 0
        offset, self._used = self._used, self._used + size + -size % _LINE_BYTES
        return self._slab, offset


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
