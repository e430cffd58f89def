"""A video as it is shown: upright RGB frames of square pixels, by presentation time."""

from collections.abc import Sequence
from itertools import chain, pairwise

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray

from transom.errors import MediaError
from transom_encoder.files.blob import Blob
from transom_encoder.files.container import main_stream, open_container
from transom_encoder.files.frames import Frames, Recipe, confine, decode_packet
from transom_encoder.files.limits import FileLimits
from transom_encoder.files.packets import Packets
from transom_encoder.files.refusals import check_duration, check_pixels, refusing

RUN_BYTES = 64 * 2**20
# A run ends at a keyframe once it has this many frames to decode, so that a few samples far apart are
# still spread over several decoders.
_RUN_WORK = 500
_DAMAGED = "the video is damaged"
_MATRICES = {0, 1, 2, 4, 5, 6, 7, 9}  # the values of AVColorSpace that swscale converts


class Video:
    """Making one reads every packet and decodes the first frame."""

    def __init__(self, blob: Blob, limits: FileLimits) -> None:
        expected = "MP4, MOV, WebM, MKV, AVI, MPEG, FLV, WMV, Ogg or GIF video"
        with refusing(_DAMAGED), open_container(blob, expected) as container:
            stream = main_stream(container.streams.video)
            if stream is None:
                raise MediaError("the file has no video track that can be decoded")
            self.has_sound = main_stream(container.streams.audio) is not None
            decoder = stream.codec_context
            check_pixels(decoder.width, decoder.height, limits)
            recipe, packets = Recipe(decoder, limits), Packets(blob, container, stream, limits)
            self.size = packets.size
            first = _first_frame(decoder, packets, limits)
            self._set_shape(first, stream, limits)
            # Some encoders have every frame flagged as damaged, though it looks right.
            self._frames = Frames(
                packets, recipe, reorders=decoder.reorder_depth > 0, accept_concealed=first.is_corrupt
            )
            self._set_times(packets)
        check_duration(self.duration, limits)

    def _set_shape(self, first: av.VideoFrame, stream: VideoStream, limits: FileLimits) -> None:
        check_pixels(first.width, first.height, limits)
        aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
        width = max(1, round(first.width * aspect)) if 1 / 8 <= aspect <= 8 else first.width
        check_pixels(width, first.height, limits)
        self._unturned = width, first.height
        # The matrix shows a stored point (x, y) at (a x + c y, b x + d y).
        a, b, c, d = 1, 0, 0, 1
        if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = np.frombuffer(memoryview(matrix), np.int32)[:5].tolist()
        self._transposed = abs(b) + abs(c) > abs(a) + abs(d)
        down, across = (b, c) if self._transposed else (d, a)
        self._flips = np.s_[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
        self.height, self.width = self._unturned if self._transposed else self._unturned[::-1]

    def _set_times(self, packets: Packets) -> None:
        shown = np.ones(len(packets), bool)
        shown[self._frames.places[packets.hidden]] = False
        shown[: self._frames.places[packets.keys[0]]] = False  # a recording that begins inside a group
        places = np.flatnonzero(shown)
        if not len(places):
            raise MediaError("the video has no frames to show")
        times, distinct = np.unique(packets.times[self._frames.numbers[places]], return_index=True)
        self._places = places[distinct]
        self.start = float(times[0])  # on the container's clock
        self.times: NDArray[np.float64] = times - times[0]
        usual = float(np.median(np.diff(times))) if len(times) > 1 else 1 / 25
        self.duration = float(self.times[-1]) + (packets.last_duration or usual)

    def split(self, frames: Sequence[int], multiple: int, most: int) -> list[Sequence[int]]:
        """Cut sampled frames into runs that are cheap to decode apart, each a `multiple` of frames long.

        A run has at most `most` frames and RUN_BYTES of pixels, unless `multiple` frames are more.
        """
        longest = max(1, min(most, RUN_BYTES // (3 * self.height * self.width)) // multiple) * multiple
        places = self._places[np.asarray(frames, np.intp)]
        into_group, groups = self._frames.depths(places), self._frames.groups(places)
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

    def decode(self, frames: Sequence[int]) -> NDArray[np.uint8]:
        """[frames, height, width, 3] for sorted indices into `times`. Any number of threads may call it."""
        places = self._places[np.asarray(frames, np.intp)]
        pixels = np.empty((len(places), self.height, self.width, 3), np.uint8)
        converter, filled = VideoReformatter(), 0
        with refusing(_DAMAGED):
            for place, frame in self._frames.decode(np.unique(places)):
                rows = np.flatnonzero(places == place)
                pixels[rows] = self._as_shown(frame, converter)
                filled += len(rows)
        if filled < len(places):
            raise MediaError(f"{_DAMAGED}: none of its frames can be decoded")
        return pixels

    def _as_shown(self, frame: av.VideoFrame, converter: VideoReformatter) -> NDArray[np.uint8]:
        if frame.colorspace not in _MATRICES:
            frame.colorspace = 9 if frame.colorspace == 10 else 2  # BT.2020, or else unspecified
        rgb = converter.reformat(frame, *self._unturned, "rgb24", threads=1)
        pixels = np.asarray(rgb.to_ndarray(), np.uint8)
        return (pixels.swapaxes(0, 1) if self._transposed else pixels)[self._flips]


def _first_frame(decoder: VideoCodecContext, packets: Packets, limits: FileLimits) -> av.VideoFrame:
    """The first good frame, or else a concealed one. Only the stream's own decoder adds the rotation."""
    confine(decoder, limits)
    concealed: list[av.VideoFrame] = []
    for count, packet in enumerate(chain(packets.read(int(packets.keys[0]), len(packets)), [None])):
        for frame in decode_packet(decoder, packet):
            if not frame.is_corrupt:
                return frame
            concealed = concealed or [frame]
        if concealed and count > 30:
            break
    if not concealed:
        raise MediaError(
            f"no frame of the video can be decoded: it is damaged, or over {limits.max_pixels:,} pixels"
        )
    return concealed[0]
