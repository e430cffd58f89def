"""A worker's front, with the last stage of its drain: giving what it holds for Mooncake to other workers."""

import asyncio
import logging
import time

from transom.settings.service import ServiceSettings
from transom.wire.status import Role
from transom.worker.front import Front
from transom.worker.pipe import STORE

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class HolderFront(Front):
    """It vacates after its requests, which may need the store to move, or beside them from half time."""

    def __init__(self, role: Role, settings: ServiceSettings) -> None:
        super().__init__(role, settings)
        self._has_vacated = False

    async def _drain(self, signalled: asyncio.Event) -> None:
        await signalled.wait()
        seconds, began = self.settings.drain_timeout, time.monotonic()
        async with asyncio.TaskGroup() as group:
            requests = group.create_task(super()._drain(signalled))
            await asyncio.wait([requests], timeout=seconds / 2)
            if not (self.info.engine and self.info.engine.store.startswith("mooncake://")):
                return
            self._deliver(STORE, str(began + seconds - time.monotonic()).encode())
            while not self._has_vacated:
                if signalled.is_set() or time.monotonic() > began + seconds:
                    logger.info("stopping with stored pages left")
                    return
                await asyncio.sleep(_POLL_SECONDS)

    def _reply(self, client: str, payload: bytes) -> None:
        self._has_vacated |= client == STORE
        super()._reply(client, payload)
