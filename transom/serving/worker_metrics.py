"""A worker's metrics, read from its latest load report when they are scraped."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from transom.wire.messages import Load, Role


class _LoadCollector(Collector):
    def __init__(self, role: Role, load: Callable[[], Load]) -> None:
        self._role, self._load = role, load

    def collect(self) -> Iterator[Metric]:
        load = self._load()
        for kind, name, meaning, value in (
            (GaugeMetricFamily, "running_requests", "Requests that hold KV pages", load.running),
            (GaugeMetricFamily, "waiting_requests", "Requests that wait for KV pages", load.waiting),
            (CounterMetricFamily, "steps", "Engine steps", load.steps),
            (CounterMetricFamily, "computed_tokens", "Tokens run through the model", load.computed_tokens),
            (CounterMetricFamily, "preemptions", "Requests paused for want of full pages", load.preemptions),
        ):
            metric = kind(f"transom_{name}", meaning, labels=["role"])
            metric.add_metric([self._role], value)
            yield metric
        pages = GaugeMetricFamily("transom_kv_pages", "KV pages", labels=["role", "pool", "state"])
        for pool, use in (("full", load.full), ("window", load.window)):
            for state in ("free", "cached", "pinned", "quarantined"):
                pages.add_metric([self._role, pool, state], getattr(use, state))
        yield pages


def worker_registry(role: Role, load: Callable[[], Load]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_LoadCollector(role, load))
    return registry
