"""Transom with all its services, on default flags."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from benchmarks.peers.models import folder_of
from benchmarks.peers.servers.entrant import KV_GIB, Entrant, Server
from benchmarks.peers.workloads import HYBRID, SMOLLM2, Workload
from benchmarks.stack import Stack

MODES = {
    "transom": ("", (*SMOLLM2, *HYBRID)),
    "transom-bf16": ("--dtype=bfloat16", (*SMOLLM2, *HYBRID)),
    "transom-undrafted": ("--drafting=never", ("streams", "agents")),
    "transom-int8": ("--weight-dtype=int8", SMOLLM2),
    "transom-int8-bf16": ("--weight-dtype=int8 --dtype=bfloat16", SMOLLM2),
}


def entrants(flags: Mapping[str, Sequence[str]]) -> Iterator[Entrant]:
    for name, (mode, works) in MODES.items():
        start = partial(_start, [*mode.split(), *flags[name]])
        yield Entrant(name, mode, 8 if "int8" in mode else 16, works, start)


@contextmanager
def _start(flags: Sequence[str], work: Workload) -> Iterator[Server]:
    """The memory is split between the prefiller and the decoder, and none is on disk."""
    memory = f"--kv-memory={KV_GIB * 1024 // 2}MiB"
    with Stack(folder_of(work.model), "--device=cpu", memory, "--store=none", *flags) as stack:
        yield Server(stack.url, {"ignore_eos": True})
