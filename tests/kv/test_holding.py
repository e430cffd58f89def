"""What one arena keeps as traffic shifts, and when there are more conversations than room."""

import random
from itertools import count

import pytest

from transom.kv.cache import KVCache
from transom.kv.frames import size_arena
from transom.kv.keys import pack_tokens
from transom.kv.layout import KVLayout
from transom.scheduler.roles.prefill import PrefillScheduler
from transom.settings.limits import SchedulerConfig
from transom.wire.messages import Leased, Prefill, Release, Ticket
from transom.wire.work import StepResult

PAGE = 4
LAYOUT = KVLayout(PAGE, window=9, full_page_bytes=1, window_page_bytes=6)  # six full pages to a frame


class Prefiller:
    def __init__(self, frames, window_memory=None, chunk_size=32):
        self.cache = KVCache(LAYOUT, size_arena(LAYOUT, 6 * frames, window_memory))
        config = SchedulerConfig("", 1 << 30, self.cache.full.total * PAGE, 32, chunk_size)
        self.scheduler, self._names = PrefillScheduler(self.cache, config, lambda: 0.0), count()

    def submit(self, prompt):
        ticket = Ticket(str(next(self._names)), 0)
        self.scheduler.handle("decoder", Prefill(ticket, pack_tokens(prompt), "", 0, ()))
        return ticket

    def compute(self):
        while step := self.scheduler.plan():
            self.scheduler.commit(StepResult([()] * len(step.rows)))
        return {m.ticket: m.hit for _, m in self.scheduler.take_outbox() if isinstance(m, Leased)}

    def hit(self, prompt):
        ticket = self.submit(prompt)
        hit = self.compute()[ticket]
        self.scheduler.handle("decoder", Release(ticket))
        return hit.device_tokens

    def hit_rate(self, prompts):
        return sum(map(self.hit, prompts)) / sum(map(len, prompts))


_TOKENS = count()


def texts(number, length):
    return [[next(_TOKENS) for _ in range(length)] for _ in range(number)]


def test_memory_follows_the_traffic_from_short_prompts_to_long_ones_and_back():
    worker = Prefiller(frames=320)
    for number, length in [(60, 33), (6, 961), (60, 33)]:  # each set takes over three quarters of the arena
        prompts = texts(number, length)
        assert [worker.hit_rate(prompts) for _ in range(3)][-1] > 0.95


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("room", [0.2, 0.45, 0.9])
def test_conversations_that_take_turns_hit_in_proportion_to_the_room(room, shuffled):
    rng, conversations = random.Random(0), texts(60, 481)
    worker = Prefiller(frames=int(room * 60 * 23))  # twenty frames of full pages, and three of windows
    rates = []
    for _ in range(6):
        if shuffled:
            rng.shuffle(conversations)
        rates.append(worker.hit_rate(conversations))
        conversations = [conversation + texts(1, PAGE)[0] for conversation in conversations]
    assert sum(rates[2:]) / 4 >= 0.7 * room
    load = worker.scheduler.load()
    assert load.returning_missed_tokens / load.returning_tokens == pytest.approx(1 - sum(rates) / 5, abs=0.05)


def test_the_held_conversations_stay_the_same_and_go_once_they_have_ended():
    worker, conversations = Prefiller(frames=300), texts(30, 481)
    held = [{i for i, prompt in enumerate(conversations) if worker.hit(prompt) == 480} for _ in range(6)]
    assert len(held[3]) >= 9 and held[3] == held[4] == held[5]
    newcomers = texts(9, 481)
    assert [worker.hit_rate(newcomers) for _ in range(4)][-1] > 0.95
    assert min(worker.hit_rate(newcomers) for _ in range(10)) > 0.95 and not worker.cache.is_overloaded


def test_a_shared_prefix_outlives_the_conversation_that_brought_it():
    worker, [system] = Prefiller(frames=200), texts(1, 160)
    conversations = [system + own for own in texts(30, 321)]
    hits = [[worker.hit(prompt) for prompt in conversations] for _ in range(5)]
    assert worker.cache.is_overloaded and min(min(turn) for turn in hits[1:]) >= len(system)


def test_prompts_that_are_mostly_window_give_way_to_those_that_save_more_for_their_bytes():
    worker, long, short = Prefiller(frames=200), texts(6, 481), texts(120, 9)
    for _ in range(5):
        worker.hit_rate(short)
        rate = worker.hit_rate(long)
    assert rate > 0.95


def test_large_prompts_are_seated_one_at_a_time_under_overload_and_small_ones_at_once():
    worker, conversations = Prefiller(frames=300), texts(30, 481)
    for _ in range(3):
        worker.hit_rate(conversations)
    first, second, small = map(worker.submit, texts(2, 481) + texts(1, 9))
    assert worker.compute().keys() == {first, small}
    worker.scheduler.handle("decoder", Release(first))
    assert worker.compute().keys() == {second}


def test_a_hit_that_lies_in_every_frame_still_leaves_its_request_a_window():
    worker = Prefiller(frames=12)
    prompt = []
    while len(prompt) + 2 * PAGE < worker.cache.full.total * PAGE:
        prompt = prompt + texts(1, PAGE)[0]
        worker.hit([*prompt, 0])
        worker.hit(texts(1, PAGE + 1)[0])  # its page lies between two of the conversation's
    assert worker.hit([*prompt, 0]) == len(prompt)


@pytest.mark.parametrize("window_frames", [4, 12, 20])
def test_with_a_fixed_split_a_chunk_evicts_no_full_page_for_its_window_pages(window_frames):
    worker, prompts = Prefiller(frames=200, window_memory=6 * window_frames), texts(5, 122)
    worker.hit_rate(prompts)
    assert len(worker.cache.full.page_of) == 5 * 30


def test_chunks_whose_windows_would_fill_the_arena_leave_system_prompts_in_it():
    worker, systems = Prefiller(frames=200, chunk_size=512), texts(3, 32)
    hits = [worker.hit(system + texts(1, 445)[0]) for _ in range(4) for system in systems]
    assert hits[6:] == [32] * 6
