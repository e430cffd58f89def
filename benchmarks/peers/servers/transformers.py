"""`transformers serve`, which can win only on a long prompt."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.peers.models import folder_of
from benchmarks.peers.processes import listening
from benchmarks.peers.servers.entrant import Entrant, Server
from benchmarks.peers.workloads import Workload


def entrants(environment: Path, dtype: str, flags: Sequence[str], works: Sequence[str]) -> Iterator[Entrant]:
    start = partial(_start, environment, [f"--dtype={dtype}", *flags])
    for work in works:
        yield Entrant("transformers", dtype, 16, (work,), start)


@contextmanager
def _start(environment: Path, flags: Sequence[str], work: Workload) -> Iterator[Server]:
    folder = str(folder_of(work.model))
    command = [str(environment / "bin/python"), "-m", "transformers.cli.transformers", "serve", folder]
    generation = {"eos_token_id": -1}
    if work.model == "hybrid":  # its continuous batching fails on MiMo's layers that have no sinks
        generation["prefill_chunk_size"] = 512
    else:
        blocks = 2 * work.streams * -(-work.context // 256)
        command += ["--continuous-batching", "--cb-block-size=256", f"--cb-num-blocks={blocks}"]
        command += ["--cb-max-batch-tokens=1024"]
    with listening([*command, "--device=cpu", *flags]) as (url, _):
        yield Server(url, {"model": folder, "generation_config": json.dumps(generation)})
