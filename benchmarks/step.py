"""The engine's own work in a decode step of 256 requests: all of it but the model's layers and head.

python -m benchmarks.step. The real loop, scheduler, runner, sampler and codec run on one thread, around a
model that computes nothing and has 256 tokens.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict, deque
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from benchmarks.tiers import write_model
from transom.engine.build import Engine, build_engine
from transom.garbage import settle_collector
from transom.kv.cache import KVCache
from transom.kv.keys import pack_tokens
from transom.scheduler.loop import EngineLoop
from transom.scheduler.roles.decode import DecodeScheduler
from transom.settings.engine import EngineConfig
from transom.wire.codec import encode
from transom.wire.messages import Generate, Message, Sampling, Ticket, Watch
from transom.wire.outcome import Outcome
from transom.wire.status import Load
from transom.wire.work import Launch, Work
from transom_decode import DECODE

BATCH, _STEPS, _OWN_TOKENS = 256, 512, 64
_LINES = 4 * BATCH  # of logits, drawn from at random so that no request repeats itself
_ROUNDS, _CONTEXTS = 5, (1 << 10, 16 << 10, 120 << 10)


def time_steps(engine: Engine, context: int, sampling: Sampling) -> list[float]:
    """Each step's milliseconds. The requests share a prefix."""
    launches = deque[Work]()

    def send(outbox: list[tuple[str, Message]], loads: list[Load]) -> None:
        encode([*loads, *(message for _, message in outbox)])

    scheduler = DecodeScheduler(
        KVCache(engine.layout, engine.sizes), engine.scheduler_config, time.monotonic, launches.append
    )
    loop, rng = (
        EngineLoop([scheduler], lambda _, work: launches.append(work), send, lambda: None),
        random.Random(0),
    )
    prefix = rng.choices(range(256), k=context)
    loop.deliver("router", Watch())
    for number in range(BATCH):
        tokens = pack_tokens(prefix + rng.choices(range(256), k=rng.randrange(1, _OWN_TOKENS)))
        loop.deliver("router", Generate(Ticket(f"{number:024x}-0", 0), tokens, sampling))
    loop.turn()
    times = list[float]()
    while len(times) < _STEPS:
        launch, began = launches.popleft(), time.perf_counter()
        assert isinstance(launch, Launch)
        result = engine.runner.launch(launch.step, launch.outlines)()
        loop.end(0, launch, Outcome(step=result))
        loop.turn()
        if launch.outlines[0].rows == BATCH and len(launch.step.rows[-1].tokens) == 1:
            times.append(1000 * (time.perf_counter() - began))
    return times


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        write_model(Path(folder))
        engine = build_engine(
            Path(folder), DECODE, EngineConfig(device="cpu", threads=1, kv_memory="16GiB", chunk_size=8192)
        )
    model, logits = engine.runner.model, torch.randn(_LINES, engine.spec.vocab_size)

    def any_logits(x: Tensor, residual: Tensor | None = None) -> Tensor:
        return logits.narrow(0, random.randrange(_LINES - len(x)), len(x)).clone()

    head = replace(model.head, linear=any_logits)
    engine.runner.model = replace(model, blocks=(), norm=lambda x: x, head=head)
    settle_collector()
    samplings = {"greedy": Sampling(2048), "top-p": Sampling(2048, 0.8, top_p=0.95)}
    rounds = defaultdict[tuple[str, int], list[list[float]]](list)
    # In turns, so that a busy spell of the machine does not pass for growth with the context.
    for _, name, context in product(range(_ROUNDS), samplings, _CONTEXTS):
        rounds[name, context].append(time_steps(engine, context, samplings[name]))
    for (name, context), times in rounds.items():
        means = [statistics.mean(steps) for steps in times]
        spread = f"{statistics.median(means):.2f} ms ({min(means):.2f} to {max(means):.2f})"
        print(f"{name:6} at {context >> 10:3}K: {spread}; the fastest step took {min(map(min, times)):.2f}")


if __name__ == "__main__":
    main()
