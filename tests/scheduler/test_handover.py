"""A hand-over, interrupted at each of its stages."""

from dataclasses import replace

import pytest

from tests.scheduler.simulation import VOCAB, Simulation
from tests.seeded.oracle import random_tokens
from transom.kv.frames import ArenaSize
from transom.kv.layout import KVLayout
from transom.scheduler.quarantine import QuarantineOverflow
from transom.wire.messages import Abort, Failed, LinkLost, Sampling
from transom.wire.work import ReadEnded

PROMPT = random_tokens(43, 0, VOCAB)


@pytest.fixture
def sim():
    return Simulation(KVLayout(4, 9, 1000, 1), ArenaSize.split(40, 20), ArenaSize.split(40, 20))


def until_all_reads_are_open(sim):
    ticket = sim.submit(PROMPT)
    while not any(read.pool == "window" for read in sim.reads):
        sim.turn(land=False)
    return ticket


def pinned(worker):
    return [worker.cache.arena.use(pool).pinned for pool in worker.cache.pools]


@pytest.mark.parametrize("turns", range(14))
@pytest.mark.parametrize("fault", ["abort", "broken link", "lost router"])
def test_both_sides_return_to_baseline_after_a_fault_at_any_stage(sim, fault, turns):
    ticket = sim.submit(PROMPT, Sampling(8))
    for _ in range(turns):
        sim.turn()
    if fault == "broken link":
        sim.break_link()
    elif fault == "lost router":
        sim.ended[ticket] = "aborted"
        sim.links["router", "decode"].append(LinkLost("cut"))
    else:
        sim.abort(ticket)
        sim.abort(ticket)
    sim.run()
    assert pinned(sim.prefill) == pinned(sim.decode) == [0, 0]
    sim.complete(PROMPT)


def test_full_pages_are_read_while_the_prefill_still_runs(sim):
    sim.submit(PROMPT)
    while not sim.reads:
        sim.turn(land=False)
    assert sim.prefill.scheduler.load().computed_tokens < len(PROMPT) - 1


def test_an_abort_may_overtake_its_submission_and_a_repeat_is_ignored(sim):
    link = sim.links["router", "decode"]
    overtaken = sim.submit(PROMPT)
    link.appendleft(Abort(overtaken))
    sim.ended[overtaken] = "aborted"
    repeated = sim.submit(PROMPT)
    link.append(link[-1])
    sim.run()
    link.append(sim.submitted[repeated])
    sim.run()
    assert sim.started.keys() == {repeated} and len(sim.outputs[repeated]) == 4


def test_an_aborted_read_keeps_its_pages_until_it_stops(sim):
    sim.abort(until_all_reads_are_open(sim))
    late = list(sim.reads)
    other = sim.submit(random_tokens(43, 1, VOCAB), Sampling(20))
    while not sim.outputs[other]:
        sim.turn(land=False)
        for read in [read for read in sim.reads if read not in late]:
            sim.land(read)
    assert [len(pool.quarantined) for pool in sim.decode.cache.pools.values()] == [11, 3]
    sim.run()  # the late bytes land while the other request decodes
    assert sim.ended[other] == "length" and not sim.decode.cache.full.quarantined


def test_a_request_that_only_fits_once_the_quarantine_lifts_holds_up_no_other(sim):
    sim.abort(until_all_reads_are_open(sim))
    large = sim.submit(random_tokens(130, 1, VOCAB), prefiller=None)
    small = sim.submit(random_tokens(9, 2, VOCAB), prefiller=None)
    for _ in range(20):
        sim.turn(land=False)
    assert sim.ended[small] == "length" and large not in sim.started
    sim.run()


@pytest.mark.parametrize("pool", ["full", "window"])
def test_a_failed_read_fails_one_request_and_caches_nothing(sim, pool):
    bystander = sim.submit([1, 2], Sampling(30), salt="bystander", prefiller=None)
    ticket = until_all_reads_are_open(sim)
    sim.land(next(read for read in sim.reads if read.pool == pool), "cut")
    sim.run()
    assert "failed: cut" in sim.ended[ticket].reason and sim.ended[bystander] == "length"
    assert sim.complete(PROMPT).transferred_bytes == 11 * 1000 + 3


def test_bytes_read_after_the_lease_ran_out_are_never_used(sim):
    ticket = until_all_reads_are_open(sim)
    sim.now += 11
    sim.prefill.scheduler.tick()
    sim.prefill.scheduler.outbox.clear()  # even if the notice never arrives
    assert pinned(sim.prefill) == [0, 0]
    sim.run()
    assert "lease" in sim.ended[ticket].reason and ticket not in sim.started


def test_renewal_keeps_a_lease_until_the_read_times_out(sim):
    ticket = until_all_reads_are_open(sim)
    for _ in range(30):
        sim.tick(1)
        sim.turn(land=False)
    assert ticket not in sim.ended and pinned(sim.prefill) == [11, 3]
    sim.tick(1)
    sim.run()
    assert "timed out" in sim.ended[ticket].reason


def test_the_prefillers_refusal_reaches_the_client_at_once(sim):
    scheduler = sim.prefill.scheduler
    scheduler._intake._config = replace(scheduler.config, max_context=20)
    ticket = sim.submit(PROMPT)
    sim.run()
    assert sim.ended[ticket] == Failed(
        ticket, "invalid", "prefill failed: the request needs 43 tokens of context, over 20"
    )


def test_a_quarantine_that_stays_large_restarts_the_worker(sim):
    until_all_reads_are_open(sim)
    for read in sim.reads:
        sim.decode.scheduler.handle("", ReadEnded(read.id, "unknown state", stopped=False))
    sim.tick(100)
    with pytest.raises(QuarantineOverflow):
        sim.tick(100)


def crowd(*tails):
    sim = Simulation(KVLayout(4, 9, 1000, 1), ArenaSize.split(400, 99), ArenaSize.split(400, 99))
    prompts = [PROMPT + random_tokens(tail, 1 + seed, VOCAB) for seed, tail in enumerate(tails)]
    return sim, [sim.submit(prompt, Sampling(20)) for prompt in prompts]


def test_prompts_that_arrive_together_read_their_common_prefix_once():
    sim, tickets = crowd(*[6] * 8)
    sim.run()
    pages = [sim.started[ticket].transferred_bytes // 1000 for ticket in tickets]
    assert pages[0] == 12 and max(pages[1:]) == 2


def test_a_short_prompt_does_not_wait_for_a_long_one_to_bring_their_prefix():
    sim, (long, short) = crowd(300, 6)
    while short not in sim.started and long not in sim.started:
        sim.turn()
        for request in sim.prefill.scheduler.requests.values():
            request.due = request.ticket == long  # as patience would order them
    assert long not in sim.started


@pytest.mark.parametrize("turns", range(4, 14))
def test_prompts_that_wait_for_a_prefix_outlive_the_one_that_brings_it(turns):
    sim, (first, *others) = crowd(6, 6, 6)
    for _ in range(turns):
        sim.turn()
    sim.abort(first)
    sim.run()
    assert [sim.ended[ticket] for ticket in others] == ["length"] * 2 and pinned(sim.decode) == [0, 0]
