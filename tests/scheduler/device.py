"""A real scheduler on a fake device, which checks every KV read.

A slot holds a digest of the tokens up to its position, and how many window layers are exact there. A layer is
exact where all that it sees of the layer below is, which is all that a rebuild may count on. If the
model sees images whole, each slot of an image also holds the digest at that image's end.
"""

from collections import Counter, defaultdict, deque
from itertools import accumulate, product

from tests.scheduler.frames import Frames, Pages, check_arena
from transom.kv.layout import POOLS
from transom.wire.media import PAGE_ROWS
from transom.wire.work import FED_BACK, MOST_GUESSES, Copy, CopyEnded, Read, StepResult, StoreEnded

VOCAB = 50


def extend(digest, token):
    return hash((digest, token))


def as_seen(tokens, media):
    """Each pad token is replaced by a value that names its item and its row."""
    tokens = list(tokens)
    for item in media:
        positions = [at for start, length in item.runs for at in range(start, start + length)]
        for row, at in enumerate(positions):
            if at < len(tokens):
                tokens[at] = int.from_bytes(item.key), row
    return tokens


def image_spans(layout, media):
    runs = [run for item in media for run in item.runs] if layout.whole_images else []
    return [(start, start + length) for start, length in runs if length > 1]


def assert_whole(spans, *cuts):
    assert not [cut for cut in cuts for start, end in spans if start < cut < end], "split an image"


