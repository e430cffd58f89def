"""The decode worker's front, which is also a client of the prefill workers that it is told to use."""

import asyncio
import logging
from functools import partial

from transom.engine.config import EngineConfig
from transom.serving.front import Front
from transom.serving.link import Link, LinkError
from transom.serving.settings import ServiceSettings
from transom.wire.codec import encode
from transom.wire.messages import LinkLost, Load, Message, WorkerInfo, split_peer_address

logger = logging.getLogger(__name__)


class DecodeFront(Front):
    def __init__(self, settings: ServiceSettings) -> None:
        super().__init__("decode", settings)
        self._prefillers: dict[str, tuple[Link, asyncio.Task[None]]] = {}

    def from_engine(self, address: str, payload: bytes) -> None:
        worker_id, url = split_peer_address(address)
        if not url:
            super().from_engine(address, payload)
            return
        if address not in self._prefillers:
            link = Link(url, self.settings, partial(self._hear, address, worker_id))
            self._prefillers[address] = link, asyncio.create_task(self._keep(address, link))
        self._prefillers[address][0].send(payload)

    async def _keep(self, address: str, link: Link) -> None:
        reason = "the link failed"
        try:
            reason = await link.run()
            logger.debug("lost %s: %s", address, reason)
        finally:
            del self._prefillers[address]
            self.to_engine(address, encode([LinkLost(reason)]))

    def _hear(self, address: str, worker_id: str, messages: list[Message]) -> None:
        for message in messages:
            if isinstance(message, WorkerInfo):
                self._check_pairing(worker_id, message)
        if news := [message for message in messages if not isinstance(message, Load)]:
            self.to_engine(address, encode(news))

    def _check_pairing(self, worker_id: str, peer: WorkerInfo) -> None:
        if peer.id != worker_id or peer.engine is None:
            raise LinkError("it has restarted")
        assert self.info.engine is not None
        if (theirs := peer.engine.kv_format) != (ours := self.info.engine.kv_format):
            raise LinkError(f"its KV format is '{theirs}', and the decoder's is '{ours}'")


async def run(model: str, settings: ServiceSettings, config: EngineConfig) -> int:
    return await DecodeFront(settings).run("transom_decode.engine", model, config)
