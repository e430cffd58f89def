"""The router's metrics."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from transom.kv.layout import TIERS
from transom_router.fleet.dispatcher import Dispatcher
from transom_router.fleet.report import KVReport

_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 5, 10, 20, 40, 80, 160)


class _FleetCollector(Collector):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        dispatcher = self._dispatcher
        ready = GaugeMetricFamily("transom_ready_workers", "Workers that can serve", labels=["role"])
        for role in ("prefill", "decode", "encoder"):
            ready.add_metric([role], sum(w.role == role and w.ready for w in dispatcher.fleet.workers))
        yield ready
        meaning = "Requests of all routers that await their first token"
        yield GaugeMetricFamily("transom_queued_requests", meaning, dispatcher.queued())
        moved = CounterMetricFamily("transom_migrations", "Requests moved to other workers", labels=["cause"])
        for cause, count in dispatcher.migrations.items():
            moved.add_metric([cause], count)
        yield moved
        given = CounterMetricFamily(
            "transom_handovers", "Moves of KV from prefill to decode", labels=["outcome"]
        )
        for outcome, count in dispatcher.handovers.items():
            given.add_metric([outcome], count)
        yield given


class _TokenCollector(Collector):
    """Plain numbers, since the library's locks would cost every token. Only the event loop touches them."""

    def __init__(self) -> None:
        self.generated, self.gap_seconds, self.gaps = 0, 0.0, [0] * (len(_SECONDS) + 1)

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("transom_generated_tokens", "Output tokens", self.generated)
        buckets = zip([*map(floatToGoString, _SECONDS), "+Inf"], accumulate(self.gaps), strict=True)
        meaning = "Between a request's later tokens"
        yield HistogramMetricFamily("transom_inter_token_seconds", meaning, list(buckets), self.gap_seconds)


class Metrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_FleetCollector(dispatcher))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"transom_{name}", meaning, labels, registry=registry)

        self.requests = counter("requests", "Generation requests, by how they ended", "outcome")
        for outcome in ("ok", "refused", "failed", "cancelled"):
            self.requests.labels(outcome)
        self.in_progress = Gauge("transom_requests_in_progress", "Requests being served", registry=registry)
        self.body_bytes = Gauge("transom_body_bytes", "Bytes of the budget for bodies", registry=registry)
        self.discovery_sick = Gauge(
            "transom_discovery_sick", "Whether Kubernetes cannot be watched", registry=registry
        )
        self._prompt = counter("prompt_tokens", "Prompt tokens")
        self._cached = counter("cached_tokens", "Prompt tokens whose prefill was skipped")
        self._mispredicted = counter("mispredicted_requests", "Requests whose hit was not the predicted one")
        self._window_lost = counter("window_lost_tokens", "Prompt tokens computed again for want of a window")
        self._rebuilt = counter("rebuilt_tokens", "Prompt tokens replayed to restore a window")
        self._hits = counter("hit_tokens", "Cached prompt tokens, by the tier of their full KV", "tier")
        self._window_misses = counter(
            "window_misses", "Requests that found full KV without its window", "remedy"
        )
        for remedy in ("rebuilt", "resumed_earlier"):
            self._window_misses.labels(remedy)
        for tier in TIERS:
            self._hits.labels(tier)
        self._transferred = counter("transferred_bytes", "KV moved from prefill to decode")
        self._first_token = Histogram(
            "transom_time_to_first_token_seconds",
            "From a request's arrival to its first token",
            buckets=_SECONDS,
            registry=registry,
        )
        self._tokens = _TokenCollector()
        registry.register(self._tokens)

    def count_prompt(self, tokens: int, report: KVReport) -> None:
        self._prompt.inc(tokens)
        self._cached.inc(report.cached_tokens)
        self._window_lost.inc(report.window_lost_tokens)
        self._rebuilt.inc(report.rebuilt_tokens)
        for tier, hit in zip(
            TIERS, (report.device_tokens, report.host_tokens, report.store_tokens), strict=True
        ):
            self._hits.labels(tier).inc(hit)
        if report.rebuilt_tokens or report.window_lost_tokens:
            self._window_misses.labels("rebuilt" if report.rebuilt_tokens else "resumed_earlier").inc()
        self._mispredicted.inc(report.predicted_tokens != report.cached_tokens)

    def totals(self) -> dict[str, int]:
        """Since the router began."""
        read = {
            "prompt_tokens": self._prompt,
            "cached_tokens": self._cached,
            "generated_tokens": self._tokens,
        }
        return {name: int(next(iter(counter.collect())).samples[0].value) for name, counter in read.items()}

    def count_transfer(self, size: int) -> None:
        self._transferred.inc(size)

    def count_tokens(self, tokens: int, waited: float, *, first: bool) -> None:
        tally = self._tokens
        tally.generated += tokens
        if first:
            self._first_token.observe(waited)
        else:
            tally.gap_seconds += waited / tokens
            tally.gaps[bisect_left(_SECONDS, waited / tokens)] += 1
