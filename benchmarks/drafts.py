"""What drafts from repeated text gain and cost on SmolLM2, through HTTP and all services.

python -m benchmarks.drafts. Two servers take turns, one with default flags and one with --drafting never.
Each request has a cache salt of its own, so no earlier answer helps it.
"""

import argparse
import asyncio
import re
import statistics
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

from benchmarks.stack import Stack
from transom.settings.engine import USUAL_ROWS
from transom_cli.main import DEFAULT_MODEL

_FILE = Path(__file__).parents[1] / "transom/scheduler/drafts/suffixes.py"
_FILE_LINES = 60
_TOPICS = ("a lighthouse", "a long winter", "two sisters", "an old train", "a lost dog", "the first day")


def _rewrite(seed: int) -> list[dict[str, Any]]:
    first, *rest = _FILE.read_text().splitlines(keepends=True)[:_FILE_LINES]
    prompt = f"The file:\n```python\n{first}{''.join(rest)}```\nThe same file again:\n```python\n{first}"
    return [{"prompt": prompt, "max_tokens": 512, "temperature": 0}]


def _stories(count: int, tokens: int, seed: int, **sampling: float) -> list[dict[str, Any]]:
    return [
        {"prompt": f"A story of {_TOPICS[number % len(_TOPICS)]}.\n", "max_tokens": tokens, "seed": number}
        | sampling
        for number in range(seed * count, (seed + 1) * count)
    ]


WORKLOADS: dict[str, Callable[[int], list[dict[str, Any]]]] = {
    "rewrite": _rewrite,
    "no-repeats": lambda seed: _stories(1, 256, seed, temperature=2, top_k=100),
    "story": lambda seed: _stories(1, 256, seed, temperature=0.7),
    "16-stories": lambda seed: _stories(16, 128, seed, temperature=0.7),
    "full-batch": lambda seed: _stories(USUAL_ROWS, 48, seed, temperature=0.7),
}


async def run(stack: Stack, bodies: list[dict[str, Any]]) -> tuple[float, list[str]]:
    """Output tokens a second, with the prefill's time included, and the answers."""

    async def ask(body: dict[str, Any]) -> str:
        own = body | {"ignore_eos": True, "cache_salt": uuid.uuid4().hex}
        answer = (await http.post("/v1/completions", json=own)).raise_for_status().json()
        return str(answer["choices"][0]["text"])

    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=stack.url, timeout=600, trust_env=False, limits=limits) as http:
        began = time.perf_counter()
        answers = await asyncio.gather(*map(ask, bodies))
        return sum(body["max_tokens"] for body in bodies) / (time.perf_counter() - began), answers


def drafts_so_far(stack: Stack) -> tuple[int, int]:
    text = httpx.get(stack.workers("decode")[0]["url"] + "/metrics", trust_env=False).text
    totals = dict(re.findall(r"^transom_(\w+)_tokens_total\S* (\S+)$", text, re.MULTILINE))
    drafted, accepted = (float(totals[name]) for name in ("drafted", "accepted"))
    return int(drafted), int(accepted)


def compare(name: str, drafting: Stack, plain: Stack, rounds: int) -> None:
    rates, same, asked = {drafting: list[float](), plain: list[float]()}, 0, 0
    before = drafts_so_far(drafting)
    for seed in range(rounds):
        answers = []
        for stack in (drafting, plain) if seed % 2 else (plain, drafting):
            rate, texts = asyncio.run(run(stack, WORKLOADS[name](seed)))
            rates[stack].append(rate)
            answers.append(texts)
        same, asked = same + sum(a == b for a, b in zip(*answers, strict=True)), asked + len(texts)
    ratios = [a / b for a, b in zip(*rates.values(), strict=True)]
    drafted, accepted = (now - then for now, then in zip(drafts_so_far(drafting), before, strict=True))
    print(
        f"{name:11} {statistics.median(rates[drafting]):6.1f} and {statistics.median(rates[plain]):6.1f} "
        f"tokens/s, a ratio of {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f}); "
        f"{accepted} of {drafted} drafts accepted; {same} of {asked} answers the same",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    options, flags = parser.parse_known_args()
    flags += ["--device=cpu", "--store=none"]
    with Stack(DEFAULT_MODEL, *flags) as drafting, Stack(DEFAULT_MODEL, *flags, "--drafting=never") as plain:
        for name in options.work:
            compare(name, drafting, plain, options.rounds)


if __name__ == "__main__":
    main()
