"""Which windows outlive their requests. A window is useful only whole, so it is kept and dropped whole."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from transom.kv.pool import PagePool

_GUESS_AGEING = 8  # a guess ages this many times faster than a likely window


class Reason(IntEnum):
    GUESS = 0  # a fixed position, or an end that its conversation has moved past
    END = 1  # of a prompt or an output
    BRANCH = 2  # where requests were seen to part


class _Window(NamedTuple):
    pages: Sequence[int]
    reason: Reason
    used_at: int


def fixed_boundaries(window_pages: int, pages: int) -> Iterator[int]:
    """Page counts at which to keep a window on spec: doubling at first, since system prompts end early."""
    boundary = 4 * window_pages
    while 0 < boundary <= pages:
        yield boundary
        boundary += min(boundary, 256 * window_pages)


class Retention:
    """Windows are named by the key of their last page."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._likely: OrderedDict[bytes, _Window] = OrderedDict()
        self._guesses: OrderedDict[bytes, _Window] = OrderedDict()
        self._uses = 0

    def reason(self, key: bytes) -> Reason | None:
        window = self._likely.get(key) or self._guesses.get(key)
        return window.reason if window else None

    def retain(self, key: bytes, pages: Sequence[int], reason: Reason) -> None:
        """Keep a window, or count it as just used. Its reason never weakens."""
        reason = max(reason, self.reason(key) or Reason.GUESS)
        for page in pages:
            self._pool.keep(page)
        self.drop(key)
        self._uses += 1
        (self._guesses if reason is Reason.GUESS else self._likely)[key] = _Window(pages, reason, self._uses)

    def supersede(self, keys: Sequence[bytes]) -> None:
        """A request has gone on past these pages, and will leave newer ends behind."""
        for key in filter(self._likely.__contains__, keys):
            if (window := self._likely[key]).reason is Reason.END:
                del self._likely[key]
                self._guesses[key] = _Window(window.pages, Reason.GUESS, self._uses)

    def drop(self, key: bytes) -> None:
        if window := self._likely.pop(key, None) or self._guesses.pop(key, None):
            for page in window.pages:
                self._pool.unkeep(page)

    def drop_oldest(self) -> None:
        candidates = [
            ((self._uses + 1 - windows[key].used_at) * ageing, key)
            for windows, ageing in ((self._likely, 1), (self._guesses, _GUESS_AGEING))
            if (key := next(iter(windows), None))
        ]
        self.drop(max(candidates)[1])
