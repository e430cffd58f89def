"""Bounds the pages that reads which never stop can keep out of use."""

from collections.abc import Iterable

_MOST_SHARE, _MOST_SECONDS = 0.25, 120.0


class QuarantineOverflow(Exception):
    """Only a restart can win the pages back."""


class QuarantineWatch:
    def __init__(self, now: float) -> None:
        self._small_at = now

    def check(self, pools: Iterable[tuple[int, int]], now: float) -> None:
        """Each pool is its frames in quarantine, and its size."""
        if all(lost <= _MOST_SHARE * total for lost, total in pools):
            self._small_at = now
        elif now - self._small_at > _MOST_SECONDS:
            raise QuarantineOverflow(
                f"over {_MOST_SHARE:.0%} of a pool has been in quarantine for {_MOST_SECONDS:g} s"
            )
