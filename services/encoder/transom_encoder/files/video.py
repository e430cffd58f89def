"""A video as it is shown: upright RGB frames of square pixels, by presentation time."""

from collections.abc import Sequence
from itertools import chain

import av
import msgspec
import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray

from transom.errors import MediaError
from transom_encoder.files.blob import Blob
from transom_encoder.files.container import main_stream, open_container
from transom_encoder.files.findings import FRAME, VideoFound
from transom_encoder.files.frames import Frames, Recipe, confine, decode_packet
from transom_encoder.files.limits import FileLimits
from transom_encoder.files.packets import Packets, PacketTable, list_packets
from transom_encoder.files.refusals import check_pixels, refusing

_DAMAGED = "the video is damaged"
_MATRICES = {0, 1, 2, 4, 5, 6, 7, 9}  # the values of AVColorSpace that swscale converts


class _Look(msgspec.Struct):
    """How a stored frame is shown: scaled to this size, then transposed, then stepped through."""

    width: int
    height: int
    transposed: bool
    down: int
    across: int

    @property
    def shown(self) -> tuple[int, int]:
        return (self.width, self.height) if self.transposed else (self.height, self.width)


class _Index(msgspec.Struct):
    """All that another process needs to decode any frame. It ends the notes."""

    packets: PacketTable
    recipe: Recipe
    look: _Look
    reorders: bool
    accept_concealed: bool
    places: bytes  # intp, of the frames that are shown


def index_video(blob: Blob, notes: Blob, limits: FileLimits) -> VideoFound:
    """Reads every packet, decodes the first frame, and writes the notes."""
    expected = "MP4, MOV, WebM, MKV, AVI, MPEG, FLV, WMV, Ogg or GIF video"
    with refusing(_DAMAGED), open_container(blob, expected) as container:
        stream = main_stream(container.streams.video)
        if stream is None:
            raise MediaError("the file has no video track that can be decoded")
        has_sound = main_stream(container.streams.audio) is not None
        decoder = stream.codec_context
        check_pixels(decoder.width, decoder.height, limits)
        recipe, table = Recipe.of(decoder, limits), list_packets(blob, notes, container, stream, limits)
        first = _first_frame(decoder, packets := Packets(blob, notes, table), limits)
        look, reorders = _look(first, stream, limits), decoder.reorder_depth > 0
        # Some encoders have every frame flagged as damaged, though it looks right.
        frames = Frames(packets, recipe, reorders=reorders, accept_concealed=first.is_corrupt)
        times, places = _shown(frames, packets, table.hidden)
        index_offset = notes.size
        index = _Index(table, recipe, look, reorders, first.is_corrupt, places.tobytes())
        notes.append(msgspec.msgpack.encode(index))
        found = np.empty(len(places), FRAME)
        found["time"], found["group"] = times - times[0], frames.groups(places)
        found["depth"] = frames.depths(places)
        usual = float(np.median(np.diff(times))) if len(times) > 1 else 1 / 25
        duration = float(found["time"][-1]) + (table.last_duration or usual)
        return VideoFound(*look.shown, float(times[0]), duration, has_sound, found.tobytes(), index_offset)


def _look(first: av.VideoFrame, stream: VideoStream, limits: FileLimits) -> _Look:
    check_pixels(first.width, first.height, limits)
    aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
    width = max(1, round(first.width * aspect)) if 1 / 8 <= aspect <= 8 else first.width
    check_pixels(width, first.height, limits)
    # The matrix shows a stored point (x, y) at (a x + c y, b x + d y).
    a, b, c, d = 1, 0, 0, 1
    if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.frombuffer(memoryview(matrix), np.int32)[:5].tolist()
    transposed = abs(b) + abs(c) > abs(a) + abs(d)
    down, across = (b, c) if transposed else (d, a)
    return _Look(width, first.height, transposed, -1 if down < 0 else 1, -1 if across < 0 else 1)


def _shown(
    frames: Frames, packets: Packets, hidden: list[int]
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """The time and the place of each frame that a player shows."""
    shown = np.ones(len(packets), bool)
    shown[frames.places[hidden]] = False
    shown[: frames.places[packets.keys[0]]] = False  # a recording that begins inside a group
    places = np.flatnonzero(shown)
    if not len(places):
        raise MediaError("the video has no frames to show")
    times, distinct = np.unique(packets.times[frames.numbers[places]], return_index=True)
    return times, places[distinct]


class Video:
    """One that has been indexed."""

    def __init__(self, blob: Blob, notes: Blob, index_offset: int) -> None:
        notes.read_into(data := bytearray(notes.size - index_offset), index_offset)
        index = msgspec.msgpack.decode(data, type=_Index)
        self._look, self._places = index.look, np.frombuffer(index.places, np.intp)
        packets = Packets(blob, notes, index.packets)
        self._frames = Frames(
            packets, index.recipe, reorders=index.reorders, accept_concealed=index.accept_concealed
        )

    def decode(self, frames: Sequence[int]) -> NDArray[np.uint8]:
        """[frames, height, width, 3] for sorted indices into its times."""
        places = self._places[np.asarray(frames, np.intp)]
        pixels = np.empty((len(places), *self._look.shown, 3), np.uint8)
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
        look = self._look
        rgb = converter.reformat(frame, look.width, look.height, "rgb24", threads=1)
        pixels = np.asarray(rgb.to_ndarray(), np.uint8)
        return (pixels.swapaxes(0, 1) if look.transposed else pixels)[:: look.down, :: look.across]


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
