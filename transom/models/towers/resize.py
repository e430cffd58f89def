"""Pillow's resize of 8-bit pictures, bit for bit, on any device."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from transom.errors import MediaError

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which processors' configs use
_ONE = 1 << 22  # Pillow's fixed point. Sums of such weights times bytes are exact in float64.
_LONGEST_SIDE = 65_535  # as in JPEG. The weights take some 300 bytes for each pixel of a side.
_BLOCK = 32  # outputs per product


def _cubic(x: NDArray[np.float64]) -> NDArray[np.float64]:
    x = np.abs(x)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


# How far each filter reaches, and its weight at a distance within that.
FILTERS: dict[int, tuple[int, Callable[[NDArray[np.float64]], NDArray[np.float64]]]] = {
    LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    BILINEAR: (1, lambda x: 1 - np.abs(x)),
    BICUBIC: (2, _cubic),
}


def check_sides(height: int, width: int) -> None:
    if max(height, width) > _LONGEST_SIDE:
        raise MediaError(f"at {width} x {height} pixels, a side is over the limit of {_LONGEST_SIDE:,}")


def resize(pixels: Tensor, height: int, width: int, resample: int) -> Tensor:
    """uint8 [..., height, width]. Each pass rounds to bytes, so their order shows."""
    old_height, old_width = pixels.shape[-2:]
    if old_height - height > max(2 * (old_width - width), 0):  # as Pillow 13 decides
        return _pass(_pass(pixels, -2, height, resample), -1, width, resample)
    return _pass(_pass(pixels, -1, width, resample), -2, height, resample)


def _pass(pixels: Tensor, axis: int, size: int, resample: int) -> Tensor:
    if pixels.shape[axis] == size:
        return pixels
    shape = list(pixels.shape)
    shape[axis] = size
    result = pixels.new_empty(shape)
    starts, sizes, joined = _blocks(pixels.shape[axis], size, resample)
    bands = joined.to(pixels.device).split(sizes)
    for start, band, target in zip(starts, bands, result.split(_BLOCK, axis), strict=True):
        weights = band.view(target.shape[axis], -1)
        source = pixels.narrow(axis, start, weights.shape[1])
        source = source.to(torch.float64, memory_format=torch.contiguous_format)
        sums = source @ weights.T if axis == -1 else weights @ source
        target.copy_(sums.add_(0.5).clamp_(0, 255))  # the copy truncates
    return result


@lru_cache(maxsize=16)
def _blocks(old: int, new: int, resample: int) -> tuple[list[int], list[int], Tensor]:
    """Each block of outputs' first input and number of weights, and all the weights: the matrix's band."""
    (reach, weigh), scale = FILTERS[resample], old / new
    stretch = max(scale, 1.0)
    support = reach * stretch
    centres = (np.arange(new)[:, None] + 0.5) * scale
    starts = np.maximum((centres - support + 0.5).astype(np.int64), 0)
    stops = np.minimum((centres + support + 0.5).astype(np.int64), old)
    inputs = starts + np.arange(2 * math.ceil(support) + 1)
    x = (inputs - centres + 0.5) * (1 / stretch)
    taps = weigh(x) * ((inputs < stops) & (x >= -reach) & (x < reach))
    taps /= taps.cumsum(axis=1)[:, -1:]  # summed in Pillow's order
    taps = np.trunc(taps * _ONE + np.copysign(0.5, taps)) / _ONE
    firsts, bands = [], []
    for first in range(0, new, _BLOCK):
        own = slice(first, first + _BLOCK)
        start, stop = int(starts[own].min()), int(stops[own].max())
        band = np.zeros((len(taps[own]), inputs[own].max() + 1 - start))
        np.put_along_axis(band, inputs[own] - start, taps[own], axis=1)
        firsts.append(start)
        bands.append(band[:, : stop - start].ravel())
    return firsts, [len(band) for band in bands], torch.from_numpy(np.concatenate(bands))
