"""Weights and media that are the same under every version of NumPy and torch, and stand-ins for files."""

import math
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch


def generator(name):
    return np.random.RandomState(zlib.crc32(name.encode()))  # its stream is frozen, unlike Generator's


def seeded(name, *shape):
    """Scaled so that every tensor matters to the output."""
    values = torch.from_numpy(generator(name).standard_normal(shape)).float()
    if name.endswith(".sinks"):
        return 2 + values
    if name.startswith("speech_embeddings") or "embed_tokens" in name or "position_embedding" in name:
        return values
    if len(shape) > 1:
        return values / math.sqrt(math.prod(shape[1:]))
    return 0.2 * values + name.endswith(".weight")


def frames(count, height, width):
    return generator(f"{count} {height} {width}").randint(0, 256, (count, height, width, 3), np.uint8)


def sound(rate, samples):
    """A rising tone in noise whose loudness swings, so that no two moments are alike."""
    t, noise = np.arange(samples) / rate, generator(f"{rate} {samples}").standard_normal(samples)
    return (0.3 * np.sin(2 * np.pi * t * (200 + 25 * t)) + 0.05 * noise * np.exp(np.sin(7 * t))).astype(
        np.float32
    )


class Sound(NamedTuple):
    rate: int
    samples: int


@dataclass
class Video:
    height: int
    width: int
    times: np.ndarray
    duration: float

    @classmethod
    def steady(cls, count, fps, height=64, width=96):
        return cls(height, width, np.arange(count) / fps, count / fps)

    def split(self, frames, multiple, most):
        assert len(frames) % multiple == most % multiple == 0
        return [frames[start : start + most] for start in range(0, len(frames), most)]


def batch(plan, pixels=None, samples=None):
    """What the service would decode for each unit."""
    return [
        (
            unit,
            samples[unit.samples.start : unit.samples.stop]
            if unit.samples
            else pixels[list(unit.frames or [0])],
        )
        for unit in plan.units
    ]
