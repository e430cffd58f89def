"""Decode speed through HTTP and all services, beside batched transformers on the same cores, in float32.

python -m benchmarks.decode. The two alternate, and each round has fresh prompts. Decode speed is counted from
the moment every stream has its first token; overall speed includes the prefill.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from typing import Any, NamedTuple

import httpx
import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer

from benchmarks.stack import Stack
from transom.models.source import fetch_model
from transom_cli.main import DEFAULT_MODEL

_IDLE_SECONDS = 20


class Speed(NamedTuple):
    decode: float
    overall: float


def speed(began: float, arrivals: list[list[float]]) -> Speed:
    """`arrivals` has the time of each token of each stream."""
    all_started, ended = max(times[0] for times in arrivals), max(times[-1] for times in arrivals)
    decoded = sum(moment > all_started for times in arrivals for moment in times)
    return Speed(decoded / (ended - all_started), sum(map(len, arrivals)) / (ended - began))


async def run_transom(stack: Stack, prompts: list[list[int]], tokens: int) -> tuple[Speed, list[list[int]]]:
    options = {
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "return_token_ids": True,
    }

    async def stream(client: httpx.AsyncClient, prompt: list[int]) -> list[tuple[float, int]]:
        async with client.stream("POST", "/v1/completions", json={"prompt": prompt, **options}) as response:
            response.raise_for_status()
            return [
                (time.perf_counter(), token)
                async for line in response.aiter_lines()
                if line.startswith("data: {")
                for token in json.loads(line[6:])["choices"][0]["token_ids"]
            ]

    async with httpx.AsyncClient(base_url=stack.url, timeout=600, trust_env=False) as client:
        began = time.perf_counter()
        streams = await asyncio.gather(*(stream(client, prompt) for prompt in prompts))
    arrivals = [[moment for moment, _ in events] for events in streams]
    return speed(began, arrivals), [[token for _, token in events] for events in streams]


class _StepClock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # the first call only shows the prompts


@torch.inference_mode()
def run_transformers(model: Any, prompts: list[list[int]], tokens: int) -> tuple[Speed, list[list[int]]]:
    batch, clock, began = torch.tensor(prompts), _StepClock(), time.perf_counter()
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "streamer": clock}
    output = model.generate(batch, attention_mask=torch.ones_like(batch), **options)
    return speed(began, [clock.times] * len(prompts)), output[:, batch.shape[1] :].tolist()


def idle_share(stack: Stack) -> float:
    def used() -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in stack.processes()))

    before = used()
    time.sleep(_IDLE_SECONDS)
    return (used() - before) / _IDLE_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    for flag, default in {"streams": 16, "prompt-tokens": 64, "output-tokens": 128, "rounds": 3}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(
        fetch_model(options.model, weights=True), dtype=torch.float32
    )
    rng = random.Random(0)
    speeds: dict[str, list[Speed]] = {"transom": [], "transformers": []}
    same = 0
    with Stack(
        options.model, "--device=cpu", "--dtype=float32", "--local-prefill-tokens=0", "--store=none"
    ) as stack:
        for round_number in range(options.rounds + 1):
            prompts = [
                rng.choices(range(100, 20_000), k=options.prompt_tokens) for _ in range(options.streams)
            ]
            tokens = options.output_tokens if round_number else 16  # the first round warms both up
            ours, our_output = asyncio.run(run_transom(stack, prompts, tokens))
            theirs, their_output = run_transformers(model, prompts, tokens)
            if round_number:
                speeds["transom"].append(ours)
                speeds["transformers"].append(theirs)
                same += sum(a == b for a, b in zip(our_output, their_output, strict=True))
        idle = idle_share(stack)

    print(
        f"output tokens/s for {options.streams} streams of {options.prompt_tokens} + {options.output_tokens}"
    )
    for measure in Speed._fields:
        medians = {}
        for name, results in speeds.items():
            values = [getattr(result, measure) for result in results]
            medians[name] = statistics.median(values)
            print(f"{measure:8} {name:13} {medians[name]:6.0f}  ({min(values):.0f} to {max(values):.0f})")
        print(f"{measure:8} {'ratio':13} {medians['transom'] / medians['transformers']:6.2f}")
    print(f"identical outputs: {same} of {options.rounds * options.streams}")
    print(f"idle stack: {idle:.1%} of a core")


if __name__ == "__main__":
    main()
