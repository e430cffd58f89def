"""A follow-up whose conversation's last answer is only on a decoder."""

import random
from collections import Counter

import pytest

from tests.router.fleet.simulation import Cost, World
from tests.scheduler.simulation import VOCAB, Simulation
from tests.seeded.oracle import random_tokens
from transom.kv.arena import Arena
from transom.kv.frames import NO_ARENA, ArenaSize
from transom.kv.keys import pack_tokens
from transom.kv.layout import KVLayout
from transom.scheduler.quarantine import QuarantineOverflow
from transom.wire.messages import Abort, Borrow, Generate, Hit, Holder, Return, Sampling, Ticket

LAYOUT = KVLayout(4, 9, 1000, 1)
ARENA = ArenaSize(40, 3, 1, 37, 40)


def converse(sim, question=(1, 2, 3, 4, 5), answer=40):
    """Return the next turn's prompt."""
    ticket = sim.submit(question, Sampling(answer))
    sim.run()
    return list(question) + sim.outputs[ticket] + random_tokens(10, 1, VOCAB)


def follow_up(sim, prompt):
    return sim.submit(prompt, holder=sim.holder_of(prompt))


def until(sim, condition):
    for _ in range(1000):
        if condition():
            return
        sim.turn(land=False)
    raise AssertionError("no progress")


def until_reads_are_open(sim, prompt):
    ticket = follow_up(sim, prompt)
    until(sim, lambda: sim.prefill.loan_reads)
    return ticket


def is_busy(*workers):
    return any(pool.busy for w in workers for cache in w.caches.values() for pool in cache.pools.values())


def empty(cache):
    while cache.full.ranking.worths:
        cache.full.evict(list(cache.full.ranking.worths))
    while cache.window.ranking.worths:
        cache.window.evict(list(cache.window.ranking.worths))


@pytest.fixture
def sim():
    return Simulation(LAYOUT, ARENA, ARENA)


def test_the_prefiller_reads_only_the_pages_that_it_lacks_and_one_window(sim):
    ticket = until_reads_are_open(sim, converse(sim))
    assert [(read.pool, len(read.local_pages)) for read in sim.prefill.loan_reads] == [
        ("full", 10),
        ("window", 2),
    ]
    sim.run()
    assert sim.started[ticket].hit == Hit(4, 0, borrowed_tokens=40) and not is_busy(sim.prefill, sim.decode)


def test_an_answer_in_host_memory_is_lent_too():
    sim = Simulation(LAYOUT, ARENA, ARENA, host_sizes=ArenaSize.split(400, 200))
    prompt = converse(sim)
    empty(sim.decode.cache)
    ticket = follow_up(sim, prompt)
    until(sim, lambda: any(copy.upward for copy in sim.decode.transfers))
    assert not sim.prefill.loan_reads
    sim.run()
    assert sim.started[ticket].hit.borrowed_tokens == 40 and not is_busy(sim.prefill, sim.decode)


@pytest.mark.parametrize("parting", range(13, 45, 5))
def test_a_turn_that_parts_from_the_answer_resumes_there_in_a_cache_full_of_older_prompts(parting):
    large = ArenaSize(400, 3, 1, 397, 400)
    sim = Simulation(LAYOUT, large, large)
    while sim.decode.cache.arena.free_frames:
        sim.complete(random_tokens(400, len(sim.submitted), VOCAB), Sampling(1), prefiller=None)
    prompt = converse(sim)
    prompt[parting] = (prompt[parting] + 1) % VOCAB
    hit = sim.complete(prompt, holder=sim.holder_of(prompt)).hit
    assert hit.device_tokens + hit.borrowed_tokens == parting // 4 * 4


@pytest.mark.parametrize("turns", range(8))
@pytest.mark.parametrize("fault", ["abort", "broken link", "recall", "pause"])
def test_nothing_stays_pinned_after_a_fault_at_any_stage(sim, fault, turns):
    ticket = follow_up(sim, prompt := converse(sim))
    for _ in range(turns):
        sim.turn()
    faults = {"abort": lambda: sim.abort(ticket), "broken link": sim.break_link, "pause": lambda: sim.tick(6)}
    faults.get(fault, sim.decode.scheduler.lender.recall)()
    sim.run()
    assert not is_busy(sim.prefill, sim.decode)
    assert not sim.decode.scheduler.lender._loans
    assert sim.ended[ticket] == "length" or fault in ("abort", "broken link")
    sim.complete(prompt)


