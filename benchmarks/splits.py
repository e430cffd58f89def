"""Simulates the hit rate with no flag, beside that of fixed splits between full and window pages.

python -m benchmarks.splits MODEL AGENT_TRACE CHAT_TRACE. MODEL is MiMo-V2.5's name, folder or config.json.
One prefill worker and one decoder of 8 H200s each have the same KV memory, and every request is handed over.
"""

import argparse
import random
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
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


class Sweep(NamedTuple):
    gib: tuple[float, ...]
    window_percents: tuple[float, ...]


SWEEPS = {
    "short": Sweep((14, 20, 28), (50, 60, 70, 80)),
    "agents": Sweep((16, 32, 48), (1, 2, 4, 8, 16)),
    "chat": Sweep((20, 60, 180), (4, 8, 16, 32)),
    "shifting": Sweep((10, 20, 40), (8, 16, 32, 50)),
}
CHATS, CHAT_SECONDS = 200, 60
CHAT_TURNS, FIRST_TOKENS, TURN_TOKENS, ANSWER_TOKENS, THINK_SECONDS = 4, (640, 896), 128, 32, 10
AGENTS, AGENT_SECONDS = 16, 600
CHAT_TRACE_REQUESTS = 2000
_BLOCK = 64


class Run(NamedTuple):
    traffic: str
    gib: float
    window_percent: float | None


def short_chats(count: int, starts: tuple[float, float] = (0, 0)) -> list[Session]:
    rng, sessions = random.Random(starts[0]), []
    for _ in range(count):
        lengths = list(accumulate([rng.randint(*FIRST_TOKENS)] + [TURN_TOKENS] * (CHAT_TURNS - 1)))
        blocks = np.full(lengths[-1] // _BLOCK + 1, rng.getrandbits(62), np.uint64)
        turns = [
            Turn(length, ANSWER_TOKENS, blocks, _BLOCK, THINK_SECONDS * rng.uniform(0.5, 1.5))
            for length in lengths
        ]
        sessions.append(Session(rng.uniform(*starts), turns))
    return sessions


def shifting(agents: list[Session]) -> list[Session]:
    """Short chats for a minute, then some agents' turns for three, then short chats again."""
    rng, middle = random.Random(0), []
    for session in rng.sample([s for s in agents if len(s.turns) > 1], min(8, len(agents))):
        turns = session.turns[rng.randrange(len(session.turns) // 2) :]
        turns = [replace(turn, pause=min(turn.pause, 20)) for turn in turns]
        ends = accumulate(turn.pause + 2 for turn in turns)
        middle.append(Session(90 + rng.uniform(0, 20), turns[: max(1, sum(end < 160 for end in ends))]))
    chats = CHATS * 60 // (THINK_SECONDS * (CHAT_TURNS - 1))
    return short_chats(chats, (0, 60)) + middle + short_chats(chats, (270, 330))


def workload_of(traffic: str, options: argparse.Namespace) -> Workload:
    load = LoadSettings()
    if traffic == "short":
        sessions, load = short_chats(10 * CHATS), LoadSettings(concurrency=CHATS, duration=CHAT_SECONDS)
    elif traffic == "agents":
        sessions, load = sessions_of(options.agents), LoadSettings(concurrency=AGENTS, duration=AGENT_SECONDS)
    elif traffic == "chat":
        sessions = sessions_of(options.chat)[:CHAT_TRACE_REQUESTS]
    else:
        sessions = shifting(sessions_of(options.agents))
    return Workload(sessions, load, seed=0)


def simulate(config: Path, options: argparse.Namespace, run: Run) -> Summary:
    memory = int(run.gib * 2**30)
    engine = SchedulingConfig(
        kv_memory=str(memory),
        window_memory=str(int(memory * run.window_percent / 100)) if run.window_percent else None,
        local_prefill_tokens=0,
        page_size=options.page_size,
    )
    spec = parse_spec(read_json(config))
    planner = Planner(spec, FleetSettings(tp=8), engine, layout=KVLayout.of(spec, engine.page_size, 2))
    return planner.run(workload_of(run.traffic, options), lambda *_: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("agents", type=Path)
    parser.add_argument("chat", type=Path)
    parser.add_argument("--traffic", nargs="+", choices=SWEEPS, default=list(SWEEPS))
    parser.add_argument("--gib", nargs="+", type=float, help="each worker's KV memory")
    parser.add_argument(
        "--splits", nargs="*", type=float, help="the windows' shares to try, in %%; may be none"
    )
    add_common_options(parser)
    options = parser.parse_args()
    cells = {
        (traffic, gib): SWEEPS[traffic].window_percents if options.splits is None else options.splits
        for traffic in options.traffic
        for gib in options.gib or SWEEPS[traffic].gib
    }
    runs = [Run(*cell, percent) for cell, percents in cells.items() for percent in (None, *percents)]
    summaries = run_all(partial(simulate, fetch_config(options.model), options), runs, options.processes)
    print("Simulated hit rates, in % of input tokens\n")
    print_heads(["Traffic", "GiB", "No flag", "Best split", "Difference", "By the windows' share", "Failed"])
    for (traffic, gib), percents in cells.items():
        results = list(islice(summaries, 1 + len(percents)))
        default, *fixed = (100 * (summary["hit_rate"] or 0) for summary in results)
        best = [f"{max(fixed):.1f}", f"{default - max(fixed):+.1f}"] if fixed else ["", ""]
        sweep = ", ".join(f"{percent:g}%: {rate:.1f}" for percent, rate in zip(percents, fixed, strict=True))
        print_row([traffic, f"{gib:g}", f"{default:.1f}", *best, sweep, results[0]["failed"]])


if __name__ == "__main__":
    main()
