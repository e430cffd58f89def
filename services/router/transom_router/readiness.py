"""When a router wants requests. Once started it wants them until it drains, with or without workers.

An unready router gets no connections, so it could not tell its clients why they must wait.
"""

import asyncio
import time
from collections.abc import Callable

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from transom.serving.http import Probe
from transom_router.drain import Drain

_MEETING_SECONDS = 10  # to link to the workers that are already there, and read their caches' keys
_POLL_SECONDS = 0.1


class Readiness:
    def __init__(
        self, cannot_serve: Probe, drain: Drain, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cannot_serve, self._drain, self._clock = cannot_serve, drain, clock
        self._has_started = False
        self._met_by = clock() + _MEETING_SECONDS

    def unready(self) -> str | None:
        """For /ready. A start lasts until a request can first be served, which is what scripts wait for."""
        if self._drain.has_begun:
            return "the router is draining"
        problem = None if self._has_started else self._cannot_serve()
        self._has_started = problem is None
        return problem

    async def accepting(self, request: Request) -> Response:
        """For load balancers. A router that starts while the model loads must be reachable too."""
        has_waited = self._clock() >= self._met_by and not self._drain.has_begun
        problem = None if has_waited else self.unready()
        return JSONResponse({"status": problem or "ok"}, 503 if problem else 200)

    async def await_start(self) -> None:
        """The start ends whether or not anyone probes."""
        while self.unready():
            await asyncio.sleep(_POLL_SECONDS)
