"""One of a worker's engine processes, behind a pipe to the front. The first rank also runs the step loop."""

import os
import signal
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import msgspec
import torch

from transom.checkpoint.grammar import STACK_BYTES, GrammarCompiler
from transom.engine.build import build_engine
from transom.engine.rank import Rank
from transom.engine.sampling.guides import Guides
from transom.errors import SetupError
from transom.garbage import settle_collector
from transom.hub import fetch_model, origin_of
from transom.kernels.device import choose_device
from transom.kv.cache import KVCache
from transom.paths import cache_folder
from transom.scheduler.core import Scheduler
from transom.scheduler.loop import EngineLoop
from transom.serving.logs import configure_logging
from transom.settings.limits import SchedulerConfig
from transom.settings.role import WorkerRole
from transom.vital import start_vital_thread
from transom.wire.codec import FrameSplitter, decode, encode
from transom.wire.messages import Message
from transom.wire.outcome import Outcome
from transom.wire.status import Load, WorkerInfo
from transom.wire.work import Introduce, StoreCall, Work
from transom.worker.pipe import FRONT, STORE, EngineStart, pack, unpack
from transom.worker.ranks.crew import Crew, follow
from transom.worker.ranks.line import Ready
from transom.worker.ranks.meeting import meet
from transom.worker.shared_memory import free_shared_memory, require_shared_memory

MakeScheduler = Callable[[KVCache, SchedulerConfig, Callable[[Work], None]], Scheduler]


class EngineProcess:
    def __init__(self, role: WorkerRole) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the front decides when to stop
        self._pipe = socket.socket(fileno=int(sys.argv[1]))
        self._sending = threading.Lock()
        self._payloads = self._read_payloads()
        start = msgspec.msgpack.decode(next(self._payloads), type=EngineStart)
        self._service, name = start.service, f"{role.name} rank {start.rank}" if start.rank else role.name
        configure_logging(name, start.service)

        if os.environ.get("XDG_CACHE_HOME"):  # Triton ignores it, and a new pod would compile everything
            os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder("triton")))
        torch.set_num_threads(1)  # the CPU kernels have threads of their own, and two pools would fight
        if start.rank % start.engine.local_ranks == 0:
            uses_nccl = start.engine.ranks > 1 and choose_device(start.engine.device).type == "cuda"
            require_shared_memory(free_shared_memory(), uses_nccl=uses_nccl)
        self._meeting = meeting = meet(start, role.name)
        folder = fetch_model(start.model, start.service.revision, weights=True)
        self._origin = origin_of(folder)
        self._engine = build_engine(folder, role, meeting.config, meeting.mesh, meeting.least)
        if role.samples and not meeting.mesh.tensor.rank:
            threading.stack_size(STACK_BYTES)
            size = self._engine.spec.vocab_size
            self._engine.runner.guides = Guides(GrammarCompiler(folder), size)
        if start.service.on_loopback:
            os.environ["UCX_NET_DEVICES"] = "lo"  # NIXL's port has no authentication
        self._rank = Rank(self._engine, role, meeting.config, meeting.worker_id, meeting.rank, start.service)
        configure_logging(name, start.service)  # importing NIXL closes existing handlers
        if start.rank % start.engine.local_ranks == 0:
            self._rank.agent.announce(on_loopback=start.service.on_loopback)
        settle_collector()

    def run(self, make_scheduler: MakeScheduler) -> None:
        meeting, rank = self._meeting, self._rank
        ready = Ready(
            rank.agent.memory, self._engine.scheduler_config.kv_format, rank.store_identity, self._origin
        )
        if not meeting.rank:
            self._lead([ready, *(line.expect(Ready) for line in meeting.lines)], make_scheduler)
            return
        [line] = meeting.lines
        line.send(ready)
        line.allow_silence(line.expect(int) / 1000)
        self._pipe.sendall(pack([]))  # its front takes any word as a sign that it is ready
        follow(rank, line, leads_domain=not meeting.mesh.tensor.rank)

    def _lead(self, ranks: list[Ready], make_scheduler: MakeScheduler) -> None:
        engine, config, service = self._engine, self._meeting.config, self._service
        for number, rank in enumerate(ranks):
            if conflict := self._origin.conflict(rank.origin, "rank 0"):
                raise SetupError(f"rank {number} cannot join: {conflict}")
        if len(formats := {rank.kv_format for rank in ranks} - {""}) > 1:
            raise SetupError(f"the worker's machines have different models: {' and '.join(sorted(formats))}")
        if len({rank.memory.backend for rank in ranks}) > 1:
            raise SetupError("the worker's machines differ in --nixl-backend")
        for line in self._meeting.lines:
            line.allow_silence(service.link_timeout)
            line.send(round(service.link_timeout * 1000))

        def submit(domain: int, work: Work) -> None:
            crew.submit(domain, work)

        limits = replace(
            engine.scheduler_config,
            queue_seconds=service.queue_timeout,
            lease_seconds=service.link_timeout,
            store=_shared_store([rank.store for rank in ranks]),
            store_seconds=config.store_timeout,
        )
        schedulers = [
            make_scheduler(
                KVCache(engine.layout, engine.sizes), replace(limits, domain=domain), partial(submit, domain)
            )
            for domain in range(config.dp)
        ]
        loop = EngineLoop(schedulers, submit, self._send, self._rank.measure_experts, service.step_timeout)
        self._staying = set(range(config.dp))
        self._crew = crew = Crew(self._rank, self._meeting.lines, config.tp, partial(self._end, loop))
        start_vital_thread(partial(self._receive, loop, crew))
        info = schedulers[0].describe(engine.spec.config_digest, [rank.memory for rank in ranks])
        self._send(
            [(FRONT, replace(info, origin=self._origin))], [scheduler.load() for scheduler in schedulers]
        )
        while True:
            loop.turn()

    def _end(self, loop: EngineLoop, domain: int, work: Work, outcome: Outcome) -> None:
        if not (isinstance(work, StoreCall) and work.op == "vacate"):
            loop.end(domain, work, outcome)
            return
        self._staying.remove(domain)
        if not self._staying:
            with self._sending:
                self._pipe.sendall(pack([(STORE, b"")]))

    def _receive(self, loop: EngineLoop, crew: Crew) -> None:
        for payload in self._payloads:
            for sender, messages in unpack(payload):
                if sender == STORE:
                    for domain in list(self._staying):
                        crew.submit(domain, StoreCall("vacate", "full", [], seconds=float(messages)))
                    continue
                for message in decode(messages):
                    if isinstance(message, WorkerInfo):
                        crew.introduce(Introduce(sender, message.memories))
                    else:
                        loop.deliver(sender, message)

    def _send(self, outbox: list[tuple[str, Message]], loads: list[Load]) -> None:
        # Loads go first, so that whoever sees a request end also sees its pages released.
        experts, transports = self._rank.expert_use, self._crew.transports
        by_address: defaultdict[str, list[Message]] = defaultdict(list)
        by_address[FRONT] += [
            load if load.domain else replace(load, experts=experts, transports=transports) for load in loads
        ]
        for address, message in outbox:
            by_address[address].append(message)
        packet = pack([(address, encode(messages)) for address, messages in by_address.items() if messages])
        with self._sending:
            self._pipe.sendall(packet)

    def _read_payloads(self) -> Iterator[bytes]:
        splitter = FrameSplitter()
        while data := self._pipe.recv(1 << 18):
            yield from splitter.feed(data)


def _shared_store(identities: list[str]) -> str:
    """With a directory on each machine, only a worker that is spread alike finds all of a page's heads."""
    return "+".join(dict.fromkeys(identities)) if all(identities) else ""