def test_bytes_read_after_the_loan_ended_are_never_used(sim):
    prompt = converse(sim)
    ticket = until_reads_are_open(sim, prompt)
    [asked] = [loan.asked for loan in sim.decode.scheduler.lender.pinning]
    sim.decode.scheduler.lender.recall()
    sim.decode.scheduler.outbox.clear()  # even if the notice never arrives
    sim.links["prefill", "decode"].append(asked)
    sim.run()
    assert sim.started[ticket].hit == Hit(4, 0) and sim.ended[ticket] == "length"


def test_a_read_that_hangs_costs_one_request_a_bounded_wait_and_its_pages_until_it_stops(sim):
    prompt = converse(sim)
    ticket = until_reads_are_open(sim, prompt)
    late, sim.prefill.loan_reads = sim.prefill.loan_reads, []
    sim.tick(6)
    sim.run()
    assert sim.started[ticket].hit == Hit(4, 0) and not is_busy(sim.decode)
    assert [len(pool.quarantined) for pool in sim.prefill.cache.pools.values()] == [10, 2]
    longer = converse(sim, prompt)
    assert not sim.complete(longer, holder=sim.holder_of(longer)).hit.borrowed_tokens
    sim.prefill.loan_reads = late
    sim.tick(31)
    longer = converse(sim, longer)
    assert sim.complete(longer, holder=sim.holder_of(longer)).hit.borrowed_tokens and not is_busy(sim.prefill)


def test_reads_that_never_stop_restart_the_prefiller(sim):
    until_reads_are_open(sim, converse(sim, answer=140))
    sim.tick(6)
    sim.tick(100)
    with pytest.raises(QuarantineOverflow):
        sim.tick(100)


def test_a_lender_lets_go_when_its_borrower_falls_silent(sim):
    until_reads_are_open(sim, converse(sim))
    sim.now += 31
    sim.decode.scheduler.tick()
    assert not is_busy(sim.decode)


def test_a_running_request_takes_lent_pages_and_is_not_preempted(sim):
    prompt = converse(sim, answer=200)
    running = sim.submit([1, 2], Sampling(400), prefiller=None)
    ticket = until_reads_are_open(sim, prompt)
    until(sim, lambda: running in sim.ended)
    sim.run()
    assert sim.decode.scheduler.load().preemptions == 0 and not sim.started[ticket].hit.borrowed_tokens


def test_nothing_is_pinned_on_the_decoder_while_the_prefiller_has_no_room(sim):
    prompt = converse(sim)
    taken = sim.prefill.cache.reserve("full", sim.prefill.cache.arena.room("full") - 3)
    ticket = follow_up(sim, prompt)
    for _ in range(10):
        sim.turn()
    assert ticket not in sim.started and not is_busy(sim.decode)
    for page in taken:
        sim.prefill.cache.full.lift_quarantine(page)
    sim.run()
    assert sim.started[ticket].hit.borrowed_tokens >= 40


def test_prompts_that_wait_for_their_own_chunks_recall_no_loan(monkeypatch):
    sim = Simulation(LAYOUT, ARENA, ArenaSize(60, 3, 1, 57, 60), chunk_size=64)
    ticket = until_reads_are_open(sim, converse(sim))
    monkeypatch.setattr(Arena, "spare_windows", lambda *_: 0)  # as in a cache full of live conversations
    for seed in range(3):
        sim.submit(random_tokens(30, seed, VOCAB), prefiller=None)
    for _ in range(10):
        sim.turn(land=False)
        sim.decode.plan()  # with the step before it still in flight
        sim.decode.execute()
    sim.run()
    assert sim.started[ticket].hit.borrowed_tokens == 40


