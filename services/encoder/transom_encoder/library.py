"""Turns a request's bytes, a URL or another encoder's file into an item."""

import asyncio
import hashlib
import time
from functools import partial

import httpx
import msgspec

from transom.errors import MediaError
from transom.models.towers.plan import Towers
from transom.serving.link import internal_client
from transom.settings.service import ServiceSettings
from transom.wire.media import SOURCE_PATH, Inspect, Inspected, MediaUse
from transom.wire.messages import WIRE_VERSION, Embed
from transom_encoder.fetch import Fetcher, check_size, spool
from transom_encoder.files.blob import Blob
from transom_encoder.item import Item
from transom_encoder.readers.pool import Readers
from transom_encoder.settings import MediaSettings
from transom_encoder.spool import Spool
from transom_encoder.waiting import Shared


class SourceLost(Exception):
    """Only the router can supply the bytes again."""


class Library:
    def __init__(
        self, towers: Towers, settings: MediaSettings, service: ServiceSettings, readers: Readers
    ) -> None:
        self._towers, self._settings, self._readers = towers, settings, readers
        self._fetcher, self._peers = Fetcher(settings), internal_client(service)
        self.spool = Spool(settings.size("media_spool"), service.queue_timeout, time.monotonic)
        self._opening: Shared[Item] = Shared()
        self._borrowing: Shared[Item] = Shared()

    async def write(self, request: Inspect) -> Blob | None:
        """The bytes that came with the request, if any."""
        if request.url:
            return None
        check_size(len(request.content), self._settings.size("max_media_bytes"))
        return await asyncio.to_thread(Blob, request.content)

    async def inspect(self, request: Inspect, blob: Blob | None) -> Inspected:
        if request.use.kind not in self._towers.kinds:
            raise MediaError(f"this model does not take {request.use.kind}")
        digest, key, item = await self._open(blob or await self._fetcher.fetch(request.url), request.use)
        self.spool.add(key, item, request.claim)
        return item.describe(request.use, digest, key)

    async def find(self, wanted: Embed) -> Item:
        return self.spool.get(wanted.key) or await self._borrowing.get(
            wanted.key, partial(self._borrow, wanted)
        )

    async def _borrow(self, wanted: Embed) -> Item:
        """From the encoder that inspected it, since a user's URL need not give the same bytes twice."""
        url = wanted.holder + SOURCE_PATH.format(version=WIRE_VERSION, key=wanted.key.hex())
        try:
            async with self._peers.stream("GET", url) as response:
                response.raise_for_status()
                blob = await spool(response.aiter_raw(), self._settings.size("max_media_bytes"))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise SourceLost("the encoder that inspected it has gone, or has dropped it") from error
        _, key, item = await self._open(blob, wanted.use)
        if key != wanted.key:
            raise SourceLost("the encoder that inspected it has other weights or settings")
        self.spool.add(key, item)
        return item

    async def _open(self, blob: Blob, use: MediaUse) -> tuple[bytes, bytes, Item]:
        if not blob.size:
            raise MediaError("the file is empty")
        digest = await asyncio.to_thread(lambda: hashlib.file_digest(blob.open(), "sha256").digest())
        key = hashlib.sha256(msgspec.msgpack.encode([digest, use, self._towers.identity])).digest()
        open_item = partial(Item.open, blob, use, self._towers, self._readers)
        return digest, key, self.spool.get(key) or await self._opening.get(key, open_item)
