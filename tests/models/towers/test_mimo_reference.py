"""MiMo-V2.5's towers against independent implementations, whose outputs are in mimo_reference.npz.

They ran in float32 on a CPU, with torch 2.13.0 and transformers 5.27.1, on the weights of
`small_towers.write` and on the inputs named here:

- pixels, mel frames and token ids: `MiMoVLProcessor` of vllm 0.35.0, with torchaudio 2.11.1 and a tokenizer
  that gives a text's bytes. The video's frames were given to it already sampled.
- vision rows: `MiMoVisionTransformer` of nemo-automodel 0.7.0. For "rms rows", torch's RMSNorm took the
  place of its merger's norm.
- audio features, codes and rows: `mimo_audio.py` of vllm 0.35.0, with dense masked attention in place of
  FlashAttention. It got one segment at a time, since in a batch its padding changes a short one's last
  code. For "unmasked features", its config had neither causality nor a window.

Of mel frames and features, 12 evenly spaced ones are kept, the first and last among them.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.models.towers import small_towers
from tests.models.towers.seeded import Sound, Video, batch, frames, sound
from transom.models.towers.plan import Slice
from transom.wire.media import MediaOptions

with np.load(Path(__file__).with_name("mimo_reference.npz")) as file:
    REFERENCE = {name: torch.from_numpy(values) for name, values in file.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_towers.write(tmp_path_factory.mktemp("towers"))


@pytest.fixture(scope="module")
def towers(folder):
    return small_towers.load(folder)


def ids(plan):
    spelled = {str: str.encode, int: lambda token: [token], Slice: lambda s: [s.token] * (s.stop - s.start)}
    return [token for part in plan.layout for token in spelled[type(part)](part)]


def assert_matches(actual, name, tolerance=1e-4):
    torch.testing.assert_close(actual, REFERENCE[name], atol=tolerance, rtol=0)


def assert_heard(rows, name):
    """Rounding can flip a near-tie between codes, and with it a row."""
    assert ((rows - REFERENCE[name][: len(rows)]).abs().amax(dim=1) > 1e-4).sum() <= 0.02 * len(rows)


def twelve(x):
    return x[torch.linspace(0, len(x) - 1, 12).long()]


def mels(towers, plan, samples):
    return [towers.mel(unit.stretch, torch.from_numpy(data)) for unit, data in batch(plan, samples=samples)]


# Rounded, shrunk to the limit, grown from under one cell, and with sides that round to even.
@pytest.mark.parametrize(("height", "width"), [(150, 210), (700, 333), (16, 25), (80, 112)])
def test_a_picture(towers, height, width):
    plan = towers.plan_image(height, width, MediaOptions())
    assert ids(plan) == REFERENCE[f"image {height} {width} ids"].tolist()
    assert_matches(towers.embed(batch(plan, frames(1, height, width)))[0], f"image {height} {width} rows")


# Odd lengths at every stage and beyond the window; two segments; 8,000 phases upwards; the shortest.
@pytest.mark.parametrize(
    ("rate", "count"), [(24_000, 80_700), (44_100, 2_700_000), (8001, 9000), (48_000, 1000)]
)
def test_a_sound(towers, rate, count):
    plan, samples, name = towers.plan_audio(Sound(rate, count)), sound(rate, count), f"audio {rate} {count}"
    assert ids(plan) == REFERENCE[f"{name} ids"].tolist()
    segments = mels(towers, plan, samples)
    magnitudes = twelve(torch.cat(segments, dim=1).T).exp()  # an empty band's logarithm magnifies rounding
    torch.testing.assert_close(magnitudes, REFERENCE[f"{name} mel"].exp(), atol=5e-5, rtol=1e-3)
    tolerance = 1e-2 if rate < 24_000 else 1e-3  # upsampling leaves such bands
    assert_matches(twelve(towers.tokenizer.features(segments)), f"{name} features", tolerance)
    assert_matches(towers.audio([REFERENCE[f"{name} codes"].long()]), f"{name} rows")
    assert_heard(torch.cat(towers.embed(batch(plan, samples=samples))), f"{name} rows")


def test_a_video_with_and_without_sound(towers):
    video = Video.steady(105, 10, 170, 260)
    assert ids(towers.plan_video(video, None, MediaOptions())) == REFERENCE["video ids"].tolist()
    plan = towers.plan_video(video, Sound(16_000, 168_000), MediaOptions())
    assert ids(plan) == REFERENCE["video with sound ids"].tolist()
    rows = towers.embed(batch(plan, frames(105, 170, 260), sound(16_000, 168_000)))
    slices = [part for part in plan.layout if isinstance(part, Slice)]
    seen, heard = (
        torch.cat([rows[part.unit][part.start : part.stop] for part in slices if part.token == token])
        for token in (151_656, 151_669)
    )
    assert_matches(seen, "video rows")
    assert_heard(heard, "video with sound rows")


def test_the_other_merger_norm_and_audio_mask(folder):
    towers = small_towers.load(folder, merger_norm="rms", audio_mask="none")
    [rows] = towers.embed(batch(towers.plan_image(150, 210, MediaOptions()), frames(1, 150, 210)))
    assert_matches(rows, "rms rows")
    segments = mels(towers, towers.plan_audio(Sound(24_000, 80_700)), sound(24_000, 80_700))
    assert_matches(twelve(towers.tokenizer.features(segments)), "unmasked features", 1e-3)
