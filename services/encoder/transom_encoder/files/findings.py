"""What a reader finds in a file, and the checked forms in which the encoder keeps it. No parser is here."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from transom.errors import MediaError
from transom_encoder.files.blob import Blob
from transom_encoder.files.limits import MOST_RATE, SAMPLE_BYTES, FileLimits
from transom_encoder.files.refusals import check_duration, check_pixels, check_samples

RUN_BYTES = 64 * 2**20
# A run ends at a keyframe once it has this many frames to decode, so that a few samples far apart are
# still spread over several decoders.
_RUN_WORK = 500
_LOUDEST = 8.0  # float samples can be anything, and their squares must stay finite
FRAME = np.dtype([("time", np.float64), ("group", np.int32), ("depth", np.int32)])

_Side = Annotated[int, Meta(gt=0)]


class PictureFound(Struct, tag=True):
    height: _Side
    width: _Side
    seems_cut: bool = False


class VideoFound(Struct, tag=True):
    height: _Side  # as it is shown
    width: _Side
    start: float  # on the container's clock
    duration: float
    has_sound: bool
    frames: bytes  # a FRAME for each: its time from 0, the keyframe that it needs, and how far back that is
    index_offset: Annotated[int, Meta(ge=0)]  # in the notes, which only readers read


class SoundFound(Struct, tag=True):
    rate: Annotated[int, Meta(gt=0, le=MOST_RATE)]


def most_findings_bytes(limits: FileLimits) -> int:
    return 2**13 + FRAME.itemsize * limits.most_frames


class Outline:
    """A video, as far as planning needs it."""

    def __init__(self, found: VideoFound, notes: Blob, limits: FileLimits) -> None:
        self.height, self.width, self.has_sound = found.height, found.width, found.has_sound
        self.start, self.duration = found.start, found.duration
        self.notes, self.index_offset = notes, found.index_offset
        self.size = notes.size + len(found.frames)  # what it takes beside the file
        self._frames = np.frombuffer(found.frames, FRAME, len(found.frames) // FRAME.itemsize)
        self.times: NDArray[np.float64] = self._frames["time"]
        check_pixels(self.width, self.height, limits)
        check_duration(self.duration, limits)
        rising = len(self.times) and self.times[0] == 0 and (self.times[1:] >= self.times[:-1]).all()
        if not (rising and self.times[-1] <= self.duration > 0 and np.isfinite(self.start)):
            raise MediaError("the video is damaged: its times make no sense")

    def split(self, frames: Sequence[int], multiple: int, most: int) -> list[Sequence[int]]:
        """Cut sampled frames into runs that are cheap to decode apart, each a `multiple` of frames long.

        A run has at most `most` frames and RUN_BYTES of pixels, unless `multiple` frames are more.
        """
        longest = max(1, min(most, RUN_BYTES // (3 * self.height * self.width)) // multiple) * multiple
        chosen = self._frames[np.asarray(frames, np.intp)]
        into_group, groups = chosen["depth"], chosen["group"]
        # A cut before a sample wastes the frames that both runs then decode: none, if it opens a group.
        waste = np.where(np.diff(groups, prepend=-1) == 0, np.roll(into_group, 1) + 1, 0)
        work = np.cumsum(into_group + 1 - waste)
        cuts = [0]
        while (start := cuts[-1]) < len(frames):
            ends = range(start + multiple, min(start + longest, len(frames) - 1) + 1, multiple)
            done = work[start - 1] if start else 0
            end = next((end for end in ends if not waste[end] and work[end - 1] - done >= _RUN_WORK), None)
            if end is None and start + longest >= len(frames):
                end = len(frames)
            elif end is None:
                end = min(reversed(ends), key=lambda end: (waste[end] + 1) / (end - start))
            cuts.append(end)
        return [frames[start:end] for start, end in pairwise(cuts)]


class Samples:
    """A decoded sound: a file of mono float32."""

    def __init__(self, spool: Blob, rate: int) -> None:
        self._spool, self.rate, self.samples = spool, rate, spool.size // SAMPLE_BYTES

    @staticmethod
    def checked(found: SoundFound, spool: Blob, limits: FileLimits) -> "Samples":
        check_samples(spool.size // SAMPLE_BYTES, found.rate, limits)
        return Samples(spool, found.rate)

    @property
    def size(self) -> int:
        return self._spool.size

    def decode(self, samples: range) -> NDArray[np.float32]:
        """Whatever lies past the end is silence. Any number of threads may call it."""
        assert samples.step == 1 and samples.start >= 0
        values = np.zeros(len(samples), np.float32)
        self._spool.read_into(values.data, samples.start * values.itemsize)
        np.nan_to_num(values, copy=False, posinf=0, neginf=0)
        return values.clip(-_LOUDEST, _LOUDEST, out=values)
