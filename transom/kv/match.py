"""The one rule that says what is reusable."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import accumulate, takewhile
from operator import and_
from typing import NamedTuple


class Match(NamedTuple):
    full: int  # leading pages whose full KV is present
    usable: int  # pages after which a request can resume, because their window is present too


def match_pages(
    full: Iterable[int],
    window: Callable[[int], int],
    window_pages: int,
    domains: int = 1,
    allows: Callable[[int], bool] = bool,
) -> list[Match]:
    """Find each cache domain's longest match, in one scan.

    `full` gives, for each page in turn, the bitmask of the domains that have its full KV; `window` gives
    the same for a page's window KV. A request can resume after n pages where full pages 0 to n - 1 and the
    last `window_pages` window pages are all present. Usable lengths have holes: with two window pages,

    full     x x x x x x .
    window   x x . x x . x
    usable   1 2 . . 5 . .

    A prompt's images make further holes, at the lengths that it never `allows`.
    """
    unbroken = list(takewhile(bool, accumulate(full, and_)))
    usable = [0] * domains
    pending = unbroken[0] if unbroken else 0
    for pages in range(len(unbroken), 0, -1):
        if found := unbroken[pages - 1] & pending:
            for page in range(max(0, pages - window_pages), pages):
                if not (found := found & window(page)):
                    break
            if not (found and allows(pages)):
                continue
            pending ^= found
            while found:
                domain = found.bit_length() - 1
                usable[domain] = pages
                found ^= 1 << domain
            if not pending:
                break

    def full_pages(domain: int) -> int:
        return bisect_left(unbroken, True, key=lambda mask: not mask >> domain & 1)

    return [Match(full_pages(domain), usable[domain]) for domain in range(domains)]
