"""Host memory, the store and rebuilds, with every KV read checked."""

import pytest

from tests.scheduler.simulation import VOCAB, Simulation, expected_output
from tests.seeded.oracle import random_tokens
from transom.kv.frames import ArenaSize
from transom.kv.keys import pack_tokens
from transom.kv.layout import KVLayout
from transom.kv.match import Match
from transom.kv.rates import Rates
from transom.kv.resume import choose_resume
from transom.wire.messages import Generate, Hit, Sampling, Ticket

LAYOUT = KVLayout(4, 9, 1000, 1, window_layers=3)  # a replay is 6 pages
HOST = ArenaSize.split(200, 60)


def world(layout=LAYOUT, full=60, **settings):
    return Simulation(layout, ArenaSize.split(full, 20), ArenaSize.split(full, 20), **settings)


def text(length, seed=0):
    return random_tokens(length, seed, VOCAB)


def forget(worker, *places):
    for tier, name in places:
        cache = worker.caches[tier]
        for key in list(cache.window.page_of) if name == "window" else ():
            cache.retention.drop([key])
        for page in list(cache.pools[name].page_of.values()):
            cache.pools[name].evict([page])


def restarted(old, **settings):
    new = world(store="shared", **settings)
    new.store.update(old.store)
    return new


def stored(sim, pool):
    return [name for name in sim.store if name[0] == pool]


DEVICE = ("device", "full"), ("device", "window")


