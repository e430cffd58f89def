"""Window memory and time as one prompt grows from 8K to 80K tokens, on the narrow MiMo of `tiers`.

python -m benchmarks.context. A prefiller's scheduler and runner compute it in one process.
"""

import argparse
import random
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.tiers import write_model
from transom.engine.build import build_engine
from transom.kernels.cpu.backend import CpuKernels
from transom.kv.cache import KVCache
from transom.kv.keys import pack_tokens
from transom.scheduler.roles.prefill import PrefillScheduler
from transom.settings.engine import EngineConfig
from transom.wire.messages import Prefill, Ticket
from transom_prefill import PREFILL

_STRETCH, _LONGEST = 8 << 10, 80 << 10


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        write_model(Path(folder))
        engine = build_engine(Path(folder), PREFILL, EngineConfig(device="cpu"))
    scheduler = PrefillScheduler(
        KVCache(engine.layout, engine.sizes), engine.scheduler_config, time.monotonic
    )
    scheduler.handle(
        "", Prefill(Ticket("", 0), pack_tokens(random.Random(0).choices(range(256), k=_LONGEST + 1)))
    )
    attend, attending, most_pages = CpuKernels.attention, [0.0], 0

    def timed(*arguments: Any) -> torch.Tensor:
        began = time.perf_counter()
        mixed = attend(*arguments)
        attending[0] += time.perf_counter() - began
        return mixed

    print("tokens  most window pages in use  attention, s  the rest, s")
    with patch.object(CpuKernels, "attention", timed):
        began = time.perf_counter()
        while step := scheduler.plan():
            most_pages = max(most_pages, scheduler.load().window.pinned)
            scheduler.commit(engine.runner.launch(step)())
            scheduler.take_outbox()
            if (computed := scheduler.load().computed_tokens) % _STRETCH == 0:
                rest = time.perf_counter() - began - attending[0]
                print(f"{computed >> 10:5}K {most_pages:25} {attending[0]:13.1f} {rest:12.2f}", flush=True)


if __name__ == "__main__":
    main()
