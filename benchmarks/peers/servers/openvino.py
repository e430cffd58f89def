"""OpenVINO GenAI's continuous batching, behind foreign/openvino_server.py."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.peers.models import folder_of
from benchmarks.peers.processes import FOREIGN, converted, listening
from benchmarks.peers.servers.entrant import KV_GIB, Entrant, Server
from benchmarks.peers.workloads import HYBRID, Workload

# Unless told otherwise, it may quantise KV and activations to 8 bits, and that is not a 16-bit server.
_UNQUANTISED = "--kv-type f16 --activation-group 0"
_TUNINGS = (
    ("fp16", f"{_UNQUANTISED} --batch-tokens 512", ("streams", "stream", "prefill")),
    ("fp16", f"{_UNQUANTISED} --drafts 2", ("streams",)),
    ("fp16", f"{_UNQUANTISED} --prefix-caching", HYBRID),
    ("int8", "--kv-type f16 --activation-group 192", ("streams", "stream", "prefill")),
    ("int8", "--kv-type f16 --activation-group 192 --drafts 2", ("streams",)),
    ("int8", "--kv-type u8 --activation-group 64 --drafts 3 --batch-tokens 1024", ("streams", "prefill")),
)


def entrants(environment: Path, flags: Sequence[str]) -> Iterator[Entrant]:
    for weights, tuning, works in _TUNINGS:
        start = partial(_start, environment, weights, [*tuning.split(), *flags])
        settings = f"{weights} {tuning.removeprefix(_UNQUANTISED).strip()}"
        yield Entrant("openvino", settings, 8 if weights == "int8" else 16, works, start)


@contextmanager
def _start(environment: Path, weights: str, flags: Sequence[str], work: Workload) -> Iterator[Server]:
    folder = folder_of(work.model)
    export: list[str | Path] = [environment / "bin/optimum-cli", "export", "openvino", "--model", folder]
    export += ["--task=text-generation-with-past", f"--weight-format={weights}"]
    model = converted(folder.with_suffix(f".{weights}.openvino"), lambda target: [*export, target])
    command = [environment / "bin/python", FOREIGN / "openvino_server.py", model]
    with listening([*command, f"--kv-gib={KV_GIB}", *flags]) as (url, _):
        yield Server(url, {})
