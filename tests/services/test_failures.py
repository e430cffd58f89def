"""Faults in mid hand-over, with NIXL over TCP as between pods. Migration is off, so that each one shows."""

import ctypes
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

import openai
import psutil
import pytest

from benchmarks.stack import wait_for
from tests.seeded.oracle import assert_greedy, random_tokens
from tests.services.server import SMALL, Server, engine_of, frozen, has_ended, ids

pytestmark = pytest.mark.long
SEEDS = count()


@pytest.fixture(scope="module")
def running(mimo_folder):
    flags = ["--kv-memory=32MiB", "--link-timeout=3", "--max-migrations=0", "--local-prefill-tokens=1"]
    with Server(mimo_folder, *SMALL, *flags, UCX_TLS="tcp") as server:
        yield server


@pytest.fixture
def server(running, mimo):
    """After each fault, nothing stays pinned, and the whole fleet serves again by itself."""
    yield running
    print(running.log())
    running.wait_until_idle()
    prompt = fresh_prompt()
    response = running.complete(prompt)
    assert_greedy(mimo, prompt, ids(response))
    assert response.kv_report["prefill_worker"] == running.workers("prefill")[0]["id"]


@pytest.fixture
def background():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


def fresh_prompt(length=200):
    return random_tokens(length, next(SEEDS))


def decoder_state(server):
    return server.workers("decode")[0]


@contextmanager
def frozen_mid_read(server, background):
    """Lets the prefiller finish while the decoder is stopped, then swaps them, so the reads hang."""
    server.complete(fresh_prompt(), 1)  # connects the two
    server.wait_until_idle()
    prefiller, decoder = server.workers("prefill")[0], decoder_state(server)
    computed = server.metric("computed_tokens_total", prefiller["url"])
    source, reader = engine_of(prefiller), engine_of(decoder)
    with frozen(source):
        request = background(server.complete, fresh_prompt())
        wait_for(lambda: decoder_state(server)["waiting"])
        reader.suspend()
    wait_for(lambda: server.metric("computed_tokens_total", prefiller["url"]) == computed + 199)
    with frozen(source):
        reader.resume()
        wait_for(lambda: decoder_state(server)["pools"]["full"]["pinned"])
        yield request, source


@pytest.mark.parametrize("victim", ["front", "engine"])
def test_killing_the_decoder_ends_its_stream_with_an_error(server, victim):
    decoder = decoder_state(server)
    both = {"front": psutil.Process(decoder["pid"]), "engine": engine_of(decoder)}
    stream = server.complete(fresh_prompt(), 3800, stream=True)
    next(stream)
    both[victim].kill()
    with pytest.raises(openai.APIError, match="decode worker was lost"):
        list(stream)
    wait_for(lambda: all(map(has_ended, both.values())))
    with pytest.raises(openai.InternalServerError, match="no decode worker is ready"):
        server.complete(fresh_prompt())
    wait_for(lambda: decoder_state(server)["ready"])
    assert decoder_state(server)["id"] != decoder["id"]


def test_killing_the_prefiller_mid_read_ends_the_request_with_an_error(server, background):
    with frozen_mid_read(server, background) as (request, source):
        source.kill()
        with pytest.raises(openai.InternalServerError, match="prefill worker"):
            request.result()
    wait_for(lambda: not server.workers("prefill")[0]["ready"])


def test_killing_the_decoder_frees_its_leases(server, background):
    prefiller, decoder = server.workers("prefill")[0], decoder_state(server)
    with frozen(engine_of(prefiller)):
        request = background(server.complete, fresh_prompt())
        wait_for(lambda: decoder_state(server)["waiting"])
        engine_of(decoder).suspend()
    wait_for(lambda: server.workers("prefill")[0]["pools"]["full"]["pinned"])
    psutil.Process(decoder["pid"]).kill()
    with pytest.raises(openai.InternalServerError, match="decode worker was lost"):
        request.result()


def test_a_prefiller_that_freezes_mid_read_and_thaws_corrupts_nothing(server, background, mimo):
    prompt = fresh_prompt()
    # A lease's renewal can reach the prefiller's front just before the decoder's own wait runs out.
    froze = "prefill worker was lost: (it was silent|it answered 503: .*the engine has stopped responding)"
    with frozen_mid_read(server, background) as (request, _):
        with pytest.raises(openai.InternalServerError, match=froze):
            request.result()
        wait_for(lambda: not decoder_state(server)["pools"]["full"]["pinned"])  # the router may notice first
        assert [pool["quarantined"] for pool in decoder_state(server)["pools"].values()] == [25, 3]
        wait_for(lambda: not server.workers("prefill")[0]["ready"])
        # The decoder prefills this one itself. It would be given the pages that the late bytes are bound for.
        stream = server.complete(prompt, 600, stream=True)
        output = ids(next(stream))
    output += [token for chunk in stream for token in ids(chunk)]
    assert_greedy(mimo, prompt, output, length=600)


def cut_connections(process):
    """Shuts down a child's TCP connections, through copies of its descriptors."""
    pidfd_getfd, handle = 438, os.pidfd_open(process.pid)
    connections = [c for c in process.net_connections("tcp") if c.status == psutil.CONN_ESTABLISHED]
    copies = [
        socket.socket(fileno=ctypes.CDLL(None).syscall(pidfd_getfd, handle, c.fd, 0)) for c in connections
    ]
    os.close(handle)
    for copy in copies:
        with copy, suppress(OSError):  # the process may close the rest on noticing the first
            copy.shutdown(socket.SHUT_RDWR)
    assert connections


def test_a_nixl_connection_that_dies_between_living_peers_is_made_again(server, mimo):
    server.complete(fresh_prompt(), 1)
    workers = [worker["id"] for worker in server.workers()]
    cut_connections(engine_of(decoder_state(server)))
    with pytest.raises(openai.InternalServerError, match="reading KV from the prefill worker failed"):
        server.complete(fresh_prompt())
    server.wait_until_idle()
    prompt = fresh_prompt()
    assert_greedy(mimo, prompt, ids(server.complete(prompt)))
    assert [worker["id"] for worker in server.workers()] == workers
