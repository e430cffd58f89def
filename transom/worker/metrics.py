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

_Gauge, _Counter = GaugeMetricFamily, CounterMetricFamily
# Each metric's kind, name and meaning, and the fields that it reads.
_TOTALS = (
    (_Gauge, "running_requests", "Requests that hold KV pages", "running"),
    (_Gauge, "waiting_requests", "Requests that wait for KV pages", "waiting"),
    (_Gauge, "prompt_backlog_seconds", "Predicted time to compute the queued prompts", "backlog_seconds"),
    (_Counter, "steps", "Engine steps", "steps"),
    (_Counter, "replayed_steps", "Engine steps that ran as a recorded graph", "replayed_steps"),
    (_Counter, "computed_tokens", "Tokens run through the model", "computed_tokens"),
    (_Counter, "preemptions", "Requests paused for want of KV memory", "preemptions"),
    (_Counter, "returning_tokens", "Prompt tokens that it had held before", "returning_tokens"),
    (_Counter, "returning_missed_tokens", "Returning tokens computed again", "returning_missed_tokens"),
    (_Counter, "drafted_tokens", "MTP drafts that were verified", "drafted_tokens"),
    (_Counter, "accepted_tokens", "MTP drafts that were right", "accepted_tokens"),
)
_STATES = ("free", "cached", "pinned", "quarantined")
_STORE = (
    (_Counter, "bytes", "KV moved", ("read_bytes", "written_bytes")),
    (_Counter, "failures", "Calls that failed or ran late", ("failed_reads", "failed_writes")),
    (_Counter, "abandoned_fetches", "Requests that stopped waiting", ("abandoned_fetches",)),
    (_Counter, "missing_pages", "Expected pages that were gone or damaged", ("missing_pages",)),
)


class _LoadCollector(Collector):
    def __init__(self, role: Role, loads: Collection[Load], engine: Callable[[], EngineInfo | None]) -> None:
        self._role, self._loads, self._engine = role, loads, engine

    def collect(self) -> Iterator[Metric]:
        loads = list(self._loads)
        for kind, name, meaning, field in _TOTALS:
            metric = kind(f"transom_{name}", meaning, labels=["role"])
            metric.add_metric([self._role], sum(getattr(load, field) for load in loads))
            yield metric
        yield from self._collect_arena(loads, "", "on the device")
        yield from self._collect_arena(loads, "host_", "in host memory")
        if engine := self._engine():
            yield from self._collect_room(loads, engine)
        yield self._collect_waits([load.waits for load in loads])
        yield from self._collect_transports(loads[0].transports)
        if stores := [load.store for load in loads if load.store]:
            yield from self._collect_store(stores)
        if experts := loads[0].experts:
            yield from self._collect_experts(experts)

    def _collect_arena(self, loads: list[Load], prefix: str, where: str) -> Iterator[Metric]:
        frames = _Gauge(f"transom_{prefix}kv_frames", f"KV frames {where}", labels=["role", "state"])
        pages = _Gauge(f"transom_{prefix}kv_pages", f"KV pages {where}", labels=["role", "pool", "state"])
        for metric, name, labels in [(frames, "frames", []), *((pages, pool, [pool]) for pool in POOLS)]:
            uses = [getattr(load, prefix + name) for load in loads]
            for state in _STATES:
                metric.add_metric([self._role, *labels, state], sum(getattr(use, state) for use in uses))
        yield from (frames, pages)

    def _collect_room(self, loads: list[Load], engine: EngineInfo) -> Iterator[Metric]:
        per_frame = _Gauge("transom_kv_pages_per_frame", "Pages that fill a frame", labels=["role", "pool"])
        for pool in POOLS:
            per_frame.add_metric([self._role, pool], engine.arena.per_frame(pool))
        taken = _Gauge("transom_occupancy", "The share that running requests take", labels=["role", "limit"])
        memory = fmean(_memory_taken(load, engine.arena) for load in loads)
        taken.add_metric([self._role, "memory"], memory)
        places = fmean(load.running / engine.max_running for load in loads)
        taken.add_metric([self._role, "max_running"], places)
        yield from (per_frame, taken)

    def _collect_waits(self, waits: list[Waits]) -> Metric:
        metric = HistogramMetricFamily(
            "transom_queue_seconds", "Waits for KV pages and a turn", labels=["role"]
        )
        counts = accumulate(map(sum, zip(*(each.counts for each in waits), strict=True)))
        buckets = list(zip([*map(str, map(float, WAIT_BOUNDS)), "+Inf"], counts, strict=True))
        metric.add_metric([self._role], buckets, sum(each.seconds for each in waits))
        return metric

    def _collect_transports(self, transports: Collection[Transport]) -> Iterator[Metric]:
        taken = _Gauge(
            "transom_kv_transport",
            "1 for each transport by which it has read its peers' GPU or host memory",
            labels=["role", "memory", "transport"],
        )
        for transport in transports:
            taken.add_metric([self._role, *transport], 1)
        slow = _Gauge("transom_gpu_kv_over_tcp", "Whether it has read a peer's GPU by TCP", labels=["role"])
        slow.add_metric([self._role], any(transport.is_gpu_over_tcp for transport in transports))
        yield from (taken, slow)

    def _collect_store(self, stores: list[StoreUse]) -> Iterator[Metric]:
        sick = _Gauge("transom_store_sick", "Whether calls are held back", labels=["role", "direction"])
        for direction in ("read", "write"):
            sick.add_metric(
                [self._role, direction], any(getattr(use, f"{direction}_problem") for use in stores)
            )
        yield sick
        for kind, name, meaning, fields in _STORE:
            metric = kind(f"transom_store_{name}", meaning, labels=["role", "direction"])
            for direction, field in zip(("read", "write"), fields, strict=False):
                metric.add_metric([self._role, direction], sum(getattr(use, field) for use in stores))
            yield metric

    def _collect_experts(self, experts: ExpertUse) -> Iterator[Metric]:
        tokens = _Counter(
            "transom_expert_tokens", "Tokens routed to a rank's experts", labels=["role", "rank"]
        )
        for rank, count in enumerate(experts.rank_tokens):
            tokens.add_metric([self._role, str(rank)], count)
        balance = _Gauge(
            "transom_expert_balance", "Mean load over the highest; 1 is even", labels=["role", "over"]
        )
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
