"""With two workers of each role, losing a busy one fails no request and changes no token.

KV moves by shared memory here. test_failures.py and the cluster's tests lose workers over TCP.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import psutil
import pytest

from benchmarks.stack import wait_for
from tests.seeded.oracle import random_tokens
from tests.services.server import SMALL, Server, engine_of, frozen, ids

pytestmark = pytest.mark.long
SALTS = count()
SAMPLED = {"temperature": 1.0, "seed": 5, "presence_penalty": 0.5, "frequency_penalty": 0.1}
# Long prompts keep prefillers busy, and long answers decoders.
WORK = {"prefill": (1500, 16), "decode": (100, 200)}


def stream_all(server, threads, role):
    """Half are greedy and half sampled. The lists of chunks fill as the answers come."""
    (length, tokens), extra = WORK[role], {"cache_salt": str(next(SALTS))}
    streams = [[] for _ in range(8)]

    def read(number):
        options = {"stream": True, "stream_options": {"include_usage": True}} | (
            SAMPLED if number % 2 else {}
        )
        for chunk in server.complete(random_tokens(length, number), tokens, extra, **options):
            streams[number].append(chunk)

    return streams, [threads.submit(read, number) for number in range(8)]


def answers(streams, readers):
    for reader in readers:
        reader.result()
    return [
        (
            [token for chunk in chunks for token in ids(chunk)],
            "".join(chunk.choices[0].text for chunk in chunks),
            last.usage.total_tokens,
        )
        for *chunks, last in streams
    ]


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture(scope="module")
def fleet(mimo_folder, threads):
    flags = ["--kv-memory=32MiB", "--link-timeout=3"]
    with Server(mimo_folder, *SMALL, "--prefill=2", "--decode=2", *flags) as server:
        yield server, {role: answers(*stream_all(server, threads, role)) for role in WORK}
        assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("role", "fault"),
    [("decode", "kill"), ("prefill", "kill"), ("decode", "stop"), ("prefill", "stop"), ("decode", "drain")],
)
def test_output_equals_an_undisturbed_run(fleet, threads, role, fault):
    server, undisturbed = fleet
    streams, readers = stream_all(server, threads, role)
    if role == "decode":
        wait_for(lambda: all(streams))
    victim = wait_for(lambda: next((w for w in server.workers(role) if w["running"]), None))
    front = psutil.Process(victim["pid"])
    with ExitStack() as faults:
        if fault == "stop":
            faults.enter_context(frozen(engine_of(victim) if role == "prefill" else front))
        else:
            front.kill() if fault == "kill" else front.terminate()
        assert answers(streams, readers) == undisturbed[role]
    reports = [stream[-1].kv_report for stream in streams]
    moved = [report for report in reports if report["migrations"]]
    assert moved and all(report[f"{role}_worker"] != victim["id"] for report in moved)
    server.wait_until_idle()
