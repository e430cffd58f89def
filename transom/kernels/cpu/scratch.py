"""Memory for a recorded function's tensors, which keep their addresses from one replay to the next."""

import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Scratch:
    """Layers take turns with the same few blocks, which keeps a recording small and in the cache."""

    def __init__(self) -> None:
        self.blocks: dict[int, NDArray[np.uint8]] = {}  # by address
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def lease(self, like: Tensor) -> Tensor:
        """A tensor whose block is free for the next once no view of it is left."""
        if not like.nbytes:
            return like
        free = self._free[size := like.untyped_storage().nbytes()]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8).numpy()
        self.blocks[block.ctypes.data] = block
        lease = block[:]
        weakref.finalize(lease, free.append, block)
        return _shaped(lease, like)

    def unleased(self, tensor: Tensor) -> Tensor:
        """The same bytes, without a hold on their block."""
        block = self.blocks.get(tensor.untyped_storage().data_ptr())
        return tensor if block is None else _shaped(block, tensor)


def _shaped(block: NDArray[np.uint8], like: Tensor) -> Tensor:
    return (
        torch.from_numpy(block).view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())
    )
