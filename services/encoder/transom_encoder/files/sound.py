"""A sound, or a video's track, as mono float32 at its own rate. It is decoded once, into a file."""

from collections.abc import Iterator
from itertools import chain, groupby

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from numpy.typing import NDArray

from transom.errors import MediaError
from transom_encoder.files.blob import Blob
from transom_encoder.files.container import Clock, main_stream, open_container, read_packets
from transom_encoder.files.findings import Samples
from transom_encoder.files.limits import MOST_RATE, FileLimits
from transom_encoder.files.refusals import check_duration, check_samples, refusing

_EXPECTED = "WAV, MP3, FLAC, Ogg, WebM, M4A, AAC, AIFF, CAF, WMA or AMR sound"
_JITTER_SECONDS = 0.015  # timestamps are rounded, so a smaller gap is no gap
_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


class Sound(Samples):
    """With `start`, sample 0 is at that time on the container's clock, and gaps are filled with silence."""

    def __init__(
        self, blob: Blob, limits: FileLimits, start: float | None = None, spool: Blob | None = None
    ) -> None:
        super().__init__(spool or Blob(), rate=0)
        self._limits = limits
        with refusing("the sound is damaged"), open_container(blob, _EXPECTED) as container:
            stream = _track(container)
            stated = (container.duration or 0) / av.time_base
            if stated > limits.max_duration:
                _measure(blob, limits)
            for time, samples in self._at_one_rate(_decode(container, stream)):
                if start is not None and time is not None:
                    samples = self._align(samples, time - start)
                self._append(samples)
        # A video's track may well end before its first frame.
        if not (self.samples if start is None else self.rate):
            raise MediaError("the sound is empty, or too damaged to decode")

    def _at_one_rate(
        self, frames: Iterator[tuple[float | None, av.AudioFrame]]
    ) -> Iterator[tuple[float | None, NDArray[np.float32]]]:
        """Files that were joined can change rate midway. The first rate is kept."""
        for rate, stretch in groupby(frames, lambda timed: timed[1].sample_rate):
            if not self.rate and not 0 < rate <= MOST_RATE:
                raise MediaError(f"its rate of {rate:,} Hz is not between 1 and {MOST_RATE:,}")
            self.rate = self.rate or rate
            if rate == self.rate:
                yield from ((time, _mono(frame)) for time, frame in stretch)
                continue
            resampler = av.AudioResampler("flt", "mono", self.rate)
            for time, frame in stretch:
                self._check_room(frame.samples * self.rate // rate)
                mono = av.AudioFrame.from_ndarray(_mono(frame)[None], "flt", "mono")
                mono.sample_rate = rate
                yield from ((time, _mono(part)) for part in resampler.resample(mono))
            yield from ((None, _mono(part)) for part in resampler.resample(None))

    def _align(self, samples: NDArray[np.float32], seconds: float) -> NDArray[np.float32]:
        gap = round(seconds * self.rate) - self.samples
        if self.samples and abs(gap) < _JITTER_SECONDS * self.rate:
            return samples
        self._check_room(gap)
        for done in range(0, gap, 2**18):
            self._append(np.zeros(min(2**18, gap - done), np.float32))
        return samples[max(0, -gap) :]

    def _append(self, samples: NDArray[np.float32]) -> None:
        if len(samples):
            self._check_room(len(samples))
            self._spool.append(samples.data)
            self.samples += len(samples)

    def _check_room(self, more: int) -> None:
        check_samples(self.samples + more, self.rate, self._limits)


def has_packets(blob: Blob) -> bool:
    """A silent recording may declare a track and put nothing in it."""
    with refusing("the sound is damaged"), open_container(blob, _EXPECTED) as container:
        return next(read_packets(container, _track(container)), None) is not None


def _track(container: InputContainer) -> AudioStream:
    stream = main_stream(container.streams.audio)
    if stream is None:
        raise MediaError("the file has no sound track that can be decoded")
    return stream


def _measure(blob: Blob, limits: FileLimits) -> None:
    """Check a header's duration against the packets, since it may be an estimate or a placeholder."""
    with open_container(blob, _EXPECTED) as container:
        stream, ticks = _track(container), 0
        tick = float(stream.time_base or 0)
        for packet in read_packets(container, stream):
            ticks += packet.duration or 0
            check_duration(ticks * tick, limits)


def _decode(container: InputContainer, stream: AudioStream) -> Iterator[tuple[float | None, av.AudioFrame]]:
    decoder, clock, tick = stream.codec_context, Clock(container), float(stream.time_base or 0)
    decoder.thread_count = 1
    for packet in chain(read_packets(container, stream), [None]):
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            continue
        for frame in frames:
            time = None if frame.pts is None else frame.pts * tick
            if time is not None:
                time += clock.shift(time, frame.samples / max(1, frame.sample_rate))
            yield time, frame


def _mono(frame: av.AudioFrame) -> NDArray[np.float32]:
    kind, count = np.dtype(_TYPES[frame.format.packed.name]), frame.samples
    if frame.format.is_planar:
        channels = np.stack([np.frombuffer(memoryview(plane), kind, count) for plane in frame.planes])
    else:
        channels = np.frombuffer(memoryview(frame.planes[0]), kind, count * frame.layout.nb_channels)
        channels = channels.reshape(count, -1).T
    with np.errstate(all="ignore"):
        # Adding row by row is several times faster than a mean over interleaved channels.
        total: NDArray[np.float32] = channels[0].astype(np.float32)
        for channel in channels[1:]:
            total += channel
    if kind.kind == "u":
        total -= 128 * len(channels)
    total /= len(channels) * (1 if kind.kind == "f" else 2.0 ** (8 * kind.itemsize - 1))
    return total
