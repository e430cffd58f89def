"""The one rule that says what is reusable."""

from collections.abc import Iterable
from typing import NamedTuple


class Match(NamedTuple):
    full: int  # leading pages whose full KV is present
    usable: int  # pages after which a request can resume, because their window is present too


def match_pages(presence: Iterable[tuple[int, int]], window_pages: int, domains: int = 1) -> list[Match]:
    """Find each cache domain's longest match, in one scan.

    `presence` gives two bitmasks for each page in turn: the domains that have its full KV, and those that
    have its window KV. A request can resume after n pages where full pages 0 to n - 1 and the last
    `window_pages` window pages are all present. Usable lengths have holes: with two window pages,

    full     x x x x x x .
    window   x x . x x . x
    usable   1 2 . . 5 . .
    """
    alive = (1 << domains) - 1
    full_after, usable_after, windows = [alive], [alive], []
    for full, window in presence:
        alive &= full
        if not alive:
            break
        windows.append(window)
        usable = alive
        for held in windows[max(0, len(windows) - window_pages) :]:
            usable &= held
        full_after.append(alive)
        usable_after.append(usable)
    return list(map(Match, _last_set(full_after, domains), _last_set(usable_after, domains)))


def _last_set(masks: list[int], domains: int) -> list[int]:
    """For each domain, the last index at which its bit is set."""
    last, pending = [0] * domains, (1 << domains) - 1
    for index in reversed(range(len(masks))):
        while found := masks[index] & pending:
            domain = found.bit_length() - 1
            last[domain] = index
            pending ^= 1 << domain
        if not pending:
            break
    return last
