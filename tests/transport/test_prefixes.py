"""The real schedulers in front of a small store: a real directory under two ranks, or the planner's."""

import os
import queue
import random
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.scheduler.simulation import VOCAB, Simulation
from tests.seeded.oracle import random_tokens
from transom.kv.frames import ArenaSize
from transom.kv.layout import POOLS, KVLayout
from transom.models.parallel import Heads
from transom.scheduler.tiers import publisher
from transom.transport.store.backend import Standing
from transom.transport.store.client import StoreClient
from transom.transport.store.directory import DirectoryStore
from transom.wire.messages import Sampling
from transom.wire.outcome import Join
from transom.wire.work import StoreCall, StoreEnded
from transom_cli.plan.store import SimulatedStore

LAYOUT = KVLayout(4, 9, 1000, 1000, window_layers=3)  # a window is 2 pages, and a replay 6
ROOM = 60  # pages


class Directory:
    def __init__(self, folder):
        self._folder, self._clients = folder, []
        pools = {"device": dict.fromkeys(POOLS, torch.zeros(400, 1, 4, dtype=torch.int16))}
        for head in (range(1), range(1, 2)):
            store = DirectoryStore(folder, 2 * ROOM * 4096)
            self._clients.append(StoreClient(store, pools, dict.fromkeys(POOLS, Heads(head, head)), 60))

    def answer(self, call):
        join, ended = Join(2), queue.Queue()
        for rank, client in enumerate(self._clients):
            client.submit(call, ended.put)
            whole = join.add(rank, ended.get(timeout=60))
        assert not whole.error
        return whole.of(call)

    def contents(self):
        names = [name for _, _, names in os.walk(self._folder) for name in names if name.endswith(".v2")]
        first, second = ({tuple(n.split(".")[:2]) for n in names if f".{head}." in n} for head in range(2))
        return {(pool, bytes.fromhex(key)) for key, pool in first & second}


class Planned(SimulatedStore):
    def __init__(self, folder):
        super().__init__(ROOM * 1000, LAYOUT)

    def answer(self, call):
        return StoreEnded(call, self.run(call), refused=self.refused(call))

    def contents(self):
        return set(self._stamps)


class Site:
    """Servers come and go, and share a store and a clock. The simulation's own store mirrors the pages."""

    def __init__(self, store):
        self.store, self.pages, self.now = store, {}, 1e9

    def server(self):
        sim = Simulation(LAYOUT, *[ArenaSize.split(300, 40)] * 2, store="shared")
        for worker in sim.workers.values():
            worker.store, worker.finish = self.pages, partial(self._finish, worker)
        return sim

    def ask(self, sim, prompt, tokens=4, after=2.0):
        self.now += after
        sim.tick(self.now - sim.now)
        ticket = sim.submit(prompt, Sampling(tokens))
        sim.run()
        return sim.started[ticket].hit, prompt + sim.outputs[ticket]

    def _finish(self, worker, call):
        if not isinstance(call, StoreCall):
            type(worker).finish(worker, call)
            return
        worker.transfers.remove(call)
        ended, memory = self.store.answer(call), worker.memory[call.tier, call.pool]
        for key, page, there in zip(call.keys, call.pages, ended.found, strict=False):
            if call.op == "put":
                self.pages[call.pool, key] = dict(memory[page])
            else:
                memory[page] = dict(self.pages[call.pool, key]) if there else {}
        worker.scheduler.handle("", ended)


@pytest.fixture(params=[Directory, Planned])
def site(request, tmp_path, monkeypatch):
    monkeypatch.setattr(publisher, "_MOST_TOUCHES", 16)
    return Site(request.param(tmp_path))


def text(length, seed=0):
    return random_tokens(length, seed, VOCAB)


def reused_pages(hit):
    return (hit.store_tokens + hit.rebuilt_tokens) // LAYOUT.page_size


def test_a_prompt_larger_than_the_store_hits_as_far_as_it_reaches(site):
    site.ask(site.server(), text(200, "earlier"))
    prompt = text(4 * 3 * ROOM)
    site.ask(first := site.server(), prompt)
    believed = first.prefill.scheduler.tiers.stored["full"].keys
    assert 0.8 * ROOM <= len(believed) <= ROOM
    for _ in range(2):
        reach = sum(pool == "full" for pool, _ in site.store.contents())
        assert reach >= 0.8 * ROOM
        assert reused_pages(site.ask(site.server(), prompt)[0]) >= reach - LAYOUT.replay_pages


