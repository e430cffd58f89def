"""Steps and copies on their streams, judged by PyTorch's race detector. The work runs on the CPU.

The detector has a key for each head of each layer of each page, in either tier. Keys are addresses, so
pages of both kinds that share a frame share them.
"""

import random
from contextlib import contextmanager
from itertools import count, product
from types import SimpleNamespace

import pytest
import torch
from torch.cuda._sanitizer import EventHandler
from torch.overrides import TorchFunctionMode

from tests.engine.local import LocalEngine
from tests.seeded.oracle import random_tokens
from transom.engine import runner
from transom.engine.hardware import host
from transom.kernels import device
from transom.kernels.cpu.backend import CpuKernels
from transom.scheduler.core import Scheduler
from transom.wire.messages import Sampling

GPU = torch.device("cuda", 0)


class Streams:
    """Stands in for torch.cuda's streams and events. The host hears of a side stream's event only later."""

    def __init__(self):
        self.handler, self.races, self.operators = EventHandler(), [], set()
        self.current, self.unheard, self._numbers = 0, [], count(1)
        self.handler._handle_stream_creation(0)

    def new_stream(self, _):
        self.handler._handle_stream_creation(stream := next(self._numbers))
        return stream

    @contextmanager
    def use(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def new_event(self, **_):
        self.handler._handle_event_creation(event := next(self._numbers))
        hear = self.unheard.append if self.current else self.handler._handle_event_synchronization
        return SimpleNamespace(
            record=lambda: self.handler._handle_event_record(event, self.current),
            synchronize=lambda: hear(event),
        )

    def access(self, operator, reads=(), writes=()):
        reads, writes = set(reads), set(writes)
        names = {key: [] for key in reads | writes}
        found = self.handler._handle_kernel_launch(self.current, reads, writes, set(), operator, names)
        self.races += [(race.previous_access.operator, operator) for race in found]
        self.operators.add(operator)


class Accesses(TorchFunctionMode):
    """Tells the detector what the kernels and the copy engine touch."""

    def __init__(self, streams, pools):
        super().__init__()
        self._streams, self._pools = streams, {pool.data_ptr(): pool for pool in pools}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "copy_" and args[0].untyped_storage().data_ptr() in self._pools:
            self._streams.access("save", self._layers(args[1][None], [0]), self._layers(args[0][None], [0]))
        return function(*args, **(kwargs or {}))

    def copy_pages(self, target, target_pages, source, source_pages):
        self._streams.access("load", self._layers(source, source_pages), self._layers(target, target_pages))

    def rope_and_write(self, qkv, rotation, kv, batch, norms):
        pages = batch.write_slots[batch.write_slots >= 0] // kv.keys.shape[2]
        self._streams.access("write", writes=self._heads(kv, pages.unique()))

    def attention(self, queries, kv, batch, scale, window, sinks):
        size, pages = kv.keys.shape[2], []
        rows = batch.query_starts.diff(), batch.lengths, batch.first_positions, batch.table_rows
        for queries, length, first, row in torch.stack(rows, 1).tolist():
            first = max(first, length - queries - (window or length) + 1)
            pages += batch.page_table[row, first // size : -(-length // size)].tolist() if queries else []
        self._streams.access("read", self._heads(kv, pages))

    def _heads(self, kv, pages):
        return [head.data_ptr() for page in pages for head in kv.keys[page]]

    def _layers(self, view, pages):
        pool = self._pools[view.untyped_storage().data_ptr()]
        offsets = range(0, view[0].nbytes, pool.stride(2) * pool.element_size())  # alike for both kinds
        return [view[page].data_ptr() + offset for page, offset in product(pages, offsets)]


class LateEngine(LocalEngine):
    """Copies end some steps after they began."""

    def __init__(self, folder, streams):
        sizes = {"kv_memory": "1200KiB", "host_kv_memory": "16MiB"}
        super().__init__(folder, device="cpu", graphs="off", drafting="always", **sizes)
        self._streams, self._copying, self._rng = streams, [], random.Random(0)

    def _transfer(self):
        for copy in self.scheduler.take_transfers():
            device._thread.stream = self._streams.new_stream(GPU)  # as if each had a thread
            self._copying.append((self.runner.host.copy(copy), self._streams.unheard[:]))
            self._streams.unheard.clear()
        while self._copying and (not self.scheduler.requests or self._rng.random() < 0.3):
            ended, events = self._copying.pop(0)
            for event in events:
                self._streams.handler._handle_event_synchronization(event)
            self.scheduler.handle("", ended)


@pytest.fixture
def find_races(drafter_folder, monkeypatch):
    streams = Streams()
    monkeypatch.setattr("traceback.walk_stack", lambda _: [])  # which takes most of the detector's time
    monkeypatch.setattr(device, "_thread", SimpleNamespace())
    for name, stub in {
        "Stream": streams.new_stream,
        "stream": streams.use,
        "Event": streams.new_event,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stub)
    monkeypatch.setattr(host, "side_stream", lambda _: device.side_stream(GPU))
    for module in (host, runner):
        monkeypatch.setattr(module, "mark", lambda _: device.mark(GPU))

    def find():
        engine = LateEngine(drafter_folder, streams)
        accesses = Accesses(streams, [*engine.runner.pools.values(), *engine.runner.host.pools.values()])

        def watched(name, kernel):
            return lambda self, *args: getattr(accesses, name)(*args) or kernel(self, *args)

        for name in ("copy_pages", "rope_and_write", "attention"):
            monkeypatch.setattr(CpuKernels, name, watched(name, getattr(CpuKernels, name)))
        prompts = [random_tokens(70 + seed, seed) for seed in range(4)]
        with accesses:
            for _ in range(2):  # the device holds too few of them, so the second turn loads
                outputs = engine.generate(prompts, [Sampling(10)] * len(prompts))
                prompts = [[*prompt, *output, 1] for prompt, output in zip(prompts, outputs, strict=True)]
        assert streams.operators == {"save", "load", "write", "read"}
        return set(streams.races)

    return find


def test_steps_saves_and_loads_never_race(find_races):
    assert not find_races()


def test_it_catches_a_copy_that_reports_before_it_has_landed(find_races, monkeypatch):
    monkeypatch.setattr(host, "mark", lambda _: device.Mark(None))
    assert {("load", "read"), ("save", "load")} <= find_races()


def test_it_catches_a_step_that_does_not_wait_for_its_load(find_races, monkeypatch):
    plan_row = Scheduler._plan_row

    def hasty(self, request, *arguments):
        seat = request.seat
        loads, seat.loads = seat.loads, ()
        used = plan_row(self, request, *arguments)
        seat.loads = loads
        return used

    monkeypatch.setattr(Scheduler, "_plan_row", hasty)
    assert ("load", "read") in find_races()
