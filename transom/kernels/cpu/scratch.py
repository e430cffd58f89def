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
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def lease(self, like: Tensor) -> Tensor:
        """A tensor whose block is free for the next once no view of it is left."""
        if not like.nbytes:
            return like
        free = self._free[size := like.untyped_storage().nbytes()]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8).numpy()
        lease = block[:]
        weakref.finalize(lease, free.append, block)
        values = torch.from_numpy(lease).view(like.dtype)
        return values.as_strided(like.shape, like.stride(), like.storage_offset())
