"""When a router wants requests."""

import asyncio

import pytest

from transom.serving.link import NOT_LISTENING
from transom_router.fleet.members import Fleet
from transom_router.fleet.worker import Worker
from transom_router.http.drain import Drain
from transom_router.http.readiness import Readiness


@pytest.mark.parametrize(
    ("worker_problem", "discovery_problem", "accepts"),
    [
        (NOT_LISTENING, None, True),
        ("it answered 401", None, False),
        (NOT_LISTENING, "it answered 403", False),
    ],
)
def test_a_router_that_starts_without_workers_accepts_unless_it_may_be_at_fault(
    worker_problem, discovery_problem, accepts
):
    now, drain = 0.0, Drain(0, 0)
    fleet = Fleet("", lambda: now)
    fleet.workers.append(Worker("decode", "http://decoder", print, problem=worker_problem))
    readiness = Readiness(fleet, drain)
    readiness.discovery_problem = lambda: discovery_problem

    def is_accepting():
        return asyncio.run(readiness.accepting(None)).status_code == 200

    assert not is_accepting()  # in a rollout, the old router serves until this one has met the workers
    now = 10.0
    assert is_accepting() == accepts and "no decode worker" in readiness.unready()
    drain.has_begun = True
    assert not is_accepting()
