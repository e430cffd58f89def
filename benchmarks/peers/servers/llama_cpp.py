"""llama-server. It starts at once, so each workload has a server of its own."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.peers.models import folder_of
from benchmarks.peers.processes import CORES, converted, listening
from benchmarks.peers.servers.entrant import KV_GIB, Entrant, Server
from benchmarks.peers.workloads import AGENTS, WORKLOADS, Workload
from transom.families import read_spec

_DRAFTS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
_WIDE_KV = "--cache-type-k f32 --cache-type-v f32"
# Slots share no KV, so one slot that swaps conversations through its cache computes their prefix only once.
_ONE_SLOT = "--parallel 1 --slot-prompt-similarity 0 --ctx-checkpoints 2"
# "16" is bf16 where the processor multiplies it, and otherwise f16.
_TUNINGS = (
    ("16", "", ("streams",)),
    ("16", "--flash-attn off", ("streams",)),
    ("16", _DRAFTS, ("streams",)),
    ("f16", "", ("stream",)),
    ("f16", "--flash-attn off", ("stream",)),
    ("16", _WIDE_KV, ("prefill",)),
    ("16", _ONE_SLOT, AGENTS),
    ("q8_0", "", ("streams", "stream", "prefill")),
    ("q8_0", "--flash-attn off", ("streams", "stream")),
    ("q8_0", _DRAFTS, ("streams",)),
    ("q8_0", _WIDE_KV, ("prefill",)),
)


def is_native_build(checkout: Path) -> bool:
    """A portable build decodes several times slower."""
    settings = checkout / "build/CMakeCache.txt"
    return settings.exists() and "GGML_NATIVE:BOOL=ON" in settings.read_text()


def on_defaults(checkout: Path, weights: str, flags: Sequence[str]) -> Iterator[Entrant]:
    for work in WORKLOADS:
        yield Entrant("llama.cpp", weights, 16, (work,), partial(_start, checkout, weights, flags))


def tuned(checkout: Path, half: str, flags: Sequence[str]) -> Iterator[Entrant]:
    for kind, tuning, works in _TUNINGS:
        weights = half if kind == "16" else kind
        start = partial(_start, checkout, weights, [*tuning.split(), *flags])
        settings = f"{weights} {tuning}".replace(_DRAFTS, "with drafts").replace(_ONE_SLOT, "with one slot")
        for work in works:
            yield Entrant("llama.cpp-tuned", settings, 8 if kind == "q8_0" else 16, (work,), start)


@contextmanager
def _start(checkout: Path, weights: str, flags: Sequence[str], work: Workload) -> Iterator[Server]:
    """Each slot has room for a whole stream, and its prompt cache has the rest of the memory."""
    folder = folder_of(work.model)
    slots = int(flags[flags.index("--parallel") + 1]) if "--parallel" in flags else work.streams
    context = slots * -(-work.context // 256) * 256
    # Its window layers' KV and their checkpoints come on top.
    spare_mib = KV_GIB * 1024 - (context * read_spec(folder).full.values_per_token * 2 >> 20)
    command = [str(checkout / "build/bin/llama-server"), "--model", str(_gguf(checkout, folder, weights))]
    command += ["--threads", str(CORES), "--parallel", str(slots), "--ctx-size", str(context)]
    with listening([*command, "--cache-ram", str(spare_mib), "--offline", *flags]) as (url, _):
        yield Server(url, {"ignore_eos": True, "min_p": 0})


def _gguf(checkout: Path, folder: Path, weights: str) -> Path:
    python = own if (own := checkout / ".venv/bin/python").exists() else sys.executable
    with tempfile.TemporaryDirectory() as copy:

        def command(target: Path) -> list[str | Path]:
            shutil.copytree(folder, copy, dirs_exist_ok=True)
            config, options = json.loads((folder / "config.json").read_text()), [f"--outtype={weights}"]
            if config["model_type"] == "mimo_v2_flash":
                # The converter needs the file as it is, and lets transformers rewrite a type that it knows.
                config["model_type"], options = "mimo_v2", [*options, "--no-mtp"]
            Path(copy, "config.json").write_text(json.dumps(config))
            return [python, checkout / "convert_hf_to_gguf.py", copy, f"--outfile={target}", *options]

        return converted(folder.with_suffix(f".{weights}.gguf"), command)
