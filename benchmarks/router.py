"""The router's own speed: placing a long prompt, streaming while it tokenises one, and restarting.

python -m benchmarks.router
"""

import gc
import json
import random
import statistics
import subprocess
import sys
import time
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from benchmarks.capacity import HYBRID, MIMO_V25_PRO
from benchmarks.stack import Stack, free_port, wait_for
from transom.checkpoint.spec import read_json
from transom.hub import fetch_model
from transom.kv.cache import KVCache
from transom.kv.frames import ArenaSize
from transom.kv.keys import pack_tokens, page_keys, root_key
from transom.settings.limits import SchedulerConfig
from transom.wire.messages import Sampling, Ticket
from transom.wire.status import Role
from transom_cli.main import DEFAULT_MODEL
from transom_cli.plan.cluster import Cluster
from transom_cli.plan.cost import GPUS, CostModel
from transom_router.fleet.flight import Flight
from transom_router.fleet.placement import Placer
from transom_router.fleet.worker import Job
from transom_router.settings import RouterSettings

PROMPT_TOKENS = 128 << 10
_IDLE_SECONDS = 10
_SECRET = "--internal-secret=benchmark"
_OTHER_PAGES, _QUEUED_PROMPTS = 30_000, 8  # on each worker


def time_placement() -> list[float]:
    """Each of 64 workers has a different share of the prompt in each tier, and few of its windows."""
    rng, cluster, cost = random.Random(0), Cluster(), CostModel(MIMO_V25_PRO, 2, GPUS["h200"], 8)
    config = SchedulerConfig(
        "", MIMO_V25_PRO.vocab_size, 1 << 20, 256, 8192, queue_patience=10, store="shared"
    )
    roles: list[Role] = ["prefill", "decode"]
    for role in roles * 32:
        cluster.add_worker(role, KVCache(HYBRID, ArenaSize.split(_OTHER_PAGES, 1)), config, cost)
    fleet = cluster.add_router(Placer, RouterSettings(), 600).fleet
    cluster.clock.run()
    tokens = pack_tokens(rng.choices(range(config.vocab_size), k=PROMPT_TOKENS))
    keys = page_keys(root_key("", ""), tokens, HYBRID.page_size)
    for domain in fleet.ready("prefill") + fleet.ready("decode"):
        others = [rng.randbytes(16) for _ in range(_OTHER_PAGES)]
        fleet.index.add(domain.member, "device", "full", keys[: rng.randrange(len(keys))] + others)
        fleet.index.add(domain.member, "device", "window", rng.sample(keys, len(keys) // 20) + others[:2000])
        for tier in ("host", "store"):
            fleet.index.add(domain.member, tier, "full", keys[: rng.randrange(len(keys))])
            fleet.index.add(domain.member, tier, "window", rng.sample(keys, len(keys) // 200))
        for number in range(_QUEUED_PROMPTS):
            queued = keys[: rng.randrange(1024)] + others[:1024]
            domain.jobs[Ticket(str(number), 0)] = Job(64 * len(queued), 0, rng.random(), queued)
    flight, seconds = Flight(array("I", tokens), Sampling(1024)), []
    for _ in range(200):
        began = time.perf_counter()
        assert Placer(fleet).place(flight)
        seconds.append(time.perf_counter() - began)
    return seconds


def time_stream(stack: Stack, *, disturbed: bool) -> tuple[list[float], list[float]]:
    """The gaps between a stream's tokens, and how long each 128K-token chat took to tokenise meanwhile."""
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    turns = [" ".join(random.Random(turn).choices(words, k=520)) for turn in range(200)]
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(turns)]
    chat = httpx.Request("POST", f"{stack.url}/tokenize", json={"messages": messages})
    assert stack.http.send(chat).json()["count"] >= PROMPT_TOKENS
    body = {"prompt": "Once upon a time", "max_tokens": 400, "ignore_eos": True, "stream": True}

    def read_stream() -> list[float]:
        with stack.http.stream("POST", "/v1/completions", json=body) as response:
            return [time.perf_counter() for line in response.iter_lines() if line.startswith("data: {")]

    tokenising = []
    with ThreadPoolExecutor() as threads:
        stream = threads.submit(read_stream)
        while disturbed and not stream.done():
            tokenising.append(stack.http.send(chat).raise_for_status().elapsed.total_seconds())
        return [later - earlier for earlier, later in pairwise(stream.result())], tokenising


def time_restart(stack: Stack) -> tuple[float, float]:
    """Seconds from starting a new router until it listens, and until it predicts a known prompt's hit."""
    body, port = {"prompt": list(range(100, 1125)), "max_tokens": 1}, free_port()
    stack.http.post("/v1/completions", json=body).raise_for_status()
    flags = [f"--{worker['role']}-url={worker['url']}" for worker in stack.workers()]
    listening_at: list[float] = []

    def is_ready() -> bool:
        with suppress(httpx.ConnectError):
            workers = stack.http.get(f"http://127.0.0.1:{port}/status").json()["workers"]
            listening_at.append(time.perf_counter())
            return all(worker["ready"] for worker in workers)
        return False

    began = time.perf_counter()
    command = [sys.executable, "-m", "transom_cli", "router", stack.model, f"--port={port}", *flags]
    with subprocess.Popen([*command, _SECRET]) as router:
        try:
            wait_for(is_ready)
            ready_at = time.perf_counter()
            report = stack.http.post(f"http://127.0.0.1:{port}/v1/completions", json=body).json()["kv_report"]
        finally:
            router.terminate()
    assert report["predicted_tokens"] == report["device_tokens"] == 1024
    return listening_at[0] - began, ready_at - began


@contextmanager
def with_long_context(model: str) -> Iterator[Path]:
    """The router refuses to tokenise what is far beyond the context."""
    source = fetch_model(model, weights=True)
    with TemporaryDirectory() as folder:
        config = read_json(source / "config.json") | {"max_position_embeddings": 2 * PROMPT_TOKENS}
        Path(folder, "config.json").write_text(json.dumps(config))
        for file in set(source.iterdir()) - {source / "config.json"}:
            Path(folder, file.name).symlink_to(file)
        yield Path(folder)


def idle_share(stack: Stack) -> float:
    def used() -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in stack.processes()))

    before = used()
    time.sleep(_IDLE_SECONDS)
    return (used() - before) / _IDLE_SECONDS


def describe(seconds: list[float]) -> str:
    ranked = sorted(1000 * value for value in seconds)
    median, p99 = statistics.median(ranked), ranked[len(ranked) * 99 // 100]
    return f"median {median:.1f} ms, P99 {p99:.1f}, longest {ranked[-1]:.1f}"


def main() -> None:
    print(f"placing 128K tokens among 64 workers: {describe(time_placement())}")
    gc.collect()  # or freeing that fleet would pause this client, and look like a gap in a stream
    with (
        with_long_context(DEFAULT_MODEL) as model,
        Stack(model, "--threads=1", "--store=none", _SECRET) as stack,
    ):
        print(f"all services, idle: {idle_share(stack):.1%} of a core")
        print(f"token gaps, quiet: {describe(time_stream(stack, disturbed=False)[0])}")
        gaps, tokenising = time_stream(stack, disturbed=True)
        print(f"token gaps, while tokenising: {describe(gaps)}")
        print(f"tokenising {len(tokenising)} chats: {describe(tokenising)}")
        for _ in range(3):
            print(
                "a new router listens after {:.2f} s and predicts exactly after {:.2f} s".format(
                    *time_restart(stack)
                )
            )


if __name__ == "__main__":
    main()
