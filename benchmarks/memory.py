"""Simulates how much KV memory a hit rate takes, and what retention, each tier and rebuilds contribute.

python -m benchmarks.memory MODEL TRACE. One prefill worker and one decoder replay the trace as recorded, and
every request is handed over. Memory is the prefiller's device and host memory and the store, added up.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.plans import print_table, sessions_of
from transom.checkpoint.spec import read_json
from transom.families import parse_spec
from transom.hub import fetch_config
from transom.kv.cache import KVCache, PageTable
from transom.kv.layout import KVLayout
from transom.kv.retention import Reason
from transom.settings.engine import SchedulingConfig
from transom_cli.bench.settings import LoadSettings
from transom_cli.bench.summary import Summary
from transom_cli.bench.workload import Workload
from transom_cli.plan.planner import Planner
from transom_cli.plan.settings import FleetSettings


@dataclass(frozen=True)
class Setup:
    name: str
    device: int  # GiB
    host: int = 0
    store: int = 0
    retention: bool = True
    rebuild: bool = True
    all_full: bool = False


SETUPS = [
    Setup("Every layer in full", 200, all_full=True),
    Setup("Every layer in full", 250, all_full=True),
    Setup("Every layer in full", 300, all_full=True),
    Setup("Transom", 30),
    Setup("Transom", 35),
    Setup("Transom", 40),
    Setup("Transom", 10),
    Setup("Transom", 10, 20),
    Setup("Transom", 10, 0, 40),
    Setup("Transom", 10, 20, 40),
    Setup("No rebuild", 10, 20, 40, rebuild=False),
    Setup("No retention", 10, 20, 40, retention=False),
    Setup("Neither", 10, 20, 40, retention=False, rebuild=False),
]


class WithoutRetention(KVCache):
    """Window pages stay on the device only until their room is wanted, and go no lower."""

    def _retain(self, table: PageTable, boundary: int, reason: Reason) -> None:
        pass


def simulate(config: Path, trace: Path, setup: Setup) -> Summary:
    spec = parse_spec(read_json(config))
    layout = KVLayout.of(spec, SchedulingConfig.page_size, value_bytes=2)
    if setup.all_full:
        layout = KVLayout(layout.page_size, None, layout.full_page_bytes + layout.window_page_bytes, 0)
    elif not setup.rebuild:
        layout = replace(layout, window_layers=0)
    # With one prefiller, this policy differs only in that it never reads from the decoder, which has it all.
    fleet = FleetSettings(
        tp=8, decode_kv_memory="600GiB", store_size=f"{setup.store}GiB", policy="round-robin"
    )
    engine = SchedulingConfig(
        kv_memory=f"{setup.device}GiB", host_kv_memory=f"{setup.host}GiB", local_prefill_tokens=0
    )
    planner = Planner(spec, fleet, engine, KVCache if setup.retention else WithoutRetention, layout)
    return planner.run(Workload(sessions_of(trace), LoadSettings(), seed=0), lambda *_: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("trace", type=Path)
    options = parser.parse_args()
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as processes:
        summaries = list(processes.map(partial(simulate, fetch_config(options.model), options.trace), SETUPS))
    rates = {"Hit": "hit", "Device": "device", "Host": "host", "Store": "store"}
    rates |= {"Rebuilt": "rebuilt", "Window lost": "window_lost"}
    rows = [
        [setup.name, f"{setup.device} + {setup.host} + {setup.store}"]
        + [f"{100 * summary[f'{rate}_rate']:.1f}" for rate in rates.values()]
        for setup, summary in zip(SETUPS, summaries, strict=True)
    ]
    print("Simulated, in % of input tokens\n")
    print_table(["Cache", "Device + host + store, GiB", *rates], rows)


if __name__ == "__main__":
    main()
