"""vLLM's CPU back end. It compiles for a minute or two, so it is started once and frozen between turns."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes.util import find_library
from functools import partial
from pathlib import Path

from benchmarks.peers.models import folder_of
from benchmarks.peers.processes import listening
from benchmarks.peers.servers.entrant import KV_GIB, Entrant, Server
from benchmarks.peers.workloads import HYBRID, SMOLLM2, WORKLOADS, Workload
from transom.families import read_spec

_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": str(KV_GIB),
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_RPC_BASE_PATH": tempfile.gettempdir(),  # a socket's path must be short
}
# Prefix caching is on by default. Its n-gram drafts and smaller batches were slower.
_TUNING = "--max-num-batched-tokens=4096"


def entrants(environment: Path, dtype: str, flags: Sequence[str]) -> Iterator[Entrant]:
    flags = [f"--dtype={dtype}", _TUNING, *flags]
    yield Entrant("vllm", dtype, 16, SMOLLM2, partial(_start, environment, "", flags))
    yield Entrant("vllm", f"w8a8 {dtype}", 8, SMOLLM2, partial(_start, environment, "-w8a8", flags))
    # Its only attention for the hybrid's heads is in Triton. Compiling would only delay that failure.
    eager = partial(_start, environment, "", ["--enforce-eager", *flags])
    yield Entrant("vllm", f"{dtype} --enforce-eager", 16, HYBRID, eager)


@contextmanager
def _start(environment: Path, suffix: str, flags: Sequence[str], work: Workload) -> Iterator[Server]:
    folder = folder_of(work.model + suffix)
    longest = max(other.context for other in WORKLOADS.values() if other.model == work.model)
    # The `vllm` command fails unless the package has that very name, and a CPU build's may not.
    command = [str(environment / "bin/python"), "-m", "vllm.entrypoints.launchers.api_server.entry"]
    command += [f"--model={folder}", f"--max-model-len={longest}", "--disable-uvicorn-access-log", *flags]
    if window := read_spec(folder_of(work.model)).windowed.window:  # the folder omits it, for transformers
        command += [f"--hf-overrides={json.dumps({'sliding_window_size': window})}"]
    variables = {**_VARIABLES, "LD_PRELOAD": _preloaded(environment)}
    with listening(command, variables, probe=True) as (url, group):
        yield Server(url, {"ignore_eos": True}, group)


def _preloaded(environment: Path) -> str:
    """Its guide asks for TCMalloc and Intel's OpenMP."""
    found = (
        next(environment.glob(f"lib/lib{name}.so*"), None) or find_library(name)
        for name in ("tcmalloc_minimal", "iomp5")
    )
    return ":".join(str(library) for library in found if library)
