"""How fast 16 streams decode after a prefix of 4K tokens, if they share it and if they do not.

python -m benchmarks.prefix [--cases cold warm unshared] [FLAGS FOR `transom serve`]. Requests go through
HTTP and all services, on SmolLM2 and without drafts. Only the time in which all the streams decode counts.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from typing import NamedTuple

import httpx

from benchmarks.stack import Stack
from transom_cli.bench.conversations import WORDS
from transom_cli.main import DEFAULT_MODEL

STREAMS, PREFIX_TOKENS, MESSAGE_TOKENS, ANSWER_TOKENS = 16, 4096, 16, 64
CASES = {
    "cold": "they share a prefix that no worker has seen",
    "warm": "they share a cached prefix",
    "unshared": "each has its own cached prefix, which takes minutes to compute",
}
_KV_MEMORY = "4GiB"  # room for every stream's own prefix in float32


class Decoded(NamedTuple):
    tokens_per_second: float
    pinned_pages: int  # on the decode worker, which shows whether the streams share their pages


async def arrivals(http: httpx.AsyncClient, prompt: str, tokens: int) -> list[float]:
    """When each token of the answer came."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}
    times: list[float] = []
    async with http.stream("POST", "/v1/completions", json=body) as response:
        async for line in response.raise_for_status().aiter_lines():
            for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                times += [time.perf_counter()] * len(choice.get("token_ids") or ())
    if len(times) != tokens:
        raise ValueError(f"an answer had {len(times)} tokens, not {tokens}")
    return times


async def decode(http: httpx.AsyncClient, prompts: list[str]) -> Decoded:
    answers = asyncio.gather(*(arrivals(http, prompt, ANSWER_TOKENS) for prompt in prompts))
    pinned = 0
    while not (await asyncio.wait([answers], timeout=0.5))[0]:
        workers = (await http.get("/status")).json()["workers"]
        pinned = max(pinned, *(w["pools"]["full"]["pinned"] for w in workers if w["role"] == "decode"))
    streams = answers.result()
    began, ended = max(times[0] for times in streams), min(times[-1] for times in streams)
    tokens = sum(began < at <= ended for times in streams for at in times)
    if tokens < STREAMS * ANSWER_TOKENS / 4:
        raise ValueError(f"the streams decoded only {tokens} tokens side by side")
    return Decoded(tokens / (ended - began), pinned)


async def measure(url: str, cases: list[str], rounds: int) -> None:
    rng = random.Random(0)

    def words(tokens: int) -> str:
        return " " + " ".join(rng.choices(WORDS, k=tokens))

    async with httpx.AsyncClient(base_url=url, timeout=900, trust_env=False) as http:
        await decode(http, [words(MESSAGE_TOKENS) for _ in range(STREAMS)])  # to warm the server up
        shared = [words(PREFIX_TOKENS)] * STREAMS
        for case in sorted(cases, key=list(CASES).index):
            prefixes = [words(PREFIX_TOKENS) for _ in range(STREAMS)] if case == "unshared" else shared
            for prefix in () if case == "cold" else dict.fromkeys(prefixes):
                await arrivals(http, prefix + words(MESSAGE_TOKENS), 1)
            results = [
                await decode(http, [prefix + words(MESSAGE_TOKENS) for prefix in prefixes])
                for _ in range(1 if case == "cold" else rounds)
            ]
            rates = [result.tokens_per_second for result in results]
            print(
                f"{case:9} {statistics.median(rates):6.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f}),"
                f" {max(result.pinned_pages for result in results):5} pages pinned: {CASES[case]}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3, help="of each case but the cold one")
    options, flags = parser.parse_known_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    with Stack(DEFAULT_MODEL, "--drafting=never", f"--kv-memory={_KV_MEMORY}", *flags) as stack:
        asyncio.run(measure(stack.url, options.cases, options.rounds))


if __name__ == "__main__":
    main()
