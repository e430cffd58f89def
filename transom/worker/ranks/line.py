"""A connection between a worker's first rank and another. When it breaks or falls silent, both end."""

import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar, get_args

from transom.checkpoint.origin import Origin
from transom.settings.engine import TICK_SECONDS, EngineConfig
from transom.vital import RankLost, start_vital_thread
from transom.wire.codec import Codec, FrameSplitter, frame
from transom.wire.outcome import Outcome
from transom.wire.status import RankMemory, Transport
from transom.wire.work import Introduce, Work
from transom.worker.ranks.repeats import ShortLaunch

_LOADING_SILENCE_SECONDS = 300  # loading a library or starting CUDA can hold up all of a process's threads

Expected = TypeVar("Expected")


@dataclass(frozen=True)
class Hello:
    rank: int
    secret: str
    plan: str  # what its command line must agree on


@dataclass(frozen=True)
class Welcome:
    worker_id: str
    config: EngineConfig
    store_port: int  # of torch.distributed


@dataclass(frozen=True)
class Refused:
    reason: str


@dataclass(frozen=True)
class Ready:
    memory: RankMemory
    kv_format: str
    store: str
    origin: Origin


# Work follows its number, and so does its outcome. A read's outcome is followed by the rank's transports.
CODEC: Codec[Any] = Codec(
    [int, Hello, Welcome, Refused, Ready, Outcome, Transport, Introduce, ShortLaunch, *get_args(Work)]
)


class Line:
    def __init__(self, connection: socket.socket, other_rank: int) -> None:
        self._connection, self._other_rank = connection, other_rank
        self._sending = threading.Lock()
        self._inbox: SimpleQueue[list[Any]] = SimpleQueue()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.allow_silence(_LOADING_SILENCE_SECONDS)
        start_vital_thread(self._read)
        start_vital_thread(self._beat)

    def allow_silence(self, seconds: float) -> None:
        self._connection.settimeout(seconds)

    def send(self, *messages: object) -> None:
        self.send_encoded(CODEC.encode(messages))

    def send_encoded(self, payload: bytes) -> None:
        try:
            with self._sending:
                self._connection.sendall(frame(payload))
        except OSError as error:
            raise self._lost(error) from error

    def expect(self, kind: type[Expected]) -> Expected:
        """The other end is alive for as long as this waits, since its death ends this process."""
        [message] = self._inbox.get()
        assert isinstance(message, kind)
        return message

    def __iter__(self) -> Iterator[list[Any]]:
        while True:
            yield self._inbox.get()

    def _read(self) -> None:
        splitter = FrameSplitter()
        try:
            while data := self._connection.recv(1 << 18):
                for messages in filter(None, map(CODEC.decode, splitter.feed(data))):
                    self._inbox.put(messages)
        except OSError as error:
            raise self._lost(error) from error
        raise self._lost(None)

    def _beat(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            self.send()

    def _lost(self, error: OSError | None) -> RankLost:
        silent = isinstance(error, TimeoutError)
        how = f"was silent for {self._connection.gettimeout():g} s" if silent else "has gone"
        return RankLost(f"rank {self._other_rank} {how}, so the worker ends")
