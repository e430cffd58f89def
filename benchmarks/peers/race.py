"""Times the entrants by turns, and drops the peers' settings that plainly lose."""

import asyncio
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import httpx

from benchmarks.peers.processes import CannotServe
from benchmarks.peers.servers.entrant import Entrant, Server
from benchmarks.peers.workloads import GREEDY, MOST_REPEATS, WORKLOADS, Asker, Workload, repeated_share

CLOSE = 0.8  # of the best peer's rate in the first round; below that, a peer has plainly lost
_PATIENCE_SECONDS = 25  # a run as short as this is always finished, so that a loser has a figure too
_LONGEST_SECONDS = 3600
_MAY_REFUSE = {("vllm", "hybrid"), ("openvino", "hybrid")}  # any other refusal means a wrong set-up


@dataclass
class Record:
    """One entrant on one workload."""

    entrant: Entrant
    work: str
    rates: list[float] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    out: str = ""  # why it has left the race
    failed: bool = False


class Race(ExitStack):
    def __init__(
        self, entrants: Sequence[Entrant], works: Sequence[str], encode: Callable[[str], Sequence[int]]
    ) -> None:
        super().__init__()
        self.records = [Record(each, work) for each in entrants for work in works if work in each.works]
        self._encode = encode
        self._frozen: dict[Entrant, tuple[Server, ExitStack]] = {}
        self._round = 0

    def run_round(self) -> None:
        for entrant in dict.fromkeys(record.entrant for record in self.records):
            self._take_turn(entrant)
            if self._round == 0:
                self._drop_losers()
            for idle in [each for each in self._frozen if not self._left_to(each)]:
                self._frozen.pop(idle)[1].close()
        self._round += 1

    def repeats(self, answers: Sequence[str]) -> float:
        return repeated_share([self._encode(answer) for answer in answers])

    def _left_to(self, entrant: Entrant) -> list[Record]:
        return [record for record in self.records if record.entrant is entrant and not record.out]

    def _best_rival(self, record: Record) -> float:
        """The best first round of a peer with weights of the same size."""
        peers = [other for other in self.records if other.entrant.is_peer and other.rates]
        kind = record.work, record.entrant.bits
        return max((peer.rates[0] for peer in peers if (peer.work, peer.entrant.bits) == kind), default=0)

    def _drop_losers(self) -> None:
        for record in self.records:
            timed_peer = record.entrant.is_peer and record.rates and not record.out
            if timed_peer and record.rates[0] < CLOSE * self._best_rival(record):
                record.out = "dropped"

    def _take_turn(self, entrant: Entrant) -> None:
        """One start serves all its workloads, unless one is cut off and may have left requests running."""
        waiting = self._left_to(entrant)
        while waiting:
            try:
                with self._awake(entrant, WORKLOADS[waiting[0].work]) as server:
                    while waiting:
                        self._time(waiting[0], server)
                        waiting.pop(0)
            except _CutOff as cut:
                waiting.pop(0).out = str(cut)
            except (OSError, RuntimeError, ValueError, httpx.HTTPError) as error:
                may_refuse = (entrant.server, WORKLOADS[waiting[0].work].model) in _MAY_REFUSE
                refused = isinstance(error, CannotServe) and may_refuse
                if not refused:
                    traceback.print_exc()
                for record in waiting:
                    record.out = f"cannot run it, {error}" if refused else "failed"
                    record.failed = not refused
                return

    @contextmanager
    def _awake(self, entrant: Entrant, work: Workload) -> Iterator[Server]:
        with ExitStack() as running:
            if entrant in self._frozen:
                server, kept = self._frozen.pop(entrant)
                running.enter_context(kept)
            else:
                server = running.enter_context(entrant.start(work))
            if server.group:
                os.killpg(server.group, signal.SIGCONT)
            yield server
            if server.group:
                os.killpg(server.group, signal.SIGSTOP)
                self._frozen[entrant] = server, self.enter_context(running.pop_all())

    def _time(self, record: Record, server: Server) -> None:
        work, seconds = WORKLOADS[record.work], None
        if self._round == 0 and record.entrant.is_peer and (best := self._best_rival(record)):
            seconds = max(_PATIENCE_SECONDS, work.amount / (CLOSE * best))
        rate, answers = asyncio.run(_measure(server, work, f"{record.work} {self._round}", seconds))
        if work.sampling != GREEDY and self.repeats(answers) > MOST_REPEATS:
            record.out, record.failed = "failed, since its text repeats", True
        record.rates.append(rate)
        record.answers += answers
        print(f"round {self._round + 1}, {record.work}, {record.entrant}: {rate:.4g}", file=sys.stderr)


class _CutOff(Exception):
    pass


async def _measure(
    server: Server, work: Workload, seed: str, seconds: float | None
) -> tuple[float, list[str]]:
    fields = {**work.sampling, **server.fields}
    # It is plain HTTP, and loading certificates is slow.
    async with httpx.AsyncClient(base_url=server.url, timeout=None, trust_env=False, verify=False) as http:
        async with asyncio.timeout(_LONGEST_SECONDS):
            await work.warm_up(Asker(http, fields, random.Random(f"warm-up {seed}")))
        try:
            async with asyncio.timeout(seconds or _LONGEST_SECONDS):
                return await work.measure(Asker(http, fields, random.Random(seed)))
        except TimeoutError:
            if seconds is None:
                raise
            raise _CutOff(f"cut off, under {work.amount / seconds:.3g}") from None
