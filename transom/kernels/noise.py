"""The noise of a seeded draw. Every back end computes the same bits, from the seed, position and token."""

import torch
from torch import Tensor

# Takes 31 bits to a float32 that is below one even after rounding.
UNIFORM_SCALE = (1 - 2.0**-24) * 2.0**-31
_WORD = 0xFFFFFFFF


def exponential_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """Float32 [lines, vocab_size]. A token's hash has only 32 bits, which every vector unit multiplies."""
    stream = _mix(_mix(seeds) + positions)[:, None]
    bits = torch.arange(vocab_size, device=seeds.device) * 0x9E3779B9 + stream & _WORD
    bits = (bits ^ bits >> 16) * 0x85EBCA6B + _shift(stream, 32) & _WORD
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & _WORD
    uniform = (((bits ^ bits >> 16) >> 1).float() + 0.5) * UNIFORM_SCALE
    return -(-uniform).log1p()


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser, in signed arithmetic."""
    x = (x ^ _shift(x, 30)) * -0x40A7B892E31B1A47
    x = (x ^ _shift(x, 27)) * -0x6B2FB644ECCEEE15
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)
