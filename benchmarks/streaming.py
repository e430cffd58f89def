"""Tokens a second that one router core streams over 512 connections, from a decoder that computes nothing.

python -m benchmarks.streaming. The router has a core to itself. The stand-in decoder and the clients share
another. It sends a step, of one token for each request, once the step before has begun to reach the clients,
so that tokens do not pile up into cheaper batches.
"""

import argparse
import asyncio
import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import replace

import httpx
import psutil
import uvloop
from prometheus_client import CollectorRegistry

from benchmarks.stack import free_port
from transom.checkpoint.spec import ModelSpec
from transom.families import read_spec
from transom.hub import fetch_model
from transom.kv.frames import ArenaSize
from transom.kv.layout import KVLayout
from transom.serving import http
from transom.serving.link_host import HEARTBEAT_SECONDS, LinkHost
from transom.settings.service import ServiceSettings
from transom.wire.codec import decode, encode
from transom.wire.messages import Changes, Generate, Hit, NextTokens, Started, Ticket, Watch
from transom.wire.status import EngineInfo, Load, RankMemory
from transom_cli.main import DEFAULT_MODEL

CONNECTIONS, STEPS = 512, 400


class InstantDecoder(LinkHost):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__("decode", ServiceSettings())
        layout, ranks = KVLayout.of(spec, 64, 4), [RankMemory(0, "", b"", None)]
        engine = EngineInfo(spec.config_digest, "", layout, "", 8192, CONNECTIONS, 8192, 0, (0, 8192), ranks)
        engine = replace(engine, arena=ArenaSize.split(1 << 20, 1 << 20))
        self.info, self._loads[0] = replace(self.info, engine=engine), Load()
        self.tickets: list[Ticket] = []

    async def run(self, port: int, stop: asyncio.Event) -> None:
        app, bound = self._create_app(CollectorRegistry()), http.bind("127.0.0.1", port)
        serving = asyncio.create_task(http.serve(app, bound, stop, self._end_streams))
        while not serving.done():
            self._broadcast(encode(self._loads.values()))
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def step(self, number: int) -> None:
        tokens = [1000 + (number * 7 + row * 13) % 20000 for row in range(len(self.tickets))]
        self._broadcast(encode([NextTokens(self.tickets, tokens)]))

    def _deliver(self, sender: str, payload: bytes) -> None:
        for message in decode(payload):
            if isinstance(message, Watch):
                self._reply(sender, encode([Changes(0, 0, [], [], [], snapshot=True)]))
            elif isinstance(message, Generate):
                self.tickets.append(message.ticket)
                self._reply(sender, encode([Started(message.ticket, Hit(0, 0), False, 0)]))


class Reader(asyncio.Protocol):
    """One for all connections. An HTTP client would be slower than the router."""

    def __init__(self) -> None:
        self.events, self.changed = 0, asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b"data: {")
        self.changed.set()

    async def await_events(self, count: int) -> None:
        while self.events < count:
            self.changed.clear()
            await asyncio.wait_for(self.changed.wait(), 60)


async def stream(decoder: InstantDecoder, port: int, router: psutil.Process) -> None:
    async with httpx.AsyncClient(trust_env=False) as client, asyncio.timeout(60):
        while True:
            with suppress(httpx.TransportError):
                if (await client.get(f"http://127.0.0.1:{port}/ready")).is_success:
                    break
            await asyncio.sleep(0.1)
    chat = {"messages": [{"role": "user", "content": "Hello"}], "stream": True, "return_token_ids": True}
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: transom\r\ncontent-length: {}\r\n\r\n{}"
    reader, request = Reader(), head.format(len(json.dumps(chat)), json.dumps(chat)).encode()
    for _ in range(CONNECTIONS):
        connection, _ = await asyncio.get_running_loop().create_connection(lambda: reader, "127.0.0.1", port)
        connection.write(request)
    async with asyncio.timeout(60):
        while len(decoder.tickets) < CONNECTIONS:
            await asyncio.sleep(0.05)
    for first in range(0, 3 * STEPS, STEPS):
        began, used = time.perf_counter(), sum(router.cpu_times()[:2])
        for step in range(first, first + STEPS):
            decoder.step(step)
            await reader.await_events(step * CONNECTIONS + 1)
        await reader.await_events((first + STEPS) * CONNECTIONS)
        seconds, used = time.perf_counter() - began, sum(router.cpu_times()[:2]) - used
        print(
            f"{STEPS * CONNECTIONS / seconds:,.0f} tokens/s, with the router's core {used / seconds:.0%} busy"
        )


async def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    folder, ports, stop = (
        fetch_model(DEFAULT_MODEL, weights=False),
        (free_port(), free_port()),
        asyncio.Event(),
    )
    decoder, (own_core, *other_cores) = InstantDecoder(read_spec(folder)), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [own_core])
    flags = (f"--port={ports[0]}", f"--decode-url=http://127.0.0.1:{ports[1]}")
    router = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "transom_cli", "router", folder, *flags
    )
    os.sched_setaffinity(0, other_cores or [own_core])
    serving = asyncio.create_task(decoder.run(ports[1], stop))
    try:
        await stream(decoder, ports[0], psutil.Process(router.pid))
    finally:
        router.kill()
        stop.set()
        await asyncio.gather(serving, router.wait())


if __name__ == "__main__":
    uvloop.run(main())