def guesses(digest, drafts):
    """The next token, and drafts of which about one in four is wrong."""
    tokens = [digest % VOCAB]
    for _ in range(drafts):
        digest = extend(digest, tokens[-1])
        tokens.append((digest + (digest // VOCAB % 4 == 0)) % VOCAB)
    return tokens


class Worker:
    def __init__(self, scheduler, store):
        self.scheduler, self.cache, self.store = scheduler, scheduler.cache, store
        self.caches = scheduler.tiers.caches
        self.frames = {tier: Frames(cache.size) for tier, cache in self.caches.items()}
        self.memory = {
            (tier, pool): Pages(self.frames[tier], pool) for tier, pool in product(self.caches, POOLS)
        }
        self.tables = {"full": defaultdict(dict), "window": defaultdict(dict)}
        self.histories, self.upcoming = {}, {}
        self.planned, self.executed = deque(), deque()
        self.transfers, self.overdue = [], set()
        self.embedding_reads, self.embedding_rows = [], {}
        self.loan_reads, self.accepted_guesses = [], 0
        self._layers = self.cache.layout.window_layers or 1

    def plan(self):
        if len(self.planned) + len(self.executed) < 2 and (step := self.scheduler.plan()):
            seated = {request.seat.slot: request for request in self.seated()}
            self.planned.append((step, [(row, seated[row.slot]) for row in step.rows]))
            self._check_step(self.planned[-1][1])

    def execute(self):
        if self.planned:
            step, rows = self.planned.popleft()
            self.executed.append([self._run(row, request, step.drafting) for row, request in rows])

    def commit(self):
        if self.executed:
            self.scheduler.commit(StepResult(self.executed.popleft()))

    def seated(self):
        requests = {*self.scheduler.requests.values(), *self.scheduler._leaving}
        return [request for request in requests if request.seat]

    def finish(self, transfer, error=None):
        """Bytes move now. A get that finds nothing, or fails, leaves rubbish."""
        self.transfers.remove(transfer)
        if isinstance(transfer, Copy):
            device, host = ("device", transfer.device_pages), ("host", transfer.host_pages)
            self._copy(transfer.pool, *((*host, *device) if transfer.upward else (*device, *host)))
            self.scheduler.handle("", CopyEnded(transfer, 1e-6))
            return
        names = [(transfer.pool, key) for key in transfer.keys]
        found = [name in self.store and not error for name in names]
        pool, memory = (
            self.caches[transfer.tier].pools[transfer.pool],
            self.memory[transfer.tier, transfer.pool],
        )
        for name, page, there in zip(names, transfer.pages, found, strict=False):
            if transfer.tier == "device" and transfer in self.overdue:
                break
            if transfer.op == "get":
                assert page in pool.quarantined, "the store wrote to a released page"
                memory[page] = dict(self.store[name]) if there else {}
            elif not error and transfer not in self.overdue:
                assert pool.pins[page] and pool.page_of[name[1]] == page
                self.store[name] = dict(memory[page])
        self.scheduler.handle("", StoreEnded(transfer, () if error else found, error))

    def run_late(self, transfer):
        if not isinstance(transfer, Copy) and transfer not in self.overdue:
            self.overdue.add(transfer)
            self.scheduler.handle("", StoreEnded(transfer, (), "late", stopped=False))

    def evict(self, rng):
        cache = rng.choice(list(self.caches.values()))
        if keys := list(cache.window.page_of):
            cache.retention.drop(rng.choice([keys, [rng.choice(keys)]]))
        pool = rng.choice([cache.full, cache.window])
        if pages := list(pool.ranking.worths):
            pool.evict(pages if pool is cache.window and rng.random() < 0.3 else [rng.choice(pages)])

    def check(self):
        """Each page has exactly one state, each pin has an owner, and no inexact window is published."""
        for transfer in self.scheduler.take_transfers():
            if isinstance(transfer, Read):
                (self.loan_reads if transfer.pool in POOLS else self.embedding_reads).append(transfer)
            else:
                self.transfers.append(transfer)
        for page in self.scheduler.embeddings.free:
            self.embedding_rows.pop(page, None)
        layout, seats = self.cache.layout, [request.seat for request in self.seated()]
        tables = {"device": [seat.pages for seat in seats]}
        tables["host"] = [request.staged for request in self.scheduler.requests.values() if request.staged]
        for tier, cache in self.caches.items():
            pins = {name: Counter(self._pinned_by_transfers(tier, name)) for name in POOLS}
            for table, name in product(tables[tier], POOLS):
                pins[name].update(getattr(table, name))
            check_arena(cache.arena, pins, self.frames[tier])
            for page in cache.window.page_of.values():
                depths = [depth for _, depth in self.memory[tier, "window"][page].values()]
                assert min(depths, default=0) >= self._layers, "published inexact KV"
            assert cache.arena.claimed == sum(table.window_share for table in tables[tier])
            assert cache.lent == sum(table.window_share - table.window_claim for table in tables[tier])
        for seat in seats if layout.window else ():
            in_flight = (
                seat.scheduled - seat.computed + 2 * max(layout.draft_layers, layout.page_size)
            )  # rejected drafts
            images = [stop - start for start, stop in seat.pages.images.spans if start == seat.scheduled]
            in_flight += sum(images)  # it gathers pages for the one that comes next
            assert len(seat.pages.window) <= layout.pages_for(layout.window - 1 + in_flight) + 1

    def _check_step(self, rows):
        layout, prompt_tokens, largest = self.cache.layout, 0, self.scheduler.config.chunk_size
        for row, request in rows:
            spans, end = image_spans(layout, request.media), row.start + len(row.tokens)
            assert_whole(spans, row.start, end)
            assert list(row.images) == [span for span in spans if row.start <= span[0] < end]
            prompt_tokens += len(row.tokens) if len(row.tokens) > 1 + layout.draft_layers else 0
            largest = max([largest, *(stop - start for start, stop in row.images)])
        assert prompt_tokens <= largest, "a step is too large"
        assert rows == sorted(rows, key=lambda entry: bool(entry[0].images))

    def _pinned_by_transfers(self, tier, pool):
        if tier == "device":
            for loan in self.scheduler.borrower.loans.values():
                yield from loan.pages[pool] + (loan.prefix if pool == "full" else [])
            for loan in self.scheduler.lender.pinning if hasattr(self.scheduler, "lender") else ():
                yield from loan.pages[pool]
        for transfer in self.transfers:
            if transfer.pool == pool and isinstance(transfer, Copy):
                is_seats = transfer.upward and tier == "device"
                yield from () if is_seats else getattr(transfer, f"{tier}_pages")
            elif transfer.pool == pool and (transfer.op, transfer.tier) == ("put", tier):
                yield from () if transfer in self.overdue else transfer.pages

    def _copy(self, pool, source, source_pages, target, target_pages):
        for read, written in zip(source_pages, target_pages, strict=True):
            assert (
                self.caches[source].pools[pool].pins[read] and self.caches[target].pools[pool].pins[written]
            )
            self.memory[target, pool][written] = dict(self.memory[source, pool][read])

    def _run(self, row, request, drafting):
        size, window, exact = self.cache.layout.page_size, self.cache.layout.window, self._layers + 1
        fed_back, draft_layers = row.tokens[0] == FED_BACK, self.cache.layout.draft_layers
        upcoming = self.upcoming.get(row.slot, [])
        history = (
            self.histories[row.slot] if fed_back else as_seen(request.tokens[: row.start], request.media)
        )
        tokens = [*(upcoming[:1] if fed_back else row.tokens), *(row.guesses or upcoming[1 : 1 + row.drafts])]
        for place, source in zip(row.media_tokens, row.media_rows, strict=True):
            tokens[place] = self.embedding_rows[source // PAGE_ROWS][source % PAGE_ROWS]
        digests = [*accumulate([*history, *tokens], extend, initial=0)][1:]
        start, end = len(history), len(digests)
        assert end - start == len(row.tokens) + row.drafts and abs(row.start - start) <= size + MOST_GUESSES
        spans, contents = image_spans(self.cache.layout, request.media), digests.copy()
        for first, stop in (span for span in spans if span[0] < end):
            contents[first:stop] = [(digest, digests[stop - 1]) for digest in digests[first:stop]]
        for pool, (first, pages) in (("full", row.new_full_pages), ("window", row.new_window_pages)):
            self.tables[pool][row.slot].update(enumerate(pages, first))

        def page(pool, position):
            return self.tables[pool][row.slot][position // size]

        def read(pool, position):
            digest, depth = self.memory["device", pool][page(pool, position)].get(position % size, (None, 0))
            assert digest == contents[position], f"read the wrong {pool} KV"
            return depth

        def write(pool, position, depth):
            assert self.cache.pools[pool].pins[page(pool, position)] == 1, "wrote a page that is not its own"
            assert page(pool, position) not in self.cache.pools[pool]._key_of, "wrote a published page"
            self.memory["device", pool].write(
                page(pool, position), {position % size: (contents[position], depth)}
            )

        depth = exact
        for position in range(start, end):
            if window:
                seen = range(max(0, position - window + 1), position)
                below = [read("window", key) if key >= row.first_window_position else 0 for key in seen]
                earlier = depth
                depth = min(exact if row.depth is None else row.depth, 1 + min(below, default=exact))
                is_seen_ahead = any(first < position < stop for first, stop in row.images)
                assert depth >= earlier or not is_seen_ahead, "an image spread an error backward"
                write("window", position, depth)
            if position >= row.first_full_write:
                assert depth == exact, "wrote inexact full KV"
                write("full", position, depth)
        for position in range(end):
            read("full", position)
        for position in range(max(start + 1 - draft_layers, row.first_provisional), start):
            write("window", position, read("window", position))  # as the draft layers do
        if row.sampling is None:
            assert list(row.lookahead) == list(request.tokens[end : end + draft_layers])
            return []
        assert depth == exact, "sampled from inexact KV"
        position = end - row.drafts
        sampled = [digests[position - 1] % VOCAB]
        while position < end and tokens[position - start] == sampled[-1]:
            sampled.append(digests[position] % VOCAB)
            position += 1
        self.accepted_guesses += len(sampled) - 1 if row.guesses else 0
        self.histories[row.slot] = [*history, *tokens][:position]
        self.upcoming[row.slot] = guesses(digests[position - 1], draft_layers if drafting else 0)
        return sampled
