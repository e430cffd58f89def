"""What each stage runs, the most valuable first."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.jobs import Job, Lanes

_ENGINE_NEEDS = ("bitmath", "numpy", "safetensors", "tokenizers", "torch", "triton")
_TEST_NEEDS = ("pytest", "transformers", "xdist")
_SERVICE_NEEDS = (
    *("PIL", "av", "cyclopts", "fastapi", "httptools", "httpx", "jinja2", "llguidance", "msgspec", "nixl"),
    *("pillow_heif", "prometheus_client", "psutil", "uvicorn", "uvloop", "xxhash"),
)

_KERNEL_TESTS = [
    "tests/kernels/test_triton.py",
    *(
        f"tests/kernels/test_triton_{part}.py"
        for part in ("products", "fp8_kv", "packed", "families", "sharing")
    ),
    "tests/kernels/test_sample.py",
]
_ENGINE_TESTS = [
    *(f"tests/engine/test_{name}.py" for name in ("exact_output", "tiers", "options")),
    *("tests/engine/step", "tests/engine/sampling/test_sampler.py"),
    *(f"tests/models/test_{name}.py" for name in ("published", "gemma", "checkpoints")),
    "tests/models/test_families.py::test_logits_and_greedy_output_are_transformers",
]
_PRODUCTION = "full_size or captured or self_check_passes"
_MOST_WORKERS = 12  # each holds a CUDA context, and a few GiB at times


class Planner(NamedTuple):
    out: Path
    toy: bool

    def job(self, module: str, seconds: float, *arguments: str) -> Job:
        flags = ["--out", str(self.out), *["--toy"] * self.toy]
        return Job(module, seconds, [f"benchmarks.gpu.{module}", *arguments, *flags])

    def tests(self, name: str, seconds: float, files: list[str], chosen: str = "", *, toy: str) -> Job:
        """A rehearsal collects the same files, and runs only the `toy` tests: `make test` has the rest."""
        workers = 1 if self.toy else min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
        options = ["-p", "benchmarks.gpu.isolation", "-p", "no:cacheprovider", "-n", str(workers)]
        options += [
            "--dist=worksteal",
            "--continue-on-collection-errors",
            "-q",
            "--tb=short",
            "--durations=5",
        ]
        return Job(name, seconds, ["pytest", *options, "-k", toy if self.toy else chosen, *files])

    def right(self) -> Lanes:
        rest = f"not ({_PRODUCTION})"
        return [
            [
                self.tests(
                    "production shapes", 220, _KERNEL_TESTS, _PRODUCTION, toy="minus_one or either_bias"
                ),
                self.tests("engine tests", 280, _ENGINE_TESTS, toy="a_hit_shrinks"),
                self.tests("other kernel tests", 480, _KERNEL_TESTS, rest, toy="live_token_of_nans"),
            ],
            [self.job("agreement", 300)],
        ]

    def steps(self) -> Lanes:
        ways = ("decode-replayed", "prefill-replayed", "decode-eager", "prefill-eager")
        return [[self.job("steps", 220, way)._replace(name=way) for way in ways]]

    def tiles(self) -> Lanes:
        return [[self.job("tiles", 360, "--seconds", "330")]]

    def services(self) -> Lanes:
        files = ["tests/models/towers/test_mimo_embed.py", "tests/engine/sampling/test_guides.py"]
        chosen = "on_the_device or test_guides"
        return [
            [self.job("services", 220)],
            [
                self.job("transfers", 45),
                self.job("collectives", 60),
                self.job("towers", 90),
                self.tests("tower and grammar tests", 120, files, chosen, toy="grammar_cannot_follow"),
            ],
        ]


class Stage(NamedTuple):
    minutes: int
    needs: tuple[str, ...]
    lanes: Callable[[Planner], Lanes]


STAGES = {
    "right": Stage(9, _ENGINE_NEEDS + _TEST_NEEDS, Planner.right),
    "steps": Stage(7, _ENGINE_NEEDS, Planner.steps),
    "tiles": Stage(6, _ENGINE_NEEDS, Planner.tiles),
    "services": Stage(4, _ENGINE_NEEDS + _TEST_NEEDS + _SERVICE_NEEDS, Planner.services),
}
