"""Simulates conversations that take turns, as they fill a worker's KV memory and outgrow it.

python -m benchmarks.turns MODEL. MODEL is a name, folder or config.json. Occupancy is what the conversations
need at their last turn, over the largest tier of one worker. Each needs its own full pages and one window.
"""

import argparse
import random
from dataclasses import replace
from functools import partial
from itertools import islice
from math import ceil
from typing import NamedTuple

import numpy as np

from benchmarks.plans import add_common_options, print_heads, print_row, run_all
from transom.checkpoint.spec import ModelSpec, read_json
from transom.families import parse_spec
from transom.hub import fetch_config
from transom.kv.layout import KVLayout
from transom.settings.engine import SchedulingConfig
from transom_cli.bench.settings import LoadSettings
from transom_cli.bench.summary import Summary
from transom_cli.bench.traces import Session, Turn
from transom_cli.bench.workload import Workload
from transom_cli.plan.cost import GPUS
from transom_cli.plan.planner import Planner
from transom_cli.plan.settings import FleetSettings


class Setup(NamedTuple):
    prefillers: int = 0
    host: int = 0  # times the device's KV memory
    system_tokens: int = 0
    rewrites: bool = False  # the next prompt has other tokens for the answer, as when reasoning is dropped
    shuffled: bool = False
    rush_pause: float = 0  # with this mean pause in seconds, and all starting at once


SETUPS = {
    "plain": Setup(),
    "system": Setup(system_tokens=3000),
    "rewritten": Setup(rewrites=True),
    "random": Setup(shuffled=True),
    "host": Setup(host=2),
    "prefiller": Setup(prefillers=1),
    "rush": Setup(shuffled=True, rush_pause=15),
    "rush-prefiller": Setup(prefillers=1, shuffled=True, rush_pause=15),
}
CONTEXTS = (2000, 10_000, 35_000)
OCCUPANCIES = (0.25, 0.8, 0.9, 1.1, 1.5)
TURNS, MESSAGE_TOKENS, ANSWER_TOKENS = 6, 100, 200
_TURN_SECONDS, _PROMPT_TOKENS_PER_SECOND = 7, 2500  # slow enough that a worker keeps up, even with no hit


def conversations(setup: Setup, context: int, number: int) -> list[Session]:
    """Unless they are shuffled, the one that was used longest ago is always the next to return."""
    rng, sessions = random.Random(0), []
    slot, step = _TURN_SECONDS + context / _PROMPT_TOKENS_PER_SECOND, MESSAGE_TOKENS
    step += ANSWER_TOKENS * setup.rewrites
    lengths = [setup.system_tokens + context + turn * step for turn in range(TURNS)]
    for index in range(number):
        blocks = np.repeat(np.array([0, 1 + index], np.uint64), [setup.system_tokens, context + TURNS * step])
        pauses = [
            (setup.rush_pause or number * slot) * (rng.expovariate(1) if setup.shuffled else 1)
            for _ in lengths
        ]
        turns = [Turn(n, ANSWER_TOKENS, blocks, 1, pause) for n, pause in zip(lengths, pauses, strict=True)]
        sessions.append(Session(0 if setup.rush_pause else index * slot, turns))
    return sessions


def simulate(spec: ModelSpec, fleet: FleetSettings, page_size: int, run: tuple[Setup, int, float]) -> Summary:
    """`kept` is the follow-ups' hits beyond the system prompt, over what unlimited memory would give."""
    (setup, context, occupancy), layout = run, KVLayout.of(spec, page_size, value_bytes=2)
    memory = Planner(spec, fleet, SchedulingConfig(page_size=page_size)).kv_memory["decode"]

    def needed(tokens: int) -> int:
        window = layout.window_pages * layout.window_page_bytes if tokens else 0
        return layout.pages_for(tokens) * layout.full_page_bytes + window

    each = needed(context + TURNS * (MESSAGE_TOKENS + ANSWER_TOKENS) - MESSAGE_TOKENS)
    number = ceil((occupancy * memory * max(1, setup.host) - needed(setup.system_tokens)) / each)
    engine = SchedulingConfig(page_size=page_size, host_kv_memory=str(setup.host * memory))
    planner = Planner(spec, replace(fleet, prefill=setup.prefillers), engine)
    sessions, load = conversations(setup, context, number), LoadSettings(max_pause=1e9)
    summary = planner.run(Workload(sessions, load, seed=0, feeds_back=not setup.rewrites), lambda *_: None)

    new, shared = MESSAGE_TOKENS + ANSWER_TOKENS * setup.rewrites, setup.system_tokens
    later = [outcome for outcome in planner.outcomes if outcome.prompt_tokens > shared + context]
    hits = sum(max(0, (outcome.cached_tokens or 0) - shared) for outcome in later)
    most = sum(layout.reusable_pages(o.prompt_tokens - new) * page_size - shared for o in later)
    return summary | {"conversations": number, "kept": hits / most}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--gpu", choices=GPUS, default=FleetSettings.gpu)
    parser.add_argument("--setup", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--context", nargs="+", type=int, default=CONTEXTS, help="of a first prompt")
    parser.add_argument("--occupancy", nargs="+", type=float, default=OCCUPANCIES)
    add_common_options(parser)
    options = parser.parse_args()
    spec, fleet = parse_spec(read_json(fetch_config(options.model))), FleetSettings(gpu=options.gpu)
    rows = [(name, context) for name in options.setup for context in options.context]
    runs = [(SETUPS[name], context, share) for name, context in rows for share in options.occupancy]
    summaries = run_all(partial(simulate, spec, fleet, options.page_size), runs, options.processes)
    print("Simulated. Follow-ups' hits in % of an unlimited cache's, and the conversations, by occupancy.\n")
    print_heads(["Setup", "Context", *(f"{share:.0%}" for share in options.occupancy), "Failed"])
    for row in rows:
        results = list(islice(summaries, len(options.occupancy)))
        cells = [f"{100 * summary['kept']:.0f} ({summary['conversations']})" for summary in results]
        print_row([*row, *cells, sum(summary["failed"] for summary in results)])


if __name__ == "__main__":
    main()
