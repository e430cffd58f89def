"""What the references cannot show: batches, pieces of sounds, odd rates, the other sinks and bfloat16."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.models.towers import small_towers
from tests.models.towers.seeded import Sound, Video, batch, frames, seeded, sound
from transom.models.towers.attention import Band
from transom.models.towers.mel import Stretch, resample
from transom.wire.media import MediaOptions

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_towers.write(
        tmp_path_factory.mktemp("towers"), audio_segment_size=320, image_max_pixels=2**23
    )


@pytest.fixture(scope="module")
def towers(folder):
    return small_towers.load(folder)


def picture(towers, height, width):
    return batch(towers.plan_image(height, width, MediaOptions()), frames(1, height, width))


def mixed(towers):
    video = towers.plan_video(Video.steady(9, 2), Sound(48_000, 200_000), MediaOptions())
    return [
        *picture(towers, 150, 210),
        *batch(towers.plan_audio(Sound(24_000, 5000)), samples=sound(24_000, 5000)),
        *batch(video, frames(9, 64, 96), sound(48_000, 200_000)),
        *picture(towers, 20, 20),
    ]


class Watch(TorchDispatchMode):
    """Counts matrix products and notes the largest tensor."""

    products = largest = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.products += operation.__name__.startswith("linear")
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("sinks", ["first-key", "softmax"])
def test_a_mixed_batch_is_one_pass_that_gives_each_unit_its_own_rows(folder, sinks):
    towers = small_towers.load(folder, vision_sinks=sinks)
    units = mixed(towers)
    with Watch() as whole:
        together = towers.embed(units)
    with Watch() as one_of_each:
        towers.embed(units[:2])
    more_sounds = sum(unit.samples is not None for unit, _ in units[2:])  # each has its two convolutions
    assert whole.products - 2 * more_sounds == one_of_each.products > 0
    for (unit, data), rows in zip(units, together, strict=True):
        assert rows.shape == (unit.rows, 8)
        torch.testing.assert_close(rows, towers.embed([(unit, data)])[0], atol=1e-4, rtol=0)


def test_a_sound_of_nans_spoils_nothing(towers):
    plan, samples = towers.plan_audio(Sound(24_000, 5000)), sound(24_000, 5000)
    wild = np.resize(np.array([np.nan, np.inf, -3e38], np.float32), 5000)
    first, second = towers.embed(batch(plan, samples=wild) + batch(plan, samples=samples))
    assert first.isfinite().all()
    torch.testing.assert_close(second, towers.embed(batch(plan, samples=samples))[0], atol=1e-4, rtol=0)


def test_no_tensor_grows_with_the_square_of_the_patches(towers):
    largest = []
    for width in (256, 512):
        with Watch() as watch:
            towers.embed(picture(towers, 512, width))
        largest.append(watch.largest)
    assert largest[1] <= 2.1 * largest[0]


@pytest.mark.parametrize("own_key", [False, True])
def test_banded_attention_equals_dense_attention_with_either_kind_of_sink(own_key):
    lengths, sinks = [150, 4, 77], seeded("attn.sinks", 4)
    q, k, v = (8 * seeded(name, sum(lengths), heads, 16) for name, heads in [("q", 4), ("k", 2), ("v", 2)])
    expected = []
    for queries, keys, values in zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True):
        places = torch.arange(len(keys))
        scores = torch.einsum("ihd,jhd->hij", queries, keys.repeat_interleave(2, dim=1)) / 4
        scores = scores.masked_fill((places[:, None] - places).abs() > 64, -torch.inf)
        if own_key:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(keys), 1)], dim=2)
        else:
            scores[:, :, 0] += sinks[:, None]
        weights = scores.softmax(dim=2)[:, :, : len(keys)]
        expected.append(torch.einsum("hij,jhd->ihd", weights, values.repeat_interleave(2, dim=1)).flatten(1))
    torch.testing.assert_close(
        Band(lengths, 64, 64, CPU)(q, k, v, sinks, own_key=own_key), torch.cat(expected)
    )


# The last segment has one frame, which is mirrored from before its own start, or two.
@pytest.mark.parametrize(
    ("rate", "count"), [(24_000, 76_800), (44_101, 141_123), (8000, 51_290), (192_000, 616_500)]
)
def test_segments_with_their_margins_give_the_mel_frames_of_the_whole(towers, rate, count):
    samples, plan = sound(rate, count), towers.plan_audio(Sound(rate, count))
    pieces = [towers.mel(unit.stretch, torch.from_numpy(data)) for unit, data in batch(plan, samples=samples)]
    assert len(pieces) > 1 and pieces[-1].shape[1] <= 2 and len(plan.units[-1].samples) < rate / 20
    everything = Stretch(range(towers.mel.count_frames(rate, count)), rate, count)
    expected = towers.mel(everything, torch.from_numpy(samples))
    torch.testing.assert_close(torch.cat(pieces, dim=1).exp(), expected.exp(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rate", [44_101, 7919, 383_999])
def test_a_tone_survives_resampling_from_a_rate_that_shares_no_factor(rate):
    def tone(rate):
        return torch.sin(2 * torch.pi * 440 * torch.arange(rate // 4, dtype=torch.float64) / rate).float()

    resampled = resample(tone(rate), 0, rate, 24_000, range(100, 5900))
    torch.testing.assert_close(resampled, tone(24_000)[100:5900], atol=2e-3, rtol=0)


@pytest.mark.parametrize("sinks", ["first-key", "softmax"])
def test_bfloat16_on_the_device_stays_close(folder, device, sinks):
    exact = small_towers.load(folder, vision_sinks=sinks)
    rough = small_towers.load(folder, torch.bfloat16, device, vision_sinks=sinks)
    units = mixed(exact)
    for rows, expected in zip(rough.embed(units), exact.embed(units), strict=True):
        assert (rows.dtype, rows.device.type) == (torch.bfloat16, device.type)
        errors = (rows.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.median() < 0.06  # the median, since a few of a sound's codes flip
