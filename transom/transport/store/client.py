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

from transom.engine.device import side_stream, use_in_this_thread
from transom.kv.layout import PoolName, Tier
from transom.scheduler.fetcher import MOST_LOOKUPS, MOST_READS
from transom.scheduler.step import MOST_BATCH_PAGES, STORE_BATCH_BYTES, StoreCall, StoreEnded
from transom.transport.store.backend import Backend, Bytes, TransferAbandoned
from transom.transport.store.objects import HEADER_BYTES, object_header, object_name

logger = logging.getLogger(__name__)

_LOG_SECONDS = 60


@dataclass
class _Job:
    call: StoreCall
    deadline: float
    overdue: bool = False
    reporting: threading.Lock = field(default_factory=threading.Lock)
    reported: bool = False


class StoreClient:
    """Pages of the host tier go to and from the store where they lie.

    Those bound for the device pass through a buffer, so that an overdue read holds none of them.
    """

    def __init__(
        self,
        backend: Backend,
        pools: Mapping[Tier, Mapping[PoolName, Tensor]],
        timeout: float,
        report: Callable[[StoreEnded], None],
    ) -> None:
        self._backend, self._timeout, self._report = backend, timeout, report
        self._pages = {(tier, name): _as_bytes(pool) for tier in pools for name, pool in pools[tier].items()}
        for pages in self._pages.values():
            if _is_addressable(pages):
                backend.register(pages.numpy())
        self._threads = ThreadPoolExecutor(
            MOST_LOOKUPS + MOST_READS + 1, "store", use_in_this_thread, (pools["device"]["full"].device,)
        )
        self._scratch = threading.local()
        self._watched: SimpleQueue[tuple[_Job, Future[None]]] = SimpleQueue()
        self._logged_at = -float("inf")
        threading.Thread(target=self._watch, daemon=True).start()

    def submit(self, call: StoreCall) -> None:
        job = _Job(call, time.monotonic() + self._timeout)
        self._watched.put((job, self._threads.submit(self._run, job)))

    def _watch(self) -> None:
        while True:
            job, future = self._watched.get()  # in order of deadline
            wait([future], max(0.0, job.deadline - time.monotonic()))
            with job.reporting:
                if not job.reported:
                    job.overdue = True
                    self._fail(
                        StoreEnded(job.call, (), f"no answer within {self._timeout:g} s", stopped=False)
                    )

    def _run(self, job: _Job) -> None:
        call, found, problem, tainted = job.call, [], None, False
        names = [object_name(call.pool, key) for key in call.keys]
        try:
            if call.op == "touch":
                found = self._backend.touch(names)
            else:
                found = self._get(job, names) if call.op == "get" else self._put(job, names)
        except Exception as error:  # whatever goes wrong with a cache costs only misses
            problem = str(error) or repr(error)
            if tainted := isinstance(error, TransferAbandoned):
                vars(self._scratch).clear()  # the back end keeps the old buffers alive
        with job.reporting:
            job.reported = True
            if problem:
                self._fail(StoreEnded(call, (), problem, tainted=tainted))
            else:
                self._report(StoreEnded(call, found))

    def _fail(self, ended: StoreEnded) -> None:
        if time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.warning("backing off from the store, whose %s failed: %s", ended.call.op, ended.error)
        self._report(ended)

    def _get(self, job: _Job, names: list[str]) -> list[bool]:
        call = job.call
        pool, parts = self._pages[call.tier, call.pool], self._parts(call, buffered=call.tier == "device")
        sized = self._backend.get(names, parts)
        found = [
            bool(whole) and header.tobytes() == object_header(call.pool, key, page)
            for whole, key, (header, page) in zip(sized, call.keys, parts, strict=True)
        ]
        if call.tier == "device":
            with job.reporting, side_stream(pool.device):
                for number, (_, page) in zip(call.pages, parts, strict=True) if not job.overdue else ():
                    pool[number].copy_(torch.from_numpy(page))
        damaged = [
            name for name, whole, ok in zip(names, sized, found, strict=True) if whole is not None and not ok
        ]
        if damaged:  # it would keep a good copy out
            self._backend.remove(damaged)
        return found

    def _put(self, job: _Job, names: list[str]) -> list[bool]:
        call, found = job.call, self._backend.touch(names)
        pool, parts = self._pages[call.tier, call.pool], self._parts(call, buffered=False)
        missing = [index for index, there in enumerate(found) if not there]
        for index in missing:
            header, page = parts[index]
            if not _is_addressable(pool):
                with side_stream(pool.device):
                    torch.from_numpy(page).copy_(pool[call.pages[index]])
            header[:] = np.frombuffer(object_header(call.pool, call.keys[index], page), np.uint8)
        # Once overdue, the pages may hold other KV, which must not get a valid checksum.
        if missing and not job.overdue:
            self._backend.put([names[index] for index in missing], [parts[index] for index in missing])
        return found

    def _parts(self, call: StoreCall, *, buffered: bool) -> Sequence[tuple[Bytes, Bytes]]:
        pool = self._pages[call.tier, call.pool]
        headers = self._buffer("headers", MOST_BATCH_PAGES * HEADER_BYTES).reshape(-1, HEADER_BYTES)
        if _is_addressable(pool) and not buffered:
            pages = pool.numpy()
            return [(header, pages[number]) for header, number in zip(headers, call.pages, strict=False)]
        size = pool.shape[1]
        bounce = self._buffer("pages", max(STORE_BATCH_BYTES, *(p.shape[1] for p in self._pages.values())))
        return [(headers[i], bounce[i * size : (i + 1) * size]) for i in range(len(call.pages))]

    def _buffer(self, name: str, size: int) -> Bytes:
        """This thread's own, registered once."""
        if (buffer := getattr(self._scratch, name, None)) is None:
            self._backend.register(buffer := np.empty(size, np.uint8))
            setattr(self._scratch, name, buffer)
        return buffer


def _as_bytes(pool: Tensor) -> Tensor:
    return pool.flatten(1).view(torch.uint8) if pool.numel() else torch.empty(0, 0, dtype=torch.uint8)


def _is_addressable(pool: Tensor) -> bool:
    return pool.device.type == "cpu"
