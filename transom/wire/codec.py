"""Messages as MessagePack, and length-prefixed frames for byte streams."""

from collections.abc import Iterable
from typing import get_args

import msgspec

from transom.wire.messages import Message

MAX_FRAME_BYTES = 1 << 28
_LENGTH_BYTES = 4

_ENVELOPES = msgspec.msgpack.Decoder(list[tuple[str, msgspec.Raw]])
_DECODERS = {kind.__name__: msgspec.msgpack.Decoder(kind) for kind in get_args(Message)}


class WireError(ValueError):
    pass


def encode(messages: Iterable[Message]) -> bytes:
    return msgspec.msgpack.encode([(type(message).__name__, message) for message in messages])


def decode(payload: bytes) -> list[Message]:
    try:
        return [_DECODERS[kind].decode(body) for kind, body in _ENVELOPES.decode(payload)]
    except KeyError as error:
        raise WireError(f"unknown message {error}") from error
    except msgspec.MsgspecError as error:
        raise WireError(f"malformed message: {error}") from error


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(_LENGTH_BYTES) + payload


class FrameSplitter:
    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Return the payloads that `data` completes."""
        pending, payloads = self._pending, []
        pending += data
        while len(pending) >= _LENGTH_BYTES:
            length = int.from_bytes(pending[:_LENGTH_BYTES])
            if length > MAX_FRAME_BYTES:
                raise WireError(f"a frame of {length} bytes is over the limit of {MAX_FRAME_BYTES}")
            if len(pending) < (end := _LENGTH_BYTES + length):
                break
            payloads.append(bytes(pending[_LENGTH_BYTES:end]))
            del pending[:end]
        return payloads
