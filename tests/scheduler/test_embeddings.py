"""Which pieces a worker asks an encoder for, and when."""

import pytest

from tests.scheduler.encoder import media
from tests.scheduler.simulation import Simulation
from transom.kv.frames import ArenaSize
from transom.kv.layout import KVLayout
from transom.scheduler.quarantine import QuarantineOverflow

PROMPT = [1] * 130


def world(pages=8, drafts=0, **settings):
    layout, sizes = KVLayout(4, 6, 1, 1, 0, drafts), ArenaSize.split(200, 60)
    return Simulation(layout, sizes, sizes, embedding_pages=pages, **settings)


def test_only_pieces_beyond_the_hit_are_asked_for():
    simulation, video = world(), media(1, [(3, 50), (55, 70)], [40, 40, 40])
    simulation.complete(PROMPT[:125] + [2] * 9, media=[video])
    assert simulation.encoder.served == [("prefill", 0), ("prefill", 1), ("prefill", 2)]
    simulation.encoder.served.clear()
    assert simulation.complete(PROMPT[:125] + [2] * 9 + [3], media=[video]).hit.device_tokens == 132
    assert simulation.encoder.served == []
    edited = simulation.complete([*PROMPT[:64], 4, *PROMPT[65:]], media=[video])
    assert edited.hit.device_tokens == 64 and simulation.encoder.served == [("prefill", 1), ("prefill", 2)]


def test_another_item_on_the_same_tokens_misses_from_its_first_page():
    simulation = world()
    hits = [simulation.complete(PROMPT, media=[media(key, [(33, 20)], [20])]).hit for key in (1, 2, 1)]
    assert [hit.device_tokens for hit in hits] == [0, 32, 128]


def test_an_item_larger_than_the_pool_streams_through_it():
    simulation = world(pages=2)
    simulation.complete(PROMPT, media=[media(1, [(0, 128)], [32, 16, 32, 16, 32])])
    assert [piece for _, piece in simulation.encoder.served] == [0, 1, 2, 3, 4]


def test_the_decoder_pulls_what_lies_in_the_tail_that_it_computes():
    simulation = world(drafts=3)
    simulation.complete(PROMPT, media=[media(1, [(100, 29)], [16, 13])])
    assert simulation.encoder.served == [("prefill", 0), ("prefill", 1), ("decode", 1)]


def test_text_is_served_while_media_wait_and_their_wait_has_a_bound():
    simulation = world(queue_seconds=5)
    stuck, text = simulation.submit(PROMPT, media=[media(1, [(9, 20)], [20])]), simulation.submit([2] * 50)
    simulation.encoder.handle = lambda sender, message: []
    for _ in range(40):
        simulation.turn()
    assert list(simulation.ended) == [text]
    simulation.tick(6)
    simulation.run()
    assert simulation.ended[stuck].kind == "overloaded"
    assert "5 s for its media to be encoded" in simulation.ended[stuck].reason


def test_pages_under_reads_that_never_stop_restart_the_worker():
    simulation = world(pages=2)
    simulation.submit(PROMPT, media=[media(1, [(9, 20)], [20])])
    simulation.prefill.scheduler.embeddings.take_reads = list
    for _ in range(40):
        simulation.turn()
    with pytest.raises(QuarantineOverflow):
        for _ in range(200):
            simulation.tick(1)
            simulation.turn()
