"""Runs a rank's reads on a thread of their own, and reports how each one ended."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

from transom.kernels.device import use_in_this_thread
from transom.transport.agent import Agent, Peer, TransferError
from transom.wire.outcome import Join, Outcome
from transom.wire.status import RankMemory
from transom.wire.work import Introduce, Read

_REMEMBERED_DOMAINS = 512
_FASTEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.0002, 0.05
# Where nothing else drives NIXL, TCP moves only a socket's buffer, of a few MB, between two polls.
_DRIVING_POLL_SECONDS = 0.001

_Report = Callable[[Outcome], None]


class _Transfer(NamedTuple):
    peer: Peer
    handle: int
    began: float
    report: _Report


class PageReader:
    """A peer is connected once and kept: NIXL leaks a descriptor each time a live peer is added again."""

    def __init__(self, agent: Agent, rank: int, *, is_source: bool) -> None:
        """`is_source` says that peers read from this agent too."""
        self._agent, self._rank, self._is_source = agent, rank, is_source
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._memories: dict[tuple[str, int], list[RankMemory]] = {}  # least recently used first
        self._peers: dict[str, Peer] = {}
        self._broken: set[str] = set()
        self._transfers: list[_Transfer] = []

    def introduce(self, peer: Introduce) -> None:
        self._queue.put(partial(self._remember, peer))

    def submit(self, read: Read, report: _Report) -> None:
        self._queue.put(partial(self._start, read, report))

    def run(self) -> None:
        use_in_this_thread(self._agent.device)  # without a CUDA context, UCX gives up NVLink
        while True:
            with suppress(Empty):
                self._queue.get(timeout=self._poll_seconds())()
            if self._agent.needs_polling:
                self._agent.poll()
            self._transfers = [transfer for transfer in self._transfers if not self._has_ended(transfer)]
            # Forgetting a broken peer makes the next read shake hands again.
            for name in self._broken - {transfer.peer.name for transfer in self._transfers}:
                self._broken.remove(name)
                if peer := self._peers.pop(name, None):
                    self._agent.disconnect(peer)

    def _poll_seconds(self) -> float | None:
        drives = self._agent.needs_polling and (self._transfers or self._is_source)
        slowest = _DRIVING_POLL_SECONDS if drives else _SLOWEST_POLL_SECONDS
        if not self._transfers:
            return slowest if self._agent.needs_polling else None
        youngest = time.monotonic() - self._transfers[-1].began
        return min(max(youngest / 10, _FASTEST_POLL_SECONDS), slowest)

    def _remember(self, peer: Introduce) -> None:
        for domain in {rank.domain for rank in peer.ranks}:
            self._memories[peer.address, domain] = [rank for rank in peer.ranks if rank.domain == domain]
        while len(self._memories) > _REMEMBERED_DOMAINS:
            self._broken.update(rank.agent for rank in self._memories.pop(next(iter(self._memories))))

    def _start(self, read: Read, report: _Report) -> None:
        """Take each of this rank's heads from one rank that has it, spreading readers over the replicas."""
        if (ranks := self._memories.pop((read.peer, read.domain), None)) is None:
            report(Outcome(error="the peer's memory is unknown"))
            return
        self._memories[read.peer, read.domain] = ranks
        sources = {}
        for head in range(*self._agent.memory.pool(read.pool).heads):
            holders = [rank for rank in ranks if head in range(*rank.pool(read.pool).heads)]
            source = holders[self._rank % len(holders)]
            sources[source.agent] = source
        join = Join(len(sources))

        def report_part(part: int, outcome: Outcome) -> None:
            if whole := join.add(part, outcome):
                report(whole)

        for part, source in enumerate(sources.values()):
            self._start_transfer(read, source, partial(report_part, part))

    def _start_transfer(self, read: Read, source: RankMemory, report: _Report) -> None:
        try:
            if source.agent not in self._peers:
                self._peers[source.agent] = self._agent.connect(source)
            peer = self._peers[source.agent]
            handle = self._agent.start_read(peer, read)
        except TransferError as error:
            self._failed(source.agent, error, report)
        else:
            self._transfers.append(_Transfer(peer, handle, time.monotonic(), report))

    def _has_ended(self, transfer: _Transfer) -> bool:
        try:
            if not self._agent.is_done(transfer.handle):
                return False
        except TransferError as error:
            self._failed(transfer.peer.name, error, transfer.report)
        else:
            transfer.report(Outcome())
        return True

    def _failed(self, agent: str, error: TransferError, report: _Report) -> None:
        if error.stopped:
            self._broken.add(agent)
        report(Outcome(error=str(error), stopped=error.stopped))
