"""Pillow's Lanczos resize of 8-bit pictures, bit for bit, on any device."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_LOBES = 3
_ONE = 1 << 22  # Pillow's fixed point. Sums of such weights times bytes are exact in float64.
LONGEST_SIDE = 65_535  # as in JPEG. The weights take some 300 bytes for each pixel of a side.
_BLOCK = 32  # outputs per product


def resize(pixels: Tensor, height: int, width: int) -> Tensor:
    """uint8 [..., height, width]. Each pass rounds to bytes, so their order shows."""
    old_height, old_width = pixels.shape[-2:]
    if old_height - height > max(2 * (old_width - width), 0):  # as Pillow 13 decides
        return _pass(_pass(pixels, -2, height), -1, width)
    return _pass(_pass(pixels, -1, width), -2, height)


def _pass(pixels: Tensor, axis: int, size: int) -> Tensor:
    if pixels.shape[axis] == size:
        return pixels
    shape = list(pixels.shape)
    shape[axis] = size
    result = pixels.new_empty(shape)
    starts, sizes, joined = _blocks(pixels.shape[axis], size)
    bands = joined.to(pixels.device).split(sizes)
    for start, band, target in zip(starts, bands, result.split(_BLOCK, axis), strict=True):
        weights = band.view(target.shape[axis], -1)
        source = pixels.narrow(axis, start, weights.shape[1])
        source = source.to(torch.float64, memory_format=torch.contiguous_format)
        sums = source @ weights.T if axis == -1 else weights @ source
        target.copy_(sums.add_(0.5).clamp_(0, 255))  # the copy truncates
    return result


@lru_cache(maxsize=16)
def _blocks(old: int, new: int) -> tuple[list[int], list[int], Tensor]:
    """Each block of outputs' first input and number of weights, and all the weights: the matrix's band."""
    scale = old / new
    stretch = max(scale, 1.0)
    support = _LOBES * stretch
    centres = (np.arange(new)[:, None] + 0.5) * scale
    starts = np.maximum((centres - support + 0.5).astype(np.int64), 0)
    stops = np.minimum((centres + support + 0.5).astype(np.int64), old)
    inputs = starts + np.arange(2 * math.ceil(support) + 1)
    x = (inputs - centres + 0.5) * (1 / stretch)
    taps = np.sinc(x) * np.sinc(x / _LOBES) * ((inputs < stops) & (x >= -_LOBES) & (x < _LOBES))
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
