"""Gives a cache domain's work to each of its ranks, and joins what they report."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from transom.engine.rank import Rank
from transom.vital import start_vital_thread
from transom.wire.outcome import Join, Outcome
from transom.wire.status import Transport
from transom.wire.work import Introduce, Launch, Read, Work
from transom.worker.ranks.line import CODEC, Line
from transom.worker.ranks.repeats import LastRows, ShortLaunch


class Crew:
    """It lives in the first rank, beside the schedulers."""

    def __init__(
        self, own: Rank, lines: Sequence[Line], tp: int, end: Callable[[int, Work, Outcome], None]
    ) -> None:
        self._own, self._lines, self._tp, self._end = own, lines, tp, end
        self._open: dict[int, tuple[Work, Join]] = {}
        self._numbers = count()
        self._last_rows = [LastRows() for _ in range((1 + len(lines)) // tp)]
        self._transports: dict[int, list[Transport]] = {rank: [] for rank in range(1, 1 + len(lines))}
        self._hearing = threading.Lock()  # so that outcomes leave in the order that they became whole
        for rank, line in enumerate(lines, 1):
            start_vital_thread(partial(self._listen, rank, line))

    def submit(self, domain: int, work: Work) -> None:
        self._open[number := next(self._numbers)] = work, Join(self._tp)
        self._send(range(domain * self._tp, (domain + 1) * self._tp), number, work)

    def introduce(self, peer: Introduce) -> None:
        self._send(range(1 + len(self._lines)), -1, peer)

    @property
    def transports(self) -> tuple[Transport, ...]:
        return tuple(sorted(self._own.agent.transports.union(*self._transports.values())))

    def _send(self, ranks: range, number: int, work: Work | Introduce) -> None:
        payload = b""
        if ranks[-1]:
            last_rows = self._last_rows[ranks[0] // self._tp]
            payload = CODEC.encode([number, last_rows.shorten(work) if isinstance(work, Launch) else work])
        for rank in reversed(ranks):  # the others have further to go
            if rank:
                self._lines[rank - 1].send_encoded(payload)
            else:
                self._own.submit(work, partial(self._hear, 0, number))

    def _listen(self, rank: int, line: Line) -> None:
        for number, outcome, *transports in line:
            if transports:
                self._transports[rank] = transports
            self._hear(rank, number, outcome)

    def _hear(self, rank: int, number: int, outcome: Outcome) -> None:
        with self._hearing:
            work, join = self._open[number]
            if whole := join.add(rank, outcome):
                if whole.stopped:
                    del self._open[number]
                self._end(rank // self._tp, work, whole)


def follow(own: Rank, line: Line, *, leads_domain: bool) -> None:
    """What every other rank does. A domain's ranks sample alike, so one of them sends the tokens."""

    def report(number: int, work: Work, outcome: Outcome) -> None:
        transports = own.agent.transports if isinstance(work, Read) else ()
        line.send(number, outcome if leads_domain else replace(outcome, step=None), *transports)

    last_rows = LastRows()
    for number, sent in line:
        work = last_rows.restore(sent) if isinstance(sent, ShortLaunch) else sent
        own.submit(work, partial(report, number, work))
