"""Decodes chosen frames of a video track. A frame's place is its rank by presentation time."""

import math
import mmap
from collections.abc import Container, Iterator, Sequence
from typing import Any, cast

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from msgspec import Struct
from numpy.typing import NDArray

from transom_encoder.files.limits import FileLimits
from transom_encoder.files.packets import Packets

_MOST_REORDERING = 16  # places between a frame and its packet
_ROOM_PER_PIXEL, _SPARE_BYTES = 8, 2**24  # the widest frame, and a decoder's tables
# What a decoder learns from the container and may not find in the packets.
_PARAMETERS = (
    *("extradata", "width", "height", "pix_fmt", "bits_per_coded_sample", "codec_tag"),
    *("colorspace", "color_range", "reorder_depth"),
)


def confine(decoder: VideoCodecContext, limits: FileLimits) -> None:
    """Give it one thread, since runs are what is parallel, and no room for a frame over the limit."""
    padding = 256 * math.isqrt(limits.max_pixels)  # FFmpeg counts a frame as it is aligned
    decoder.options = {"max_pixels": str(min(limits.max_pixels + padding, 2**31 - 1))}
    decoder.thread_count = 1


def decode_packet(decoder: VideoCodecContext, packet: "av.Packet[Any] | None") -> list[av.VideoFrame]:
    try:
        frames = decoder.decode(packet)
    except av.FFmpegError:
        frames = []
    _check_memory(decoder)
    return frames


def _check_memory(decoder: VideoCodecContext) -> None:
    """A decoder that finds no room for a frame reports damage, and a neighbour would be shown instead."""
    room = _ROOM_PER_PIXEL * decoder.width * decoder.height + _SPARE_BYTES
    try:
        mmap.mmap(-1, room, mmap.MAP_PRIVATE, 0).close()
    except OSError as error:
        raise MemoryError from error


class Recipe(Struct):
    """Makes decoders like a stream's own, without opening its container again."""

    name: str
    parameters: dict[str, Any]
    can_skip: bool
    limits: FileLimits

    @classmethod
    def of(cls, model: VideoCodecContext, limits: FileLimits) -> "Recipe":
        parameters = {name: value for name in _PARAMETERS if (value := getattr(model, name)) is not None}
        can_skip = model.name in ("h264", "mpeg1video", "mpeg2video")
        if model.name == "hevc":
            # Its "non-reference" frames may serve higher temporal layers, which the hvcC record counts.
            record = model.extradata or b""
            can_skip = len(record) > 21 and record[0] == 1 and record[21] >> 3 & 7 == 1
        return cls(model.name, parameters, can_skip, limits)

    def make(self) -> VideoCodecContext:
        decoder = cast(VideoCodecContext, av.CodecContext.create(self.name, "r"))
        for name, value in self.parameters.items():
            setattr(decoder, name, value)
        confine(decoder, self.limits)
        return decoder


