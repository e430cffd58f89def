"""What the cache keeps, and that memory pressure never stops the queue."""

import pytest

from tests.scheduler.simulation import VOCAB, Simulation, expected_output
from tests.seeded.oracle import random_tokens
from transom.kv.frames import ArenaSize
from transom.kv.layout import KVLayout
from transom.wire.messages import Hit, Sampling

PAGE = 4
LAYOUT = KVLayout(PAGE, window=9, full_page_bytes=1000, window_page_bytes=1)


def world(full=400, window=20, **settings):
    return Simulation(LAYOUT, ArenaSize.split(full, window), ArenaSize.split(full, window), **settings)


def text(length, seed):
    return random_tokens(length, seed, VOCAB)


@pytest.mark.parametrize("conversations", [1, 3, 6, 12])
def test_conversations_taking_turns_keep_their_hits_while_their_tails_fit(conversations):
    """Each turn passes more window pages than its share of the pool, which must not push tails out."""
    sim = world(full=900, window=4 * conversations + 10)
    prompts = [text(60, seed) for seed in range(conversations)]
    for turn in range(5):
        for index, prompt in enumerate(prompts):
            hit = sim.complete(prompt).hit
            assert hit == Hit((len(prompt) - 42) // PAGE * PAGE if turn else 0, 0)
            prompts[index] = prompt + text(41, seed=100 * turn + index + 50)


@pytest.mark.parametrize("length", range(60, 64))
def test_an_edit_in_the_last_two_pages_loses_less_than_a_page(length):
    prompt = text(length, seed=0)
    for edit in range((LAYOUT.pages_for(length) - 2) * PAGE, length):
        sim = world(window=12)
        sim.complete(prompt)
        sim.complete(text(31, seed=1))  # recycles every window page that is not retained
        edited = [*prompt[:edit], (prompt[edit] + 1) % VOCAB, 7, 7]
        assert sim.complete(edited).hit == Hit(edit // PAGE * PAGE, 0)


def test_a_shared_prefix_hits_at_a_fixed_position_and_then_at_its_branch_point():
    sim, system = world(window=24), text(84, seed=0)
    hits = [sim.complete(system + text(120, seed)).hit for seed in (1, 2, 3)]
    assert hits == [Hit(0, 0), Hit(64, 20), Hit(84, 0)]


def test_the_end_of_an_output_is_kept_for_the_next_turn():
    sim, prompt, sampling = world(window=14), text(10, seed=0), Sampling(40)
    sim.complete(prompt, sampling, prefiller=None)
    sim.complete(text(31, seed=1), prefiller=None)
    history = prompt + expected_output(prompt, sampling)
    assert sim.complete([*history, 1, 2], prefiller=None).hit == Hit(48, 0)


def test_another_salt_shares_nothing():
    sim, prompt = world(), text(30, seed=0)
    assert [sim.complete(prompt, salt=salt).hit.device_tokens for salt in "aba"] == [0, 0, 28]


def test_a_hand_over_moves_only_missing_full_pages_and_one_window():
    sim, prompt = world(), text(203, seed=0)
    assert divmod(sim.complete(prompt).transferred_bytes, 1000) == (51, 3)
    assert divmod(sim.complete(prompt).transferred_bytes, 1000) == (1, 1)
    assert divmod(sim.complete(prompt[:200] + text(41, seed=1)).transferred_bytes, 1000) == (10, 2)


def test_long_prompts_all_finish_in_the_smallest_window_pool():
    sim = world(window=LAYOUT.window_pages + 1, chunk_size=64)
    tickets = [sim.submit(text(150, seed)) for seed in range(16)]
    sim.run()
    assert {sim.ended[ticket] for ticket in tickets} == {"length"}


def test_a_request_that_cannot_fit_is_refused_and_blocks_nobody():
    sim = world(full=10)
    unfit, short = sim.submit(text(38, seed=0)), sim.submit(text(36, seed=1))
    sim.run()
    assert sim.ended[unfit].kind == "invalid" and "42 tokens of context" in sim.ended[unfit].reason
    assert sim.ended[short] == "length"


def test_the_queue_is_bounded_in_length_and_in_time():
    sim = world(max_running=1, max_waiting=1, queue_seconds=5)
    running, waiting, refused = (sim.submit(text(5, seed), Sampling(99), prefiller=None) for seed in range(3))
    sim.turn()
    assert sim.ended.keys() == {refused}
    sim.tick(6)
    sim.run()
    assert sim.ended[refused].kind == sim.ended[waiting].kind == "overloaded"
    assert "places of --max-running" in sim.ended[waiting].reason and sim.ended[running] == "length"
