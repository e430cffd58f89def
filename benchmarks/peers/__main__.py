"""Transom, through HTTP and all its services, beside llama-server and `transformers serve`.

python -m benchmarks.peers --llama-cpp CHECKOUT. In each round every server is started in turn, warmed up,
and given the same fresh prompts with the machine to itself.
"""

import argparse
import asyncio
import random
import shlex
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import httpx

from benchmarks.peers import models, servers
from benchmarks.peers.workloads import WORKLOADS, Asker, Workload
from transom.paths import cache_folder

Start = Callable[[Path, Workload, Sequence[str]], AbstractContextManager[servers.Server]]
_OWN = ("transom", "transom-bf16")
_LLAMA_CPP = ("llama.cpp", "llama.cpp-tuned")
_NAMES = (*_OWN, *_LLAMA_CPP, "transformers")
_PATIENCE_SECONDS = 60  # after that, the last server is given up as soon as it is the slowest


async def measure(
    server: servers.Server, work: Workload, seed: int, limit: float | None
) -> tuple[float, list[str], float]:
    async with httpx.AsyncClient(base_url=server.url, timeout=3600, trust_env=False) as http:
        warm = Asker(http, server.fields, random.Random("warm-up"))
        await asyncio.gather(
            *(
                warm.ask(warm.words(min(work.context - 8, 600 // work.streams)), 4)
                for _ in range(work.streams)
            )
        )
        began = time.perf_counter()
        async with asyncio.timeout(limit):
            rate, answers = await work.measure(Asker(http, server.fields, random.Random(seed)))
        return rate, answers, time.perf_counter() - began


def compare(work: Workload, starts: dict[str, Start], flags: dict[str, list[str]], rounds: int) -> bool:
    """Return whether every server worked."""
    if not (folder := cache_folder("benchmarks") / work.model).exists():
        {"smollm2": models.write_smollm2, "hybrid": models.write_hybrid}[work.model](folder)
    rates, agreeing = {name: list[float]() for name in starts}, dict.fromkeys(starts, 0)
    worked = True
    for seed in range(rounds):
        longest, ours = 0.0, None
        for name in list(rates):
            limit = max(_PATIENCE_SECONDS, longest) if name == "transformers" and longest else None
            try:
                with starts[name](folder, work, flags[name]) as server:
                    rate, answers, seconds = asyncio.run(measure(server, work, seed, limit))
            except (TimeoutError, RuntimeError, ValueError, httpx.HTTPError) as error:
                timed_out = isinstance(error, TimeoutError) and limit
                print(f"  {name:15} " + (f"unfinished after {limit:.0f} s" if timed_out else "failed"))
                print("" if timed_out else traceback.format_exc(), end="", file=sys.stderr)
                worked = worked and bool(timed_out)
                del rates[name]
                continue
            longest, ours = max(longest, seconds), ours or answers
            rates[name].append(rate)
            agreeing[name] += sum(a == b for a, b in zip(answers, ours, strict=True))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    for name, values in rates.items():
        spread = f"{medians[name]:.4g} ({min(values):.4g} to {max(values):.4g})"
        print(f"  {name:15} {spread}; {agreeing[name]} of {rounds * work.streams} answers as the first's")
    peer = max((name for name in medians if name not in _OWN), key=medians.__getitem__, default=None)
    if peer and any(name in medians for name in _OWN):
        ratios = ", ".join(f"{name} {medians[name] / medians[peer]:.2f}" for name in _OWN if name in medians)
        print(f"  over {peer}: {ratios}; the target is {work.target}", flush=True)
    return worked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="a checkout with a native build in build/")
    parser.add_argument("--gguf-type", choices=["bf16", "f16", "f32"], default="bf16")
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--servers", nargs="+", choices=_NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    for name in _NAMES:
        parser.add_argument(f"--{name}-flags", dest=name, type=shlex.split, default=[], help="to add")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    chosen = options.servers or _NAMES
    if set(_LLAMA_CPP) & set(chosen) and not options.llama_cpp:
        if options.servers:
            parser.error("name a built llama.cpp with --llama-cpp")
        print("llama.cpp is left out, since --llama-cpp (LLAMA_CPP for make) names no checkout")
        chosen = [name for name in chosen if name not in _LLAMA_CPP]
    if options.llama_cpp and not servers.is_native_build(options.llama_cpp):
        parser.error(f"{options.llama_cpp}/build was not configured with -DGGML_NATIVE=ON")
    known: dict[str, Start] = {
        "transom": servers.transom,
        "transom-bf16": lambda folder, work, flags: servers.transom(
            folder, work, ["--dtype=bfloat16", *flags]
        ),
        "llama.cpp": partial(servers.llama_cpp, options.llama_cpp, options.gguf_type),
        "llama.cpp-tuned": partial(servers.tuned_llama_cpp, options.llama_cpp),
        "transformers": servers.transformers,
    }
    failed = []
    for name in options.work:
        print(f"{name}, in {WORKLOADS[name].unit}", flush=True)
        starts = {server: known[server] for server in _NAMES if server in chosen}
        if WORKLOADS[name] not in servers.LLAMA_CPP_TUNINGS:
            starts.pop("llama.cpp-tuned", None)
        if not compare(WORKLOADS[name], starts, vars(options), options.rounds):
            failed.append(name)
    if failed:
        sys.exit(f"a server failed in: {', '.join(failed)}")


main()
