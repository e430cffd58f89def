"""What passes between a worker's front and its engine process."""

from dataclasses import dataclass

import msgspec

from transom.settings.engine import EngineConfig
from transom.settings.service import ServiceSettings
from transom.wire.codec import frame

FRONT = ""  # the address of messages about the engine itself
STORE = "the store"  # the front sends it the seconds that it has to vacate, and hears from it when it has

# An address and encoded messages: the sender's address going in, and the recipient's coming out. The front
# passes most of them on without decoding.
Parcel = tuple[str, bytes]
_PARCELS = msgspec.msgpack.Decoder(list[Parcel])


@dataclass(frozen=True)
class EngineStart:
    """The first thing that an engine reads."""

    worker_id: str
    model: str
    service: ServiceSettings
    engine: EngineConfig
    rank: int
    rendezvous: tuple[str, int]
    meeting_secret: str
    listener: int  # the rendezvous's socket, for the first of several ranks


def pack(parcels: list[Parcel]) -> bytes:
    return frame(msgspec.msgpack.encode(parcels))


def unpack(payload: bytes) -> list[Parcel]:
    return _PARCELS.decode(payload)