class Frames:
    def __init__(self, packets: Packets, recipe: Recipe, *, reorders: bool, accept_concealed: bool) -> None:
        self._packets, self._recipe, self._accept_concealed = packets, recipe, accept_concealed
        self.numbers = np.argsort(packets.times, kind="stable")  # the packet at each place
        self.places = np.empty_like(self.numbers)  # the place of each packet
        self.places[self.numbers] = np.arange(len(packets))
        # AVI, and a careless remux, stamp packets in decoding order. Then only the order in which frames
        # leave the decoder tells their places, and none may be skipped.
        self._counted = reorders and bool((np.diff(self.places) == 1).all())
        self._key_places = np.maximum.accumulate(self.places[packets.keys])
        self._is_key = np.zeros(len(packets), bool)
        self._is_key[packets.keys] = True

    def groups(self, places: NDArray[np.intp]) -> NDArray[np.intp]:
        """Which keyframe each place needs. In an open group, a frame that is shown before its own
        keyframe needs the one before."""
        by_time = np.searchsorted(self._key_places, places, "right")
        by_order = np.searchsorted(self._packets.keys, self.numbers[places], "right")
        groups: NDArray[np.intp] = np.minimum(by_time, by_order) - 1
        return groups.clip(0)

    def depths(self, places: NDArray[np.intp]) -> NDArray[np.intp]:
        """How many frames each place lies after the keyframe that it needs."""
        return np.maximum(places - self._key_places[self.groups(places)], 0)

    def decode(self, places: NDArray[np.intp]) -> Iterator[tuple[int, av.VideoFrame]]:
        """A frame for each of these rising places: its own or, if that is broken, the nearest good one."""
        missing = set(places.tolist())
        for start, stop in self._stretches(places):
            for place, frame in self._run(start, stop, missing):
                if place in missing:
                    missing.remove(place)
                    yield place, frame
                    if not missing:
                        return
        yield from self._nearest(sorted(missing))

    def _stretches(self, places: NDArray[np.intp]) -> list[tuple[int, int]]:
        """The ranges of packets to decode. Everything between them is passed over."""
        groups, stops = self.groups(places), self.numbers[places] + 1
        if self._counted:
            groups = (self.groups((places - _MOST_REORDERING).clip(0)) - 1).clip(0)
            stops = np.minimum(stops + _MOST_REORDERING, len(self._packets))
        stretches: list[tuple[int, int]] = []
        for start, stop in zip(self._packets.keys[groups].tolist(), stops.tolist(), strict=True):
            if stretches and start <= stretches[-1][1]:
                earlier = stretches.pop()
                start, stop = min(start, earlier[0]), max(stop, earlier[1])
            stretches.append((start, stop))
        return stretches

    def _run(
        self, start: int, stop: int, wanted: Container[int] | None
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        place, recent = start - 1, list[int]()
        # A decoder drops the frames that lead its first keyframe, so a count is sure only from the second.
        sure = not self._counted or start == self._packets.keys[0]
        for frame in self._output(start, stop, wanted):
            number = frame.pts
            if number is None or not start <= number < stop:
                continue
            if not self._counted:
                place = int(self.places[number])
            elif self._is_key[number]:
                place = number + sum(other > number for other in recent)
                sure = sure or number > start
            else:
                place += 1
            recent = [*recent[-_MOST_REORDERING:], number]
            if sure and (self._accept_concealed or not frame.is_corrupt):
                yield place, frame

    def _output(self, start: int, stop: int, wanted: Container[int] | None) -> Iterator[av.VideoFrame]:
        decoder, skipping = self._recipe.make(), False
        may_skip = self._recipe.can_skip and not self._counted
        for number, packet in enumerate(self._packets.read(start, stop), start):
            if wanted is not None and may_skip and skipping == (self.places[number] in wanted):
                skipping = not skipping
                decoder.skip_frame = "NONREF" if skipping else "DEFAULT"
            packet.is_keyframe = bool(self._is_key[number])
            yield from decode_packet(decoder, packet)
        yield from decode_packet(decoder, None)

    def _nearest(self, places: Sequence[int]) -> Iterator[tuple[int, av.VideoFrame]]:
        """Decode everything around them. Starting a group early also finds the frames that were missing
        only because their keyframe is a point of gradual refresh."""
        groups = self.groups(np.array(places, np.intp)).tolist()
        done, reach = 0, 1
        while done < len(places):
            group, began = max(0, groups[done] - reach), done
            before: tuple[int, av.VideoFrame] | None = None
            for after in self._run(int(self._packets.keys[group]), len(self._packets), None):
                if before is None and group and after[0] > places[done]:
                    break
                while done < len(places) and (place := places[done]) <= after[0]:
                    yield place, (before if before and place - before[0] <= after[0] - place else after)[1]
                    done += 1
                before = after
                if done == len(places):
                    return
                if done > began and self._key_places[max(0, groups[done] - 1)] > after[0]:
                    break  # the next one is far ahead
            else:
                if before:  # the file's last good frame
                    yield from ((place, before[1]) for place in places[done:])
                if before or not group:
                    return
            reach = 1 if done > began else reach * 4
