"""bfloat16, FP8 weights, MTP and graphs in one engine, against the same engine without graphs.

Padding changes how bfloat16 rounds. So the close comparison is with eager steps that are padded as the graphs
are, and a loose one with plain eager steps.
"""

import math
import random
import statistics
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks.gpu.machine import Machine
from benchmarks.gpu.seeded import own_tokens, seeded_rank
from benchmarks.gpu.steps import TOP_P, Case, make_steps
from benchmarks.gpu.strict import plan_strictly
from transom.engine import build
from transom.engine.build import Engine
from transom.engine.step.graph_plan import GraphPlan, plan_graphs, run_again
from transom.kv.cache import KVCache
from transom.kv.keys import pack_tokens
from transom.scheduler.roles.decode import DecodeScheduler
from transom.settings.engine import STEPS_IN_FLIGHT, EngineConfig
from transom.wire.messages import Failed, Generate, Sampling, Ticket, Tokens
from transom.wire.work import MOST_GUESSES, StepResult


class Difference(NamedTuple):
    """A request is compared until its tokens first differ. Wrong drafts change which tokens a step yields."""

    logprob_error: float  # the mean
    partings: float  # the share of compared steps that differed


TOLERANCES = {"padded eager steps": Difference(0.002, 0.02), "eager steps": Difference(0.2, 0.33)}
LEAST_REPLAYED, LEAST_RIGHT_GUESSES = 0.95, 0.9


class Sizes(NamedTuple):
    layers: int
    prompts: range  # their lengths
    outputs: int
    guessing: Case
    right_guesses: int


# Six layers hold every kind. The prompts reach each tiling of the products, and pass the window.
REAL = Sizes(
    6, range(1, 1500, 23), 24, Case("guesses", 64, 4090, TOP_P, shared=3840, guessing=20), MOST_GUESSES
)
TOY = Sizes(2, range(1, 6), 3, Case("guesses", 1, 2, TOP_P, guessing=1), 1)


class Run(NamedTuple):
    steps: list[list[Tokens]]  # what each step gave each request
    replayed: float
    accepted: int


def generate(
    engine: Engine, lengths: range, outputs: int, guard: Callable[[], AbstractContextManager[None]]
) -> Run:
    cache, rng = KVCache(engine.layout, engine.sizes), random.Random(0)
    scheduler = DecodeScheduler(cache, engine.scheduler_config, lambda: 0.0, lambda _: None)
    steps: dict[Ticket, list[Tokens]] = {Ticket(str(length), 0): [] for length in lengths}
    for ticket, length in zip(steps, lengths, strict=True):
        sampling = Sampling(outputs, temperature=1.0, top_p=0.95, seed=length, logprobs=0)
        prompt = rng.choices(own_tokens(engine), k=length)
        scheduler.handle("check", Generate(ticket, pack_tokens(prompt), sampling))
    in_flight, replayed = deque[Callable[[], StepResult]](), []
    while scheduler.requests or in_flight:
        while len(in_flight) < STEPS_IN_FLIGHT and (step := scheduler.plan()):
            with guard():
                in_flight.append(engine.runner.launch(step))
        scheduler.commit(result := in_flight.popleft()())
        replayed.append(result.replayed)
    for _, message in scheduler.outbox:
        if isinstance(message, Failed):
            sys.exit(f"a request failed: {message.reason}")
        if isinstance(message, Tokens):
            steps[message.ticket].append(message)
    return Run(list(steps.values()), statistics.mean(replayed), scheduler.load().accepted_tokens)


def verify_guesses(engine: Engine, sizes: Sizes) -> Sequence[Sequence[int]]:
    """Repeat a step after a shared prefix, guessing what it last yielded. Each time, one more is right."""
    arena = engine.runner.arena
    arena.normal_(generator=torch.Generator(arena.device).manual_seed(0))
    seating, step = make_steps(engine, sizes.guessing)
    engine.runner.launch(seating)()
    lines = engine.runner.launch(step)().tokens
    for _ in range(sizes.right_guesses):
        rows = [
            replace(row, guesses=[*line, *row.guesses[len(line) :]][: row.drafts])
            for row, line in zip(step.rows, lines, strict=True)
        ]
        lines = engine.runner.launch(replace(step, rows=rows))().tokens
    return lines


def judge_guesses(machine: Machine, graphs: Engine, padded: Engine, sizes: Sizes) -> list[str]:
    ours, theirs = verify_guesses(graphs, sizes), verify_guesses(padded, sizes)
    accepted = statistics.mean(len(line) > sizes.right_guesses for line in ours[-sizes.guessing.guessing :])
    alike = statistics.mean(own == other for own, other in zip(ours, theirs, strict=True))
    machine.record("suffix drafts", accepted_whole=round(accepted, 3), alike=round(alike, 3))
    return ["right guesses were rejected, or gave other tokens in a graph"] * (
        min(accepted, alike) < LEAST_RIGHT_GUESSES
    )


def difference(ours: Run, theirs: Run) -> Difference:
    errors, compared, partings = [], 0, 0
    for own, other in zip(ours.steps, theirs.steps, strict=True):
        alike = list(takewhile(lambda pair: pair[0].ids == pair[1].ids, zip(own, other, strict=False)))
        errors += [
            abs(x.logprob - y.logprob) for a, b in alike for x, y in zip(a.scores, b.scores, strict=True)
        ]
        parted = len(alike) < len(own)
        compared, partings = compared + len(alike) + parted, partings + parted
    return Difference(round(statistics.fmean(errors or [math.inf]), 5), round(partings / compared, 3))


def padding_only(*arguments: Any, **options: Any) -> GraphPlan | None:
    """The same shapes, with each step's Python run again in place of its graph."""
    plan = plan_graphs(*arguments, **options)
    return plan and plan._replace(record=run_again)


def main() -> None:
    machine, _ = Machine.from_command_line()
    sizes, engines, runs, problems = TOY if machine.toy else REAL, [], [], []
    settings: dict[str, Any] = {"kv_memory": "32GiB", "max_running": len(sizes.prompts)}
    config = EngineConfig(graphs="on", drafting="always", **settings | machine.engine_settings)
    for planner in (plan_strictly, padding_only, lambda *_, **__: None):
        with patch.object(build, "plan_graphs", planner):
            engines.append(seeded_rank("decode", config, sizes.layers, machine.toy))
        runs.append(generate(engines[-1], sizes.prompts, sizes.outputs, nullcontext))
    ours, *others = runs
    machine.record("graphs", replayed=round(ours.replayed, 3), accepted_drafts=ours.accepted)
    if ours.replayed < LEAST_REPLAYED or not ours.accepted:
        problems.append("too few steps were replayed, or no draft was accepted")
    for (name, most), theirs in zip(TOLERANCES.items(), others, strict=True):
        found = difference(ours, theirs)
        machine.record(f"graphs against {name}", **found._asdict())
        if not all(value <= limit for value, limit in zip(found, most, strict=True)):
            problems.append(f"graphs and {name} differ by more than {most}")
    problems += judge_guesses(machine, engines[0], engines[1], sizes)
    print(*problems, sep="\n")
    # Apart from the comparisons, so that a wait does not cost their results.
    for engine in engines[:1] if machine.toy else engines:
        generate(engine, sizes.prompts, 1 if machine.toy else sizes.outputs, machine.forbidding_waits)
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