def test_a_decoder_that_borrows_from_a_silent_holder_neither_stalls_nor_preempts_its_streams():
    sim = Simulation(KVLayout(4, None, 1000, 0), ArenaSize.split(40, 0), ArenaSize.split(40, 0))
    running = sim.submit([1, 2], Sampling(100), prefiller=None)
    until(sim, lambda: sim.outputs[running])
    scheduler, pages = sim.decode.scheduler, sim.decode.cache.arena.room("full") - 3
    prompt = random_tokens(4 * pages + 1, 1, VOCAB)
    command = Generate(
        Ticket("late", 0), pack_tokens(prompt), Sampling(1), "", holder=Holder("other", 0, pages, pages)
    )
    scheduler.handle("client", command)
    loans = []
    for _ in range(60):
        sim.decode.commit()
        sim.decode.plan()
        sim.decode.execute()
        loans.append(len(scheduler.borrower.loans))
    assert any(loans) and not loans[-1]
    assert len(scheduler.requests[running].tokens) >= 60 and scheduler.load().preemptions == 0
    scheduler.handle("client", Abort(command.ticket))
    scheduler.outbox[:] = [sent for sent in scheduler.outbox if sent[0] == "router"]
    sim.run()
    assert sim.ended[running] == "length"


def disturb_follow_ups(seed):
    """Each follow-up borrows, and meets the seed's faults at any stage, while others take the room."""
    rng, seen = random.Random(seed), Counter()
    layout = KVLayout(4, rng.choice([5, 9]), 1000, 1, rng.choice([0, 2]), rng.choice([0, 3]))
    per_frame = rng.choice([(1, 1), (3, 1), (1, 3), (3, 2)])
    frames = 24 // per_frame[0] + 3 + rng.choice([0, 6])
    size = ArenaSize(frames, *per_frame, frames - 3, frames)
    sim = Simulation(layout, size, size, host_sizes=rng.choice([NO_ARENA, ArenaSize.split(60, 30)]))
    prefill, decode, lender = sim.prefill, sim.decode, sim.decode.scheduler.lender

    def land(error=None):
        if reads := sim.reads + prefill.loan_reads:
            read = rng.choice(reads)
            seen["late landing"] += read in prefill.loan_reads and not prefill.scheduler.borrower.loans
            seen["landing after recall"] += read in prefill.loan_reads and not lender.pinning
            sim.land(read, error)

    def copy(worker):
        if worker.transfers:
            transfer = rng.choice(worker.transfers)
            seen["load"] += any(transfer in loan.loads for loan in lender.pinning)
            worker.finish(transfer)

    def repeat():
        if (link := sim.links["prefill", "decode"]) and isinstance(link[0], Borrow | Return):
            link.appendleft(link[0])

    def step(worker):
        worker.commit()
        worker.plan()
        worker.execute()

    actions = [
        (12, lambda: sim.deliver("prefill", "decode")),
        (12, lambda: sim.deliver("decode", "prefill")),
        (12, lambda: sim.deliver("router", "decode")),
        (8, lambda: step(rng.choice([prefill, decode]))),
        (4, lambda: copy(rng.choice([prefill, decode]))),
        (4, land),
        (1, lambda: sim.submit(random_tokens(rng.randint(1, 60), rng.random(), VOCAB), prefiller=None)),
        (1, repeat),
        (0.4, lambda: sim.abort(ticket)),
        (0.4, lender.recall),
        (0.3, sim.break_link),
        (0.2, lambda: land("cut")),
        (0.2, lambda: sim.tick(6)),
    ]
    for _ in range(3):
        prompt = converse(sim, random_tokens(rng.randint(1, 12), rng.random(), VOCAB), 24)
        if decode.caches["host"].full.total and rng.random() < 0.5:
            empty(decode.cache)
        ticket = sim.submit(prompt, holder=sim.holder_of(prompt, rebuilds=rng.random() < 0.3))
        for _, action in rng.choices(actions, [weight for weight, _ in actions], k=70):
            action()
            sim.settle()
        sim.run()
        assert not is_busy(prefill, decode)
        sim.tick(31)
        seen["borrowed"] += ticket in sim.started and sim.started[ticket].hit.borrowed_tokens
        sim.complete(prompt)  # from whatever the loan left in the prefiller's cache
    return seen


