"""Turns sessions into lanes of calls, each with tokens that share prefixes as the trace says."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import count, cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from transom.errors import SetupError
from transom_cli.bench.settings import LoadSettings
from transom_cli.bench.traces import Session, Turn

# Ordinary tokens in any vocabulary, even one of bytes. The kinds are a power of two.
FIRST_TOKEN, TOKEN_KINDS = 100, 128
_WARM_UP_SHARE = 0.25


class Call(NamedTuple):
    pause: float  # after the lane's last answer, or from the start of the run
    turn: Turn
    copy: int  # copies of a session share no text
    opens: bool  # the first call of its session


class Workload:
    """Whoever runs it takes each lane's calls in order, and asks `admit` before sending each."""

    def __init__(
        self, sessions: Sequence[Session], settings: LoadSettings, seed: int, *, feeds_back: bool = False
    ) -> None:
        """With `feeds_back`, turns hold only the user's side, and whoever runs them adds the answers."""
        self.feeds_back = feeds_back
        self.settings, self._sessions, self._seed = settings, sessions, seed % (1 << 32)
        self._steady = bool(settings.concurrency and settings.duration)
        self.measured_from = _WARM_UP_SHARE * (settings.duration or 0) if self._steady else 0.0
        self.ends_at = self.measured_from + (settings.duration or math.inf)
        self.sent = 0  # since the warm-up
        self._tails = count()

    @property
    def size(self) -> int | None:
        """How many requests there will be, unless the clock decides."""
        if self.settings.duration:
            return None
        total = sum(len(session.turns) for session in self._sessions)
        return min(total, self.settings.requests or total)

    @property
    def exhausted(self) -> bool:
        return self.sent == self.settings.requests

    def lanes(self) -> list[Iterator[Call]]:
        settings, sessions = self.settings, self._sessions
        if not settings.concurrency:
            return [self._calls(s.turns, 0, s.start / settings.speed) for s in sessions]
        rounds = zip(count(), cycle(sessions)) if self._steady else enumerate(sessions)
        rng, weights = random.Random(0), [len(session.turns) for session in sessions]

        def lane(number: int, earlier: Session) -> Iterator[Call]:
            if self._steady:
                # Joining midway gives the mix of young and old conversations that a long run would reach.
                turns = earlier.turns[rng.randrange(len(earlier.turns)) :]
                yield from self._calls(turns, -1 - number, rng.uniform(0, self.measured_from / 2))
            for index, session in rounds:
                yield from self._calls(session.turns, index // len(sessions), 0.0)

        return [lane(*pair) for pair in enumerate(rng.choices(sessions, weights, k=settings.concurrency))]

    def admit(self, now: float) -> bool:
        if now >= self.ends_at or self.exhausted:
            return False
        self.sent += now >= self.measured_from
        return True

    def scaled(self, tokens: int) -> int:
        return max(1, round(tokens / self.settings.scale))

    def check_fits(self, context: int) -> None:
        needed = 0
        for session in self._sessions:
            answers = 0
            for turn in session.turns:
                answers = answers * self.feeds_back + self.scaled(turn.output)
                needed = max(needed, self.scaled(turn.length) + answers)
        if needed > context:
            scale = math.ceil(self.settings.scale * needed / max(1, context - 2))
            raise SetupError(
                f"the longest request needs {needed} tokens and the context is {context}; try --scale {scale}"
            )

    def tokens(self, call: Call) -> NDArray[np.uint32]:
        """A token is a hash of its block's id and its position."""
        turn = call.turn
        positions = np.arange(self.scaled(turn.length), dtype=np.uint64)
        blocks = np.append(turn.blocks, np.uint64((1 << 63) + next(self._tails)))
        indices = (positions * (self.settings.scale / turn.block_size)).astype(np.intp)
        salt = np.uint64(self._seed << 32 | call.copy % (1 << 32))
        positions += _mix(_mix(blocks) ^ salt).take(indices, mode="clip")
        return (_mix(positions).astype(np.uint32) & np.uint32(TOKEN_KINDS - 1)) + np.uint32(FIRST_TOKEN)

    def _calls(self, turns: Sequence[Turn], copy: int, start: float) -> Iterator[Call]:
        yield Call(start, turns[0], copy, True)
        for turn in turns[1:]:
            yield Call(min(turn.pause, self.settings.max_pause) / self.settings.speed, turn, copy, False)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser, in place."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
