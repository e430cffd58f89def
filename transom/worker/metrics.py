"""A worker's metrics, summed over its cache domains' latest load reports when they are scraped."""

from collections.abc import Callable, Collection, Iterator
from itertools import accumulate
from statistics import fmean

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from transom.kv.frames import ArenaSize
from transom.kv.layout import POOLS
from transom.wire.status import WAIT_BOUNDS, EngineInfo, ExpertUse, Load, Role, StoreUse, Transport, Waits

# Each gauge's name and meaning, and the field that it reads. A counter is named after its field.
_GAUGES = (
    ("running_requests", "This many requests hold KV pages.", "running"),
    ("waiting_requests", "This many requests wait for KV pages.", "waiting"),
    ("prompt_backlog_seconds", "The queued prompts are predicted to take this long.", "backlog_seconds"),
)
_COUNTERS = {
    "steps": "The worker ran this many steps.",
    "replayed_steps": "This many steps ran as a CUDA graph, or from a recording on a CPU.",
    "computed_tokens": "The model computed this many tokens.",
    "preemptions": "This many requests were paused because KV memory ran out.",
    "returning_tokens": "The worker had cached this many prompt tokens for conversations that came back.",
    "returning_missed_tokens": "This many returning tokens had to be computed again.",
    "drafted_tokens": "This many draft tokens were verified.",
    "accepted_tokens": "This many draft tokens were right.",
}
_STATES = ("free", "cached", "pinned", "quarantined")
_STORE = (
    ("bytes", "This many bytes of KV went from or to the store.", ("read_bytes", "written_bytes")),
    ("failures", "This many store calls failed or ran late.", ("failed_reads", "failed_writes")),
    ("abandoned_fetches", "This many requests stopped waiting for the store.", ("abandoned_fetches",)),
    ("missing_pages", "This many pages that the store should have were gone or damaged.", ("missing_pages",)),
)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"transom_{name}", meaning, labels=["role", *labels])


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"transom_{name}", meaning, labels=["role", *labels])


class _LoadCollector(Collector):
    def __init__(self, role: Role, loads: Collection[Load], engine: Callable[[], EngineInfo | None]) -> None:
        self._role, self._loads, self._engine = role, loads, engine

    def collect(self) -> Iterator[Metric]:
        loads = list(self._loads)
        totals: list[tuple[GaugeMetricFamily | CounterMetricFamily, str]]
        totals = [(_gauge(name, meaning), field) for name, meaning, field in _GAUGES]
        totals += [(_counter(name, meaning), name) for name, meaning in _COUNTERS.items()]
        for metric, field in totals:
            metric.add_metric([self._role], sum(getattr(load, field) for load in loads))
            yield metric
        yield from self._collect_arena(loads, "", "KV memory")
        yield from self._collect_arena(loads, "host_", "Host memory")
        if engine := self._engine():
            yield from self._collect_room(loads, engine)
        yield self._collect_waits([load.waits for load in loads])
        yield from self._collect_transports(loads[0].transports)
        if stores := [load.store for load in loads if load.store]:
            yield from self._collect_store(stores)
        if experts := loads[0].experts:
            yield from self._collect_experts(experts)

    def _collect_arena(self, loads: list[Load], prefix: str, where: str) -> Iterator[Metric]:
        frames = _gauge(f"{prefix}kv_frames", f"{where} has this many frames.", "state")
        pages = _gauge(f"{prefix}kv_pages", f"{where} has this many pages.", "pool", "state")
        for metric, name, labels in [(frames, "frames", []), *((pages, pool, [pool]) for pool in POOLS)]:
            uses = [getattr(load, prefix + name) for load in loads]
            for state in _STATES:
                metric.add_metric([self._role, *labels, state], sum(getattr(use, state) for use in uses))
        yield from (frames, pages)

    def _collect_room(self, loads: list[Load], engine: EngineInfo) -> Iterator[Metric]:
        per_frame = _gauge("kv_pages_per_frame", "A frame holds this many pages.", "pool")
        for pool in POOLS:
            per_frame.add_metric([self._role, pool], engine.arena.per_frame(pool))
        taken = _gauge("occupancy", "Running requests take this share of a limit, from 0 to 1.", "limit")
        memory = fmean(_memory_taken(load, engine.arena) for load in loads)
        taken.add_metric([self._role, "memory"], memory)
        places = fmean(load.running / engine.max_running for load in loads)
        taken.add_metric([self._role, "max_running"], places)
        yield from (per_frame, taken)

    def _collect_waits(self, waits: list[Waits]) -> Metric:
        meaning = "Requests that the worker could take waited this long for their KV pages and their turn."
        metric = HistogramMetricFamily("transom_queue_seconds", meaning, labels=["role"])
        counts = accumulate(map(sum, zip(*(each.counts for each in waits), strict=True)))
        buckets = list(zip([*map(str, map(float, WAIT_BOUNDS)), "+Inf"], counts, strict=True))
        metric.add_metric([self._role], buckets, sum(each.seconds for each in waits))
        return metric

    def _collect_transports(self, transports: Collection[Transport]) -> Iterator[Metric]:
        meaning = "This is 1 for each transport by which the worker has read others' GPU or host memory."
        taken = _gauge("kv_transport", meaning, "memory", "transport")
        for transport in transports:
            taken.add_metric([self._role, *transport], 1)
        slow = _gauge("gpu_kv_over_tcp", "This is 1 once the worker has read another's GPU by TCP.")
        slow.add_metric([self._role], any(transport.is_gpu_over_tcp for transport in transports))
        yield from (taken, slow)

    def _collect_store(self, stores: list[StoreUse]) -> Iterator[Metric]:
        sick = _gauge("store_sick", "This is 1 while the worker backs off from the store.", "direction")
        for direction in ("read", "write"):
            sick.add_metric(
                [self._role, direction], any(getattr(use, f"{direction}_problem") for use in stores)
            )
        yield sick
        for name, meaning, fields in _STORE:
            metric = _counter(f"store_{name}", meaning, "direction")
            for direction, field in zip(("read", "write"), fields, strict=False):
                metric.add_metric([self._role, direction], sum(getattr(use, field) for use in stores))
            yield metric

    def _collect_experts(self, experts: ExpertUse) -> Iterator[Metric]:
        tokens = _counter("expert_tokens", "This many tokens went to a rank's experts.", "rank")
        for rank, count in enumerate(experts.rank_tokens):
            tokens.add_metric([self._role, str(rank)], count)
        meaning = "This averages each layer's mean load over its highest, in the last busy 0.5 s. 1 is even."
        balance = _gauge("expert_balance", meaning, "over")
        balance.add_metric([self._role, "ranks"], experts.rank_balance)
        balance.add_metric([self._role, "experts"], experts.expert_balance)
        yield from (tokens, balance)


def _memory_taken(load: Load, arena: ArenaSize) -> float:
    """Scattered pages pin more frames than they fill, and a claim takes room before its pages exist."""
    return max(load.frames.pinned / arena.frames, arena.share(load.full.pinned, load.claimed_window_pages))


def worker_registry(
    role: Role, loads: Collection[Load], engine: Callable[[], EngineInfo | None]
) -> CollectorRegistry:
    """`loads` is a live view, and there is no `engine` until the model is loaded."""
    registry = CollectorRegistry()
    registry.register(_LoadCollector(role, loads, engine))
    return registry
