"""A front's engine processes: one for each of this machine's ranks. When one ends, they all do."""

import asyncio
import logging
import os
import secrets
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import msgspec

from transom.errors import SETUP_EXIT_STATUS, SetupError
from transom.serving import http
from transom.serving.process import describe_exit, start_module
from transom.settings.engine import EngineConfig
from transom.settings.service import ServiceSettings
from transom.text import is_loopback
from transom.transport.store.loopback import confining_variables, stays_on_loopback
from transom.wire.codec import frame
from transom.worker.pipe import EngineStart

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 0.5


@dataclass(frozen=True)
class RankProcess:
    rank: int
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


async def start_ranks(
    module: str, worker_id: str, model: str, service: ServiceSettings, config: EngineConfig
) -> list[RankProcess]:
    first, ranks = config.node_rank * config.local_ranks, []
    address = config.rendezvous_address() if config.nodes > 1 else ("127.0.0.1", 0)
    if service.on_loopback and not is_loopback(address[0]):
        raise SetupError(f"a worker that meets at {address[0]} needs a --host that other machines can reach")
    secret = (service.internal_secret or "") if config.nodes > 1 else secrets.token_hex(16)
    variables = os.environ | (confining_variables() if stays_on_loopback(config, service.host) else {})
    for rank in range(first, first + config.local_ranks):
        with ExitStack() as passed:
            ours, theirs = socket.socketpair()
            descriptors = [passed.enter_context(theirs).fileno()]
            if rank == 0 and config.ranks > 1:
                listener = passed.enter_context(
                    http.bind(service.host if config.nodes > 1 else address[0], address[1])
                )
                listener.listen(config.ranks)
                address = address[0], listener.getsockname()[1]
                descriptors.append(listener.fileno())
            process = await start_module(module, str(descriptors[0]), pass_fds=descriptors, env=variables)
        reader, writer = await asyncio.open_connection(sock=ours)
        start = EngineStart(worker_id, model, service, config, rank, address, secret, descriptors[-1])
        writer.write(frame(msgspec.msgpack.encode(start)))
        ranks.append(RankProcess(rank, process, reader, writer))
    return ranks


async def first_death(ranks: list[RankProcess]) -> int:
    """Return the status with which the worker should exit."""
    deaths = [asyncio.create_task(rank.process.wait()) for rank in ranks]
    try:
        first, _ = await asyncio.wait(deaths, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(deaths, timeout=_LAST_WORDS_SECONDS)  # the first to go may not be the cause
    finally:
        for death in deaths:
            death.cancel()
    if any(rank.process.returncode == SETUP_EXIT_STATUS for rank in ranks):
        return SETUP_EXIT_STATUS
    for rank, death in zip(ranks, deaths, strict=True):
        if death in first:
            logger.error("the engine of rank %d %s", rank.rank, describe_exit(death.result()))
    return 1


async def kill(ranks: list[RankProcess]) -> None:
    for rank in ranks:
        with suppress(ProcessLookupError):
            rank.process.kill()
    for rank in ranks:
        await rank.process.wait()
