"""When a router wants requests. Once started it wants them until it drains, with or without workers.

An unready router gets no connections, so it could not tell its clients why they must wait.
"""

import asyncio

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from transom.serving.http import Probe
from transom.serving.link import NOT_LISTENING
from transom_router.fleet.members import Fleet
from transom_router.http.drain import Drain

_MEETING_SECONDS = 10  # to link to the workers that are already there, and read their caches' keys
_POLL_SECONDS = 0.1


class Readiness:
    def __init__(self, fleet: Fleet, drain: Drain) -> None:
        self.discovery_problem: Probe = lambda: None
        self._fleet, self._drain = fleet, drain
        self._met_by = fleet.clock() + _MEETING_SECONDS
        self._could_serve = self._found_no_worker = False

    def unready(self) -> str | None:
        """For /ready. A start lasts until a request can first be served, which is what scripts wait for."""
        if self._drain.has_begun:
            return "the router is draining"
        problem = None if self._could_serve else self._fleet.unready()
        self._could_serve = problem is None
        return problem

    async def accepting(self, request: Request) -> Response:
        """For load balancers. A router that starts while the model loads must be reachable too."""
        self._found_no_worker |= self._fleet.clock() >= self._met_by and not self._may_be_at_fault()
        problem = None if self._found_no_worker and not self._drain.has_begun else self.unready()
        return JSONResponse({"status": problem or "ok"}, 503 if problem else 200)

    async def await_start(self) -> None:
        """The start ends whether or not anyone probes."""
        while self.unready():
            await asyncio.sleep(_POLL_SECONDS)

    def _may_be_at_fault(self) -> bool:
        """With a wrong secret or another model, it must not take the place of a router that can serve."""
        strangers = (w for w in self._fleet.workers if not w.info and w.problem != NOT_LISTENING)
        return bool(self.discovery_problem()) or any(strangers)
