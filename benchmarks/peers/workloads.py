"""What is asked of every server, as text, greedily, over streamed /v1/completions."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import httpx

from transom_cli.bench.conversations import WORDS

CONVERSATIONS, TURNS = 16, 4
SYSTEM_TOKENS, MESSAGE_TOKENS, ANSWER_TOKENS = 2048, 128, 32
AGENT_CONTEXT = SYSTEM_TOKENS + TURNS * (MESSAGE_TOKENS + ANSWER_TOKENS)


@dataclass(frozen=True)
class Asker:
    http: httpx.AsyncClient
    fields: dict[str, Any]  # the server's own way to name the model and to ignore the end of a text
    rng: random.Random

    def words(self, tokens: int) -> str:
        return " " + " ".join(self.rng.choices(WORDS, k=tokens))

    async def ask(self, prompt: str, tokens: int) -> str:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
        body |= {"stream_options": {"include_usage": True}, **self.fields}
        async with self.http.stream("POST", "/v1/completions", json=body) as response:
            response.raise_for_status()
            chunks = [json.loads(line[6:]) async for line in response.aiter_lines() if line[:7] == "data: {"]
        if (chunks[-1].get("usage") or {}).get("completion_tokens") != tokens:
            raise ValueError(f"an answer did not have {tokens} tokens: {chunks[-1]}")
        return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


class Done(NamedTuple):
    amount: int
    answers: list[str]


async def _streams(count: int, tokens: int, asker: Asker) -> Done:
    answers = await asyncio.gather(*(asker.ask(asker.words(64), tokens) for _ in range(count)))
    return Done(count * tokens, answers)


async def _prefill(tokens: int, asker: Asker) -> Done:
    return Done(tokens, [await asker.ask(asker.words(tokens), 1)])


async def _agents(asker: Asker, *, primed: bool = False) -> Done:
    async def converse(text: str, messages: list[str]) -> str:
        for message in messages:
            text += message
            text += await asker.ask(text, ANSWER_TOKENS)
        return text

    system = asker.words(SYSTEM_TOKENS)
    if primed:  # so that no server loses only by computing it for all conversations at once
        await asker.ask(system, 1)
    scripts = [[asker.words(MESSAGE_TOKENS) for _ in range(TURNS)] for _ in range(CONVERSATIONS)]
    return Done(
        CONVERSATIONS * TURNS, await asyncio.gather(*(converse(system, script) for script in scripts))
    )


class Workload(NamedTuple):
    model: str
    unit: str
    target: float  # Transom's rate over the faster peer's
    streams: int
    context: int  # of each stream
    run: Callable[[Asker], Awaitable[Done]]

    async def measure(self, asker: Asker) -> tuple[float, list[str]]:
        """The rate from the first request's start to the last one's end, and the answers."""
        began = time.perf_counter()
        done = await self.run(asker)
        return done.amount / (time.perf_counter() - began), done.answers


WORKLOADS = {
    "streams": Workload("smollm2", "output tokens/s", 1.3, 16, 64 + 128, partial(_streams, 16, 128)),
    "stream": Workload("smollm2", "output tokens/s", 0.9, 1, 64 + 256, partial(_streams, 1, 256)),
    "prefill": Workload("smollm2", "prompt tokens/s", 1.25, 1, 4097, partial(_prefill, 4096)),
    "hybrid-prefill": Workload("hybrid", "prompt tokens/s", 1.5, 1, 16385, partial(_prefill, 16384)),
    "agents": Workload("hybrid", "turns/s", 3, CONVERSATIONS, AGENT_CONTEXT, _agents),
    "primed-agents": Workload(
        "hybrid", "turns/s", 3, CONVERSATIONS, AGENT_CONTEXT, partial(_agents, primed=True)
    ),
}
