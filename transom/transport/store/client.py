"""Runs a scheduler's store calls on threads, and reports on each by its deadline whatever the store does."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from transom.kernels.device import side_stream, use_in_this_thread
from transom.kernels.paged import allocations
from transom.kv.layout import PoolName, Tier
from transom.models.parallel import Heads
from transom.transport.store.backend import Backend, Bytes, Standing, TransferAbandoned
from transom.transport.store.objects import HEADER_BYTES, object_header, object_name
from transom.wire.outcome import Outcome
from transom.wire.work import MOST_BATCH_PAGES, MOST_LOOKUPS, MOST_READS, STORE_BATCH_BYTES, StoreCall

logger = logging.getLogger(__name__)

_LOG_SECONDS = 60

_Object = tuple[PoolName, bytes, int]  # a page's pool and key, and one of its heads


@dataclass
class _Job:
    call: StoreCall
    report: Callable[[Outcome], None]
    deadline: float
    overdue: bool = False
    reporting: threading.Lock = field(default_factory=threading.Lock)
    reported: bool = False
    refused: Sequence[int] = ()


class StoreClient:
    """Pages of the host tier go to and from the store where they lie.

    Those bound for the device pass through a buffer, so that an overdue read holds none of them.
    """

    def __init__(
        self,
        backend: Backend,
        pools: Mapping[Tier, Mapping[PoolName, Tensor]],
        heads: Mapping[PoolName, Heads],
        timeout: float,
    ) -> None:
        self._backend, self._heads, self._timeout = backend, heads, timeout
        self._pages = {(tier, name): _as_bytes(pool) for tier in pools for name, pool in pools[tier].items()}
        for memory in filter(_is_addressable, allocations(self._pages.values())):
            backend.register(memory.numpy())
        self._threads = ThreadPoolExecutor(
            MOST_LOOKUPS + MOST_READS + 1, "store", use_in_this_thread, (pools["device"]["full"].device,)
        )
        self._scratch = threading.local()
        self._watched: SimpleQueue[tuple[_Job, Future[None]]] = SimpleQueue()
        self._logged_at = -float("inf")
        threading.Thread(target=self._watch, daemon=True).start()

    def submit(self, call: StoreCall, report: Callable[[Outcome], None]) -> None:
        job = _Job(call, report, time.monotonic() + self._timeout)
        if call.op == "vacate":  # whoever asked keeps the time
            threading.Thread(target=self._run, args=(job,), daemon=True).start()
            return
        self._watched.put((job, self._threads.submit(self._run, job)))

    def _watch(self) -> None:
        while True:
            job, future = self._watched.get()  # in order of deadline
            wait([future], max(0.0, job.deadline - time.monotonic()))
            with job.reporting:
                if not job.reported:
                    job.overdue = True
                    self._fail(job, Outcome(error=f"no answer within {self._timeout:g} s", stopped=False))

    def _run(self, job: _Job) -> None:
        call, found, problem, tainted = job.call, [], None, False
        heads = self._heads[call.pool]
        objects = [(call.pool, key, head) for key in call.keys for head in heads.kv]
        try:
            if call.op == "touch":
                stamps = [stamp for stamp in call.stamps() for _ in heads.kv]
                found = self._backend.touch([object_name(*each) for each in objects], stamps)
            elif call.op == "reorder":
                self._backend.reorder([object_name(*each) for each in objects])
            elif call.op == "vacate":
                self._backend.vacate(call.seconds)
            elif call.op == "get":
                found = self._get(job, objects)
            else:
                found = [True] * len(objects) if heads.is_replica else self._put(job, objects)
        except Exception as error:  # whatever goes wrong with a cache costs only misses
            problem = str(error) or repr(error)
            if tainted := isinstance(error, TransferAbandoned):
                vars(self._scratch).clear()  # the back end keeps the old buffers alive
        with job.reporting:
            job.reported = True
            if problem:
                self._fail(job, Outcome(error=problem, tainted=tainted))
            else:
                whole = [all(page) for page in np.reshape(found, (-1, len(heads.kv)))]
                job.report(Outcome(found=whole, refused=job.refused))

    def _fail(self, job: _Job, outcome: Outcome) -> None:
        if time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.warning("backing off from the store, whose %s failed: %s", job.call.op, outcome.error)
        job.report(outcome)

    def _get(self, job: _Job, objects: list[_Object]) -> list[bool]:
        call, names = job.call, [object_name(*each) for each in objects]
        pool, pages = self._pages[call.tier, call.pool], self._staging(call, buffered=call.tier == "device")
        parts = self._parts(pages)
        sized = self._backend.get(names, parts)
        found = [
            bool(whole) and header.tobytes() == object_header(*each, content)
            for whole, each, (header, content) in zip(sized, objects, parts, strict=True)
        ]
        if call.tier == "device":
            with job.reporting, side_stream(pool.device):
                for number, page in zip(call.pages, pages, strict=True) if not job.overdue else ():
                    pool[number].copy_(torch.from_numpy(page))
        damaged = [
            name for name, whole, ok in zip(names, sized, found, strict=True) if whole is not None and not ok
        ]
        if damaged:  # it would keep a good copy out
            self._backend.remove(damaged)
        return found

    def _put(self, job: _Job, objects: list[_Object]) -> list[bool]:
        call, names = job.call, [object_name(*each) for each in objects]
        pool, pages = self._pages[call.tier, call.pool], self._staging(call, buffered=False)
        standings = self._standings(call)
        found, parts = self._backend.touch(names, [each.stamp for each in standings]), self._parts(pages)
        missing = [index for index, there in enumerate(found) if not there]
        with side_stream(pool.device):
            for index in () if _is_addressable(pool) else {index // pool.shape[1] for index in missing}:
                torch.from_numpy(pages[index]).copy_(pool[call.pages[index]])
        for index in missing:
            header, content = parts[index]
            header[:] = np.frombuffer(object_header(*objects[index], content), np.uint8)
        # Once overdue, the pages may hold other KV, which must not get a valid checksum.
        if missing and not job.overdue:
            taken = self._backend.put(
                [names[index] for index in missing],
                [parts[index] for index in missing],
                [standings[index] for index in missing],
            )
            refused = (index for index, took in zip(missing, taken, strict=True) if not took)
            job.refused = sorted({index // pool.shape[1] for index in refused})
        return found

    def _standings(self, call: StoreCall) -> list[Standing]:
        standings = []
        for span in call.spans:
            anchor = object_name("full", span.anchor, self._heads["full"].kv[0]) if span.anchor else ""
            for depth, stamp in enumerate(span.stamps(), span.depth):
                standings += [Standing(stamp, depth, anchor, span.family)] * len(self._heads[call.pool].kv)
        return standings

    def _staging(self, call: StoreCall, *, buffered: bool) -> list[Bytes]:
        """Where the store reads or writes each page, as [heads, bytes]."""
        pool = self._pages[call.tier, call.pool]
        if _is_addressable(pool) and not buffered:
            pages = pool.numpy()
            return [pages[number] for number in call.pages]
        largest = max(each.shape[1:].numel() for each in self._pages.values())
        bounce = self._buffer("pages", max(STORE_BATCH_BYTES, largest))
        return list(bounce[: len(call.pages) * pool.shape[1:].numel()].reshape(-1, *pool.shape[1:]))

    def _parts(self, pages: Sequence[Bytes]) -> list[tuple[Bytes, Bytes]]:
        most = MOST_BATCH_PAGES * max(len(heads.kv) for heads in self._heads.values())
        headers = self._buffer("headers", most * HEADER_BYTES).reshape(-1, HEADER_BYTES)
        return list(zip(headers, (head for page in pages for head in page), strict=False))

    def _buffer(self, name: str, size: int) -> Bytes:
        """This thread's own, registered once."""
        if (buffer := getattr(self._scratch, name, None)) is None:
            self._backend.register(buffer := np.empty(size, np.uint8))
            setattr(self._scratch, name, buffer)
        return buffer


def _as_bytes(pool: Tensor) -> Tensor:
    return pool.flatten(2).view(torch.uint8) if pool.numel() else torch.empty(0, 0, 0, dtype=torch.uint8)


def _is_addressable(pool: Tensor) -> bool:
    return pool.device.type == "cpu"
