"""What is asked of every server, as text, over streamed /v1/completions."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import httpx

from transom_cli.bench.conversations import WORDS

PROMPT_TOKENS = 64
CONVERSATIONS, TURNS = 16, 4
SYSTEM_TOKENS, MESSAGE_TOKENS, ANSWER_TOKENS = 2048, 128, 32
GREEDY = {"temperature": 0}
# A small model loops when it is greedy, and drafts would exploit that.
NEVER_REPEATING = {"temperature": 2, "top_k": 100, "top_p": 1}
MOST_REPEATS = 0.05  # as a share of the 4-grams of text that should have none


@dataclass(frozen=True)
class Asker:
    http: httpx.AsyncClient
    fields: dict[str, Any]
    rng: random.Random

    def words(self, tokens: int) -> str:
        return " " + " ".join(self.rng.choices(WORDS, k=tokens))

    async def ask(self, prompt: str, tokens: int) -> str:
        body = {"prompt": prompt, "max_tokens": tokens, "stream": True}
        body |= {"stream_options": {"include_usage": True}, **self.fields}
        async with self.http.stream("POST", "/v1/completions", json=body) as response:
            response.raise_for_status()
            chunks = [json.loads(line[6:]) async for line in response.aiter_lines() if line[:7] == "data: {"]
        if not chunks or (chunks[-1].get("usage") or {}).get("completion_tokens") != tokens:
            raise ValueError(f"an answer did not have {tokens} tokens: {chunks[-1:]}")
        return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


async def _streams(count: int, prompt: int, tokens: int, asker: Asker) -> list[str]:
    return await asyncio.gather(*(asker.ask(asker.words(prompt), tokens) for _ in range(count)))


async def _agents(asker: Asker, *, primed: bool) -> list[str]:
    async def converse(text: str, messages: list[str]) -> str:
        answers = ""
        for message in messages:
            answer = await asker.ask(text + message, ANSWER_TOKENS)
            text, answers = text + message + answer, answers + answer
        return answers

    system = asker.words(SYSTEM_TOKENS)
    if primed:  # so that no server loses only by computing it for all conversations at once
        await asker.ask(system, 1)
    scripts = [[asker.words(MESSAGE_TOKENS) for _ in range(TURNS)] for _ in range(CONVERSATIONS)]
    return await asyncio.gather(*(converse(system, script) for script in scripts))


class Workload(NamedTuple):
    model: str
    unit: str
    amount: int
    targets: Mapping[int, float]  # Transom's rate over the best peer's, by the bits of the weights
    streams: int
    shared: int  # tokens at the start of every stream
    context: int  # of each stream, at its end
    output: int  # of each stream
    run: Callable[[Asker], Awaitable[list[str]]]  # it returns what each stream said
    sampling: Mapping[str, float] = GREEDY

    async def warm_up(self, asker: Asker) -> None:
        """Some servers compile a kernel for each new shape, so this has a long prompt and a whole batch."""
        await _streams(self.streams, min(self.context - self.output, 600 // self.streams), 8, asker)

    async def measure(self, asker: Asker) -> tuple[float, list[str]]:
        """The rate from the first request's start to the last one's end, and the answers."""
        began = time.perf_counter()
        answers = await self.run(asker)
        return self.amount / (time.perf_counter() - began), answers


def repeated_share(answers: Sequence[Sequence[int]]) -> float:
    """The share of 4-grams that came earlier in the same answer."""
    grams = [[tuple(tokens[at : at + 4]) for at in range(len(tokens) - 3)] for tokens in answers]
    return sum(len(each) - len(set(each)) for each in grams) / max(1, sum(map(len, grams)))


def _decoding(count: int, tokens: int, targets: dict[int, float]) -> Workload:
    run, context = partial(_streams, count, PROMPT_TOKENS, tokens), PROMPT_TOKENS + tokens
    return Workload("smollm2", "output tokens/s", count * tokens, targets, count, 0, context, tokens, run)


def _prefilling(model: str, tokens: int, targets: dict[int, float]) -> Workload:
    run = partial(_streams, 1, tokens, 1)
    return Workload(model, "prompt tokens/s", tokens, targets, 1, 0, tokens + 1, 1, run)


def _conversing(*, primed: bool) -> Workload:
    context, output = SYSTEM_TOKENS + TURNS * (MESSAGE_TOKENS + ANSWER_TOKENS), TURNS * ANSWER_TOKENS
    run, turns = partial(_agents, primed=primed), CONVERSATIONS * TURNS
    return Workload("hybrid", "turns/s", turns, {16: 4}, CONVERSATIONS, SYSTEM_TOKENS, context, output, run)


WORKLOADS = {
    "streams": _decoding(16, 128, {16: 1.7, 8: 1.8}),
    "stream": _decoding(1, 256, {16: 1.15, 8: 1.25})._replace(sampling=NEVER_REPEATING),
    "prefill": _prefilling("smollm2", 4096, {16: 1.25, 8: 1.3}),
    "agents": _conversing(primed=False),
    "primed-agents": _conversing(primed=True),
    "hybrid-prefill": _prefilling("hybrid", 16384, {16: 1.5}),
}
SMOLLM2 = tuple(name for name, work in WORKLOADS.items() if work.model == "smollm2")
HYBRID = tuple(name for name, work in WORKLOADS.items() if work.model == "hybrid")
AGENTS = ("agents", "primed-agents")
