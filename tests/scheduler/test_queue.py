import pytest

from tests.router.fleet.simulation import World
from tests.seeded.oracle import random_tokens
from transom_router.errors import ApiError
from transom_router.fleet.placement import Placer
from transom_router.settings import RouterSettings


def warmed(**settings):
    world = World(1, 1, **settings)
    world.complete(random_tokens(4096, seed="warm-up"))
    return world


@pytest.mark.parametrize(("patience", "order"), [(10, [3, 2, 1, 0]), (0, [0, 1, 2, 3])])
def test_fewest_uncached_tokens_go_first(patience, order):
    world, known = warmed(queue_patience=patience), random_tokens(20_000, seed=0)
    world.complete(known)
    prompts = [random_tokens(length, length) for length in (16_000, 8000, 4000)] + [known + [1] * 1000]
    calls = world.finish(*map(world.send, prompts))
    assert sorted(range(4), key=lambda index: calls[index].ttft) == order


@pytest.mark.parametrize("patience", [3, 10])
def test_an_endless_overload_of_short_prompts_delays_a_long_one_by_a_bounded_time(patience):
    world = warmed(queue_patience=patience)
    long, shorts = world.send(random_tokens(8192, seed=0)), []
    while not long.done:
        shorts.append(world.send(random_tokens(1024, len(shorts) + 1)))
        world.wait(0.125)
        assert len(shorts) < 400
    alone = 1.08
    assert 0.7 * patience * alone < long.ttft < 1.2 * (patience + 1) * alone


def test_a_short_prompt_does_not_share_its_step_with_a_long_one():
    world = warmed(chunk_size=4096)
    long = world.send(random_tokens(40_000, 3))
    world.wait(0.49)
    [short] = world.finish(world.send(random_tokens(100, 4)))
    assert short.ttft < 0.6 and not long.done  # the one chunk in flight, and not the next


def test_a_full_queue_refuses_at_once_whichever_router_filled_it():
    world = warmed(router=RouterSettings(max_queue=6))
    other = world.add_router(Placer, RouterSettings(max_queue=6), 600)
    calls = [world.send(random_tokens(16_000, number)) for number in range(6)]
    world.wait(0.1)
    for router in (world.router, other):
        with pytest.raises(ApiError, match="queue is full: 6 requests") as refusal:
            world.send([1, 2], router=router)
        assert (refusal.value.status, refusal.value.retry_after) == (429, 7)
    assert not any(call.error for call in world.finish(*calls))
    world.complete([1, 2], router=other)


def test_a_wait_that_would_time_out_is_refused_at_once_and_a_cheap_prompt_still_passes():
    world = warmed(queue_seconds=5)
    calls = [world.send(random_tokens(16_000, number)) for number in range(3)]
    with pytest.raises(ApiError, match=r"wait would be [67] s"):
        world.send(random_tokens(16_000, seed=9))
    assert world.finish(world.send([1, 2]), *calls)[0].ttft < 0.3


def test_a_hit_overtakes_a_backlog_of_cold_prompts_that_is_longer_than_their_patience():
    world, known = warmed(), random_tokens(8000, seed="known")
    world.complete(known)
    colds = [world.send(random_tokens(4096, number)) for number in range(40)]
    world.wait(10)
    hit, *_ = world.finish(world.send(known + [1] * 300), *colds)
    assert hit.ttft < 0.5 and max(cold.ttft for cold in colds) > 20
    assert [cold.ttft for cold in colds] == sorted(cold.ttft for cold in colds)
