import random

import pytest

from tests.router.fleet.simulation import World
from tests.seeded.oracle import random_tokens
from transom.wire.work import ReadEnded
from transom_router.settings import RouterSettings


@pytest.mark.parametrize("seed", range(12))
def test_every_request_gets_all_its_tokens_once_while_workers_come_and_go(seed):
    rng = random.Random(seed)
    world = World(router=RouterSettings(max_migrations=50), local_prefill_tokens=rng.choice([0, 256]))
    calls, prefix = [], random_tokens(2000, seed)
    for _ in range(60):
        world.wait(rng.expovariate(8))
        if not world.router.fleet.unready():
            prompt = prefix[: rng.randint(0, 2000)] + random_tokens(rng.randint(1, 3000), rng.random())
            calls.append((world.send(prompt, tokens := rng.randint(1, 200)), tokens, len(prompt)))
        if rng.random() < 0.2:
            victim = rng.choice([w for w in world.workers.values() if w.alive and not w.info.draining])
            rng.choice([world.kill, world.drain])(victim)
            world.start(victim.info.role)
    world.finish(*(call for call, _, _ in calls))
    for call, tokens, length in calls:
        assert call.error is None and len(call.arrivals) == tokens and call.report.cached_tokens < length
    assert any(call.report.migrations for call, _, _ in calls)
    world.assert_idle()


def test_a_draining_decoder_is_emptied_and_the_move_is_mostly_from_cache():
    world = World(prefill=1, router=RouterSettings(max_migrations=0))
    call = world.send(random_tokens(8000, seed=0), 500)
    world.wait(2)
    [leaving] = [decoder for decoder in world.decoders if decoder.scheduler.requests]
    world.drain(leaving)
    world.wait(0.2)
    assert not leaving.scheduler.requests and not call.done
    world.finish(call)
    assert (len(call.arrivals), call.report.migrations, call.report.cached_tokens) == (500, 1, 0)
    assert world.computed(world.prefillers)[0] < 8300


def test_a_draining_decoder_finishes_what_no_other_has_room_for():
    world = World(prefill=1, max_running=1)
    short, long = world.send([1, 2], 400), world.send([3, 4], 4000)
    world.wait(1)
    world.drain(next(d for d in world.decoders if d.info.id == short.report.decode_worker))
    world.finish(short)
    assert short.report.migrations == 0 and not long.done


def test_a_decoder_whose_reads_fail_costs_a_few_retries_and_no_request():
    world, calls = World(), []
    broken = world.decoders[0]
    broken.scheduler._start_read = lambda read: broken.post("", ReadEnded(read.id, "broken"))
    for number in range(12):
        calls.append(world.send(random_tokens(1000, number), 200))
        world.wait(0.5)
    assert not any(call.error for call in world.finish(*calls))
    assert sum(call.report.migrations for call in calls) == 3


@pytest.mark.parametrize("earlier_losses", [0, 1, 2])
def test_a_request_that_keeps_killing_workers_fails_and_its_neighbours_do_not(earlier_losses):
    world, poison = World(decode=1), [7] * 50
    calls = [world.send(random_tokens(100, number), 400) for number in range(5)]
    for _ in range(earlier_losses):
        world.wait(0.3)
        world.kill(list(world.workers.values())[-1])
        world.start("decode")
    world.wait(0.3)
    killer, kills = world.send(poison, 400), 0
    for _ in range(2000):
        world.wait(0.01)
        for worker in [w for w in world.workers.values() if w.alive and w.info.role == "decode"]:
            if any(list(request.tokens[:50]) == poison for request in worker.scheduler.requests.values()):
                world.kill(worker)
                world.start("decode")
                kills += 1
    assert kills == 4 and killer.error.status == 503 and "given up after 4" in str(killer.error)
    assert [len(call.arrivals) for call in calls] == [400] * 5


def test_a_request_waits_a_bounded_time_for_a_worker_to_come_back():
    world = World(decode=1, router=RouterSettings(migration_timeout=20))
    call = world.send([1, 2, 3], 1000)
    world.wait(1)
    world.kill(world.decoders[0])
    world.wait(15)
    successor = world.start("decode")
    world.wait(1)
    assert successor.scheduler.requests
    world.kill(successor)
    world.wait(19)
    assert not call.done
    world.wait(2)
    assert "for 20 s no decode worker is ready" in str(call.error)
