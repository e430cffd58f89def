"""Simulates routing policies and queue orders over a grid of load and memory.

python -m benchmarks.routing MODEL TRACE. MODEL is MiMo-V2.5's name, folder or config.json. Every run has the
same conversations, and 4 prefill and 4 decode workers of 4 H200s each. Only prefill memory varies.
"""

import argparse
import json
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.plans import print_table, sessions_of
from transom.checkpoint.spec import read_json
from transom.families import parse_spec
from transom.hub import fetch_config
from transom.settings.engine import SchedulingConfig
from transom_cli.bench.settings import LoadSettings
from transom_cli.bench.summary import Summary, measured, percentiles
from transom_cli.bench.workload import Workload
from transom_cli.plan.planner import Planner
from transom_cli.plan.settings import FleetSettings, PolicyName

SESSIONS = (32, 64, 128)
PREFILL_GIB = (16, 48, 144)
SECONDS = 600
LONG_PROMPT, COLD_TOKENS = 65536, 32768
# The policy, and whether its workers keep arrival order. Otherwise all have the same queue.
VARIANTS: dict[str, tuple[PolicyName, bool]] = {
    "Transom": ("transom", False),
    "round robin": ("round-robin", False),
    "least-loaded": ("least-loaded", False),
    "full-KV affinity": ("full-kv-affinity", False),
    "Transom, FCFS": ("transom", True),
}
Run = tuple[int, int, str]


def simulate(config: Path, trace: Path, run: Run) -> Summary:
    sessions, gib, variant = run
    policy, in_arrival_order = VARIANTS[variant]
    fleet = FleetSettings(gpu="h200", tp=4, prefill=4, decode=4, decode_kv_memory="180GiB", policy=policy)
    patience = 0 if in_arrival_order else SchedulingConfig().queue_patience
    engine = SchedulingConfig(kv_memory=f"{gib}GiB", queue_patience=patience)
    workload = Workload(sessions_of(trace), LoadSettings(concurrency=sessions, duration=SECONDS), seed=0)
    planner = Planner(parse_spec(read_json(config)), fleet, engine)
    summary = planner.run(workload, lambda *_: None)
    served = [outcome for outcome in measured(planner.outcomes, workload) if not outcome.error]
    return summary | {
        "long_ttft": percentiles([o.ttft for o in served if o.prompt_tokens >= LONG_PROMPT]),
        "cold_ttft": percentiles(
            [o.ttft for o in served if o.prompt_tokens - (o.cached_tokens or 0) >= COLD_TOKENS]
        ),
        "short_ttft": percentiles([o.ttft for o in served if o.prompt_tokens < LONG_PROMPT]),
    }


def report(results: dict[Run, Summary]) -> None:
    cells, policies = list(product(SESSIONS, PREFILL_GIB)), list(VARIANTS)[:4]
    figures: dict[str, Callable[[Summary], float]] = {
        "Hit rate, %": lambda summary: 100 * summary["hit_rate"],
        "Input served, thousand tokens/s": lambda summary: summary["input_tokens_per_second"] / 1000,
        "Input per busy second, thousand tokens": lambda summary: (
            summary["prefill_capacity"]["input_tokens_per_second"] / 1000
        ),
    }
    for title, figure in figures.items():
        print(f"{title}\n")
        rows: list[list[object]] = []
        for cell in cells:
            values = [figure(results[*cell, policy]) for policy in policies]
            digits = 1 if "%" in title else 0
            rows.append([*cell, *(f"{v:,.{digits}f}" for v in values), f"{values[0] / values[2] - 1:+.0%}"])
        print_table(["Sessions", "GiB", *policies, "Over least-loaded"], rows)

    print("TTFT in seconds: first come first served → Transom's queue\n")
    columns = {"Long P50": ("long_ttft", "p50"), "Long P90": ("long_ttft", "p90")}
    columns |= {"Short P90": ("short_ttft", "p90"), "Cold P90": ("cold_ttft", "p90")}
    columns |= {"Longest": ("ttft_seconds", "max")}
    rows = []
    for cell in cells:
        before, after = results[*cell, "Transom, FCFS"], results[*cell, "Transom"]
        pairs = [f"{before[kind][at]:.2f} → {after[kind][at]:.2f}" for kind, at in columns.values()]
        rows.append([*cell, *pairs, f"{after['long_ttft']['p90'] / before['long_ttft']['p90'] - 1:+.0%}"])
    print_table(["Sessions", "GiB", *columns, "Long P90 change"], rows)
    requests, failed = (sum(summary[key] for summary in results.values()) for key in ("requests", "failed"))
    print(f"Simulated: {requests} requests, of which {failed} failed or were refused.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("trace", type=Path)
    parser.add_argument("--json", type=Path, help="also write every figure of every run here")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    runs = list(product(reversed(SESSIONS), PREFILL_GIB, VARIANTS))
    with ProcessPoolExecutor(options.processes) as processes:
        summaries = processes.map(partial(simulate, fetch_config(options.model), options.trace), runs)
        results = dict(zip(runs, summaries, strict=True))
    if options.json:
        options.json.write_text(json.dumps([{"run": run} | summary for run, summary in results.items()]))
    report(results)


if __name__ == "__main__":
    main()
