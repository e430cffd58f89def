"""A worker's HTTP front. It relays between links and the first rank, and dies with any rank."""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from transom.engine.config import EngineConfig
from transom.errors import SetupError
from transom.serving import http
from transom.serving.link import LINK_PATH
from transom.serving.outlet import Outlet
from transom.serving.pipe import FRONT, pack, unpack
from transom.serving.ranks.node import run_node
from transom.serving.ranks.processes import first_death, kill, start_ranks
from transom.serving.settings import ServiceSettings
from transom.serving.worker_metrics import worker_registry
from transom.wire.codec import MAX_FRAME_BYTES, FrameSplitter, WireError, decode, encode
from transom.wire.messages import WIRE_VERSION, Command, EngineInfo, LinkLost, Load, Role, WorkerInfo

logger = logging.getLogger(__name__)

_LOADING_HEARTBEAT_SECONDS = 0.5
_DRAIN_POLL_SECONDS = 0.05


class Front:
    def __init__(self, role: Role, settings: ServiceSettings) -> None:
        if not settings.internal_secret and not settings.on_loopback:
            raise SetupError(
                f"a worker on {settings.host} needs TRANSOM_INTERNAL_SECRET, as it is not loopback"
            )
        self.settings = settings
        self.info = WorkerInfo(f"{role}-{secrets.token_hex(4)}", role, os.getpid())
        self._loads = {0: Load()}
        self._heard_at = 0.0
        self._clients: dict[str, Outlet] = {}
        self._stopping = False

    async def run(self, engine_module: str, model: str, config: EngineConfig) -> int:
        """Serve until drained or until the engine's death, and return the exit status."""
        if config.node_rank:
            return await run_node(self.info.id, engine_module, model, self.settings, config)
        bound = http.bind(self.settings.host, self.settings.port)
        signalled, stop = http.stop_on_signals(), asyncio.Event()
        ranks = await start_ranks(engine_module, self.info.id, model, self.settings, config)
        self._pipe = ranks[0].writer

        async with asyncio.TaskGroup() as group:
            death, draining = group.create_task(first_death(ranks)), group.create_task(self._drain(signalled))
            for task in (death, draining):
                task.add_done_callback(lambda _: stop.set())
            others = [
                group.create_task(work) for work in (self._relay(ranks[0].reader), self._beat_while_loading())
            ]
            await http.serve(self._create_app(), bound, stop, self._end_streams)
            status = death.result() if death.done() else 0
            for pending in (death, draining, *others):
                pending.cancel()
        await kill(ranks)
        return status

    def to_engine(self, sender: str, payload: bytes) -> None:
        if not self._pipe.is_closing():
            self._pipe.write(pack([(sender, payload)]))

    def from_engine(self, address: str, payload: bytes) -> None:
        if outlet := self._clients.get(address):
            outlet.put(payload)

    async def _relay(self, reader: asyncio.StreamReader) -> None:
        splitter = FrameSplitter()
        with suppress(ConnectionError):
            while data := await reader.read(1 << 18):
                self._heard_at = time.monotonic()
                for packet in splitter.feed(data):
                    for address, payload in unpack(packet):
                        if address == FRONT:
                            self._note_engine_state(payload)
                        else:
                            self.from_engine(address, payload)

    def _note_engine_state(self, payload: bytes) -> None:
        for message in decode(payload):
            if isinstance(message, Load):
                self._loads[message.domain] = message
            elif isinstance(message, EngineInfo):
                self.info = replace(self.info, engine=message)
                logger.info("%s is ready", self.info.id)
                payload = encode([*self._loads.values(), self.info])
        self._broadcast(payload)

    async def _beat_while_loading(self) -> None:
        """Afterwards the engine's own reports are the heartbeat, so a frozen engine falls silent."""
        while self.info.engine is None:
            self._broadcast(encode(self._loads.values()))
            await asyncio.sleep(_LOADING_HEARTBEAT_SECONDS)

    async def _drain(self, signalled: asyncio.Event) -> None:
        """After a signal, routers move or finish what runs here. A second signal cuts that short."""
        await signalled.wait()
        signalled.clear()
        self.info = replace(self.info, draining=True)
        self._broadcast(encode([self.info]))
        if requests := sum(load.running + load.waiting for load in self._loads.values()):
            logger.info("draining %d requests", requests)
        deadline = time.monotonic() + self.settings.drain_timeout
        while self._has_work() and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            if signalled.is_set():
                break

    def _has_work(self) -> bool:
        loads = self._loads.values()
        return any(
            load.running or load.waiting or (load.store and load.store.unwritten_pages) for load in loads
        )

    def _broadcast(self, payload: bytes) -> None:
        for outlet in self._clients.values():
            outlet.put(payload)

    def _end_streams(self) -> None:
        self._stopping = True
        for outlet in self._clients.values():
            outlet.close()

    def _unhealthy(self) -> str | None:
        if self._stopping:
            return "the worker is stopping"
        silent = self.info.engine and time.monotonic() - self._heard_at > self.settings.link_timeout
        return "the engine has stopped responding" if silent else None

    def _unready(self) -> str | None:
        if self.info.draining:
            return "the worker is draining"
        return self._unhealthy() if self.info.engine else "the model is loading"

    def _check_caller(self, request: Request) -> None:
        secret = self.settings.internal_secret
        if secret and not http.has_bearer_token(request, secret):
            raise HTTPException(401, "the internal secret is missing or wrong")
        if problem := self._unhealthy():
            raise HTTPException(503, problem)

    async def _stream(self, link: str) -> AsyncIterator[bytes]:
        outlet = self._clients[link] = Outlet()
        outlet.put(encode([*self._loads.values(), self.info]))
        try:
            async for data in outlet:
                yield data
        finally:
            del self._clients[link]
            self.to_engine(link, encode([LinkLost("its stream ended")]))

    def _create_app(self) -> FastAPI:
        metrics = worker_registry(self.info.role, self._loads.values())
        app = http.create_app(self.info.id, metrics, unhealthy=self._unhealthy, unready=self._unready)
        path = LINK_PATH.format(version=WIRE_VERSION, link="{link}")

        @app.get(path)
        async def open_link(request: Request, link: str) -> Response:
            self._check_caller(request)
            if link in self._clients or not link.isalnum():
                raise HTTPException(409, "a link needs a fresh name of letters and digits")
            return StreamingResponse(self._stream(link), media_type="application/octet-stream")

        @app.post(path)
        async def take_commands(request: Request, link: str) -> Response:
            self._check_caller(request)
            try:
                body = await http.read_body(request, 2 * MAX_FRAME_BYTES, self.settings.link_timeout)
                payloads = FrameSplitter().feed(body)
                if not all(
                    isinstance(message, Command) for payload in payloads for message in decode(payload)
                ):
                    raise WireError("only commands may be posted")
            except (http.BodyTooLarge, WireError, TimeoutError, ClientDisconnect) as error:
                raise HTTPException(400, str(error) or "the body did not arrive") from error
            if link not in self._clients or self.info.engine is None:
                raise HTTPException(409, "the link's stream is not open, or the model is loading")
            for payload in payloads:
                self.to_engine(link, payload)
            return Response(status_code=204)

        return app
