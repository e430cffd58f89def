"""What all towers do with what they are given: choosing a video's frames, and moving data to the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from transom.models.towers.plan import VideoFacts

_JITTER = 0.0015  # some containers keep times in whole milliseconds
_ROUNDING = 1e-6
_UNIT_ROWS = 1024
MOST_UNIT_BYTES = 256 << 20


def shown_at(times: NDArray[np.float64], moments: NDArray[np.float64]) -> NDArray[np.int64]:
    return np.searchsorted(times, moments + _ROUNDING, side="right") - 1


def spread_frames(times: NDArray[np.float64], count: int, first: int = 0, last: int = -1) -> list[int]:
    """The frames on show at evenly spaced times from frame `first` to frame `last`, without repeats."""
    last %= len(times)
    if np.abs(times - np.linspace(0, times[-1], len(times))).max() <= _JITTER:
        # At a constant rate frames are counted, or rounding could pick a neighbour of the references' choice.
        shown = np.linspace(first, last, count).astype(np.int64)
    else:
        shown = shown_at(times, np.linspace(times[first], times[last], count))
    return [int(frame) for frame in np.unique(shown)]


def whole(value: float) -> int:
    """Floor, for a product of times that may have come out just under a whole number."""
    return int(value + _ROUNDING)


def clock(seconds: float) -> str:
    return "{:02}:{:02}".format(*divmod(whole(seconds), 60))


def frame_runs(video: VideoFacts, frames: Sequence[int], group: int, rows: int) -> list[Sequence[int]]:
    """A run for each unit, where `group` frames make `rows` rows. Large frames make runs shorter."""
    groups = min(_UNIT_ROWS // rows, MOST_UNIT_BYTES // (group * video.height * video.width * 3))
    return video.split(frames, group, group * max(groups, 1))


def blank_frames(count: int, pixels: int) -> NDArray[np.uint8]:
    """Squares of at least so many pixels. Never written, they take no host memory."""
    side = math.isqrt(pixels - 1) + 1
    return np.zeros((count, side, side, 3), np.uint8)


def to_device(data: NDArray[np.uint8] | NDArray[np.float32], device: torch.device) -> Tensor:
    return torch.from_numpy(np.require(data, requirements=["C", "W"])).to(device)
