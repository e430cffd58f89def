"""Conversations lie whole with one holder, and outlive it."""

import multiprocessing
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from benchmarks.holders import Holders
from benchmarks.master import Master
from benchmarks.stack import wait_for
from tests.system.mooncake.rank import OBJECT_BYTES, serve
from transom.transport.store.loopback import confining_variables

LENT_OBJECTS = 256
LEASE_SECONDS = 1


def test_conversations_outlive_a_rolling_restart_and_most_outlive_a_kill(tmp_path):
    with Holders(tmp_path) as holders:
        histories = holders.converse(24)
        holders.restart_in_turn()
        print(after_restarts := holders.share_that_hits(histories))
        assert after_restarts > 0.9
        histories = holders.converse(96)
        holders.kill(0)
        print(after_a_kill := holders.share_that_hits(histories))
        assert 2 / 3 <= after_a_kill < 1
    assert "Traceback" not in holders.log.read_text()


@pytest.fixture
def cluster(monkeypatch):
    """Starts ranks, each in a process of its own, and returns functions that call them."""
    monkeypatch.setenv("LD_PRELOAD", confining_variables()["LD_PRELOAD"])
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        master = Master(f"--default_kv_lease_ttl={1000 * LEASE_SECONDS}")
        stack.enter_context(master.running())

        def start(worker, head=0, lent=LENT_OBJECTS * OBJECT_BYTES):
            ours, theirs = context.Pipe()
            (process := context.Process(target=serve, args=(theirs, master.port, worker, head, lent))).start()
            theirs.close()
            stack.callback(process.kill)
            return lambda *call: ours.send(call) or ours.recv()

        yield start


def test_what_several_ranks_and_workers_write_stays_with_one_worker_even_when_it_moves(cluster):
    workers = [[cluster(worker, head, 1024 * OBJECT_BYTES) for head in range(2)] for worker in range(3)]
    conversations = range(72)  # a third are spread by a hash, and all go one way once in 8 million runs
    wait_for(lambda: {rank("holders") for ranks in workers for rank in ranks} == {6})
    for conversation in conversations:
        for head in range(2):
            workers[0][head]("write", conversation, range(8), conversation)
            workers[1][head]("write", conversation, range(8, 12), 7)

    def homes():
        found = [
            set.union(*(rank("workers_with", c, range(12)) for rank in workers[2])) for c in conversations
        ]
        assert all(len(each) == 1 for each in found)
        assert all(rank("is_whole", c, range(12)) for rank in workers[2] for c in conversations)
        return Counter(each.pop() for each in found)

    assert list(homes().values()) == [24, 24, 24]
    for rank in workers[0]:
        rank("vacate")
    assert workers[2][0]("holders") == workers[2][1]("holders") == 4
    assert len(homes()) == 2 and min(homes().values()) > 24


def test_a_full_store_gives_up_its_oldest_conversations_for_those_of_a_holder_that_leaves(cluster):
    ranks = [cluster(worker) for worker in range(3)]
    wait_for(lambda: {rank("holders") for rank in ranks} == {3})
    for conversation in range(54):  # 85% of the room
        assert all(ranks[0]("write", conversation, range(12), conversation))
    ranks[0]("vacate")
    # The newest first, since reading one makes the unread older than it.
    whole = [ranks[1]("is_whole", conversation, range(12)) for conversation in reversed(range(54))]
    assert all(whole[:9]) and sum(whole) >= 0.7 * 2 * LENT_OBJECTS / 12


def test_a_lone_holder_keeps_the_start_of_a_prompt_that_is_too_large_and_leaves_at_once(cluster):
    rank, pages = cluster(0), range(2 * LENT_OBJECTS)
    for first in pages[::16]:
        taken = rank("write", 0, pages[first : first + 16], 0)
        if not all(taken):
            break
        rank("reorder", 0, pages[: first + 16])
    reach = [*rank("present", 0, pages), False].index(False)
    assert 0.5 * LENT_OBJECTS <= reach < LENT_OBJECTS  # the master evicts in bulk, whenever leases lapse
    rank("reorder", 0, pages[:reach])  # asking has renewed them in no order
    rank("vacate")
    assert rank("is_whole", 0, range(16))


def test_an_eviction_in_the_middle_of_a_reorder_takes_the_end_of_the_prompt(cluster):
    rank, pages = cluster(0), range(208)  # the master evicts nothing below 90% of the room
    for first in pages[::16]:
        assert all(rank("write", 0, pages[first : first + 16], 0))
    rank("reorder", 0, pages)
    time.sleep(LEASE_SECONDS)
    rank("reorder_while_overfilled", 0, pages, 6, range(48))
    present = rank("present", 0, pages)
    assert all(present[: len(pages) // 2]) and not all(present)


def test_a_conversation_that_could_move_only_in_part_loses_its_end_first(cluster):
    leaver, heir = (cluster(worker, lent=2000 * OBJECT_BYTES) for worker in range(2))
    wait_for(lambda: leaver("holders") == heir("holders") == 2)
    pages = range(1104)  # the first 1,024 move together, and are over half of what the heir lends
    for family in range(2):  # successive families go to successive workers
        leaver("write", 2 + family, range(1), family)
    family = int(leaver("workers_with", 2, range(1)) != leaver("worker"))
    for first in pages[::16]:
        assert all(leaver("write", 0, pages[first : first + 16], family))
    leaver("vacate")
    time.sleep(LEASE_SECONDS)
    wait_for(lambda: heir("holders") == 1)
    for first in range(0, 1008, 16):
        assert all(heir("write", 1, range(first, first + 16), 0))
    present = heir("present", 0, pages[:1000])
    assert all(present[:512]) and not all(present)
