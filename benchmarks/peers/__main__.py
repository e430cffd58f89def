"""Transom, through HTTP and all its services, beside other servers at their best and the machine's limits.

In each round every server in turn is warmed up, and given the same fresh prompts with the machine to itself.
Each peer is installed in an environment of its own, which an option names.
"""

import argparse
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.peers import report
from benchmarks.peers.limits import limit
from benchmarks.peers.machine import Peaks, measure_peaks, multiplies_bfloat16
from benchmarks.peers.models import folder_of
from benchmarks.peers.race import Race
from benchmarks.peers.servers import llama_cpp, openvino, transformers, transom, vllm
from benchmarks.peers.servers.entrant import Entrant
from benchmarks.peers.workloads import WORKLOADS
from transom.families import read_spec

# The option that says where each peer is. Likely winners come first, so that the rest are cut off early.
_PLACES = {
    "openvino": "openvino",
    "llama.cpp-tuned": "llama-cpp",
    "llama.cpp": "llama-cpp",
    "vllm": "vllm",
    "transformers": "transformers",
}
_NAMES = (*transom.MODES, *_PLACES)


def _parse() -> argparse.Namespace:
    def folder(text: str) -> Path:
        return Path(text).expanduser().absolute()

    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--llama-cpp", type=folder, help="a checkout with a native build in build/")
    parser.add_argument("--vllm", type=folder, help="a virtual environment with vLLM's CPU back end")
    parser.add_argument("--openvino", type=folder, help="one with openvino-genai and optimum-intel")
    parser.add_argument("--transformers", type=folder, default=sys.prefix, help="by default, this one")
    parser.add_argument("--gguf-type", choices=["bf16", "f16", "f32"], help="for llama.cpp on its defaults")
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--servers", nargs="+", choices=_NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    for name in _NAMES:
        parser.add_argument(f"--{name}-flags", dest=f"{name} flags", type=shlex.split, metavar="TO_ADD")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    options.named, options.servers = options.servers or [], list(options.servers or _NAMES)
    for name, option in _PLACES.items():
        if name not in options.servers:
            continue
        if not (place := getattr(options, option.replace("-", "_"))):
            if options.named:
                parser.error(f"say where {name} is with --{option}")
            print(
                f"{name} is left out: name it with --{option}, or {option.upper().replace('-', '_')} for make"
            )
            options.servers.remove(name)
        elif option == "llama-cpp" and not llama_cpp.is_native_build(place):
            parser.error(f"{place}/build was not configured with -DGGML_NATIVE=ON")
        elif option != "llama-cpp" and not (place / "bin/python").exists():
            parser.error(f"--{option}: {place} is not a virtual environment, since it has no bin/python")
    return options


def _entrants(options: argparse.Namespace) -> Iterator[Entrant]:
    flags = {name: getattr(options, f"{name} flags") or [] for name in _NAMES}
    half, dtype = ("bf16", "bfloat16") if multiplies_bfloat16() else ("f16", "float32")
    # It has come close only on these, and costs minutes on the others.
    prompts = list(WORKLOADS) if "transformers" in options.named else ["prefill", "hybrid-prefill"]
    yield from transom.entrants(flags)
    yield from openvino.entrants(options.openvino, flags["openvino"])
    yield from llama_cpp.tuned(options.llama_cpp, half, flags["llama.cpp-tuned"])
    yield from llama_cpp.on_defaults(options.llama_cpp, options.gguf_type or half, flags["llama.cpp"])
    yield from vllm.entrants(options.vllm, dtype, flags["vllm"])
    yield from transformers.entrants(options.transformers, dtype, flags["transformers"], prompts)


def _limits(works: Sequence[str], rounds: Sequence[Peaks]) -> dict[tuple[str, int], float]:
    """From the machine's best round, so that a disturbed measurement cannot make a target easier."""
    limits = {}
    for name in works if rounds[0].complete else ():
        spec = read_spec(folder_of((work := WORKLOADS[name]).model))
        for bits in work.targets:
            limits[name, bits] = max(limit(spec, work, bits, peaks) for peaks in rounds)
    return limits


def _compare(model: str, works: Sequence[str], entrants: Sequence[Entrant], rounds: int) -> list[str]:
    """Return the servers that failed."""
    tokenizer = Tokenizer.from_file(str(folder_of(model) / "tokenizer.json"))
    peaks = []
    with Race(entrants, works, lambda text: tokenizer.encode(text).ids) as race:
        for _ in range(rounds):
            peaks.append(measure_peaks())
            race.run_round()
    tables = [report.details(race, work) for work in works]
    tables += [report.machine(peaks), report.targets(race.records, _limits(works, peaks))]
    print("", *tables, sep="\n", flush=True)
    return [f"{record.entrant} in {record.work}" for record in race.records if record.failed]


def main() -> None:
    options = _parse()
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)  # so that the servers are stopped
    entrants = [entrant for entrant in _entrants(options) if entrant.server in options.servers]
    failed = []
    for model in dict.fromkeys(WORKLOADS[work].model for work in options.work):
        works = [work for work in dict.fromkeys(options.work) if WORKLOADS[work].model == model]
        failed += _compare(model, works, entrants, options.rounds)
    if failed:
        sys.exit(f"failed: {'; '.join(failed)}")


main()
