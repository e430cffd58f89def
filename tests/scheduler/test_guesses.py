"""Finding repeated text, and deciding when guesses from it pay."""

import random
from array import array
from collections import deque
from itertools import takewhile
from operator import add

import pytest

from transom.kv.cache import KVCache
from transom.kv.frames import ArenaSize
from transom.kv.keys import pack_tokens
from transom.kv.layout import KVLayout
from transom.scheduler.drafts import suffixes
from transom.scheduler.drafts.suffixes import LONGEST_MATCH, Answers, find_match
from transom.scheduler.roles.decode import DecodeScheduler
from transom.settings.limits import SchedulerConfig
from transom.wire.messages import Generate, Sampling, Ticket
from transom.wire.work import StepResult

VOCAB = 50_000


def test_a_match_is_the_longest_and_then_the_latest():
    rng, lengths = random.Random(0), set()
    for _ in range(500):
        tokens = rng.choices(range(rng.choice([1, 2, 5])), k=rng.randint(1, 60))
        source = rng.choice([tokens, rng.choices(range(3), k=rng.randint(0, 60))])

        def length(place, tokens=tokens, source=source):
            pairs = zip(reversed(source[:place]), reversed(tokens[-LONGEST_MATCH:]), strict=False)
            return len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])

        best = max(((length(place), place) for place in range(len(source))), default=(0, 0))
        match = find_match(array("I", tokens), array("I", source))
        assert (match.length, match.place) == best if best[0] >= 2 else match is None
        lengths.add(best[0])
    assert {0, 1, 2, LONGEST_MATCH} <= lengths


def test_a_loop_goes_on_and_an_earlier_answer_ends():
    tokens, answers = array("I", [9, 1, 2, 3, 1, 2]), Answers()
    assert find_match(tokens, tokens).continuation(7) == [3, 1, 2, 3, 1, 2, 3]
    for answer in ([1, 2, 4, 5], [6, 7, 8], [3, 1, 2]):
        answers.add(b"tenant", array("I", answer))
    assert find_match(tokens, answers.of(b"tenant")).continuation(7) == [4, 5]


def test_answers_are_bounded_for_each_tenant_and_in_all(monkeypatch):
    for name, bound in {"_TENANT_TOKENS": 100, "_ALL_TOKENS": 300, "_MOST_TENANTS": 8}.items():
        monkeypatch.setattr(suffixes, name, bound)
    answers, rng = Answers(), random.Random(0)
    for _ in range(1000):
        tenant, answer = rng.randbytes(1), array("I", range(rng.choice([3, 3, 3, 40, 400])))
        answers.add(tenant, answer)
        sizes = [len(text) for key in range(256) if (text := answers.of(bytes([key])))]
        assert answers.of(tenant)[-4:-1] == answer[-3:]
        assert max(sizes) <= 100 and sum(sizes) <= 300 and len(sizes) <= 8


def edited(text, rng, every):
    return [rng.randrange(VOCAB) if rng.random() < 1 / every else token for token in text]


class Device:
    """It writes a given answer for each request. A step waits for the weights, or else for its tokens."""

    def __init__(self, drafting, token_seconds, combine=max, rows_beside=0):
        self._combine, self._rows_beside = combine, rows_beside
        self.now, self._token_seconds, self._noise = 0.0, token_seconds, random.Random(0)
        config = SchedulerConfig("", VOCAB, 4096, 64, 512, drafting=drafting)
        cache = KVCache(KVLayout(64, None, 1, 1), ArenaSize.split(4096, 0))
        self.scheduler, self._names = DecodeScheduler(cache, config, lambda: self.now, None), 0

    def seconds_for(self, texts):
        began, scheduler, left, in_flight = self.now, self.scheduler, {}, deque()
        for prompt, answer in texts:
            self._names += 1
            ticket = Ticket(str(self._names), 0)
            scheduler.handle("", Generate(ticket, pack_tokens(prompt), Sampling(len(answer)), ticket.request))
            left[scheduler.requests[ticket]] = deque([*answer, *[0] * 16])
        while scheduler.requests or in_flight:
            while len(in_flight) < 2 and scheduler.plan():
                in_flight.append(scheduler._in_flight[-1][1])
            result, planned = [], in_flight.popleft()
            for request, row in planned:
                right = takewhile(
                    lambda pair: pair[0] == pair[1], zip(row.guesses, left[request], strict=False)
                )
                result.append([left[request].popleft() for _ in range(len([*right]) + bool(row.sampling))])
            tokens = sum(1 + row.drafts for _, row in planned)  # prompts are free, to show only decoding
            stall = 5 if self._noise.random() < 0.01 else 1
            self.now += (
                self._combine(0.01, tokens * self._token_seconds) * self._noise.uniform(0.9, 1.1) * stall
            )
            scheduler.commit(StepResult(result, rows_beside=self._rows_beside))
            scheduler.outbox.clear()
        return self.now - began


@pytest.mark.parametrize(
    ("streams", "edit_every", "token_seconds", "least_gain"),
    [
        (1, 1000, 1e-3, 5.5),
        (1, 30, 1e-3, 3),
        (1, 1, 1e-3, 0.97),
        (1, 5, 1e-2, 0.97),  # a machine on which even one token waits for arithmetic
        (32, 1000, 1e-5, 3.5),
        (32, 30, 1e-3, 0.97),
        (32, 4, 1e-3, 0.97),
    ],
)
def test_guesses_gain_where_they_are_cheap_and_lose_little_elsewhere(
    streams, edit_every, token_seconds, least_gain
):
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=2000 if streams == 1 else 500) for _ in range(streams)]
    texts = [(prompt, edited(prompt, rng, edit_every)) for prompt in prompts]
    plain, guessing = (Device(way, token_seconds).seconds_for(texts) for way in ("never", "auto"))
    assert plain / guessing > least_gain


def test_guesses_come_back_once_they_are_cheap_again():
    rng, device = random.Random(0), Device("auto", 1e-2)
    texts = [(text := rng.choices(range(VOCAB), k=1000), text)]
    slow = device.seconds_for(texts)
    device._token_seconds = 1e-4
    assert [device.seconds_for(texts) for _ in range(2)][-1] < slow / 5


def test_a_batch_that_copies_keeps_its_guesses_when_they_take_most_of_a_step():
    rng = random.Random(0)
    texts = [(text := rng.choices(range(VOCAB), k=600), text) for _ in range(16)]
    plain, guessing = (Device(way, 1e-3, add).seconds_for(texts) for way in ("never", "auto"))
    assert plain / guessing > 1.35


def test_a_cache_domain_does_not_hold_up_the_others_for_less_than_they_lose():
    rng = random.Random(0)
    texts = [(text := rng.choices(range(VOCAB), k=600), text) for _ in range(8)]

    def rate(way):
        device = Device(way, 1e-3, add, rows_beside=24)
        seconds = device.seconds_for(texts)
        return (8 * 600 + 24 * device.scheduler.load().steps) / seconds

    assert rate("auto") > 0.97 * rate("never") > rate("always")
