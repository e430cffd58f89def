"""The giving side of a pull of embeddings: put a piece in pages that NIXL can read, until it is released."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from transom.errors import MediaError
from transom.settings.service import ServiceSettings
from transom.wire.media import PAGE_ROWS, WORKER_PAGES, lease_seconds, pages_for
from transom.wire.messages import Abort, Embed, Failed, Leased, LinkLost, Message, Release, Released, Ticket
from transom_encoder.library import SourceLost
from transom_encoder.pipeline import Pipeline
from transom_encoder.waiting import Budget

logger = logging.getLogger(__name__)


class Leases:
    """A piece takes its pages before it is made, which bounds the work in progress."""

    def __init__(
        self, pipeline: Pipeline, width: int, service: ServiceSettings, reply: Callable[[str, Message], None]
    ) -> None:
        self.pool = torch.empty(2 * WORKER_PAGES, 1, PAGE_ROWS, width)
        self.tasks: dict[tuple[str, Ticket], asyncio.Task[None]] = {}
        self._pipeline, self._service, self._reply = pipeline, service, reply
        self._room, self._free = Budget(len(self.pool)), list(reversed(range(len(self.pool))))
        # With one writer, a cancelled piece's copy ends before the next owner of its pages begins.
        self._writer = ThreadPoolExecutor(1, "lease")

    def handle(self, sender: str, message: Message) -> None:
        match message:
            case Embed(ticket) if (sender, ticket) not in self.tasks:
                self.tasks[sender, ticket] = asyncio.create_task(self._serve(sender, message))
            case Release(ticket):
                self._reply(sender, Released(ticket, held=(sender, ticket) in self.tasks))
                self._end(sender, ticket)
            case Abort(ticket):
                self._end(sender, ticket)
            case LinkLost():
                for ticket in [ticket for client, ticket in self.tasks if client == sender]:
                    self._end(sender, ticket)

    def _end(self, sender: str, ticket: Ticket) -> None:
        if task := self.tasks.pop((sender, ticket), None):
            task.cancel()

    async def _serve(self, sender: str, wanted: Embed) -> None:
        try:
            await self._lease(sender, wanted)
        except MediaError as error:
            self._reply(sender, Failed(wanted.ticket, "invalid", str(error)))
        except Exception as error:  # another encoder may do better
            if not isinstance(error, SourceLost):
                logger.exception("a piece failed")
            self._reply(sender, Failed(wanted.ticket, "media", f"encoding failed: {error}"))

    async def _lease(self, sender: str, wanted: Embed) -> None:
        count, pages = pages_for(wanted.rows), list[int]()
        async with self._room.take(count):
            try:
                if not 0 < count <= WORKER_PAGES:
                    raise MediaError(f"a piece cannot have {wanted.rows} rows")
                pages = [self._free.pop() for _ in range(count)]
                embeddings = await self._pipeline.piece(wanted)
                await asyncio.get_running_loop().run_in_executor(self._writer, self._write, pages, embeddings)
                del embeddings
                self._reply(sender, Leased(wanted.ticket, pages))
                await asyncio.sleep(lease_seconds(self._service.link_timeout, count))
            finally:
                self._free += pages
                if self.tasks.get((sender, wanted.ticket)) is asyncio.current_task():
                    del self.tasks[sender, wanted.ticket]

    def _write(self, pages: list[int], embeddings: Tensor) -> None:
        for page, rows in zip(pages, embeddings.split(PAGE_ROWS), strict=True):
            self.pool[page, 0, : len(rows)] = rows
