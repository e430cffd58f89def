"""What a scheduler counts, and the load that it reports to routers."""

from collections.abc import Sequence

from transom.scheduler.meter import Meter
from transom.scheduler.tiers.lookup import Tiers
from transom.wire.status import Load, StoreUse, Waits

_TURNOVER_HALF_LIFE_SECONDS = 300


class Tally:
    def __init__(self, domain: int, tiers: Tiers, meter: Meter) -> None:
        self.steps = self.replayed_steps = self.computed_tokens = self.preemptions = 0
        self.drafted_tokens = self.accepted_tokens = 0
        self.backlog_seconds = 0.0
        self.waits = Waits()
        self._domain, self._tiers, self._meter = domain, tiers, meter

    def age(self, seconds: float) -> None:
        self._tiers.device.arena.turnover *= 0.5 ** (seconds / _TURNOVER_HALF_LIFE_SECONDS)

    def load(self, running: int, waiting: int, contexts: Sequence[int], store: StoreUse | None) -> Load:
        """`contexts` are those of the requests that decode."""
        cache, host = self._tiers.device, self._tiers.host.arena
        device, page_size = cache.arena, cache.layout.page_size
        return Load(
            domain=self._domain,
            running=running,
            waiting=waiting,
            full=device.use("full"),
            window=device.use("window"),
            host_full=host.use("full"),
            host_window=host.use("window"),
            frames=device.frame_use(),
            host_frames=host.frame_use(),
            claimed_window_pages=device.claimed,
            returning_tokens=cache.returns.returning_pages * page_size,
            returning_missed_tokens=cache.returns.missed_pages * page_size,
            store=store,
            steps=self.steps,
            replayed_steps=self.replayed_steps,
            computed_tokens=self.computed_tokens,
            preemptions=self.preemptions,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
            decoding=len(contexts),
            decoding_keys=sum(contexts),
            turnover=device.turnover,
            rates=self._meter.rates,
            waits=self.waits,
            backlog_seconds=self.backlog_seconds,
        )
