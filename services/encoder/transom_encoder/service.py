"""The encoder's process. Its event loop only passes messages, so links stay alive under any load."""

import asyncio
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import msgspec
import torch
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from transom.engine.hardware.numa import bind_to_gpu
from transom.errors import MediaError
from transom.families import read_spec
from transom.hub import fetch_towers, origin_of
from transom.kernels.device import choose_device, choose_dtype, use_in_this_thread
from transom.models.towers.load import load_towers
from transom.models.towers.memory import reserve_peak
from transom.serving import http
from transom.serving.commit import share_commit
from transom.serving.link_host import HEARTBEAT_SECONDS, LinkHost
from transom.serving.logs import configure_logging, log_request
from transom.settings.engine import DeviceConfig
from transom.settings.service import ServiceSettings
from transom.transport.agent import Agent
from transom.wire.codec import MAX_FRAME_BYTES, decode, encode
from transom.wire.media import INSPECT_PATH, SOURCE_PATH, Inspect
from transom.wire.messages import WIRE_VERSION, Abort, Embed, Failed, Message
from transom.wire.status import EncoderInfo, Load
from transom_encoder.batcher import Batcher
from transom_encoder.cache import EmbeddingCache
from transom_encoder.files.limits import MOST_RATE
from transom_encoder.leases import Leases
from transom_encoder.library import Library
from transom_encoder.metrics import Metrics
from transom_encoder.pipeline import Pipeline
from transom_encoder.readers.pool import Readers
from transom_encoder.settings import MediaSettings
from transom_encoder.spool import SpoolFull

logger = logging.getLogger(__name__)

_MOST_UPLOADS, _UPLOAD_SECONDS = 16, 60
_CHUNK_BYTES = 1 << 20


