"""How each server is started."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.peers.workloads import WORKLOADS, Workload
from benchmarks.stack import Stack, free_port, wait_for

_KV_MIB = 2048  # over Transom's processes; the peers get room for every stream, and their own caches on top
_CORES = len(os.sched_getaffinity(0))
# A weight type and flags that beat llama.cpp's defaults on some CPUs. None did for the hybrid.
LLAMA_CPP_TUNINGS = {
    WORKLOADS["streams"]: ("bf16", "--flash-attn", "off"),
    WORKLOADS["stream"]: ("f16", "--flash-attn", "off"),
    WORKLOADS["prefill"]: ("bf16", "--cache-type-k", "f32", "--cache-type-v", "f32"),
}


class Server(NamedTuple):
    url: str
    fields: dict[str, Any]


@contextmanager
def transom(folder: Path, work: Workload, flags: Sequence[str]) -> Iterator[Server]:
    """Its defaults, with the memory split between the prefiller and the decoder, and none on disk."""
    with Stack(folder, "--device=cpu", f"--kv-memory={_KV_MIB // 2}MiB", "--store=none", *flags) as stack:
        yield Server(stack.url, {"ignore_eos": True})


def is_native_build(checkout: Path) -> bool:
    """A portable build decodes several times slower."""
    settings = checkout / "build/CMakeCache.txt"
    return settings.exists() and "GGML_NATIVE:BOOL=ON" in settings.read_text()


@contextmanager
def llama_cpp(
    checkout: Path, weight_type: str, folder: Path, work: Workload, flags: Sequence[str]
) -> Iterator[Server]:
    if not (weights := folder.with_suffix(f".{weight_type}.gguf")).exists():
        _convert(checkout, folder, weights, f"--outtype={weight_type}")
    context = work.streams * -(-work.context // 256) * 256
    command = [str(checkout / "build/bin/llama-server"), "--model", str(weights), "--threads", str(_CORES)]
    command += ["--parallel", str(work.streams), "--ctx-size", str(context), "--offline", *flags]
    with _running(command) as url:
        yield Server(url, {"ignore_eos": True})


def tuned_llama_cpp(
    checkout: Path, folder: Path, work: Workload, flags: Sequence[str]
) -> AbstractContextManager[Server]:
    weight_type, *tuning = LLAMA_CPP_TUNINGS[work]
    return llama_cpp(checkout, weight_type, folder, work, [*tuning, *flags])


def _convert(checkout: Path, folder: Path, weights: Path, *options: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "mimo_v2_flash":
        # The converter needs the file as it is, and lets transformers rewrite a type that it knows.
        config["model_type"], options = "mimo_v2", (*options, "--no-mtp")
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        Path(copy, "config.json").write_text(json.dumps(config))
        command = [sys.executable, str(checkout / "convert_hf_to_gguf.py"), copy, f"--outfile={weights}"]
        if (done := subprocess.run([*command, *options], capture_output=True, text=True)).returncode:
            raise RuntimeError(f"the conversion to GGUF failed:\n{done.stderr[-2000:]}")


@contextmanager
def transformers(folder: Path, work: Workload, flags: Sequence[str]) -> Iterator[Server]:
    command = [str(Path(sys.executable).with_name("transformers")), "serve", str(folder), "--device=cpu"]
    generation = {"eos_token_id": -1}
    if work.model == "hybrid":  # its continuous batching fails on MiMo's layers that have no sinks
        generation["prefill_chunk_size"] = 512
    else:
        blocks = 2 * work.streams * -(-work.context // 256)
        command += ["--continuous-batching", "--cb-block-size=256", f"--cb-num-blocks={blocks}"]
        command += ["--cb-max-batch-tokens=1024"]
    with _running([*command, "--dtype=bfloat16", *flags]) as url:
        yield Server(url, {"model": str(folder), "generation_config": json.dumps(generation)})


@contextmanager
def _running(command: list[str]) -> Iterator[str]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    address = ["--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, *address], stdout=log, stderr=log, start_new_session=True) as process,
    ):

        def is_up() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"it exited with status {process.returncode}")
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health", trust_env=False).is_success
            return False

        try:
            wait_for(is_up, 300)
            yield url
        except Exception as error:
            log.seek(0)
            error.add_note(log.read()[-2000:])
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
