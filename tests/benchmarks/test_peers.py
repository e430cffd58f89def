"""The race's decisions and the limits' arithmetic, with made-up rates. No test here times anything."""

import asyncio
import itertools
import sys
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest

from benchmarks.peers import processes, race, report
from benchmarks.peers.limits import limit
from benchmarks.peers.machine import Peaks
from benchmarks.peers.race import Race, Record
from benchmarks.peers.servers.entrant import Entrant, Server
from benchmarks.peers.workloads import WORKLOADS, Workload, repeated_share
from benchmarks.stack import wait_for
from transom.families import parse_spec

SMOLLM2 = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
SERVER = """
import http.server, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
"""


@pytest.fixture(autouse=True)
def made_up_rates(monkeypatch, tmp_path):
    """A server's fields hold its rate and its answer. It never finishes at a rate of 0."""

    async def measure(work, asker):
        if not (rate := asker.fields["rate"]):
            await asyncio.Event().wait()
        return rate, [asker.fields["answer"]]

    monkeypatch.setattr(Workload, "measure", measure)
    monkeypatch.setattr(Workload, "warm_up", lambda *_: asyncio.sleep(0))
    monkeypatch.setattr(race, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(processes, "cache_folder", lambda _: tmp_path)


def entrant(name, rate, bits=16, answer="a b c d e", starts=None):
    @contextmanager
    def start(work):
        if starts is not None:
            starts.append(name)
        yield Server("http://127.0.0.1", {"rate": rate, "answer": answer})

    return Entrant(name, "", bits, tuple(WORKLOADS), start)


def run(entrants, works, rounds=2):
    with Race(entrants, works, str.split) as running:
        for _ in range(rounds):
            running.run_round()
    return running.records


def test_only_peers_that_plainly_lose_to_their_own_kind_are_dropped():
    rates = {"transom": 1e6, "slow": 7e6, "best": 10e6, "close": 9e6, "stuck": 0}
    for order in itertools.permutations(["slow", "best", "close"]):
        starts = []
        field = [entrant(name, rates[name], starts=starts) for name in ("transom", *order, "stuck")]
        records = run([entrant("int8", 50e6, 8), *field], ["streams", "prefill"])
        assert {(record.entrant.server, len(record.rates), record.out[:7]) for record in records} == {
            *((name, 2, "") for name in ("int8", "transom", "best", "close")),
            ("slow", 1, "dropped"),
            ("stuck", 0, "cut off"),
        }
        assert not any(record.failed for record in records)
        # One start serves both workloads, but a server that was cut off may still be working.
        assert [starts.count(name) for name in ("best", "slow", "stuck")] == [2, 1, 2]


def test_repeats_fail_only_the_workload_that_should_have_none():
    records = run([entrant("looping", 1, answer="a b " * 20)], ["streams", "stream", "prefill"])
    assert [record.failed for record in records] == [False, True, False]
    assert repeated_share([[1, 2, 3, 4, 1, 2, 3, 4], [1, 2, 3, 4], [7]]) == 1 / 6


def test_a_refusal_is_reported_with_its_cause_and_fails_the_run_unless_it_is_known():
    script = "print('It may cause `OSError: too many files`', flush=True); raise ValueError('no such layers')"

    @contextmanager
    def start(work):
        with processes.listening([sys.executable, "-c", script]) as (url, _):
            yield Server(url, {})

    refusing = replace(entrant("vllm", 1), start=start)
    [hybrid], [smollm2] = run([refusing], ["agents"]), run([refusing], ["stream"])
    assert "ValueError: no such layers" in hybrid.out
    assert (hybrid.failed, smollm2.failed) == (False, True)
    assert run([replace(refusing, server="llama.cpp")], ["agents"])[0].failed


def test_a_kept_server_is_frozen_between_its_turns_and_ended_after_them(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    started = []

    @contextmanager
    def start(work):
        with processes.listening([sys.executable, "-c", SERVER]) as (url, group):
            started.append(psutil.Process(group))
            yield Server(url, {"rate": 1, "answer": url}, group)

    async def measure(work, asker):
        return 1, [str((await asker.http.get("/health")).status_code)]

    monkeypatch.setattr(Workload, "measure", measure)
    with Race([replace(entrant("vllm", 1), start=start)], ["streams"], str.split) as running:
        for _ in range(2):
            running.run_round()
            wait_for(lambda: started[0].status() == psutil.STATUS_STOPPED)
        environment = started[0].environ()
    assert running.records[0].answers == ["200", "200"]
    assert [process.is_running() for process in started] == [False]
    assert (environment["HOME"], environment["DO_NOT_TRACK"]) == (str(tmp_path), "1")
    assert "HF_TOKEN" not in environment


@pytest.mark.parametrize(
    ("name", "bits", "rate", "machine", "met"),
    [
        ("transom", 16, 171, 1000, "yes"),
        ("transom", 16, 169, 1000, "no"),
        ("transom", 16, 169, 180, "yes, by the limit"),
        ("transom-int8", 8, 359, 360, "no"),
        ("transom-int8", 8, 361, 1000, "yes"),
        ("transom-undrafted", 16, 171, 1000, ""),
    ],
)
def test_a_target_is_judged_against_the_best_peer_that_ran_every_round(name, bits, rate, machine, met):
    records = [
        Record(entrant(name, 0, bits), "streams", [1, rate, 1000]),
        Record(entrant("dropped", 0), "streams", [500], out="dropped"),
        Record(entrant("lucky", 0), "streams", [90, 90, 300]),
        Record(entrant("best", 0), "streams", [100, 100, 100]),
        Record(entrant("int8", 0, 8), "streams", [200, 200, 200]),
    ]
    [row] = report.targets(records, {("streams", bits): machine}).splitlines()[2:]
    assert row.endswith(f"| {met} |")


def test_limits_follow_from_the_shape():
    spec, peaks = (
        parse_spec(SMOLLM2),
        Peaks(read=20e9, float32=100e9, bfloat16=0, int16=0, int8=400e9, complete=True),
    )
    layers, head, pair = 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536), 49152 * 576, 30 * 9 * 128

    def limit_of(work, bits, **changes):
        return pytest.approx(limit(spec, WORKLOADS[work], bits, peaks._replace(**changes)), rel=0.01)

    assert limit_of("prefill", 16) == 50e9 / (layers + 2048 * pair) * 30 / 29
    assert limit_of("prefill", 16, bfloat16=200e9) == 100e9 / (layers + 2048 * pair) * 30 / 29
    assert limit_of("prefill", 8) == 50e9 / (layers / 4 + 2048 * pair) * 30 / 29
    assert limit_of("stream", 16, float32=1e15) == 20e9 / 2 / (layers + head)
    assert limit_of("stream", 8, float32=1e15) == 20e9 / (layers + head)
    # Drafts may spare every read of the weights.
    assert limit_of("streams", 16, read=1) == 50e9 * 128 / (189 * (layers + 96 * pair) + 128 * head)
