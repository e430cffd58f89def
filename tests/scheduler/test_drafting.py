import random

import pytest

from tests.scheduler.simulation import VOCAB, Simulation
from transom.kv.cache import KVCache
from transom.kv.frames import ArenaSize
from transom.kv.keys import pack_tokens
from transom.kv.layout import KVLayout
from transom.scheduler.drafts.layers import DraftPolicy
from transom.scheduler.loop import EngineLoop
from transom.scheduler.roles.decode import DecodeScheduler
from transom.settings.limits import SchedulerConfig
from transom.wire.messages import Generate, Sampling, Ticket
from transom.wire.work import Row, Step


def drafting_share(policy, batch, acceptance, cost, steps=1024):
    """`cost` is a drafting step's time over a plain one's."""
    rng, drafts, drafted = random.Random(0), 0, 0
    for _ in range(steps):
        rows = [Row(0, 0, [0], (0, []), (0, []), 0, 0, Sampling(9), 1, None, drafts=drafts)] * batch
        accepted = [next((k for k in range(drafts) if rng.random() > acceptance), drafts) for _ in rows]
        drafts = policy.choose(rows)
        stall = 20 if rng.random() < 0.02 else 1
        seconds = (cost if drafts else 1) * rng.uniform(0.9, 1.1) * stall
        policy.count_step(Step(rows, drafting=drafts > 0), [[0] * (1 + n) for n in accepted], seconds)
        drafted += drafts > 0
    return drafted / steps


def test_drafting_stops_while_it_does_not_pay_and_resumes_when_it_does():
    policy = DraftPolicy("auto", 3)
    assert drafting_share(policy, 4, acceptance=0.8, cost=1.5) > 0.95
    assert drafting_share(policy, 4, acceptance=0.05, cost=1.5) < 0.1
    assert drafting_share(policy, 4, acceptance=0.8, cost=1.5) > 0.7
    assert drafting_share(policy, 64, acceptance=0.8, cost=4.0) < 0.1
    assert drafting_share(policy, 4, acceptance=0.8, cost=1.5) > 0.95
    assert drafting_share(DraftPolicy("always", 3), 4, acceptance=0, cost=9, steps=300) == 1


@pytest.mark.parametrize(("modes", "drafting"), [(("always", "auto"), True), (("never", "always"), False)])
def test_domains_that_step_together_draft_together(modes, drafting):
    layout, launches = KVLayout(4, 6, 1, 1, 0, 3), []
    configs = [SchedulerConfig("", VOCAB, 64, 2, 16, domain=d, drafting=mode) for d, mode in enumerate(modes)]
    schedulers = [
        DecodeScheduler(KVCache(layout, ArenaSize.split(20, 20)), c, lambda: 0.0, None) for c in configs
    ]
    loop = EngineLoop(schedulers, lambda _, work: launches.append(work), lambda *_: None, lambda: None)
    for domain in (0, 1):
        loop.deliver("", Generate(Ticket("", domain), pack_tokens([1]), Sampling(30), domain=domain))
    loop.turn()
    assert [launch.step.drafting for launch in launches] == [drafting] * 4


@pytest.mark.parametrize("prefiller", ["prefill", None])
def test_a_conversation_reuses_as_much_with_drafts_as_without(prefiller):
    def hits(draft_layers):
        layout, sizes = KVLayout(4, 6, 1, 1, 0, draft_layers), ArenaSize.split(200, 60)
        world, rng, tokens, cached = Simulation(layout, sizes, sizes), random.Random(0), [], []
        for turn in range(16):
            tokens += rng.choices(range(VOCAB), k=1 + turn % 7)
            for _ in ("new", "repeated"):
                started = world.complete(tokens, Sampling(3 + turn % 5), prefiller=prefiller)
                cached.append(started.hit.device_tokens)
            tokens += world.outputs[started.ticket]
        return cached

    plain, drafting = hits(0), hits(3)
    assert plain[-1] > 100 and all(0 <= a - b <= 4 for a, b in zip(plain, drafting, strict=True))
