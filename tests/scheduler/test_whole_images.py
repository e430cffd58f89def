"""Images that a step must hold whole. The fake device checks every step for one that is split."""

from dataclasses import replace

import pytest

from tests.scheduler.encoder import media
from tests.scheduler.simulation import Simulation
from transom.kv.frames import ArenaSize
from transom.kv.layout import KVLayout
from transom.wire.media import MediaUse, whole_images
from transom.wire.messages import Sampling

LAYOUT, ROOMY = KVLayout(4, 6, 1, 1, whole_images=True), ArenaSize.split(200, 60)


def world(sizes=ROOMY, **settings):
    return Simulation(LAYOUT, sizes, sizes, **{"embedding_pages": 16, "longest_image": 40} | settings)


def image(start, rows, key=1):
    return media(key, [(start, rows)], [rows])


def test_only_the_pictures_of_a_model_that_sees_them_whole_count():
    items = [image(2, 5), replace(image(9, 5), use=MediaUse("audio")), image(20, 1)]
    assert whole_images(items, LAYOUT).spans == [(2, 7)]
    assert whole_images(items, replace(LAYOUT, whole_images=False)).spans == []


def test_a_hit_falls_back_through_images_that_share_pages():
    images = whole_images([image(5, 4), image(10, 5), image(18, 2)], LAYOUT)
    assert [images.hit_pages(pages) for pages in range(7)] == [0, 1, 1, 1, 4, 5, 6]


@pytest.mark.parametrize(("after", "encoded_for"), [(0, "decode"), (1, "prefill")])
def test_an_image_that_ends_the_prompt_is_left_to_the_decoder(after, encoded_for):
    simulation = world()
    for hit in (0, 8 if encoded_for == "decode" else 40):
        assert simulation.complete([1] * (40 + after), media=[image(10, 30)]).hit.device_tokens == hit
    assert {worker for worker, _ in simulation.encoder.served} == {encoded_for}


def test_a_window_is_kept_where_another_question_can_resume():
    simulation, shared = world(), [3] * 23 + [1] * 39
    simulation.complete([*shared, 4, 4], media=[image(23, 38)])
    for worker in simulation.workers.values():
        worker.cache.window.evict(list(worker.cache.window.ranking.worths))  # all that no window keeps
    hit = simulation.complete([*shared, 5, 5, 5, 5], media=[image(23, 38)]).hit
    assert (hit.device_tokens, hit.window_lost_tokens) == (20, 0)


def test_questions_that_come_together_share_the_text_before_their_image():
    simulation = world()
    tickets = [simulation.submit([3] * 62 + [word] * 9, media=[image(43, 18)]) for word in (4, 5)]
    simulation.run()
    assert [simulation.started[ticket].hit.device_tokens for ticket in tickets] == [0, 40]


@pytest.mark.parametrize("prefiller", ["prefill", None])
def test_images_take_turns_in_an_arena_that_holds_only_one(prefiller):
    simulation = world(ArenaSize.split(200, 12), chunk_size=3)
    for key in range(4):
        simulation.submit([key] * 55, Sampling(9), media=[image(9, 40, key)], prefiller=prefiller)
        simulation.submit([key + 9] * 30, Sampling(9), prefiller=prefiller)
    simulation.run()
    assert set(simulation.ended.values()) == {"length"}


def test_a_request_gives_back_its_images_claim_once_it_has_passed_them():
    simulation = world()
    ticket = simulation.submit([1] * 55, Sampling(50), media=[image(9, 40)], prefiller=None)
    simulation.turn()
    assert simulation.decode.cache.arena.claimed - simulation.decode.cache.lent == 12
    while not simulation.outputs[ticket]:
        simulation.turn()
    assert simulation.decode.cache.arena.claimed - simulation.decode.cache.lent == LAYOUT.window_pages + 1


@pytest.mark.parametrize(
    ("sizes", "item", "advice"),
    [
        (ROOMY, image(9, 41), "41 tokens must fit in a step of 40; raise --chunk-size"),
        (ArenaSize.split(200, 11), image(9, 40), "raise --window-memory"),
        (ArenaSize(25, 1, 1, 22, 25), image(9, 40), "raise --kv-memory"),
        (ROOMY, image(50, 6), "must lie whole in the prompt"),
        (ROOMY, media(1, [(9, 20)], [16, 4]), "in one piece"),
    ],
)
def test_an_image_that_no_step_can_hold_is_refused(sizes, item, advice):
    simulation = world(sizes)
    ticket = simulation.submit([1] * 55, media=[item])
    simulation.run()
    assert simulation.ended[ticket].kind == "invalid" and advice in simulation.ended[ticket].reason


def test_a_scattered_hit_does_not_keep_an_image_out_for_good():
    simulation = world(ArenaSize(13, 32, 1, 10, 13))  # the image needs all frames but one
    simulation.complete([1] * 16 + [2] * 113, Sampling(1), prefiller=None)  # fills the first frame
    simulation.complete([1] * 33, Sampling(1), prefiller=None)
    assert simulation.complete([1] * 33, Sampling(1), prefiller=None).hit.device_tokens == 32
    started = simulation.complete([1] * 73, Sampling(1), media=[image(32, 40)], prefiller=None)
    assert started.hit.device_tokens == 0


def test_a_preempted_request_that_has_outgrown_the_room_for_its_image_fails():
    simulation = world(ArenaSize(30, 1, 1, 27, 30))
    ticket = simulation.submit([1] * 50, Sampling(50), media=[image(9, 40)], prefiller=None)
    while len(simulation.outputs[ticket]) < 30:
        simulation.turn()
    scheduler, cache = simulation.decode.scheduler, simulation.decode.cache
    scheduler._preempt(scheduler.requests[ticket])
    simulation.decode.commit()
    cache.forget(list(cache.full.page_of))
    simulation.run()
    assert "raise --kv-memory" in simulation.ended[ticket].reason
