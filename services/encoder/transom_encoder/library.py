"""The files that this encoder has inspected lately, by key."""

import asyncio
import hashlib
import resource
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import msgspec

from transom.errors import MediaError
from transom.models.towers.plan import Towers
from transom.serving.link import internal_client
from transom.serving.settings import ServiceSettings
from transom.wire.media import SOURCE_PATH, Inspect, Inspected, MediaUse
from transom.wire.messages import WIRE_VERSION, Embed
from transom_encoder.fetch import Fetcher, check_size, spool
from transom_encoder.files.blob import Blob
from transom_encoder.item import Item
from transom_encoder.settings import MediaSettings
from transom_encoder.waiting import Shared

_MOST_ITEMS, _FILES_PER_ITEM = 8192, 4


class SourceLost(Exception):
    """Only the router can supply the bytes again."""


class Library:
    def __init__(
        self, towers: Towers, settings: MediaSettings, service: ServiceSettings, threads: int
    ) -> None:
        self._towers, self._settings = towers, settings
        self._fetcher, self._peers = Fetcher(settings), internal_client(service)
        self._threads = ThreadPoolExecutor(2 * threads, "inspect")  # a long video must not hold up pictures
        self._items: OrderedDict[bytes, Item] = OrderedDict()  # least recently used first
        self._size = 0
        self._opening: Shared[Item] = Shared()
        self._borrowing: Shared[Item] = Shared()
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._most_items = min(_MOST_ITEMS, most_files // _FILES_PER_ITEM)

    def get(self, key: bytes) -> Item | None:
        if item := self._items.get(key):
            self._items.move_to_end(key)
        return item

    async def inspect(self, request: Inspect) -> Inspected:
        if request.use.kind not in self._towers.kinds:
            raise MediaError(f"this model does not take {request.use.kind}")
        if request.url:
            blob = await self._fetcher.fetch(request.url)
        else:
            check_size(len(request.content), self._settings.size("max_media_bytes"))
            blob = await asyncio.get_running_loop().run_in_executor(self._threads, Blob, request.content)
        digest, key, item = await self._add(blob, request.use)
        return item.describe(request.use, digest, key)

    async def find(self, wanted: Embed) -> Item:
        return self.get(wanted.key) or await self._borrowing.get(wanted.key, partial(self._borrow, wanted))

    async def _borrow(self, wanted: Embed) -> Item:
        """From the encoder that inspected it, since a user's URL need not give the same bytes twice."""
        url = wanted.holder + SOURCE_PATH.format(version=WIRE_VERSION, key=wanted.key.hex())
        try:
            async with self._peers.stream("GET", url) as response:
                response.raise_for_status()
                blob = await spool(response.aiter_raw(), self._settings.size("max_media_bytes"))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise SourceLost("the encoder that inspected it has gone, or has dropped it") from error
        _, key, item = await self._add(blob, wanted.use)
        if key != wanted.key:
            raise SourceLost("the encoder that inspected it has other weights or settings")
        return item

    async def _add(self, blob: Blob, use: MediaUse) -> tuple[bytes, bytes, Item]:
        if not blob.size:
            raise MediaError("the file is empty")
        run = partial(asyncio.get_running_loop().run_in_executor, self._threads)
        digest = await run(lambda: hashlib.file_digest(blob.open(), "sha256").digest())
        key = hashlib.sha256(msgspec.msgpack.encode([digest, use, self._towers.identity])).digest()

        async def open_item() -> Item:
            item: Item = await run(Item.open, blob, use, self._towers, self._settings)
            self._keep(key, item)
            return item

        return digest, key, self.get(key) or await self._opening.get(key, open_item)

    def _keep(self, key: bytes, item: Item) -> None:
        limit = self._settings.size("media_spool")
        while self._items and (self._size + item.size > limit or len(self._items) >= self._most_items):
            self._size -= self._items.popitem(last=False)[1].size
        self._items[key], self._size = item, self._size + item.size
