"""Guesses: draft tokens that are copied from where a request's text occurred before.

A step is planned before the one in flight has yielded its tokens, so its guesses skip what that one should:

    known       in flight              planned
    a b c       c | d e f  -> g        g | h i j

If the text goes another way, they are rejected like any wrong draft. The device never waits for them.
"""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import eq, mul

from transom.scheduler.drafts.price import GuessPrice, TimedStep
from transom.scheduler.drafts.suffixes import LONGEST_MATCH, Answers, Match, find_match
from transom.scheduler.request import Planned, Request
from transom.settings.engine import Drafting
from transom.wire.work import MOST_GUESSES, Row, Step, StepResult

_ALWAYS_CHANCE, _HOPELESS_CHANCE = 0.05, 0.95
_REMEMBERED_TOKENS, _LEAST_LEARNT = 64, 8  # for each length of match
# Searches get a share of the steps' time, at these estimates of their own.
_SEARCH_SHARE, _SEARCH_SECONDS, _SECONDS_PER_TOKEN, _MOST_SAVED_SECONDS = 0.01, 60e-6, 0.3e-9, 1e-3
_MOST_SEARCHES = 16  # in a step


class Guesser:
    def __init__(self, mode: Drafting) -> None:
        self._mode, self._price, self._answers = mode, GuessPrice(), Answers()
        self._matches: dict[Request, Match] = {}
        self._last_guesses: dict[Request, Sequence[int]] = {}
        self._added: deque[int] = deque()  # tokens, to each step in flight
        # How often a match of each length foresaw the next token. That is seen without verifying it.
        self._chances = [length / (length + 2) for length in range(LONGEST_MATCH + 1)]
        self._tries = [_LEAST_LEARNT] * len(self._chances)
        self._search_seconds, self._turn = 0.0, 0

    def add_guesses(self, planned: list[Planned], room: int, accepted_of_layers: float) -> None:
        """Up to `room` tokens. They replace a row's drafts from the draft layers if they promise more."""
        least, offered = self._price.offer(len(planned)) if self._mode == "auto" else (_ALWAYS_CHANCE, room)
        room = min(room, offered)
        earlier, self._last_guesses, added = self._last_guesses, {}, 0
        if self._mode == "never" or least > _HOPELESS_CHANCE:
            self._matches.clear()  # as following them takes time too
        elif room:
            self._matches = {r: match for r, match in self._matches.items() if self._follow(match, r)}
            self._search(planned)
            matches = self._matches
            for place in [i for i, entry in enumerate(planned) if entry[0] in matches] if matches else ():
                request, row = planned[place]
                most = min(MOST_GUESSES, row.drafts + room - added)
                guesses, expected = self._guess(request, row, earlier.get(request), least, most)
                extra = len(guesses) - row.drafts
                if guesses and extra >= 0 and expected > least * extra + (row.drafts and accepted_of_layers):
                    planned[place] = request, request.with_guesses(row, guesses)
                    self._last_guesses[request], added = guesses, added + extra
        self._added.append(added)

    def count_step(self, step: Step, result: StepResult, tokens: int, seconds: float) -> None:
        added, rows = self._added.popleft(), step.rows
        self._search_seconds = min(_MOST_SAVED_SECONDS, self._search_seconds + _SEARCH_SHARE * seconds)
        if seconds > 0 and len(rows[-1].tokens) == 1 and not result.recorded:
            yielded = sum(map(len, result.tokens))
            self._price.count(TimedStep(len(rows), tokens - added, added, step.drafting, yielded, seconds))

    def end(self, request: Request) -> None:
        self._matches.pop(request, None)
        self._last_guesses.pop(request, None)
        if self._mode != "never" and request.length > request.prompt_length + 2:
            self._answers.add(request.root_key, request.tokens[request.prompt_length :])

    def _follow(self, match: Match, request: Request) -> bool:
        for token in request.tokens[match.known :]:
            length, was_right = match.length, match.follow(token)
            tries = self._tries[length] = min(self._tries[length] + 1, _REMEMBERED_TOKENS)
            self._chances[length] += (was_right - self._chances[length]) / tries
            if not was_right:
                return False
        return True

    def _search(self, planned: list[Planned]) -> None:
        """Requests take turns. One that has a match follows it for nothing, until it fails."""
        for _ in range(min(len(planned), _MOST_SEARCHES)):
            if self._search_seconds <= 0 and self._mode != "always":
                return
            self._turn += 1
            request, row = planned[self._turn % len(planned)]
            if request in self._matches or not _takes_guesses(row):
                continue
            sources = [text for text in (request.tokens, self._answers.of(request.root_key)) if text]
            self._search_seconds -= _SEARCH_SECONDS + _SECONDS_PER_TOKEN * sum(map(len, sources))
            if found := [match for text in sources if (match := find_match(request.tokens, text))]:
                self._matches[request] = max(found, key=lambda match: match.length)

    def _guess(
        self, request: Request, row: Row, in_flight: Sequence[int] | None, least: float, most: int
    ) -> tuple[list[int], float]:
        """The guesses that are likely enough, and how many of them should be accepted."""
        seat, match = request.seat, self._matches[request]
        assert seat is not None
        if not _takes_guesses(row):
            return [], 0
        start = seat.scheduled - 1 - row.drafts
        skipped = start + 1 - request.length
        tokens = match.continuation(skipped + most)
        if skipped and in_flight:
            skipped = 1 + sum(takewhile(bool, map(eq, in_flight, tokens)))
        # A guess is not worth a page, so it never evicts or preempts.
        tokens = tokens[: skipped + min(most, seat.paged_until - start - 1)]
        each = (self._chances[min(match.length + ahead, LONGEST_MATCH)] for ahead in range(len(tokens)))
        chances = [chance for chance in [*accumulate(each, mul)][skipped:] if chance > least]
        return tokens[skipped : skipped + len(chances)], sum(chances)


def _takes_guesses(row: Row) -> bool:
    return row.sampling is not None and row.history is None
