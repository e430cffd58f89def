"""Runs a decoder's reads on a thread of their own, and reports how each one ended."""

import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from transom.scheduler.step import Read, ReadEnded
from transom.transport.agent import Agent, Peer, TransferError
from transom.wire.messages import RankMemory

_REMEMBERED_PEERS = 512
_FASTEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.0002, 0.05


class _Transfer(NamedTuple):
    read: Read
    peer: Peer
    handle: int
    began: float


class PageReader:
    """A peer is connected once and kept: NIXL leaks a descriptor each time a live peer is added again."""

    def __init__(self, agent: Agent, report: Callable[[ReadEnded], None]) -> None:
        self._agent, self._report = agent, report
        self._queue: SimpleQueue[Read | tuple[str, list[RankMemory]]] = SimpleQueue()
        self._memories: dict[tuple[str, int], RankMemory] = {}  # least recently used first
        self._peers: dict[str, Peer] = {}
        self._broken: set[str] = set()
        self._transfers: list[_Transfer] = []

    def introduce(self, address: str, ranks: list[RankMemory]) -> None:
        self._queue.put((address, ranks))

    def submit(self, read: Read) -> None:
        self._queue.put(read)

    def run(self) -> None:
        while True:
            with suppress(Empty):
                match self._queue.get(timeout=self._poll_seconds()):
                    case Read() as read:
                        self._start(read)
                    case (address, ranks):
                        self._remember(address, ranks)
            self._transfers = [transfer for transfer in self._transfers if not self._has_ended(transfer)]
            # Forgetting a broken peer makes the next read shake hands again.
            for name in self._broken - {transfer.peer.name for transfer in self._transfers}:
                self._broken.remove(name)
                if peer := self._peers.pop(name, None):
                    self._agent.disconnect(peer)

    def _poll_seconds(self) -> float | None:
        if not self._transfers:
            return None
        youngest = time.monotonic() - self._transfers[-1].began
        return min(max(youngest / 10, _FASTEST_POLL_SECONDS), _SLOWEST_POLL_SECONDS)

    def _remember(self, address: str, ranks: list[RankMemory]) -> None:
        self._memories |= {(address, rank.domain): rank for rank in ranks}
        while len(self._memories) > _REMEMBERED_PEERS:
            self._broken.add(self._memories.pop(next(iter(self._memories))).agent)

    def _start(self, read: Read) -> None:
        if (memory := self._memories.pop((read.peer, read.domain), None)) is None:
            self._report(ReadEnded(read.id, "the peer's memory is unknown"))
            return
        self._memories[read.peer, read.domain] = memory
        try:
            if memory.agent not in self._peers:
                self._peers[memory.agent] = self._agent.connect(memory)
            peer = self._peers[memory.agent]
            handle = self._agent.start_read(peer, read)
        except TransferError as error:
            self._failed(read, memory.agent, error)
        else:
            self._transfers.append(_Transfer(read, peer, handle, time.monotonic()))

    def _has_ended(self, transfer: _Transfer) -> bool:
        try:
            if not self._agent.is_done(transfer.handle):
                return False
        except TransferError as error:
            self._failed(transfer.read, transfer.peer.name, error)
        else:
            self._report(ReadEnded(transfer.read.id))
        return True

    def _failed(self, read: Read, agent: str, error: TransferError) -> None:
        if error.stopped:
            self._broken.add(agent)
        self._report(ReadEnded(read.id, str(error), error.stopped))
