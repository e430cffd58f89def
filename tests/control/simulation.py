"""The real schedulers and caches, on fake devices and a fake network, with a virtual clock.

A KV slot holds a digest of the tokens up to its position. Every read is checked against what it should be.
"""

import random
from collections import Counter, defaultdict, deque
from itertools import accumulate, count

from transom.kv.cache import KVCache
from transom.scheduler.core import SchedulerConfig
from transom.scheduler.decode import DecodeScheduler
from transom.scheduler.prefill import PrefillScheduler
from transom.scheduler.step import FED_BACK, ReadEnded
from transom.wire.messages import (
    Abort,
    Failed,
    Generate,
    LinkLost,
    Sampling,
    Started,
    Ticket,
    Tokens,
    pack_tokens,
)

VOCAB = 50


def extend(digest, token):
    return hash((digest, token))


def expected_output(prompt, sampling):
    digest, output = [*accumulate(prompt, extend, initial=0)][-1], []
    while len(output) < sampling.max_tokens and not set(output[-1:]) & set(sampling.stop_token_ids):
        output.append(digest % VOCAB)
        digest = extend(digest, output[-1])
    return output


class Worker:
    def __init__(self, scheduler):
        self.scheduler, self.cache = scheduler, scheduler.cache
        self.memory = {"full": defaultdict(dict), "window": defaultdict(dict)}
        self.tables = {"full": defaultdict(dict), "window": defaultdict(dict)}
        self.last_tokens = {}
        self.planned, self.executed = deque(), deque()

    def plan(self):
        if len(self.planned) + len(self.executed) < 2 and (step := self.scheduler.plan()):
            seated = {request.seat.slot: request for request in self.seated()}
            self.planned.append([(row, seated[row.slot]) for row in step.rows])

    def execute(self):
        if self.planned:
            self.executed.append([self._run(row, request) for row, request in self.planned.popleft()])

    def commit(self):
        if self.executed:
            self.scheduler.commit(self.executed.popleft())

    def seated(self):
        return [
            request
            for request in {*self.scheduler.requests.values(), *self.scheduler._leaving}
            if request.seat
        ]

    def _run(self, row, request):
        size, window = self.cache.layout.page_size, self.cache.layout.window
        tokens = [self.last_tokens[row.slot] if token == FED_BACK else token for token in row.tokens]
        digests = [*accumulate([*request.tokens[: row.start], *tokens], extend, initial=0)][1:]
        end = row.start + len(tokens)
        assert len(digests) == end
        pools = [("full", row.new_full_pages, row.first_full_write, 0)]
        if window:
            assert row.first_window_position <= max(0, row.start - window + 1)
            pools.append(("window", row.new_window_pages, 0, max(0, row.start - window + 1)))
        for pool, (first, pages), first_write, first_read in pools:
            table, memory = self.tables[pool][row.slot], self.memory[pool]
            table.update(enumerate(pages, first))
            for position in range(max(row.start, first_write), end):
                assert self.cache.pools[pool].pins[table[position // size]] == 1, (
                    "wrote a page that is not its own"
                )
                memory[table[position // size]][position % size] = digests[position]
            found = [
                memory[table[position // size]].get(position % size) for position in range(first_read, end)
            ]
            assert found == digests[first_read:], f"read the wrong {pool} KV"
        if row.sampling is None:
            return []
        self.last_tokens[row.slot] = digests[-1] % VOCAB
        return [digests[-1] % VOCAB]

    def evict(self, rng):
        if keys := list(self.cache.window.page_of):
            self.cache.retention.drop(rng.choice(keys))
        pool = rng.choice([self.cache.full, self.cache.window])
        if pool._evictable:
            pool.evict(rng.choice(list(pool._evictable)))

    def check(self):
        """Each page has exactly one state, and each pin has an owner."""
        layout, seats = self.cache.layout, [request.seat for request in self.seated()]
        for name, pool in self.cache.pools.items():
            pins = Counter(page for seat in seats for page in getattr(seat.pages, name))
            assert pool.pins == [pins[page] for page in range(pool.total)]
            cached = set(pool.page_of.values()) - set(pins)
            assert sorted([*pool.free, *pins, *cached, *pool.quarantined]) == list(range(pool.total))
            use = pool.use()
            assert (use.pinned, use.cached) == (len(pins), len(cached))
            for page in pool.free:
                self.memory[name].pop(page, None)
        assert (
            0
            <= self.cache.window_room
            == self.cache.window.total
            - len(self.cache.window.quarantined)
            - sum(seat.pages.window_share for seat in seats)
        )
        for seat in seats if layout.window else ():
            in_flight = seat.scheduled - seat.computed
            assert len(seat.pages.window) <= layout.pages_for(layout.window - 1 + in_flight) + 1


class Simulation:
    """One decoder and one prefiller. `links` holds the messages under way, by sender and recipient."""

    def __init__(self, layout, prefill_sizes, decode_sizes, *, seed=0, **settings):
        self.rng, self.now, self.layout = random.Random(seed), 0.0, layout
        defaults = {"max_context": min(prefill_sizes.full, decode_sizes.full) * layout.page_size}
        defaults |= {"max_running": 32, "chunk_size": 16}
        config = SchedulerConfig("test", VOCAB, **defaults | settings)
        self.reads = []
        self.prefill = Worker(PrefillScheduler(KVCache(layout, prefill_sizes), config, lambda: self.now))
        self.decode = Worker(
            DecodeScheduler(KVCache(layout, decode_sizes), config, lambda: self.now, self.reads.append)
        )
        self.workers = {"prefill": self.prefill, "decode": self.decode}
        self.links = {
            pair: deque() for pair in [("router", "decode"), ("decode", "prefill"), ("prefill", "decode")]
        }
        self.submitted, self.outputs, self.started, self.ended = {}, defaultdict(list), {}, {}
        self.prompts = {}
        self._names = count()

    def submit(self, prompt, sampling=None, *, salt="", prefiller="prefill"):
        command = Generate(
            Ticket(str(next(self._names)), 0),
            pack_tokens(prompt),
            sampling or Sampling(4),
            salt,
            prefiller=prefiller,
        )
        self.submitted[command.ticket], self.prompts[command.ticket] = command, list(prompt)
        self.links["router", "decode"].append(command)
        return command.ticket

    def abort(self, ticket):
        self.ended.setdefault(ticket, "aborted")
        self.links["router", "decode"].append(Abort(ticket))

    def deliver(self, sender, recipient):
        if link := self.links[sender, recipient]:
            self.workers[recipient].scheduler.handle(sender, link.popleft())

    def break_link(self):
        for sender, recipient in [("decode", "prefill"), ("prefill", "decode")]:
            self.links[sender, recipient].clear()
            self.links[sender, recipient].append(LinkLost("cut"))

    def land(self, read, error=None):
        """Bytes are copied now, from whatever the source holds by now. A failed read leaves rubbish."""
        self.reads.remove(read)
        for remote, local in zip(read.remote_pages, read.local_pages, strict=True):
            pool = self.decode.cache.pools[read.pool]
            assert pool.pins[local] or local in pool.quarantined, "a read landed on a released page"
            self.decode.memory[read.pool][local] = (
                {} if error else dict(self.prefill.memory[read.pool][remote])
            )
        self.decode.scheduler.handle("", ReadEnded(read.id, error))

    def tick(self, seconds):
        self.now += seconds
        for worker in self.workers.values():
            worker.scheduler.tick()

    def settle(self):
        """Route what the schedulers said, and check every invariant."""
        for name, worker in self.workers.items():
            for recipient, message in worker.scheduler.outbox:
                if recipient == "router":
                    self._hear(message)
                else:
                    self.links[name, recipient].append(message)
            worker.scheduler.outbox.clear()
            worker.check()

    def turn(self, *, land=True):
        for pair in self.links:
            while self.links[pair]:
                self.deliver(*pair)
        for worker in self.workers.values():
            worker.commit()
            worker.plan()
            worker.execute()
        for read in list(self.reads) if land else ():
            self.land(read)
        self.settle()

    def run(self):
        """With no further faults, everything must finish and nothing may stay pinned."""
        for _ in range(20_000):
            self.turn()
            if not any(self.links.values()) and not any(
                w.scheduler.requests or w.seated() for w in self.workers.values()
            ):
                assert self.ended.keys() == self.submitted.keys()
                return
        raise AssertionError("no progress")

    def complete(self, prompt, sampling=None, **options):
        ticket = self.submit(prompt, sampling, **options)
        self.run()
        assert self.ended[ticket] in ("stop", "length")
        return self.started[ticket]

    def _hear(self, message):
        command, prompt = self.submitted[message.ticket], self.prompts[message.ticket]
        match message:
            case Started():
                assert message.ticket not in self.started
                self.started[message.ticket] = message
                assert message.hit.device_tokens + message.hit.window_lost_tokens < len(prompt)
            case Tokens():
                output, expected = (
                    self.outputs[message.ticket],
                    expected_output(prompt, command.sampling),
                )
                output += message.ids
                assert output == (expected if message.finish else expected[:-1][: len(output)])
                if message.finish:
                    self.ended.setdefault(message.ticket, message.finish)
            case Failed():
                self.ended.setdefault(message.ticket, message)
