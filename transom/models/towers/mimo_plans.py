"""The sizes and prompt layouts of Xiaomi's serving processor."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from transom.errors import MediaError, SetupError
from transom.models.towers.inputs import clock, frame_runs, spread_frames, whole
from transom.models.towers.mel import Mel, Stretch
from transom.models.towers.mimo_audio import FRAMES_PER_CODE
from transom.models.towers.plan import MOST_UNIT_ROWS, Plan, Slice, SoundFacts, Unit, VideoFacts
from transom.wire.media import MediaOptions

_LOW_DETAIL_PIXELS = 512 * 512
_FEWEST_FRAMES = 8  # SGLang's, where the config has none
_MOST_RATE = 1_536_000  # the resampling filter grows with the rate


@dataclass(frozen=True, kw_only=True)
class PixelUnit(Unit):
    size: tuple[int, int]  # to resize to


@dataclass(frozen=True, kw_only=True)
class SoundUnit(Unit):
    stretch: Stretch


class MimoPlans:
    def __init__(self, config: Mapping[str, Any], *, hears: bool) -> None:
        """From `processor_config`."""
        self._hears = hears
        self._cell: int = config["patch_size"] * config["merge_size"]
        self.pair: int = config["temporal_patch_size"]
        self._pixels = {
            kind: (config[f"{kind}_min_pixels"], config[f"{kind}_max_pixels"]) for kind in ("image", "video")
        }
        self._total_pixels: int = config["video_total_max_pixels"]
        self._fps: float = config["fps"]
        self._frame_limits = (config.get("min_frames") or _FEWEST_FRAMES, config["max_frames"])
        self._pads = {kind: config[f"{kind}_token_id"] for kind in ("image", "video", "audio")}
        self._ends = {
            kind: (config[f"{kind}_start_token_id"], config[f"{kind}_end_token_id"])
            for kind in ("vision", "video", "audio")
        }
        rate = config["audio_sampling_rate"]
        sizes = (config[f"audio_{key}"] for key in ("nfft", "window_size", "hop_length", "n_mels"))
        fft, window, hop, bands = sizes
        self.mel = Mel(rate, fft, window, hop, bands, config["audio_fmin"], config["audio_fmax"] or rate // 2)
        self._segment_frames: int = config["audio_segment_size"]
        self._frames_per_row: int = FRAMES_PER_CODE * config["audio_group_size"]
        if self._segment_frames % self._frames_per_row:
            raise SetupError(f"config.json: audio_segment_size must be a multiple of {self._frames_per_row}")

    def plan_image(self, height: int, width: int, options: MediaOptions) -> Plan:
        size = self._fit(height, width, *self._pixels["image"], options)
        rows = math.prod(size) // self._cell**2
        return Plan(
            self._between("vision", Slice(self._pads["image"], 0, 0, rows)), [PixelUnit(rows, size=size)]
        )

    def plan_audio(self, sound: SoundFacts) -> Plan:
        if not self._hears:
            raise MediaError("the model takes no audio")
        if not (units := self._segments(sound.rate, sound.samples)):
            shortest = 1000 * (self.mel.fft // 2) / self.mel.rate
            raise MediaError(f"the sound is too short: it must last more than {shortest:g} ms")
        slices = (Slice(self._pads["audio"], index, 0, unit.rows) for index, unit in enumerate(units))
        return Plan(self._between("audio", *slices), units)

    def plan_video(self, video: VideoFacts, sound: SoundFacts | None, options: MediaOptions) -> Plan:
        frames = self._sample(video, options.fps or self._fps)
        times = [float(video.times[frame]) for frame in frames]
        least, most = self._pixels["video"]
        most = max(least, min(most, self.pair * self._total_pixels // len(frames)))
        size = self._fit(video.height, video.width, least, most, options)
        rows = math.prod(size) // self._cell**2
        runs = frame_runs(video, frames + frames[-1:] * (-len(frames) % self.pair), self.pair, rows)
        units: list[Unit] = [PixelUnit(len(run) // self.pair * rows, run, size=size) for run in runs]
        pairs = [
            Slice(self._pads["video"], index, start, start + rows)
            for index, unit in enumerate(units)
            for start in range(0, unit.rows, rows)
        ]
        segments = self._segments(sound.rate, sound.samples) if sound is not None and self._hears else []
        heard = sum(unit.rows for unit in segments)
        starts = times[:: self.pair]
        end = max(video.duration, times[-1] + times[1] - times[0] if len(times) > 1 else 0)
        per_second = self.mel.rate / self.mel.hop / self._frames_per_row
        cuts = [min(whole(time * per_second), heard) for time in (*starts, end)]
        if heard - cuts[-1] > per_second:  # as with a still and a voice; the references would drop the rest
            cuts[-1] = heard
        layout: list[str | int | Slice] = []
        for index, (pair, time) in enumerate(zip(pairs, starts, strict=True)):
            layout += [clock(time), *self._between("vision", pair)]
            if slices := list(self._sound_slices(len(units), cuts[index], cuts[index + 1])):
                layout += self._between("audio", *slices)
        return _in_order_of_use(Plan(self._between("video", *layout), units + segments))

    def largest_pair(self, least_rows: int) -> PixelUnit:
        """A video's, which is a picture's work with twice the pixels."""
        most = max(most for _, most in self._pixels.values()) // self._cell**2
        rows = max(min(most, MOST_UNIT_ROWS), least_rows)
        return PixelUnit(rows, range(self.pair), size=(self._cell, rows * self._cell))

    def longest_sounds(self, least_rows: int, most_rate: int) -> list[Unit]:
        """The last has an odd rate at the limit, for the most samples and the largest resampling filter."""
        samples = self._segment_frames * self.mel.hop
        count = -(-least_rows * self._frames_per_row // self._segment_frames)
        plain = self._segments(self.mel.rate, samples)[0]
        fastest = self._segments(most_rate - 1, samples * most_rate // self.mel.rate)[0]
        return [*[plain] * (count - 1), fastest]

    def _between(self, kind: str, *parts: str | int | Slice) -> list[str | int | Slice]:
        start, end = self._ends[kind]
        return [start, *parts, end]

    def _sample(self, video: VideoFacts, fps: float) -> list[int]:
        fewest, most = self._frame_limits
        count = whole(min(max(video.duration * fps, fewest), most, len(video.times)))
        return spread_frames(video.times, max(count - count % self.pair, 1))

    def _fit(self, height: int, width: int, least: int, most: int, options: MediaOptions) -> tuple[int, int]:
        cell, short = self._cell, min(height, width)
        most = min(most, _LOW_DETAIL_PIXELS if options.low_detail else MOST_UNIT_ROWS * cell**2)
        if short < cell:
            height, width = round(height * cell / short), round(width * cell / short)
        rows, columns = round(height / cell), round(width / cell)
        if rows * columns * cell**2 > most:
            shrink = math.sqrt(height * width / most)
            # A thin strip keeps one cell across, where the references would be left with none.
            rows, columns = (
                min(max(int(side / shrink / cell), 1), most // cell**2) for side in (height, width)
            )
        elif rows * columns * cell**2 < least:
            grow = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(side * grow / cell) for side in (height, width))
        return rows * cell, columns * cell

    def _segments(self, rate: int, samples: int) -> list[Unit]:
        if not 0 < rate <= _MOST_RATE:
            raise MediaError(f"the sample rate is {rate} Hz, and at most {_MOST_RATE} Hz is supported")
        frames, step = range(self.mel.count_frames(rate, samples)), self._segment_frames
        stretches = (Stretch(frames[start : start + step], rate, samples) for start in frames[::step])
        return [
            SoundUnit(-(-len(one.frames) // self._frames_per_row), samples=self.mel.source(one), stretch=one)
            for one in stretches
        ]

    def _sound_slices(self, first_unit: int, start: int, stop: int) -> Iterator[Slice]:
        """Rows `start` to `stop` of the whole sound."""
        full = self._segment_frames // self._frames_per_row
        while start < stop:
            segment, offset = divmod(start, full)
            count = min(stop - start, full - offset)
            yield Slice(self._pads["audio"], first_unit + segment, offset, offset + count)
            start += count


def _in_order_of_use(plan: Plan) -> Plan:
    """So that the prompt's start is ready first."""
    used = dict.fromkeys(part.unit for part in plan.layout if isinstance(part, Slice))
    places = {unit: place for place, unit in enumerate(used)}
    layout = [
        part._replace(unit=places[part.unit]) if isinstance(part, Slice) else part for part in plan.layout
    ]
    return replace(plan, layout=layout, units=[plan.units[unit] for unit in used])
