"""The towers take all the GPU memory that they will ever need at start-up, before a neighbour can."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from transom.errors import SetupError
from transom.models.towers.inputs import blank_frames
from transom.models.towers.plan import Towers
from transom.wire.media import MediaOptions

logger = logging.getLogger(__name__)

_HEADROOM = 1.5  # for the gaps between tensors. V2.5's need 1.35 in a simulation of the allocator's best fit.


@contextmanager
def fitting(subject: str, device: torch.device, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Making a context, or loading a kernel, fails outside PyTorch's allocator.
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
            raise
        raise SetupError(
            f"{device} has too little free memory for {subject}. Choose another --device, or start the "
            f"encoder before the workers on this GPU and lower their --gpu-share.{remedy}"
        ) from error


def reserve_peak(towers: Towers, device: torch.device, most_pixels: int, most_rate: int) -> None:
    """Run the worst batch, and leave its peak in PyTorch's cache as one block, for any batch to split."""
    if device.type != "cuda":
        return
    with fitting("the encoder's largest batch", device, " A lower --max-pixels may help too."):
        # Libraries keep the workspaces that they take on first use, and those must not pin a large block.
        [small] = towers.plan_image(1, 1, MediaOptions(low_detail=True)).units
        towers.embed([(small, blank_frames(1, 1))])
        torch.cuda.reset_peak_memory_stats(device)
        towers.embed(towers.worst_batch(most_pixels, most_rate))
        torch.cuda.synchronize(device)
        peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        torch.cuda.empty_cache()
        torch.empty(int(peak * _HEADROOM), dtype=torch.uint8, device=device)
    held = torch.cuda.memory_reserved(device)
    logger.info(
        "the towers hold %.2f GiB of %s; their worst batch takes %.2f", held / 2**30, device, peak / 2**30
    )
