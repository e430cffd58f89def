"""A simulated decoder that computes every prompt itself, and cannot keep up with them."""

import random
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.turns import SETUPS, simulate
from tests.kv.test_large_windows import SPEC
from transom.kv.returns import Returns
from transom.scheduler.roles.misses import MissLimit
from transom.settings.engine import SchedulingConfig
from transom_cli.bench.settings import LoadSettings
from transom_cli.bench.traces import Session, Turn
from transom_cli.bench.workload import Workload
from transom_cli.plan.planner import Planner
from transom_cli.plan.settings import FleetSettings


def run(sessions, **settings):
    planner = Planner(SPEC, FleetSettings(prefill=0), SchedulingConfig(kv_memory="24GiB", **settings))
    return planner.run(Workload(sessions, LoadSettings(max_pause=1e9), seed=0), lambda *_: None)


@pytest.fixture
def lift_limit(monkeypatch):
    return lambda: monkeypatch.setattr(MissLimit, "allowed", lambda self, turns, now: turns)


@pytest.mark.long
def test_hits_fall_gently_in_a_rush_and_it_ends_sooner(lift_limit):
    rush = SPEC, FleetSettings(), 64, (SETUPS["rush"], 10_000, 1.5)
    limited = simulate(*rush)
    lift_limit()
    unlimited = simulate(*rush)
    assert limited["failed"] == 0 and limited["kept"] > 0.45 > 0.15 > unlimited["kept"]
    assert limited["seconds"] < 0.85 * unlimited["seconds"]
    assert limited["ttft_seconds"]["max"] <= unlimited["ttft_seconds"]["max"]


@pytest.mark.parametrize(("patience", "timeout", "longest"), [(10, 600, 40), (1000, 60, 35)])
def test_a_miss_waits_only_until_it_is_due_or_half_timed_out(monkeypatch, patience, timeout, longest):
    monkeypatch.setattr(Returns, "lost_share", lambda self: 1)
    monkeypatch.setattr(Returns, "quick_share", lambda self: 1)
    monkeypatch.setattr(
        "transom.scheduler.roles.decode.MissLimit",
        lambda cache, config: MissLimit(cache, replace(config, queue_seconds=timeout)),
    )
    # The first one fills the misses' share of memory, and answers for minutes.
    turns = [
        Turn(40_000, 8000, np.zeros(1, np.uint64), 40_000, 0),
        Turn(10_000, 1, np.ones(1, np.uint64), 10_000, 0),
    ]
    summary = run([Session(0, turns[:1]), Session(20, turns[1:])], queue_patience=patience)
    assert summary["failed"] == 0 and summary["seconds"] > 100
    assert longest / 3 < summary["ttft_seconds"]["max"] < longest


def test_misses_do_not_wait_if_conversations_return_too_late_to_gain_from_it(lift_limit):
    rng, sessions = random.Random(0), []
    for number in range(60):
        blocks = np.full(2, number, np.uint64)
        turns = [Turn(length, 300, blocks, 10_000, rng.uniform(100, 140)) for length in (10_000, 10_400)]
        sessions.append(Session(4.0 * number, turns))
    limited = run(sessions)
    lift_limit()
    assert limited == run(sessions)
