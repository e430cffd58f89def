"""Builds a simulated fleet from its description, and replays a workload on it."""

import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from transom.checkpoint.spec import ModelSpec, read_json
from transom.errors import SetupError
from transom.families import parse_spec
from transom.hub import fetch_config
from transom.kv.cache import KVCache
from transom.kv.frames import ArenaSize
from transom.kv.layout import KVLayout
from transom.quantisations import check_quantisation
from transom.settings.engine import DEFAULT_CHUNK_SIZES, SchedulingConfig
from transom.settings.flags import deal_buckets, parse_bucket, parse_size
from transom.settings.service import ServiceSettings
from transom.settings.sizing import choose_max_running, size_scheduler
from transom.wire.messages import Sampling, Tokens
from transom.wire.status import Role
from transom_cli.bench.conversations import make_conversations
from transom_cli.bench.output import progress_bar, publish
from transom_cli.bench.settings import ConversationSettings, LoadSettings, OutputSettings
from transom_cli.bench.summary import Outcome, Summary, measured, summarise
from transom_cli.bench.traces import read_trace
from transom_cli.bench.workload import Call, Workload
from transom_cli.plan.cluster import Cluster
from transom_cli.plan.cost import ASSUMPTIONS, GPUS, CostModel, ParameterCounts
from transom_cli.plan.policies import POLICIES
from transom_cli.plan.settings import FleetSettings
from transom_cli.plan.shortcuts import shortcuts
from transom_cli.plan.store import SimulatedStore
from transom_decode import DECODE
from transom_prefill import PREFILL
from transom_router.errors import ApiError
from transom_router.fleet.dispatcher import DISPATCH_TICK_SECONDS
from transom_router.fleet.flight import Flight
from transom_router.settings import RouterSettings

MakeCache = Callable[[KVLayout, ArenaSize], KVCache]
_WEIGHT_SHARE = 0.6  # of the GPUs that a worker gets by default
_USABLE_SHARE = 0.85  # assumed for weights and KV; a real worker measures it


@dataclass(slots=True)
class _Lane:
    calls: Iterator[Call]
    history: "array[int]" = field(default_factory=lambda: array("I"))  # the last prompt and its answer
    said: int = 0  # the user's tokens in it