class Encoder(LinkHost):
    def __init__(self, service: ServiceSettings, settings: MediaSettings) -> None:
        super().__init__("encoder", service)
        self._media, self._metrics = settings, Metrics()
        self._inspections, self._uploads = 0, asyncio.Semaphore(_MOST_UPLOADS)
        self._metrics.jobs.set_function(self._jobs)
        self._device_thread = ThreadPoolExecutor(1, "device")

    async def run(self, model: str, config: DeviceConfig) -> None:
        bound = http.bind(self.settings.host, self.settings.port)
        signalled, stop = http.stop_on_signals(), asyncio.Event()
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(work) for work in (self._work(model, config), self._beat())]
                group.create_task(self._drain(signalled)).add_done_callback(lambda _: stop.set())
                await http.serve(self._create_routes(model), bound, stop, self._end_streams)
                for task in tasks:
                    task.cancel()
        except ExceptionGroup as errors:  # before Python 3.11.4, `except*` would wrap what it raises
            raise errors.exceptions[0] from None

    async def _work(self, model: str, config: DeviceConfig) -> None:
        self._readers = Readers(self._media, config.threads or len(os.sched_getaffinity(0)))
        loading = asyncio.get_running_loop().run_in_executor(self._device_thread, self._load, model, config)
        encoder, _ = await asyncio.gather(loading, self._readers.start())
        self.info = replace(self.info, encoder=encoder)
        self._broadcast(encode([self.info]))
        logger.info("%s is ready", self.info.id)
        try:
            await self._batcher.run()
        finally:
            self._cache.close()

    def _load(self, model: str, config: DeviceConfig) -> EncoderInfo:
        spec = read_spec(folder := fetch_towers(model, self.settings.revision))
        dtype = choose_dtype(config.dtype, device := choose_device(config.device))
        use_in_this_thread(device)
        bind_to_gpu(device)
        torch.set_num_threads(config.threads or len(os.sched_getaffinity(0)))
        towers = load_towers(folder, spec, self._media, dtype, device)
        reserve_peak(towers, device, self._media.max_pixels, MOST_RATE)
        self._cache = EmbeddingCache(self._media, spec.hidden_size, dtype)
        self._batcher = Batcher(towers, self._device_thread, self._metrics, self.settings.step_timeout)
        self._library = Library(towers, self._media, self.settings, self._readers)
        pipeline = Pipeline(self._library, self._cache, self._batcher, self._metrics, self._readers)
        self._leases = Leases(pipeline, spec.hidden_size, self.settings, self._answer)
        if self.settings.on_loopback:
            os.environ["UCX_NET_DEVICES"] = "lo"  # NIXL's port has no authentication
        self._agent = Agent(
            self.info.id, {"embeddings": self._leases.pool}, backend=self.settings.nixl_backend
        )
        configure_logging("encoder", self.settings)  # importing NIXL closes existing handlers
        self._agent.announce(on_loopback=self.settings.on_loopback)
        origin = origin_of(folder, text=False)
        return EncoderInfo(spec.config_digest, towers.identity, self._agent.memory, origin)

    async def _beat(self) -> None:
        while True:
            self._loads[0] = Load(running=self._jobs())
            self._broadcast(encode(self._loads.values()))
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _jobs(self) -> int:
        return self._inspections + len(self._leases.tasks) if self.info.is_loaded else 0

    def _has_work(self) -> bool:
        return self._jobs() > 0

    def _why_full(self) -> str | None:
        limit = self._media.max_media_queue
        return f"the encoder is at its limit of {limit} jobs" if self._jobs() >= limit else None

    def _answer(self, client: str, message: Message) -> None:
        self._reply(client, encode([message]))

    def _deliver(self, sender: str, payload: bytes) -> None:
        for message in decode(payload) if self.info.is_loaded else ():
            if isinstance(message, Embed) and (reason := self._why_full()):
                self._answer(sender, Failed(message.ticket, "overloaded", reason))
            else:
                if isinstance(message, Abort):
                    self._library.spool.release(message.ticket.request)
                self._leases.handle(sender, message)

    def _create_routes(self, model: str) -> FastAPI:
        app = self._create_app(self._metrics.registry)
        share_commit(app, model, self.settings)
        app.post(INSPECT_PATH.format(version=WIRE_VERSION))(self._inspect)
        app.get(SOURCE_PATH.format(version=WIRE_VERSION, key="{key}"))(self._lend)
        return app

    async def _inspect(self, request: Request) -> Response:
        self._check_caller(request)
        if problem := self._unready():
            raise HTTPException(503, problem)
        if reason := self._why_full():
            raise self._refusal(429, reason)
        self._inspections += 1
        try:
            async with asyncio.timeout(self.settings.queue_timeout):
                inspected = await self._read_and_inspect(request)
        except MediaError as error:
            raise self._refusal(422, str(error)) from error
        except SpoolFull as error:
            raise self._refusal(429, str(error)) from error
        except TimeoutError as error:
            raise self._refusal(429, "it waited too long for an encoder") from error
        except OSError as error:
            raise self._refusal(429, f"the encoder cannot take the file now: {error.strerror}") from error
        except (http.BodyTooLarge, msgspec.MsgspecError, ClientDisconnect) as error:
            raise HTTPException(400, str(error)) from error
        finally:
            self._inspections -= 1
        self._metrics.inspections.labels("ok").inc()
        return Response(inspected)

    async def _read_and_inspect(self, request: Request) -> bytes:
        async with self._uploads:  # the bytes are in memory until they are in a file
            asked = msgspec.msgpack.decode(
                await http.read_body(request, MAX_FRAME_BYTES, _UPLOAD_SECONDS), type=Inspect
            )
            log_request(asked.claim, "inspecting media", worker=self.info.id, kind=asked.use.kind)
            blob, asked = await self._library.write(asked), replace(asked, content=b"")
        return msgspec.msgpack.encode(await http.while_connected(request, self._library.inspect(asked, blob)))

    def _refusal(self, status: int, reason: str) -> HTTPException:
        self._metrics.inspections.labels("overloaded" if status == 429 else "invalid").inc()
        return HTTPException(status, reason)

    async def _lend(self, request: Request, key: str) -> Response:
        self._check_caller(request)
        try:
            item = self._library.spool.get(bytes.fromhex(key)) if self.info.is_loaded else None
        except ValueError:
            item = None
        if item is None:
            raise HTTPException(404, "this encoder does not have the item")
        chunks: Iterator[bytes] = iter(partial(item.blob.open().read, _CHUNK_BYTES), b"")
        return StreamingResponse(chunks, media_type="application/octet-stream")
