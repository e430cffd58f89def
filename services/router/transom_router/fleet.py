"""The workers that a router knows, each behind a link that is kept open."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from transom.serving.link import Link, LinkError
from transom.serving.settings import ServiceSettings
from transom.wire.codec import encode
from transom.wire.messages import (
    Command,
    EngineInfo,
    Failed,
    Load,
    Message,
    Role,
    Started,
    Ticket,
    Tokens,
    WorkerInfo,
)
from transom_router.errors import ApiError

logger = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.25

Update = Started | Tokens | Failed


class Worker:
    """Whichever process answers at one URL."""

    def __init__(self, role: Role, url: str, config_digest: str) -> None:
        self.role, self.url = role, url
        self.info: WorkerInfo | None = None
        self.load = Load()
        self.listeners: dict[Ticket, Callable[[Update], None]] = {}
        self.problem = "it has not been reached yet"
        self._config_digest = config_digest
        self._link: Link | None = None

    @property
    def engine(self) -> EngineInfo | None:
        """Set while the worker is ready."""
        return self.info.engine if self.info else None

    def send(self, command: Command) -> None:
        if self._link:
            self._link.send(encode([command]))

    def status(self) -> dict[str, Any]:
        return {
            "id": self.info.id if self.info else None,
            "role": self.role,
            "url": self.url,
            "pid": self.info.pid if self.info else None,
            "ready": self.engine is not None,
            "problem": None if self.engine else self.problem,
            "running": self.load.running,
            "waiting": self.load.waiting,
            "pools": {"full": asdict(self.load.full), "window": asdict(self.load.window)},
        }

    async def stay_connected(self, settings: ServiceSettings) -> None:
        while True:
            self._link = Link(self.url, settings, self._receive)
            reason = await self._link.run()
            if self.info:
                logger.warning("lost %s: %s", self.info.id, reason)
            elif reason != self.problem:
                logger.debug("cannot use the %s worker at %s: %s", self.role, self.url, reason)
            self._link, self.info, self.load, self.problem = None, None, Load(), reason
            self.fail_requests(f"the {self.role} worker was lost: {reason}")
            await asyncio.sleep(_RECONNECT_SECONDS)

    def fail_requests(self, reason: str) -> None:
        for ticket, listener in list(self.listeners.items()):
            listener(Failed(ticket, "lost", reason))

    def _receive(self, messages: list[Message]) -> None:
        for message in messages:
            match message:
                case Tokens() | Started() | Failed():
                    if listener := self.listeners.get(message.ticket):
                        listener(message)
                case Load():
                    self.load = message
                case WorkerInfo():
                    if message.role != self.role:
                        raise LinkError(f"it is a {message.role} worker")
                    if message.engine and message.engine.config_digest != self._config_digest:
                        raise LinkError("it serves a different model")
                    self.info, self.problem = message, "it is loading the model"


class Fleet:
    def __init__(self, workers: list[Worker]) -> None:
        self.workers = workers

    def ready(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers if worker.role == role and worker.engine]

    def unready(self) -> str | None:
        for role in ("decode", "prefill"):
            if not self.ready(role):
                problems = {worker.problem for worker in self.workers if worker.role == role}
                return f"no {role} worker is ready: {'; '.join(sorted(problems))}"
        if not any(map(self._prefillers_for, self.ready("decode"))):
            formats = {
                f"{worker.role} has '{worker.engine.kv_format}'" for worker in self.workers if worker.engine
            }
            return f"no prefill and decode workers share a KV format: {'; '.join(sorted(formats))}"
        return None

    def max_context(self) -> int | None:
        """What every ready worker can hold."""
        return min((worker.engine.max_context for worker in self.workers if worker.engine), default=None)

    def place(self) -> tuple[Worker, Worker]:
        """The least busy decoder, and the least busy prefiller that it can pair with."""
        if problem := self.unready():
            raise ApiError(503, problem, code="no_worker")
        decoder = min(filter(self._prefillers_for, self.ready("decode")), key=lambda w: len(w.listeners))
        return decoder, min(self._prefillers_for(decoder), key=lambda w: w.load.running + w.load.waiting)

    def _prefillers_for(self, decoder: Worker) -> list[Worker]:
        assert decoder.engine is not None
        return [
            w for w in self.ready("prefill") if w.engine and w.engine.kv_format == decoder.engine.kv_format
        ]