def _as_held(spec: ModelSpec, tp: int) -> ModelSpec:
    """Each rank has room for whole KV heads, so more ranks than heads hold copies."""
    full, windowed = (replace(s, kv_heads=-(-s.kv_heads // tp) * tp) for s in (spec.full, spec.windowed))
    return replace(spec, full=full, windowed=windowed)


def _read_model(path: Path) -> ModelSpec:
    spec = parse_spec(config := read_json(path))
    try:
        check_quantisation(config.get("quantization_config"))
    except SetupError as error:
        if "fp8" not in spec.codings:  # whatever its scales, FP8 has a known size
            remedy = "To plan for the unquantised model, give a config without quantization_config"
            raise SetupError(f"{error}. {remedy}") from error
        print(f"warning: a worker would refuse this model: {error}", file=sys.stderr)
    return spec


class Planner:
    def __init__(
        self,
        spec: ModelSpec,
        fleet: FleetSettings,
        config: SchedulingConfig,
        make_cache: MakeCache = KVCache,
        layout: KVLayout | None = None,
    ) -> None:
        """The last two let a benchmark try other ways of caching. Its layout is taken as it is."""
        self.outcomes: list[Outcome] = []
        self._fleet = fleet
        self._sent, self._ticking, self._decode_peak = 0, False, {"kv_memory": 0.0, "max_running": 0.0}
        gpu, device = GPUS[fleet.gpu], "cpu" if fleet.gpu == "cpu" else "cuda"
        if "fp8" in spec.codings and device == "cuda" and not gpu.has_fp8:
            raise SetupError(
                f"an FP8 checkpoint needs a GPU of sm_90 or newer, which --gpu {fleet.gpu} is not"
            )
        value_bytes = 4 if config.dtype == "float32" or (config.dtype, device) == ("auto", "cpu") else 2
        weight_bytes = ParameterCounts.of(spec, value_bytes).size
        self.tp = fleet.tp or next(
            n for n in (2**i for i in range(32)) if weight_bytes <= _WEIGHT_SHARE * n * gpu.memory
        )
        room = int(_USABLE_SHARE * self.tp * gpu.memory) - weight_bytes
        held = spec if layout else _as_held(spec, self.tp)
        cost = CostModel(held, value_bytes, gpu, self.tp)
        stored = layout or KVLayout.of(spec, config.page_size, value_bytes)
        layout = layout or KVLayout.of(held, config.page_size, value_bytes)
        rank_layout = replace(
            layout,
            full_page_bytes=layout.full_page_bytes // self.tp,
            window_page_bytes=layout.window_page_bytes // self.tp,
        )
        store_size = parse_size("--store-size", fleet.store_size)
        self._cluster = Cluster(SimulatedStore(store_size, stored) if store_size else None)
        self._clock = self._cluster.clock
        buckets, self.kv_memory = deal_buckets(fleet.buckets), dict[Role, int]()
        self.max_running: dict[Role, int] = {}
        for duties, workers in ((PREFILL, fleet.prefill), (DECODE, fleet.decode)):
            role, memory = duties.name, config.memory_bytes()[0]
            if role == "decode" and fleet.decode_kv_memory:
                memory = parse_size("--decode-kv-memory", fleet.decode_kv_memory)
            self.kv_memory[role] = memory = room if memory is None else memory
            if room <= 0 or memory > self.tp * gpu.memory - weight_bytes:
                raise SetupError(
                    f"{weight_bytes / 2**30:.0f} GiB of weights and the KV memory do not fit on "
                    f"{self.tp} x {fleet.gpu}; raise --tp or lower --kv-memory"
                )
            sizes, scheduling = size_scheduler(
                spec, layout, duties, config, memory, DEFAULT_CHUNK_SIZES[device]
            )
            self.max_running[role] = choose_max_running(spec, rank_layout, duties, config, memory // self.tp)
            scheduling = replace(scheduling, max_running=self.max_running[role])
            for _ in range(workers):
                bucket = parse_bucket(next(buckets)) if fleet.buckets and role == "prefill" else None
                self._cluster.add_worker(
                    role,
                    make_cache(layout, sizes),
                    replace(scheduling, bucket=bucket, store="shared" if store_size else ""),
                    cost,
                )
        queue_seconds = ServiceSettings().queue_timeout
        self._router = self._cluster.add_router(POLICIES[fleet.policy], RouterSettings(), queue_seconds)
        self._clock.run()
        if problem := self._router.fleet.unready():
            raise SetupError(problem)

    @shortcuts()
    def run(self, workload: Workload, show_progress: Callable[[int, float], None]) -> Summary:
        workload.check_fits(self._router.fleet.max_context() or 0)
        self._workload, self._show_progress, self._ended_at = workload, show_progress, 0.0
        for calls in workload.lanes():
            self._queue_next(_Lane(calls))
        self._clock.run(until=workload.measured_from)
        before = self._busy_seconds("prefill")
        self._clock.run(until=workload.ends_at if workload.measured_from else float("inf"))
        busy = self._busy_seconds("prefill") - before
        self._clock.run()

        summary = summarise(self.outcomes, workload, self._ended_at)
        handed_over = [
            o.prompt_tokens for o in measured(self.outcomes, workload) if o.report.get("prefill_worker")
        ]
        workers = self._fleet.prefill
        return summary | {
            "prefill_busy_share": min(1.0, busy / summary["seconds"] / max(1, workers)),
            "handed_over_share": len(handed_over) / max(1, summary["requests"]),
            "prefill_capacity": {
                "requests_per_second": len(handed_over) * workers / busy if busy else None,
                "input_tokens_per_second": sum(handed_over) * workers / busy if busy else None,
            },
            "decode_peak_share": self._decode_peak,
        }

    def _tick(self) -> None:
        """Runs while any request does."""
        self._router.tick()
        loads = [(d.load, d.engine) for d in self._router.fleet.ready("decode")]
        for name, shares in {
            "kv_memory": [load.frames.pinned / load.frames.total for load, _ in loads],
            "max_running": [load.running / engine.max_running for load, engine in loads],
        }.items():
            self._decode_peak[name] = max(self._decode_peak[name], sum(shares) / len(shares))
        self._ticking = self._sent > len(self.outcomes)
        if self._ticking:
            self._clock.after(DISPATCH_TICK_SECONDS, self._tick)

    def _busy_seconds(self, role: Role) -> float:
        return sum(w.busy_seconds for w in self._cluster.workers.values() if w.info.role == role)

    def _queue_next(self, lane: _Lane) -> None:
        if call := next(lane.calls, None):
            self._clock.after(call.pause, partial(self._send, lane, call))

    def _send(self, lane: _Lane, call: Call) -> None:
        workload, clock = self._workload, self._clock
        if not workload.admit(clock.now):
            return
        self._sent += 1
        if not self._ticking:
            self._tick()
        tokens = array("I", workload.tokens(call).tobytes())
        if workload.feeds_back:
            tokens, lane.said = tokens if call.opens else lane.history + tokens[lane.said :], len(tokens)
        outcome = Outcome(clock.now, len(tokens), workload.scaled(call.turn.output))

        def listen(update: Tokens | ApiError) -> None:
            if isinstance(update, ApiError):
                outcome.error = f"{update.status}: {update}"
            else:
                arrivals, count = outcome.arrivals, len(update.ids)
                if count > 1:  # from steps that were taken as one
                    last, gap = arrivals[-1], (clock.now - arrivals[-1]) / count
                    arrivals.extend([last + gap * step for step in range(1, count)])
                arrivals.append(clock.now)
                if not update.finish:
                    return
                outcome.cached_tokens, outcome.report = flight.report.cached_tokens, asdict(flight.report)
            if workload.feeds_back:
                lane.history = tokens + flight.generated
            self.outcomes.append(outcome)
            self._ended_at = clock.now
            self._show_progress(len(self.outcomes), clock.now)
            backing_off = update.retry_after if isinstance(update, ApiError) else 0
            clock.after(backing_off, partial(self._queue_next, lane))

        flight = Flight(tokens, Sampling(outcome.output_tokens), name=str(self._sent), listen=listen)
        try:
            self._router.check_room()
            self._router.submit(flight)
        except ApiError as error:
            listen(error)


def run_plan(
    model: str,
    trace: Sequence[Path],
    fleet: FleetSettings,
    config: SchedulingConfig,
    load: LoadSettings,
    made_up: ConversationSettings,
    output: OutputSettings,
    revision: str | None = None,
) -> int:
    sessions = read_trace(trace) if trace else make_conversations(made_up)
    workload = Workload(sessions, load, seed=0, feeds_back=not trace)
    planner = Planner(_read_model(fetch_config(model, revision)), fleet, config)
    with progress_bar(workload) as show_progress:
        figures = planner.run(workload, show_progress)
    summary: Summary = {"simulated": True, "cost_model": ASSUMPTIONS, "model": model, "load": asdict(load)}
    summary["fleet"] = asdict(fleet) | {
        "tp": planner.tp,
        "kv_memory_bytes": planner.kv_memory,
        "max_running": planner.max_running,
    }
    summary |= {"engine": asdict(config)} | figures
    rows = {}
    if (capacity := figures["prefill_capacity"])["requests_per_second"]:
        rows["Prefill capacity"] = (
            f"{capacity['requests_per_second']:.1f} requests/s or {capacity['input_tokens_per_second']:,.0f} "
            f"input tokens/s at this hit rate; the workers were {figures['prefill_busy_share']:.1%} busy"
            f" and took {figures['handed_over_share']:.0%} of the requests"
        )
    peak = figures["decode_peak_share"]
    rows["Decoders' peak"] = (
        f"{peak['kv_memory']:.0%} of KV memory, {peak['max_running']:.0%} of --max-running "
        f"{planner.max_running['decode']}"
    )
    rows["KV memory"] = ", ".join(
        f"{role} {size / 2**30:.3g} GiB" for role, size in planner.kv_memory.items()
    )
    rows["Cost model"] = ASSUMPTIONS
    workers = f"{fleet.prefill} prefill and {fleet.decode} decode workers of {planner.tp} x {fleet.gpu}"
    title = f"SIMULATED, not measured: {workers}"
    publish(title, summary, rows, measured(planner.outcomes, workload), output)
    return 0
