"""What an orchestrator relies on: starting among its variables, probes, logs and stopping."""

import asyncio
import json
import logging
import signal
import socket

import pytest

from benchmarks.stack import free_port, wait_for
from tests.services.server import SMALL, Server, engine_of, frozen, is_ready
from transom.errors import SetupError
from transom.serving.link import NOT_LISTENING
from transom.serving.logs import configure_logging
from transom.settings.service import ServiceSettings
from transom.worker.shared_memory import require_shared_memory
from transom_router.fleet.members import Fleet
from transom_router.fleet.worker import Worker
from transom_router.http.drain import Drain
from transom_router.http.readiness import Readiness

SERVICE_LINKS = {
    "TRANSOM_PORT": "tcp://10.96.0.7:8000",
    "TRANSOM_PORT_8000_TCP": "tcp://10.96.0.7:8000",
    "TRANSOM_PORT_8000_TCP_PORT": "8000",
    "TRANSOM_SERVICE_HOST": "10.96.0.7",
    "TRANSOM_SERVICE_PORT_HTTP": "8000",
    "TRANSOM_STORE_PORT": "tcp://10.96.0.8:50051",
    "TRANSOM_DECODE_SERVICE_PORT": "8000",
}
SHORT = {"prompt": "hello", "max_tokens": 1}
LONG = {"prompt": "hello", "max_tokens": 200, "ignore_eos": True, "temperature": 0, "stream": True}


@pytest.fixture(scope="module")
def server(mimo_folder):
    with Server(mimo_folder, *SMALL, "--kv-memory=32MiB", "--log-format=json", **SERVICE_LINKS) as server:
        yield server


def another_router(server, *flags):
    return server.service("router", *(f"--{w['role']}-url={w['url']}" for w in server.workers()), *flags)


def takes_connections(http):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", http.base_url.port)) == 0


def test_a_stopped_router_turns_unready_then_deaf_and_finishes_its_streams(server):
    port = free_port()
    with another_router(server, "--drain-delay=2", f"--metrics-port={port}") as (router, http):
        wait_for(lambda: is_ready(http))
        assert http.get("/metrics").status_code == 404
        with http.stream("POST", "/v1/completions", json=LONG) as stream:
            with frozen(engine_of(server.workers("decode")[0])):
                router.terminate()
                refusal = wait_for(lambda: (answer := http.get("/ready")).is_error and answer)
                assert "draining" in refusal.text and refusal.headers["connection"] == "close"
                assert "draining" in http.get("/accepting").text
                assert http.post("/tokenize", json={"prompt": "still served"}).is_success
                wait_for(lambda: not takes_connections(http))
                assert server.metric("requests_in_progress", f"http://127.0.0.1:{port}") == 1
                assert http.get(f"http://127.0.0.1:{port}/health").is_success
            text = stream.read().decode()
        assert '"finish_reason":"length"' in text and text.endswith("data: [DONE]\n\n")
        assert router.wait(30) == 0


def test_a_router_that_loses_its_decoder_stays_ready_and_says_when_to_retry(server, tmp_path):
    (listed := tmp_path / "workers").write_text(
        "".join(f"{w['role']} {w['url']}\n" for w in server.workers())
    )
    with server.service("router", f"--workers-file={listed}") as (_, http):
        wait_for(lambda: is_ready(http))
        (shorter := tmp_path / "shorter").write_text(f"prefill {server.workers('prefill')[0]['url']}\n")
        shorter.replace(listed)
        refusal = wait_for(lambda: (answer := http.post("/v1/completions", json=SHORT)).is_error and answer)
        assert refusal.status_code == 503 and int(refusal.headers["retry-after"]) > 0
        assert "no decode worker is ready" in refusal.text
        assert http.get("/ready").is_success and http.get("/accepting").is_success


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


@pytest.mark.parametrize("cause", ["timeout", "second signal"])
def test_a_drain_is_bounded_and_says_why_a_stream_ends(server, cause):
    with another_router(server, f"--drain-timeout={1 if cause == 'timeout' else 600}") as (router, http):
        wait_for(lambda: is_ready(http))
        stream = http.stream("POST", "/v1/completions", json=LONG | {"max_tokens": 4000})
        with stream as response, frozen(engine_of(server.workers("decode")[0])):
            router.terminate()
            wait_for(lambda: not takes_connections(http))
            if cause == "second signal":
                router.send_signal(signal.SIGINT)
            assert '"code":"shutting_down"' in response.read().decode()


def test_logs_and_metrics_account_for_a_request(server):
    decoder = server.workers("decode")[0]["url"]
    waits, handovers = (
        server.metric("queue_seconds_count", decoder),
        server.metric("handovers_total", outcome="ok"),
    )
    answer = server.complete("a private matter " * 5, 7)
    assert answer.id.endswith(answer._request_id)

    def events():
        lines = [line for line in server.log().splitlines() if answer._request_id in line]
        return len(lines) == 3 and {event["service"]: event for event in map(json.loads, lines)}

    found = wait_for(events)
    assert found["router"]["output_tokens"] == 7 and found["router"]["outcome"] == "ok"
    assert found["prefill"]["worker"] == found["router"]["prefill_worker"]
    assert found["decode"]["tokens"] == answer.usage.prompt_tokens and "private" not in server.log()
    assert server.metric("queue_seconds_count", decoder) == waits + 1
    assert server.metric("handovers_total", outcome="ok") == handovers + 1


def test_a_routers_traceback_quotes_no_text(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    configure_logging("router", ServiceSettings(log_format="json", log_level="debug"))
    assert not logging.getLogger("PIL.TiffImagePlugin").isEnabledFor(logging.INFO)
    logging.captureWarnings(False)
    prompt = "a private matter"
    logging.getLogger(__name__).error("failed", exc_info=ExceptionGroup("", [KeyError(prompt)]))
    exception = json.loads(capsys.readouterr().err)["exception"]
    assert "KeyError" in exception and prompt not in exception


def test_too_little_shared_memory_is_named_at_start_up(caplog):
    with pytest.raises(SetupError, match=r"64 MiB free in /dev/shm.*sharedMemory"):
        require_shared_memory(64 << 20, uses_nccl=True)
    require_shared_memory(64 << 20, uses_nccl=False)
    assert caplog.text == ""
    require_shared_memory(1 << 20, uses_nccl=False)
    assert "1 MiB free in /dev/shm" in caplog.text
