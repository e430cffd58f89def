"""Under overload a prefiller seats large prompts one at a time, each in the pages of the one before it.

Two at once would push out conversations that are held, and would be computed no sooner.
"""

from collections.abc import Callable

from transom.kv.cache import KVCache
from transom.scheduler.request import Request

_LARGE_CHUNKS, _LARGE_SHARE = 2, 1 / 32
_MOST_HANDOVER_SECONDS = 0.5  # the last one's decoder may be full, and other decoders must not wait for that


class Passage:
    def __init__(self, cache: KVCache, chunk_size: int, clock: Callable[[], float]) -> None:
        self._cache, self._clock = cache, clock
        self._large = max(
            _LARGE_CHUNKS * chunk_size, _LARGE_SHARE * cache.full.total * cache.layout.page_size
        )
        self._passer: Request | None = None
        self._advanced_at = 0.0

    def follow(self, request: Request) -> None:
        """Call it as a seated request advances."""
        if self._is_large(request):
            self._passer = request
        if request is self._passer:
            self._advanced_at = self._clock()

    def allowed(self, turns: list[Request]) -> list[Request]:
        if not self._cache.is_overloaded:
            return turns
        large = [r for r in turns if not (r.seat or r.may_fetch) and self._is_large(r)]
        barred = set(large if self._is_taken() else large[1:])
        return [request for request in turns if request not in barred]

    def _is_large(self, request: Request) -> bool:
        return request.sampling is None and request.length - request.position > self._large

    def _is_taken(self) -> bool:
        if not (self._passer and self._passer.seat):
            return False
        # One with media may be waiting for its encoder.
        is_computing = self._passer.position < self._passer.goal and not self._passer.media
        return is_computing or self._clock() - self._advanced_at < _MOST_HANDOVER_SECONDS
