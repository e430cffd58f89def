"""How a worker tells being stuck from being idle, and how much work it says is waiting."""

from types import SimpleNamespace

import pytest

from transom.kv.cache import KVCache
from transom.kv.frames import ArenaSize
from transom.kv.keys import pack_tokens
from transom.kv.layout import KVLayout
from transom.scheduler import loop
from transom.scheduler.roles.prefill import PrefillScheduler
from transom.settings.limits import SchedulerConfig
from transom.wire.messages import Abort, Prefill, Ticket
from transom.wire.status import WAIT_BOUNDS
from transom.wire.work import StepResult


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(loop, "time", clock)
    return clock


@pytest.fixture
def scheduler(clock):
    config = SchedulerConfig("", 100, 64, 2, 16, lease_seconds=1e9)
    return PrefillScheduler(
        KVCache(KVLayout(4, 6, 1, 1, 0, 0), ArenaSize.split(40, 40)), config, clock.monotonic
    )


def prompt(token):
    return Prefill(Ticket("", token), pack_tokens([token] * 17))


def test_a_step_that_never_ends_ends_the_worker_but_idleness_does_not(clock, scheduler):
    engine = loop.EngineLoop([scheduler], lambda *_: None, lambda *_: None, lambda: None, step_seconds=5)
    clock.now = 100
    engine.deliver("", prompt(1))
    engine.turn()
    clock.now = 104
    engine.turn()
    clock.now = 106
    with pytest.raises(TimeoutError, match="over 5 s"):
        engine.turn()


def test_the_backlog_and_the_waits_follow_the_queue(clock, scheduler):
    def backlog():
        scheduler.tick()
        return scheduler.load().backlog_seconds

    scheduler.handle("", prompt(1))
    assert (one := backlog()) > 0
    scheduler.handle("", prompt(2))
    assert backlog() == pytest.approx(2 * one)
    clock.now = 3
    scheduler.plan()
    scheduler.commit(StepResult([[]]))
    scheduler.handle("", Abort(prompt(2).ticket))
    waits = scheduler.load().waits
    assert (
        backlog() == 0 and waits.seconds == 3 and waits.counts[WAIT_BOUNDS.index(5)] == sum(waits.counts) == 1
    )
