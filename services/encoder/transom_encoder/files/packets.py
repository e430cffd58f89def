"""An index of a video track's packets, from which any of them can be read again by any thread.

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
from av.packet import PacketSideData, PktSideDataT
from av.video.stream import VideoStream
from numpy.typing import NDArray

from transom.errors import MediaError
from transom_encoder.files.blob import Blob
from transom_encoder.files.container import Clock, read_packets
from transom_encoder.files.limits import FileLimits
from transom_encoder.files.refusals import check_duration

_MOST_FRAMES_PER_SECOND = 240  # over the longest duration allowed; it bounds the index
_MOST_EXPANSION = 8  # a container can compress packets, or list the same bytes many times
_MOST_HEADER_BYTES = 16  # between a packet's position and its data
_INDEX_BYTES = 64  # for each frame, with what its readers derive
_LASTING: tuple[PktSideDataT, ...] = ("palette", "new_extradata")  # these hold for all later packets


class Packets:
    """Packets are numbered in decoding order."""

    def __init__(
        self, blob: Blob, container: InputContainer, stream: VideoStream, limits: FileLimits
    ) -> None:
        self._blob = blob
        self._copies = Blob()  # of packets that do not lie in one piece in the file, as in MPEG-TS
        self._offsets, self._sizes = array("q"), array("i")  # an offset into the copies is inverted
        self._settings: dict[PktSideDataT, list[tuple[int, PacketSideData]]] = {kind: [] for kind in _LASTING}
        keys, hidden, room = array("q"), array("q"), _MOST_EXPANSION * blob.size + 2**20
        most = _MOST_FRAMES_PER_SECOND * max(limits.max_duration, 60)
        timeline = _Timeline(container, stream, limits)
        for number, packet in enumerate(read_packets(container, stream)):
            timeline.add(packet)
            if packet.is_keyframe:
                keys.append(number)
            if packet.is_discard:
                hidden.append(number)
            room -= packet.size
            if room < 0 or number > most:
                raise MediaError("the video has too many frames for its size or its duration")
            self._keep(number, packet)
        self.times, self.last_duration = timeline.times(), timeline.last_duration
        self.keys = np.array(keys or [0])  # where decoding can begin
        self.hidden = np.array(hidden)  # an edit list cuts these out, but others may refer to them

    def _keep(self, number: int, packet: "av.Packet[Any]") -> None:
        data, position, found = bytes(packet), packet.pos, -1
        if position is not None and 0 <= position < self._blob.size:
            window = bytearray(len(data) + _MOST_HEADER_BYTES)
            found = window.find(data, 0, self._blob.read_into(window, position))
        if position is not None and found >= 0:
            self._offsets.append(position + found)
        else:
            self._offsets.append(~self._copies.size)
            self._copies.append(data)
        self._sizes.append(len(data))
        for kind, changes in self._settings.items():
            if packet.has_sidedata(kind):
                changes.append((number, packet.get_sidedata(kind)))

    @property
    def size(self) -> int:
        """What it takes beside the file."""
        return self._copies.size + _INDEX_BYTES * len(self)

    def __len__(self) -> int:
        return len(self._sizes)

    def read(self, start: int, stop: int) -> Iterator["av.Packet[Any]"]:
        """Packets for a new decoder. Each has its number as its `pts`, which its frame will inherit."""
        for number in range(start, stop):
            packet, offset = av.Packet(self._sizes[number]), self._offsets[number]
            source, offset = (self._blob, offset) if offset >= 0 else (self._copies, ~offset)
            source.read_into(memoryview(packet), offset)
            packet.pts = number
            for changes in self._settings.values():
                if changes and (count := bisect_right(changes, number, key=lambda change: change[0])):
                    since, setting = changes[count - 1]
                    if number in (start, since):
                        packet.set_sidedata(setting)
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
