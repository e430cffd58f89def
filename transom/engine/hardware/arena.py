"""The bytes of an arena: one allocation, which both pools see through strides of their own."""

from collections.abc import Callable

import torch
from torch import Tensor

from transom.checkpoint.spec import ModelSpec
from transom.kernels.paged import page_shape
from transom.kv.frames import ArenaSize, frame_bytes
from transom.kv.layout import KVLayout, PoolName


def allocate_arena(
    spec: ModelSpec, page_size: int, dtype: torch.dtype, size: ArenaSize, empty: Callable[[int], Tensor]
) -> tuple[Tensor, dict[PoolName, Tensor]]:
    """Return its values, which `empty` makes, and the two pools that overlap in them."""
    layout = KVLayout.of(spec, page_size, dtype.itemsize)
    frame = frame_bytes(layout, size.full_per_frame, size.window_per_frame) // dtype.itemsize
    values = empty(size.frames * frame)

    def pool(name: PoolName) -> Tensor:
        _, layers, run = page = page_shape(spec.full if name == "full" else spec.windowed, page_size)
        pages = size.numbers(name) if layers else 0
        return values.as_strided((pages, *page), (frame // size.per_frame(name), layers * run, run, 1))

    return values, {"full": pool("full"), "window": pool("window")}
