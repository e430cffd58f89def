"""Simulates more agents than the prefill workers have memory for.

python -m benchmarks.overload MODEL AGENT_TRACE. MODEL is MiMo-V2.5's name, folder or config.json. The room is
the prefillers' KV memory over the full KV of all running conversations, each as long as the mean prompt.
Each prefiller comes with a decoder and 32 agents. Workers have 4 H200s, and every request is handed over.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np

from benchmarks.plans import add_common_options, print_heads, print_row, run_all, sessions_of
from transom.checkpoint.spec import read_json
from transom.families import parse_spec
from transom.hub import fetch_config
from transom.kv.layout import KVLayout
from transom.settings.engine import SchedulingConfig
from transom_cli.bench.settings import LoadSettings
from transom_cli.bench.summary import Summary
from transom_cli.bench.traces import Session, Turn
from transom_cli.bench.workload import Workload
from transom_cli.plan.planner import Planner
from transom_cli.plan.settings import FleetSettings


class Setup(NamedTuple):
    prefillers: int
    seconds: float
    in_turn: bool = False


SETUPS = {"one": Setup(1, 600), "four": Setup(4, 300), "turns": Setup(1, 400, in_turn=True)}
ROOMS = (0.2, 0.3, 0.45, 0.5, 0.7, 0.9)
AGENTS = 32  # for each prefiller
DECODER_MEMORY = "24GiB"


def taking_turns(agents: int) -> list[Session]:
    """Equal agents with even pauses: the one that was used longest ago is always the next to return."""
    lengths, block = range(60_000, 80_000, 256), 64
    blocks = [np.full(lengths.stop // block, number, np.uint64) for number in range(agents)]
    return [Session(0, [Turn(length, 128, own, block, 20) for length in lengths]) for own in blocks]


def simulate(config: Path, options: argparse.Namespace, run: tuple[str, float]) -> Summary:
    setup, room = SETUPS[run[0]], run[1]
    spec = parse_spec(read_json(config))
    agents = options.agents * setup.prefillers
    sessions = taking_turns(agents) if setup.in_turn else sessions_of(options.trace)
    token_bytes = KVLayout.of(spec, 1, value_bytes=2).full_page_bytes
    context = mean(turn.length for session in sessions for turn in session.turns)
    memory = int(room * options.agents * context * token_bytes)
    engine = SchedulingConfig(kv_memory=str(memory), local_prefill_tokens=0, page_size=options.page_size)
    workers = setup.prefillers
    fleet = FleetSettings(tp=4, prefill=workers, decode=workers, decode_kv_memory=DECODER_MEMORY)
    load = LoadSettings(concurrency=agents, duration=options.seconds or setup.seconds)
    summary = Planner(spec, fleet, engine).run(Workload(sessions, load, seed=0), lambda *_: None)
    return summary | {"gib": memory / 2**30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("trace", type=Path)
    parser.add_argument("--setup", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--room", nargs="+", type=float, default=ROOMS)
    parser.add_argument("--agents", type=int, default=AGENTS, help="for each prefiller")
    parser.add_argument("--seconds", type=float, help="of simulated time to measure")
    add_common_options(parser)
    options = parser.parse_args()
    runs = [(setup, room) for setup in options.setup for room in options.room]
    summaries = run_all(partial(simulate, fetch_config(options.model), options), runs, options.processes)
    print("Simulated. Goodput counts first tokens within 5 s.\n")
    heads = ["Setup", "Room", "GiB", "Hit rate, %", "Hit rate / room", "Read from decoders, %"]
    print_heads([*heads, "Goodput, /s", "Requests", "Failed", "Longest wait, s"])
    for (setup, room), summary in zip(runs, summaries, strict=True):
        hit_rate, longest = summary["hit_rate"], summary["ttft_seconds"]["max"]
        cells = [setup, room, f"{summary['gib']:.1f}", f"{100 * hit_rate:.1f}", f"{hit_rate / room:.2f}"]
        cells.append(f"{100 * (summary['borrowed_rate'] or 0):.1f}")
        counts = [summary["requests"], summary["failed"]]
        print_row([*cells, f"{summary['goodput_per_second']:.2f}", *counts, f"{longest:.1f}"])


if __name__ == "__main__":
    main()
