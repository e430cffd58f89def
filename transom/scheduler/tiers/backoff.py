"""Keeps calls away from a store that fails or hangs."""

from transom.wire.work import StoreCall, StoreEnded

_FIRST_SECONDS, _MOST_SECONDS = 1.0, 30.0


class Backoff:
    def __init__(self) -> None:
        self.calls: set[StoreCall] = set()  # under way, overdue ones included
        self.problem: str | None = None
        self.failures = 0
        self._delay, self._retry_at = _FIRST_SECONDS, 0.0
        self._overdue: set[StoreCall] = set()

    def may_retry(self, now: float) -> bool:
        """Never beside a call that hangs, since each of those holds a thread."""
        return not self.calls and now >= self._retry_at

    def record(self, ended: StoreEnded, now: float) -> bool:
        """Return whether this is the call's first report. An overdue one reports again when it stops."""
        first = ended.call not in self._overdue
        if ended.stopped:
            self.calls.remove(ended.call)
            self._overdue.discard(ended.call)
        else:
            self._overdue.add(ended.call)
        if first and ended.error:
            self.failures += 1
            self.problem = ended.error
            if now >= self._retry_at:
                self._retry_at, self._delay = now + self._delay, min(2 * self._delay, _MOST_SECONDS)
        elif first and not self.problem:
            self._delay = _FIRST_SECONDS
        return first
