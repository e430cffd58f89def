"""Sizes, frames and layouts at MiMo-V2.5's real limits."""

import math

import numpy as np
import pytest

from tests.models.towers.seeded import Sound, Video
from tests.models.towers.small_towers import REAL
from transom.errors import MediaError
from transom.models.towers.mimo_plans import MimoPlans
from transom.models.towers.plan import MOST_UNIT_ROWS, Slice
from transom.wire.media import MediaOptions

PLANS = MimoPlans(REAL["processor_config"], hears=True)
AUDIO_PAD, AUDIO_START = 151_669, 151_673
PLAIN, LOW = MediaOptions(), MediaOptions(low_detail=True)


def sampled(plan):
    return [frame for unit in plan.units for frame in unit.frames or ()]


def slices(plan):
    return [part for part in plan.layout if isinstance(part, Slice)]


@pytest.mark.parametrize(
    ("size", "options", "fitted"),
    [
        ((1080, 1920), PLAIN, (1088, 1920)),
        ((3000, 4000), PLAIN, (2496, 3328)),
        ((3000, 4000), LOW, (416, 576)),
        ((200, 300), LOW, (192, 288)),
        ((1, 1), PLAIN, (96, 96)),
        ((1, 50_000), PLAIN, (32, 32 * MOST_UNIT_ROWS)),
        ((9000, 2), LOW, (8192, 32)),
        ((32, 8000), PLAIN, (32, 8000)),  # which the references refuse
    ],
)
def test_a_pictures_size(size, options, fitted):
    [unit] = PLANS.plan_image(*size, options).units
    assert (unit.size, unit.rows) == (fitted, math.prod(fitted) // 1024)


def test_what_the_model_cannot_take_is_refused_with_the_cause():
    with pytest.raises(MediaError, match="more than 20 ms"):
        PLANS.plan_audio(Sound(24_000, 480))
    with pytest.raises(MediaError, match="sample rate"):
        PLANS.plan_audio(Sound(2**31 - 1, 2**31))


@pytest.mark.parametrize("in_milliseconds", [False, True])
@pytest.mark.parametrize(
    ("total", "rate", "fps", "count"),
    [
        (300, 30, None, 10),
        (60, 30, None, 8),
        (5, 24, None, 4),
        (1999, 30_000 / 1001, 2, 132),
        (91, 30, 1e300, 90),
        (216_000, 30, None, 3600),
    ],
)
def test_at_a_constant_rate_frames_are_evenly_spaced_indices(total, rate, fps, count, in_milliseconds):
    video = Video.steady(total, rate)
    if in_milliseconds:
        video.times = video.times.round(3)
    plan = PLANS.plan_video(video, None, MediaOptions(fps=fps))
    assert sampled(plan) == np.linspace(0, total - 1, count).astype(int).tolist()


def test_at_a_varying_rate_frames_follow_the_clock():
    times = np.concatenate([np.arange(100) / 100, [4.0, 4.5, 7.0]])  # a busy second, then stills
    plan = PLANS.plan_video(Video(64, 96, times, 8.0), None, PLAIN)
    assert sampled(plan) == [0, 99, 100, 101, 102, 102]
    assert [part for part in plan.layout if isinstance(part, str)] == ["00:00", "00:04", "00:07"]


def test_one_frame_makes_a_pair_and_hears_the_whole_clip():
    plan = PLANS.plan_video(Video(64, 96, np.zeros(1), 4.0), Sound(24_000, 96_000), PLAIN)
    assert sampled(plan) == [0, 0] and slices(plan)[-1] == Slice(AUDIO_PAD, 1, 0, 25)


@pytest.mark.parametrize(("seconds", "size", "pairs"), [(10, (1088, 1920), 1), (3600, (288, 512), 7)])
def test_a_unit_is_about_1024_rows_and_at_least_a_pair(seconds, size, pairs):
    plan = PLANS.plan_video(Video.steady(30 * seconds, 30, 1080, 1920), None, PLAIN)
    assert (plan.units[0].size, len(plan.units[0].frames)) == (size, 2 * pairs)
    assert (
        sum(unit.rows for unit in plan.units) == sum(part.stop - part.start for part in slices(plan)) <= 2**18
    )


@pytest.mark.parametrize(
    ("seconds", "rows", "segments"),
    [(0.01, 0, 0), (3, 19, 1), (130, 813, 3), (131.5, 818, 3), (900, 5626, 16)],
)
def test_a_track_of_any_length_is_laid_out_in_order(seconds, rows, segments):
    plan = PLANS.plan_video(Video.steady(3900, 30, 480, 640), Sound(44_100, int(44_100 * seconds)), PLAIN)
    places = [index for index, unit in enumerate(plan.units) if unit.samples]
    heard = [part for part in slices(plan) if part.token == AUDIO_PAD]
    assert len(places) == segments
    assert [375 * places.index(s.unit) + row for s in heard for row in range(s.start, s.stop)] == [
        *range(rows)
    ]
    assert all(
        isinstance(plan.layout[i + 1], Slice) for i, part in enumerate(plan.layout) if part == AUDIO_START
    )
    assert list(dict.fromkeys(part.unit for part in slices(plan))) == [*range(len(plan.units))]
