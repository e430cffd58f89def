"""A worker's engine process: the step loop and a NIXL agent, behind a pipe to the front."""

import logging
import os
import signal
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NoReturn

import msgspec
import torch
from torch import Tensor

from transom.engine.build import Engine, build_engine
from transom.engine.loop import EngineLoop
from transom.errors import SETUP_EXIT_STATUS, SetupError
from transom.kv.layout import PoolName, Tier
from transom.models.source import fetch_model
from transom.scheduler.core import Scheduler
from transom.serving.logs import configure_logging
from transom.serving.pipe import FRONT, EngineStart, pack, unpack
from transom.transport.agent import Agent
from transom.transport.store.client import StoreClient
from transom.transport.store.select import open_store
from transom.wire.codec import FrameSplitter, decode, encode
from transom.wire.messages import Load, Message, Role

logger = logging.getLogger(__name__)


class EngineProcess:
    def __init__(self, role: Role) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the front decides when to stop
        self._pipe = socket.socket(fileno=int(sys.argv[1]))
        self._payloads = self._read_payloads()
        start = msgspec.msgpack.decode(next(self._payloads), type=EngineStart)
        configure_logging(role, start.service.log_level)

        torch.set_num_threads(1)  # the CPU kernels have threads of their own, and two pools would fight
        engine = build_engine(fetch_model(start.model, weights=True), role, start.engine)
        self._store = open_store(start.engine)
        config = replace(
            engine.scheduler_config,
            queue_seconds=start.service.queue_timeout,
            lease_seconds=start.service.link_timeout,
            store=self._store.identity if self._store else "",
            store_seconds=start.engine.store_timeout,
        )
        self.engine: Engine = replace(engine, scheduler_config=config)

        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        if start.service.on_loopback:
            os.environ["UCX_NET_DEVICES"] = "lo"  # NIXL's port has no authentication
        host_pools = {
            name: pool if role == "decode" else pool[:0] for name, pool in engine.runner.host.pools.items()
        }
        self.agent = Agent(start.worker_id, engine.runner.pools, host_pools)
        configure_logging(role, start.service.log_level)  # importing NIXL closes existing handlers

    def make_loop(self, scheduler: Scheduler) -> EngineLoop:
        runner, timeout = self.engine.runner, scheduler.config.store_seconds
        loop = EngineLoop(scheduler, runner, self.send, lambda call: client.submit(call))
        if self._store:
            pools: dict[Tier, dict[PoolName, Tensor]] = {"device": runner.pools, "host": runner.host.pools}
            client: StoreClient = StoreClient(self._store, pools, timeout, partial(loop.deliver, ""))
        return loop

    def run(
        self, scheduler: Scheduler, turn: Callable[[], None], deliver: Callable[[str, Message], None]
    ) -> NoReturn:
        def receive() -> None:
            for payload in self._payloads:
                for sender, messages in unpack(payload):
                    for message in decode(messages):
                        deliver(sender, message)

        start_vital_thread(receive)
        info = scheduler.describe(self.engine.spec.config_digest, [self.agent.memory])
        self.send([(FRONT, info)], scheduler.load())
        while True:
            turn()

    def send(self, outbox: list[tuple[str, Message]], load: Load) -> None:
        # The load goes first, so that whoever sees a request end also sees its pages released.
        by_address: defaultdict[str, list[Message]] = defaultdict(list, {FRONT: [load]})
        for address, message in outbox:
            by_address[address].append(message)
        self._pipe.sendall(pack([(address, encode(messages)) for address, messages in by_address.items()]))

    def _read_payloads(self) -> Iterator[bytes]:
        splitter = FrameSplitter()
        while data := self._pipe.recv(1 << 18):
            yield from splitter.feed(data)


def start_vital_thread(function: Callable[[], object]) -> None:
    threading.Thread(target=run_and_exit, args=(function,), daemon=True).start()


def run_and_exit(function: Callable[[], object]) -> NoReturn:
    """End the whole process when `function` does, skipping the teardown in which NIXL crashes."""
    status = 0
    try:
        function()
    except SetupError as error:
        logger.error("%s", error)
        status = SETUP_EXIT_STATUS
    except (BrokenPipeError, ConnectionResetError):
        pass  # the front has gone
    except BaseException:
        logger.exception("the engine failed")
        status = 1
    sys.stderr.flush()
    os._exit(status)
