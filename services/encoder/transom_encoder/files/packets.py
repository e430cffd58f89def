"""An index of a video track's packets, from which any of them can be read again by any process.

Seeking in a container is only as good as its own index, which may be absent or wrong. This one is exact.
"""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, cast

import av
import numpy as np
from av.container import Flags, InputContainer
from av.packet import PacketSideData, PktSideDataT, packet_sidedata_type_from_literal
from av.video.stream import VideoStream
from msgspec import Struct
from numpy.typing import NDArray

from transom.errors import MediaError
from transom_encoder.files.blob import Blob
from transom_encoder.files.container import Clock, read_packets
from transom_encoder.files.limits import FileLimits, most_packet_bytes
from transom_encoder.files.refusals import check_duration

_MOST_HEADER_BYTES = 16  # between a packet's position and its data
_LASTING: tuple[PktSideDataT, ...] = ("palette", "new_extradata")  # these hold for all later packets


class PacketTable(Struct):
    """Packets are numbered in decoding order."""

    offsets: bytes  # int64; one into the notes is inverted
    sizes: bytes  # int32
    times: bytes  # float64
    keys: bytes  # int64: where decoding can begin
    hidden: list[int]  # an edit list cuts these out, but others may refer to them
    settings: dict[int, list[tuple[int, bytes]]]  # for each type of side data, the packets that change it
    last_duration: float


def list_packets(
    blob: Blob, notes: Blob, container: InputContainer, stream: VideoStream, limits: FileLimits
) -> PacketTable:
    offsets, sizes, keys, hidden = array("q"), array("i"), array("q"), list[int]()
    settings: dict[int, list[tuple[int, bytes]]] = {}
    room, most = most_packet_bytes(blob.size), limits.most_frames
    timeline = _Timeline(container, stream, limits)
    for number, packet in enumerate(read_packets(container, stream)):
        timeline.add(packet)
        if packet.is_keyframe:
            keys.append(number)
        if packet.is_discard:
            hidden.append(number)
        room -= packet.size
        for kind in _LASTING:
            if packet.has_sidedata(kind):
                setting = bytes(packet.get_sidedata(kind))
                settings.setdefault(packet_sidedata_type_from_literal(kind), []).append((number, setting))
        if room < 0 or number > most:
            raise MediaError("the video has too many frames for its size or its duration")
        offsets.append(_locate(packet, blob, notes))
        sizes.append(packet.size)
    return PacketTable(
        offsets.tobytes(),
        sizes.tobytes(),
        timeline.times().tobytes(),
        (keys or array("q", [0])).tobytes(),
        hidden,
        settings,
        timeline.last_duration,
    )


def _locate(packet: "av.Packet[Any]", blob: Blob, notes: Blob) -> int:
    """A packet that does not lie in one piece in the file, as in MPEG-TS, is copied to the notes."""
    data, position = bytes(packet), packet.pos
    if position is not None and 0 <= position < blob.size:
        window = bytearray(len(data) + _MOST_HEADER_BYTES)
        if (found := window.find(data, 0, blob.read_into(window, position))) >= 0:
            return position + found
    notes.append(data)
    return ~(notes.size - len(data))


class Packets:
    def __init__(self, blob: Blob, notes: Blob, table: PacketTable) -> None:
        self._blob, self._notes, self._settings = blob, notes, table.settings
        self._offsets, self._sizes = memoryview(table.offsets).cast("q"), memoryview(table.sizes).cast("i")
        self.times, self.keys = np.frombuffer(table.times, np.float64), np.frombuffer(table.keys, np.int64)

    def __len__(self) -> int:
        return len(self._sizes)

    def read(self, start: int, stop: int) -> Iterator["av.Packet[Any]"]:
        """Packets for a new decoder. Each has its number as its `pts`, which its frame will inherit."""
        for number in range(start, stop):
            packet, offset = av.Packet(self._sizes[number]), self._offsets[number]
            source, offset = (self._blob, offset) if offset >= 0 else (self._notes, ~offset)
            source.read_into(memoryview(packet), offset)
            packet.pts = number
            for kind, changes in self._settings.items():
                if count := bisect_right(changes, number, key=lambda change: change[0]):
                    since, setting = changes[count - 1]
                    if number in (start, since):
                        side_data = PacketSideData(kind, len(setting))  # type: ignore[call-arg]
                        side_data.update(setting)
                        packet.set_sidedata(side_data)
            yield packet


class _Timeline:
    """Each packet's time in seconds. It refuses a video as soon as it proves too long."""

    def __init__(self, container: InputContainer, stream: VideoStream, limits: FileLimits) -> None:
        container.flags &= ~cast(int, Flags.gen_pts.value)  # its guesses are wrong for most codecs
        self._clock, self._tick, self._limits = Clock(container), float(stream.time_base or 0), limits
        self._usual = 1 / float(stream.average_rate or stream.guessed_rate or 25)
        self._shown, self._decoded = array("d"), array("d")
        self._first, self._latest, self._next, self._shift = math.inf, -math.inf, 0.0, 0.0
        self.last_duration = 0.0

    def add(self, packet: "av.Packet[Any]") -> None:
        pts, dts, duration = packet.pts, packet.dts, max(0, packet.duration or 0) * self._tick
        decoded = self._next
        if dts is not None:
            self._shift = self._clock.shift(dts * self._tick, duration)
            decoded = dts * self._tick + self._shift
        self._next = decoded + (duration or self._usual)
        time = decoded if pts is None else pts * self._tick + self._shift
        self._decoded.append(decoded)
        self._shown.append(math.nan if pts is None else time)
        if not packet.is_discard and not self._first <= time <= self._latest:
            if time > self._latest:
                self._latest, self.last_duration = time, duration
            self._first = min(self._first, time)
            check_duration(self._latest - self._first, self._limits)

    def times(self) -> NDArray[np.float64]:
        """Of presentation. AVI and MPEG-PS leave many out, and then decoding times stand in for all."""
        shown, decoded = np.array(self._shown), np.array(self._decoded)
        if not np.isnan(shown).any():
            return shown
        decoded = np.maximum.accumulate(decoded)
        # In MPEG-PS, a frame that begins at the edge of a pack can take the next one's stamp.
        own = np.flatnonzero(np.diff(decoded, append=math.inf))
        spread: NDArray[np.float64] = np.interp(np.arange(len(decoded)), own, decoded[own])
        return spread + float(np.nan_to_num(shown[0] - decoded[0]))