def test_random_faults_leave_only_right_kv_and_nothing_pinned():
    seen = sum(map(disturb_follow_ups, range(30)), Counter())
    assert seen.keys() == {"borrowed", "late landing", "landing after recall", "load"}


def answered(world, question=20):
    """The fleet's workers answer with zeros. Return the conversation so far, and its decoder."""
    prompt = random_tokens(question, seed=world.clock.now)
    report = world.complete(prompt, max_tokens=470)
    return prompt + [0] * 470, next(d for d in world.decoders if d.info.id == report.decode_worker)


@pytest.mark.parametrize("limit", [0, 256])
@pytest.mark.parametrize("new", [10, 600, 60_000])
@pytest.mark.parametrize("token_seconds", [1e-5, 1e-2])
def test_a_follow_up_hits_on_a_fresh_fleet_however_fast_it_turns_out(limit, new, token_seconds):
    world = World(0, 0, local_prefill_tokens=limit, chunk_size=8192)
    cost = Cost(token_seconds if new < 1000 else token_seconds / 100)
    world.decoders = [world.start("decode", cost) for _ in range(2)]
    world.start("prefill", cost)
    world.wait(0.1)
    report = world.complete(answered(world)[0] + random_tokens(new, 1))
    assert report.predicted_tokens == report.cached_tokens == 448
    is_local = new <= limit
    assert (report.prefill_worker is None, report.borrowed_tokens) == (is_local, 0 if is_local else 448)
    world.assert_idle()


@pytest.mark.parametrize(("limit", "streams", "is_local"), [(256, 0, True), (256, 30, False), (0, 0, False)])
def test_the_holder_computes_it_when_the_prefiller_is_slower_than_the_stall(limit, streams, is_local):
    world = World(1, 1, local_prefill_tokens=limit, queue_patience=0, max_running=64)
    conversation, _ = answered(world)
    for number in range(streams):
        world.send(random_tokens(10, number), 2000)
    world.wait(0.5)
    world.send(random_tokens(8000, "ahead"))
    report = world.complete(conversation + random_tokens(600, 1))
    assert (report.prefill_worker is None, report.cached_tokens) == (is_local, 448)


@pytest.mark.parametrize("prefillers", [0, 1])
@pytest.mark.parametrize("state", ["full", "draining"])
def test_a_holder_that_cannot_take_the_request_lends_to_whichever_worker_computes_it(state, prefillers):
    world = World(prefillers, 1, local_prefill_tokens=256, max_running=1)
    conversation, holder = answered(world)
    world.send([1, 2], 5000) if state == "full" else world.drain(holder)
    other = world.start("decode")
    world.wait(0.1)
    report = world.complete(conversation + random_tokens(10, 1))
    assert (report.decode_worker, report.predicted_tokens, report.borrowed_tokens) == (
        other.info.id,
        448,
        448,
    )


def test_a_holder_that_dies_only_shortens_the_hit():
    world = World(1, 2)
    conversation, holder = answered(world, question=200)
    world.drain(holder)
    call = world.send(conversation + random_tokens(600, 1))
    world.kill(holder)
    world.finish(call)
    assert (call.error, call.report.migrations, call.report.cached_tokens) == (None, 0, 192)
    world.assert_idle()


def test_choices_of_one_follow_up_borrow_once():
    world = World(1, 1)
    prompt = answered(world)[0] + random_tokens(600, 1)
    before = world.computed(world.prefillers)[0]
    calls = world.finish(*(world.send(prompt) for _ in range(4)))
    assert [call.report.borrowed_tokens for call in calls] == [448, 0, 0, 0]
    assert world.computed(world.prefillers)[0] - before < 700


def test_an_answer_in_host_memory_is_predicted_though_its_decoder_has_lost_the_question():
    world = World(1, 1, host_sizes=ArenaSize.split(1024, 64))
    conversation, holder = answered(world, question=2000)
    empty(holder.scheduler.cache)
    world.complete([1, 2])  # makes it report
    report = world.complete(conversation + random_tokens(600, 1))
    assert (report.predicted_tokens, report.cached_tokens, report.borrowed_tokens) == (2432, 2432, 448)
    world.assert_idle()
