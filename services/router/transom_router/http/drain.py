"""How a router stops without failing a request."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 1.0  # a client whose stream has just ended may send its next request on that connection


class Drain:
    """After a signal, it takes connections for `delay`, and then only finishes with those that it has.

    Every answer from the signal on closes its connection, which sends its client to another router.
    """

    def __init__(self, delay: float, timeout: float) -> None:
        self.has_begun = False
        self._delay, self._timeout = delay, timeout
        self._requests, self._quiet_at = 0, 0.0

    def watch(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_closing(message: Message) -> None:
                if self.has_begun and "status" in message:
                    message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
                await send(message)

            self._requests += 1
            try:
                await app(scope, receive, send_closing)
            finally:
                self._requests -= 1
                self._quiet_at = time.monotonic() + _QUIET_SECONDS

        return watched

    async def run(self, signalled: asyncio.Event, stop_listening: Callable[[], None]) -> None:
        """Return when the router should end. A second signal cuts that short."""
        await signalled.wait()
        signalled.clear()
        self.has_begun = True
        if self._timeout:
            logger.info("draining %d requests", self._requests)
        with suppress(TimeoutError):
            await asyncio.wait_for(signalled.wait(), self._delay)
        stop_listening()
        deadline = time.monotonic() + self._timeout
        while not signalled.is_set() and (now := time.monotonic()) < deadline:
            if not self._requests and now > self._quiet_at:
                logger.info("drained")
                return
            await asyncio.sleep(_POLL_SECONDS)
