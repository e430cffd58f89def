"""Several routers and workers, as real processes."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from benchmarks.stack import free_port, wait_for
from tests.seeded.oracle import assert_greedy, random_tokens
from tests.services.server import SMALL, Server, engine_of, frozen, run

pytestmark = pytest.mark.long
MEMORY = "--kv-memory=6MiB"
WORKER = (*SMALL, MEMORY, "--local-prefill-tokens=16")


@pytest.fixture(scope="module")
def server(mimo_folder):
    with Server(mimo_folder, *WORKER, "--prefill=2", "--decode=2") as running:
        yield running
        running.wait_until_idle()
        assert "Traceback" not in running.log()


def urls(server):
    return [f"--{worker['role']}-url={worker['url']}" for worker in server.workers()]


def ready(http):
    with suppress(httpx.ConnectError):
        return [worker["url"] for worker in http.get("/status").json()["workers"] if worker["ready"]]
    return []


def post(http, prompt, max_tokens=2):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return http.post("/v1/completions", json=body | {"return_token_ids": True})


def test_the_planned_hit_rate_is_within_two_points_of_a_live_run_short_of_memory(mimo_folder, tmp_path):
    """With one worker of each role, so that no placement depends on this machine's speed."""
    rng, trace = random.Random(1), tmp_path / "trace.jsonl"
    turns = [(conversation, turn) for turn in range(1, 7) for conversation in range(12)]
    with trace.open("w") as file:
        for conversation, turn in sorted(turns, key=lambda pair: pair[1] + 2 * rng.random()):
            blocks = [0] + [100 * conversation + block for block in range(1, 2 * turn)]
            lengths = {"input_length": 512 * len(blocks), "output_length": 32}
            print(json.dumps({"timestamp": 0, "hash_ids": blocks} | lengths), file=file)
    load = [f"--trace={trace}", "--scale=8", "--concurrency=1", "--json=-"]
    planned = json.loads(run("plan", mimo_folder, "--gpu=cpu", *WORKER, *load).stdout)
    for _ in range(3):  # a stall of this machine can change whether reading a last answer seems worth it
        with Server(mimo_folder, *WORKER) as alone:
            live = json.loads(run("bench", f"--url={alone.url}", *load).stdout)
        if is_close := planned["hit_rate"] == pytest.approx(live["hit_rate"], abs=0.02):
            break
    assert planned["simulated"] and planned["requests"] == live["requests"] == len(turns)
    assert is_close and 0.2 < live["hit_rate"] < 0.7  # an unlimited cache would reach 0.73


def test_hits_are_predicted_through_any_router_and_after_its_restart(server):
    rng, prompts, reports, port = random.Random(0), [[]], [], free_port()
    for _ in ("first start", "restart"):
        with server.service("router", *urls(server), port=port) as (process, second):
            wait_for(lambda: len(ready(second)) == 4)
            for number in range(60):
                earlier = rng.choice(prompts[-30:])
                kept = rng.choice([len(earlier), len(earlier), rng.randint(0, len(earlier))])
                new = random_tokens(rng.choice([3, 40, 300]), rng.random())
                prompts.append((earlier[:kept] + new)[:900])
                reports.append(post(server.http if number % 2 else second, prompts[-1]).json()["kv_report"])
            process.kill()
    assert [report["predicted_tokens"] for report in reports] == [r["device_tokens"] for r in reports]
    assert sum(report["device_tokens"] > 0 for report in reports) > 60
    assert any(report["rebuilt_tokens"] for report in reports)
    assert len({report["prefill_worker"] for report in reports}) == 3  # both, and the decoders themselves


def test_a_burst_computes_its_new_prefix_at_most_once_on_each_worker(server):
    prefix = random_tokens(1200, seed="burst")
    responses = server.complete_all([prefix + random_tokens(40, n) for n in range(12)], max_tokens=2)
    assert sum(response.kv_report["device_tokens"] < 1200 for response in responses) <= 2


def test_overload_is_refused_at_once_with_a_time_to_come_back(server):
    with (
        server.service("router", *urls(server), "--max-queue=2") as (_, http),
        ThreadPoolExecutor() as threads,
    ):
        wait_for(lambda: len(ready(http)) == 4)
        first, second = map(engine_of, server.workers("prefill"))
        with frozen(first), frozen(second):
            queued = [threads.submit(post, http, random_tokens(200, f"queued {n}")) for n in range(2)]
            wait_for(lambda: server.metric("queued_requests") == 2)
            refusal = post(http, [1, 2, 3])
        assert refusal.status_code == 429 and int(refusal.headers["retry-after"]) >= 1
        assert "queue is full" in refusal.json()["error"]["message"]
        assert [request.result().status_code for request in queued] == [200, 200]


def test_workers_join_and_leave_through_a_file_while_traffic_runs(server, mimo, tmp_path):
    listed, [prefiller, *_, decoder] = tmp_path / "workers", server.workers()
    listed.write_text(f"prefill {prefiller['url']}\ndecode {decoder['url']}\n")
    with (
        server.service("decode", *SMALL, MEMORY) as (_, joining),
        server.service("router", f"--workers-file={listed}") as (_, http),
        ThreadPoolExecutor() as threads,
    ):
        wait_for(lambda: len(ready(http)) == 2)
        prompt, new_url = random_tokens(100, seed="join"), str(joining.base_url)
        listed.write_text(f"{listed.read_text()}decode {new_url}  # new\n")
        wait_for(lambda: new_url in ready(http))
        requests = [threads.submit(post, http, prompt, 400) for _ in range(4)]
        wait_for(lambda: server.workers("decode")[1]["running"])
        listed.write_text(f"prefill {prefiller['url']}\ndecode {new_url}\n")
        answers = [request.result().json() for request in requests]
        wait_for(lambda: len(http.get("/status").json()["workers"]) == 2)
        assert post(http, prompt).json()["kv_report"]["decode_worker"] != decoder["id"]
    assert len({answer["kv_report"]["decode_worker"] for answer in answers}) == 2
    for answer in answers:
        assert_greedy(mimo, prompt, answer["choices"][0]["token_ids"], length=400)


def test_bench_feeds_answers_back_and_agrees_with_the_servers_own_counts(server, tmp_path):
    names = ("prompt_tokens_total", "cached_tokens_total", "generated_tokens_total")
    before, plot = [server.metric(name) for name in names], tmp_path / "plot.png"
    shape = [
        "--conversations=3",
        "--turns=3",
        "--system-tokens=20",
        "--message-tokens=10",
        "--answer-tokens=8",
    ]
    result = run("bench", f"--url={server.url}/v1/", *shape, "--json=-", f"--plot={plot}")
    summary = json.loads(result.stdout)
    prompt, cached, generated = (server.metric(name) - old for name, old in zip(names, before, strict=True))
    assert (result.returncode, summary["requests"], summary["failed"], generated) == (0, 9, 0, 72)
    assert summary["hit_rate"] == cached / prompt > 0.5
    assert 0 < summary["ttft_seconds"]["p50"] <= summary["ttft_seconds"]["max"] < summary["seconds"]
    assert plot.read_bytes().startswith(b"\x89PNG")
