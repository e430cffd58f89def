"""What the encoder and a reader say over their socket: a length, then MessagePack of a declared type."""

import socket
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from transom_encoder.files.limits import FileLimits

_LENGTH_BYTES, _MOST_FILES = 4, 2


class Setup(Struct):
    """The first message. Its answer is `Done`, once the reader is confined."""

    limits: FileLimits
    memory_bytes: int
    file_bytes: int
    filtered: bool


# Each job comes with the user's file. Those for video and sound have a second one, for what it yields.
class OpenPicture(Struct, tag=True):
    checks_pixels: bool = False


class DecodePicture(Struct, tag=True):
    pass


class OpenVideo(Struct, tag=True):
    pass


class DecodeFrames(Struct, tag=True):
    index_offset: int
    frames: list[int]


class DecodeSound(Struct, tag=True):
    start: float | None


Job = OpenPicture | DecodePicture | OpenVideo | DecodeFrames | DecodeSound


class Done(Struct, tag=True):
    """If pixels were asked for, this many bytes of them follow."""

    pixel_bytes: int = 0


class Refused(Struct, tag=True):
    reason: Annotated[str, Meta(max_length=1000)]


class OutOfMemory(Struct, tag=True):
    pass


class OutOfDisk(Struct, tag=True):
    errno: Annotated[int, Meta(gt=0, lt=256)]


def send(channel: socket.socket, message: Struct, descriptors: Sequence[int] = ()) -> None:
    data = msgspec.msgpack.encode(message)
    socket.send_fds(channel, [len(data).to_bytes(_LENGTH_BYTES)], descriptors)
    channel.sendall(data)


def receive_job(channel: socket.socket, kind: Any) -> tuple[Any, list[int]]:
    length, descriptors, _, _ = socket.recv_fds(channel, _LENGTH_BYTES, _MOST_FILES)
    if not length:
        raise EOFError
    return _receive(channel, int.from_bytes(length), kind), descriptors


def receive_answer(channel: socket.socket, kind: Any, most_bytes: int) -> Any:
    receive_into(channel, memoryview(length := bytearray(_LENGTH_BYTES)))
    if int.from_bytes(length) > most_bytes:
        raise ValueError("the answer is too long")
    return _receive(channel, int.from_bytes(length), kind)


def receive_into(channel: socket.socket, buffer: memoryview) -> None:
    rest = buffer.cast("B")
    while rest:
        if not (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]


def _receive(channel: socket.socket, length: int, kind: Any) -> Any:
    receive_into(channel, memoryview(data := bytearray(length)))
    return msgspec.msgpack.decode(data, type=kind)
