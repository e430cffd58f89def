"""A worker's metrics, read from its latest load report when they are scraped."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from transom.kv.layout import POOLS
from transom.wire.messages import Load, Role, StoreUse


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
        for name, meaning, uses in (
            ("kv_pages", "KV pages on the device", (load.full, load.window)),
            ("host_kv_pages", "KV pages in host memory", (load.host_full, load.host_window)),
        ):
            pages = GaugeMetricFamily(f"transom_{name}", meaning, labels=["role", "pool", "state"])
            for pool, use in zip(POOLS, uses, strict=True):
                for state in ("free", "cached", "pinned", "quarantined"):
                    pages.add_metric([self._role, pool, state], getattr(use, state))
            yield pages
        if load.store:
            yield from self._collect_store(load.store)

    def _collect_store(self, store: StoreUse) -> Iterator[Metric]:
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, values in (
            (
                gauge,
                "sick",
                "Whether calls are held back",
                (bool(store.read_problem), bool(store.write_problem)),
            ),
            (counter, "bytes", "KV moved", (store.read_bytes, store.written_bytes)),
            (counter, "failures", "Calls that failed or ran late", (store.failed_reads, store.failed_writes)),
            (counter, "abandoned_fetches", "Requests that stopped waiting", (store.abandoned_fetches,)),
            (counter, "missing_pages", "Expected pages that were gone or damaged", (store.missing_pages,)),
        ):
            metric = kind(f"transom_store_{name}", meaning, labels=["role", "direction"])
            for direction, value in zip(("read", "write"), values, strict=False):
                metric.add_metric([self._role, direction], value)
            yield metric


def worker_registry(role: Role, load: Callable[[], Load]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_LoadCollector(role, load))
    return registry
