"""Opens video and sound files with FFmpeg, in such a way that it reads nothing but the blob."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NoReturn, TypeVar, cast

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Discard, Disposition, Stream

from transom.errors import MediaError
from transom_encoder.files.blob import Blob

# Each of these is complete in one file. Playlists, scripts and manifests are left out.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,ogg,wav,w64,aiff,caf,mp3,flac,aac,amr"
_MOST_FAILED_READS = 100  # in a row
_LONGEST_PAUSE_SECONDS = 10
_STRAY_SECONDS = 1

_S = TypeVar("_S", bound=Stream)


def open_container(blob: Blob, expected: str) -> InputContainer:
    options = {
        "format_whitelist": _FORMATS,
        "protocol_whitelist": "none",
        # Opening decodes a little of every stream, and a limit on pixels does not reach those that a
        # container declares late. So no picture is decoded here.
        "codec_whitelist": sound_decoders(),
        "skip_initial_bytes": str(_tag_before_wav(blob)),
    }
    try:
        return av.open(
            blob.open(), "r", container_options=options, metadata_errors="replace", io_open=_refuse
        )
    except Exception as error:
        raise MediaError(f"it is not a readable {expected}") from error


def _tag_before_wav(blob: Blob) -> int:
    """The size of an ID3 tag that a tagger has put there as if it were an MP3. FFmpeg fails on it."""
    file = blob.open()
    header = file.read(10)
    size = file.seek(10 + sum(byte << 7 * place for place, byte in enumerate(reversed(header[6:]))))
    return size if header.startswith(b"ID3") and file.read(4) == b"RIFF" else 0


def _refuse(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise MediaError("it refers to another file")


@cache
def sound_decoders() -> str:
    names = []
    for name in av.codecs_available:
        try:
            codec = av.Codec(name, "r")
        except ValueError:  # only an encoder
            continue
        if codec.type == "audio":
            names.append(codec.name)
    return ",".join(names)


def main_stream(streams: tuple[_S, ...]) -> _S | None:
    """The track that a player would choose, among those that can be decoded. Cover art is no track."""
    usable = [
        stream
        for stream in streams
        if stream.codec_context is not None and not stream.disposition & Disposition.attached_pic
    ]
    return max(
        usable,
        key=lambda stream: (stream.frames != 1, bool(stream.disposition & Disposition.default)),
        default=None,
    )


def read_packets(container: InputContainer, stream: Stream) -> Iterator["av.Packet[Any]"]:
    """One stream's packets. A time far outside those of both its neighbours is damaged, and is mended."""
    packets, before = _demux(container, stream), None
    current = next(packets, None)
    slack = _STRAY_SECONDS / float(stream.time_base or 1)
    while current is not None:
        following = next(packets, None)
        time, after = current.dts, None if following is None else following.dts
        if (
            not (before is None or time is None or after is None)
            and before <= after
            and not before - slack <= time <= after + slack
        ):
            current.dts = (before + after) // 2
            current.pts = None if current.pts is None else current.pts + current.dts - time
        before = current.dts
        yield current
        current = following


def _demux(container: InputContainer, stream: Stream) -> Iterator["av.Packet[Any]"]:
    """It goes on past damage for as long as the demuxer can."""
    for other in container.streams:
        if other.index != stream.index:
            other.discard = Discard.all
    failures = 0
    while failures < _MOST_FAILED_READS:
        try:
            for packet in container.demux(stream):
                if packet.size:
                    failures = 0
                    yield packet
            return
        except (av.FFmpegError, OSError, IndexError):  # PyAV's IndexError is for a stream that appears late
            failures += 1


class Clock:
    """Closes the jumps in the timestamps of a broadcast format, whose recordings are joined end to end."""

    def __init__(self, container: InputContainer) -> None:
        self._may_jump = bool(container.format.flags & cast(int, Flags.ts_discont.value))
        self._shift = self._step = 0.0
        self._last: float | None = None

    def shift(self, seconds: float, duration: float) -> float:
        """What to add to the times of the next packet, whose decoding time is `seconds`."""
        if self._may_jump and self._last is not None:
            step = seconds - self._last
            if -self._step <= step <= _LONGEST_PAUSE_SECONDS:
                duration = duration or max(step, 0)
            else:
                self._shift += self._step - step
        self._last, self._step = seconds, duration or self._step
        return self._shift
