"""The device's queue. Whatever waits when a forward pass ends goes into the next one together."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import torch
from torch import Tensor

from transom.errors import MediaError
from transom.models.towers.plan import Towers, Unit
from transom_encoder.item import Decoded
from transom_encoder.metrics import Metrics

logger = logging.getLogger(__name__)

_DEFAULT_PASS_SECONDS = 1800


class _Job(NamedTuple):
    unit: Unit
    data: Decoded
    result: asyncio.Future[Tensor]


class Batcher:
    def __init__(
        self, towers: Towers, device_thread: Executor, metrics: Metrics, pass_seconds: float | None = None
    ) -> None:
        self._pass_seconds = pass_seconds or _DEFAULT_PASS_SECONDS
        self._towers, self._thread, self._metrics = towers, device_thread, metrics
        self._jobs: deque[_Job] = deque()
        self._arrived = asyncio.Event()

    async def embed(self, unit: Unit, data: Decoded) -> Tensor:
        """The result is in host memory."""
        self._jobs.append(job := _Job(unit, data, asyncio.get_running_loop().create_future()))
        self._arrived.set()
        return await job.result

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self._jobs:
                await self._forward(self._take())

    def _take(self) -> list[_Job]:
        batch, rows = list[_Job](), 0
        while self._jobs and (not batch or rows + self._jobs[0].unit.rows <= self._towers.batch_rows):
            if not (job := self._jobs.popleft()).result.cancelled():
                batch.append(job)
                rows += job.unit.rows
        return batch

    async def _forward(self, batch: Sequence[_Job]) -> None:
        if not batch:
            return
        began, loop = time.monotonic(), asyncio.get_running_loop()
        async with asyncio.timeout(self._pass_seconds):  # past it the encoder ends, to be restarted
            results = await loop.run_in_executor(self._thread, self._run_on_device, batch)
        if isinstance(results, list):
            self._metrics.count_pass(len(batch), sum(map(len, results)), time.monotonic() - began)
            for job, result in zip(batch, results, strict=True):
                if not job.result.cancelled():
                    job.result.set_result(result)
        elif len(batch) > 1:  # so that only the unit at fault fails
            for job in batch:
                await self._forward([job])
        elif not batch[0].result.cancelled():
            batch[0].result.set_exception(results)

    @torch.inference_mode()
    def _run_on_device(self, batch: Sequence[_Job]) -> list[Tensor] | Exception:
        try:
            return [
                rows.to("cpu", copy=True)
                for rows in self._towers.embed([(job.unit, job.data) for job in batch])
            ]
        except (torch.OutOfMemoryError, MemoryError):
            return MediaError("it is too large for the encoder's memory")
        except Exception as error:
            logger.exception("a forward pass failed")
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # raises again if the GPU's context is spoiled
            return RuntimeError(str(error))