@pytest.mark.parametrize("length", [100, 101, 102])
@pytest.mark.parametrize(
    ("lost", "tier", "rebuilt"),
    [
        (DEVICE, "host", 0),
        (DEVICE[1:], "device", 0),
        ((*DEVICE, ("host", "full")), "store", 0),
        ((DEVICE[1], ("host", "window")), "device", 0),
        ((*DEVICE, ("host", "window"), "store"), "host", 24),
        ((*DEVICE, ("host", "window"), ("host", "full"), "store"), "store", 24),
    ],
)
def test_a_prompt_hits_up_to_its_last_page_from_any_mix_of_tiers(length, lost, tier, rebuilt):
    sim, prompt = world(host_sizes=HOST, store="shared"), text(length)
    sim.complete(prompt)
    forget(sim.prefill, *(place for place in lost if place != "store"))
    for name in stored(sim, "window") if "store" in lost else ():
        del sim.store[name]
    tokens = {"device_tokens": 0, f"{tier}_tokens": (length - 1) // 4 * 4 - rebuilt}
    assert sim.complete(prompt).hit == Hit(**tokens, window_lost_tokens=0, rebuilt_tokens=rebuilt)
    assert sim.complete(prompt).hit == Hit((length - 1) // 4 * 4, 0)


@pytest.mark.parametrize(
    ("page", "window", "layers"), [(4, 9, 3), (4, 9, 1), (1, 3, 9), (4, 6, 4), (8, 3, 39)]
)
def test_a_replay_is_long_enough_and_one_page_less_is_not(monkeypatch, page, window, layers):
    layout = KVLayout(page, window, 1000, 1, layers)

    def rebuild():
        sim, prompt = world(layout, full=200), text(163)
        sim.complete(prompt)
        forget(sim.prefill, DEVICE[1])
        return sim.complete(prompt).hit.rebuilt_tokens

    pages = layout.replay_pages
    assert rebuild() == pages * page < (layers - 1) * (window - 1) + (layout.window_pages + 1) * page
    monkeypatch.setattr(KVLayout, "replay_pages", pages - 1)
    with pytest.raises(AssertionError, match=r"inexact|wrong window"):
        rebuild()


def test_the_quickest_of_resuming_loading_and_rebuilding_is_chosen():
    def choose(matches, **rates):
        return choose_resume([Match(*pair) for pair in matches], 401, LAYOUT, Rates(measured=True, **rates))[
            :2
        ]

    assert choose([(100, 96)]) == (96, 0)
    assert choose([(100, 80)]) == (100, 6)
    assert choose([(100, 0), (100, 0), (100, 100)]) == (100, 0)
    assert choose([(100, 0), (100, 0), (100, 100)], store_byte=0.1) == (100, 6)
    assert choose([(0, 0), (50, 50), (100, 100)]) == (100, 0)
    assert choose([(0, 0), (50, 50), (100, 100)], store_byte=1e-5) == (50, 0)
    assert choose([(0, 0), (50, 50), (100, 100)], host_byte=1e-5) == (0, 0)


def test_only_windows_worth_resuming_at_go_down():
    sim = world(host_sizes=HOST, store="shared")
    sim.complete(text(201), Sampling(1))
    # Two pages at each of the fixed positions 8, 16 and 32, and three at the prompt's end.
    assert len(stored(sim, "window")) == len(sim.prefill.caches["host"].window.page_of) == 9
    assert len(stored(sim, "full")) == 50 and not sim.decode.caches["host"].full.page_of


def test_another_worker_finds_a_system_prompt_at_a_fixed_position_and_its_salt_keeps_others_out():
    first = world(store="shared")
    first.complete(text(70) + text(100, seed=1))
    assert restarted(first).complete(text(70) + text(9, seed=2)).hit == Hit(0, 4, store_tokens=64)
    assert restarted(first).complete(text(70), salt="other").hit == Hit(0, 0)


def test_a_deleted_window_page_gives_a_shorter_hit():
    first, prompt = world(store="shared"), text(101)
    first.complete(prompt)
    del first.store["window", list(first.prefill.cache.full.page_of)[24]]
    assert restarted(first).complete(prompt).hit == Hit(0, 4, store_tokens=96)


def test_the_next_turn_does_not_prefill_the_answer_again():
    sim, prompt, sampling = world(host_sizes=HOST, store="shared"), text(41), Sampling(40)
    sim.complete(prompt, sampling)
    hit = sim.complete([*prompt, *expected_output(prompt, sampling), 1, 2]).hit
    assert hit == Hit(40, 0, store_tokens=40)


def test_a_hit_mends_whichever_tier_lacks_its_pages():
    sim, system = world(host_sizes=HOST, store="shared"), text(64)
    sim.complete(system + text(30, seed=1))
    forget(sim.prefill, ("host", "window"), ("host", "full"))
    sim.store.clear()
    sim.tick(31)
    sim.complete(system + text(5, seed=2))
    assert restarted(sim).complete(system + text(3, seed=3)).hit == Hit(0, 0, store_tokens=64)
    forget(sim.prefill, *DEVICE)
    assert sim.complete(system + text(3, seed=4)).hit == Hit(0, 0, host_tokens=64)
    assert sim.complete(system + text(3, seed=5)).hit == Hit(64, 0)


def test_a_decoder_with_no_room_takes_the_hand_over_in_host_memory():
    sim = world(full=40, host_sizes=HOST)
    first, second = sim.submit(text(100), Sampling(50)), sim.submit(text(103, seed=1))
    while second not in sim.started:
        sim.turn()
    assert first not in sim.ended and not sim.outputs[second] and not sim.prefill.scheduler.requests
    assert sim.decode.caches["host"].arena.use("full").pinned >= 26
    sim.run()
    assert sim.ended[second] == "length"


@pytest.mark.parametrize("op", ["touch", "get"])
def test_a_call_that_hangs_costs_one_wait_and_the_store_is_probed_until_it_is_back(op):
    first, prompt = world(store="shared"), text(101)
    first.complete(prompt)
    sim = restarted(first)
    worker, ticket = sim.prefill, sim.submit(prompt)
    while not any(call.op == op for call in worker.transfers):
        for call in list(worker.transfers):
            worker.finish(call)
        sim.turn(land=False)
    hung = list(worker.transfers)
    for call in hung:
        worker.run_late(call)
    worker.transfers.clear()
    sim.run()
    assert sim.started[ticket].hit == Hit(0, 0) and worker.scheduler.load().store.read_problem

    forget(worker, *DEVICE)
    sim.tick(60)
    assert sim.complete(prompt).hit == Hit(0, 0)
    worker.transfers += hung
    sim.run()
    forget(worker, *DEVICE)
    assert sim.complete(prompt).hit.store_tokens == 100


def test_a_slow_store_is_given_up_and_what_it_gave_is_used():
    first, prompt = world(store="shared"), text(201)
    first.complete(prompt)
    sim = restarted(first)
    ticket = sim.submit(prompt)
    while not sim.prefill.seated():
        sim.turn(land=False)
        sim.tick(0.4)
        for call in sim.prefill.transfers[:1]:
            sim.prefill.finish(call)
    sim.run()
    hit = sim.started[ticket].hit
    assert 0 < hit.store_tokens < 150 and sim.prefill.scheduler.load().store.abandoned_fetches == 1


@pytest.mark.parametrize(("full", "host"), [(60, 0), (100, 0), (60, 50), (60, 100), (100, 200)])
def test_a_burst_of_returning_prompts_all_hit_however_little_room_there_is(full, host):
    first, prompts = world(store="shared"), [text(161, seed) for seed in range(8)]
    for prompt in prompts:
        first.complete(prompt)
    sim = restarted(first, full=full, host_sizes=ArenaSize.split(host, host // 4))
    tickets = [sim.submit(prompt, Sampling(30)) for prompt in prompts]
    sim.run()
    assert [sim.started[ticket].hit.store_tokens for ticket in tickets] == [160] * 8
    assert sim.prefill.scheduler.load().store.read_bytes < 1.3 * 8 * 40 * 1000


def test_waiting_for_room_does_not_use_up_the_stores_deadline():
    first, prompt = world(store="shared"), text(161)
    first.complete(prompt)
    sim = restarted(first)
    sim.submit(text(100, seed=1), Sampling(100), prefiller=None)
    for _ in range(20):
        sim.turn()
    ticket = sim.submit(prompt, prefiller=None)
    for _ in range(60):
        sim.turn()
        sim.tick(0.5)
    assert ticket not in sim.started
    sim.run()
    assert sim.started[ticket].hit.store_tokens == 160


@pytest.mark.parametrize("pool", ["full", "window"])
def test_a_read_that_fails_for_one_pool_caches_nothing_of_it_and_spares_other_requests(pool):
    first, prompt = world(store="shared"), text(101)
    first.complete(prompt)
    sim = restarted(first, host_sizes=HOST)
    tickets = sim.submit(prompt), sim.submit(text(30, seed=1), Sampling(20))
    while len(sim.ended) < 2:
        sim.turn(land=False)
        for read in list(sim.reads):
            sim.land(read)
        for worker in sim.workers.values():
            for call in list(worker.transfers):
                worker.finish(
                    call, "broken" if (getattr(call, "op", None), call.pool) == ("get", pool) else None
                )
    assert [sim.ended[ticket] for ticket in tickets] == ["length"] * 2
    assert sim.started[tickets[0]].hit.store_tokens < 100


def test_another_salt_misses_in_host_memory():
    sim, prompt = world(host_sizes=HOST), text(101)
    sim.complete(prompt, salt="a")
    forget(sim.prefill, *DEVICE)
    assert [sim.complete(prompt, salt=salt).hit.host_tokens for salt in "ba"] == [0, 100]


def test_a_store_that_was_wiped_is_filled_again_by_the_next_request():
    sim, prompt = world(store="shared"), text(201)
    sim.complete(prompt)
    sim.store.clear()
    forget(sim.prefill, *DEVICE)
    assert sim.complete(prompt).hit == Hit(0, 0) and len(stored(sim, "full")) == 50


def test_failing_writes_leave_reads_alone_and_are_made_up_for():
    first = world(store="shared")
    first.complete(text(101))
    sim = restarted(first)
    sim.submit(text(41, seed=1))
    while not (puts := [call for call in sim.prefill.transfers if call.op == "put"]):
        for call in list(sim.prefill.transfers):
            sim.prefill.finish(call)
        sim.turn(land=False)
    sim.prefill.finish(puts[0], "the disk is full")
    assert sim.complete(text(101)).hit.store_tokens == 100
    sim.tick(2)
    sim.run()
    assert restarted(sim).complete(text(41, seed=1)).hit.store_tokens == 40


def test_a_window_stays_whole_in_host_memory_when_its_twin_gets_there_first():
    sim = world(host_sizes=ArenaSize(40, 1, 3, 37, 40))
    worker, host = sim.prefill, sim.prefill.caches["host"]
    sim.submit(text(9))
    while not (saves := [copy for copy in worker.transfers if copy.pool == "window"]):
        sim.turn(land=False)
    saving = worker.scheduler.tiers.saving["window"]
    for key, page in zip(saving, host.reserve("window", len(saving)), strict=True):  # as a fetch does
        source = worker.memory["device", "window"][worker.cache.window.page_of[key]]
        worker.memory["host", "window"][page] = dict(source)
        host.window.lift_quarantine(page, key)
    for save in saves:
        worker.finish(save)
    assert host.window.keepers.keys() == set(host.window.page_of.values())
    sim.run()


@pytest.mark.parametrize(("length", "scores"), [(40, None), (41, 0)])
def test_tokens_that_no_cache_could_have_spared_do_not_count_as_missed(length, scores):
    sim = world()
    sim.complete(text(length), Sampling(2), prefiller=None)
    again = Generate(Ticket("again", 0), pack_tokens(text(length)), Sampling(1), "", prompt_logprobs=scores)
    sim.decode.scheduler.handle("router", again)
    assert sim.decode.scheduler.plan()
    load = sim.decode.scheduler.load()
    assert (load.returning_tokens, load.returning_missed_tokens) == (40, 0)