def test_a_conversation_that_goes_on_outlives_later_ones_that_do_not(site):
    sim = site.server()
    _, history = site.ask(sim, text(60))
    for turn in range(5):
        site.ask(sim, text(60, f"once {turn}"))
        _, history = site.ask(sim, history + text(4, turn))
    assert reused_pages(site.ask(site.server(), history)[0]) >= len(history) // 4 - 1


@pytest.mark.parametrize("seed", range(2))
def test_no_page_outlives_one_that_it_needs(site, seed):
    rng, servers, system = random.Random(seed), [site.server(), site.server()], text(24, "system")
    histories, parents, evicted = [system], {}, set()
    for step in range(20):
        if rng.random() < 0.2:
            servers[rng.randrange(2)] = site.server()
        sim, before = rng.choice(servers), site.store.contents()
        earlier = rng.choice([[], system, *histories[-4:]])[: rng.choice([40, 300])]
        prompt = earlier + text(rng.choice([3, 30, 120]), f"{seed} {step}")
        with pytest.MonkeyPatch.context() as patch:
            tiers, chains = sim.decode.scheduler.tiers, []
            patch.setattr(tiers, "close", partial(note_and_close, chains, tiers.close))
            histories.append(site.ask(sim, prompt, rng.choice([2, 30]), rng.choice([0, 0.3, 5, 40]))[1])
        parents |= {key: parent for keys in chains for parent, key in pairwise(keys)}
        contents = site.store.contents()
        evicted |= before - contents
        for pool, key in contents:
            needed = key if pool == "window" else parents.get(key, key)
            assert ("full", needed) in contents, (step, pool)
    assert len(evicted) > ROOM


def test_a_prefix_whose_reorder_fails_is_reordered_once_the_store_is_well(site, monkeypatch):
    answer, reorders = site.store.answer, []

    def fail_the_first(call):
        if call.op == "reorder":
            reorders.append(call.keys)
            if len(reorders) == 1:
                return StoreEnded(call, error="the master does not answer")
        return answer(call)

    monkeypatch.setattr(site.store, "answer", fail_the_first)
    site.ask(sim := site.server(), text(40), tokens=9)
    for _ in range(5):
        sim.tick(1)
        sim.run()
    assert reorders.count(reorders[0]) == 2


@pytest.mark.parametrize("question", [20, 3])  # the short one leaves the prefiller no page of its own
@pytest.mark.parametrize("first_writer", ["prefill", "decode"])
def test_a_prefiller_and_its_decoder_choose_one_home_for_a_conversation(site, first_writer, question):
    sim, system, homes = site.server(), text(24, "system"), defaultdict(set)
    for turn in range(3):  # from now on, the system prompt is known to be shared
        site.ask(sim, system + text(question, f"earlier {turn}"), 12)

    earlier = {key for _, key in site.store.contents()}

    def finish(worker, call):
        if isinstance(call, StoreCall) and call.op == "put" and not earlier.issuperset(call.keys):
            for span in call.spans:
                if ("full", span.anchor) in site.store.contents():
                    assert span.anchor in written[conversation]
                else:
                    homes[conversation].add(span.family)
            written[conversation].update(set(call.keys) - earlier)
        site._finish(worker, call)

    written, late = defaultdict(set), sim.decode if first_writer == "prefill" else sim.prefill
    for worker in sim.workers.values():
        worker.finish = partial(finish, worker)
    for conversation in range(4):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(late.scheduler.tiers.publisher, "take_calls", list)
            site.ask(sim, system + text(question, conversation), 12)
        sim.tick(0.1)
        sim.run()
    assert [len(families) for families in homes.values()] == [1] * 4
    assert len({family % 4 for [family] in homes.values()}) == 4


def note_and_close(chains, close, table):
    chains.append(table.keys)
    close(table)


def test_objects_dated_after_a_clock_that_was_set_back_keep_nothing_out(tmp_path):
    store, now, page = DirectoryStore(tmp_path, 2 * 4096), round(time.time() * 1e6), [np.zeros(9, np.uint8)]
    assert store.put(["aa", "bb"], [page] * 2, [Standing(now + 10**10), Standing(now)]) == [True, True]
    assert store.put(["cc"], [page], [Standing(now - 1)]) == [True]
    assert store.put(["dd"], [page], [Standing(now - 2)]) == [False]
    assert store.touch(["aa", "bb", "cc", "dd"]) == [False, True, True, False]
