"""Prints the Triton variants that a rank of V2.5, or of another model, first asks for after its warm-up.

It needs a process of its own, without the interpreter. Triton picks each variant as it would on an H100, and
stops short of compiling it.
"""

import json
import sys

import triton

from benchmarks.gpu.seeded import seeded_rank
from tests.engine.fake_gpu.fake_cuda import FakeCuda
from tests.engine.fake_gpu.steps import serve
from transom.engine import readiness
from transom.kernels.triton.audit import CompilingKernels
from transom.settings.engine import EngineConfig


def late_variants(role, settings):
    variants = set()

    def note(kernel, key, *_):
        variants.add((kernel.__name__, key))

    def launch(kernel, grid, *arguments, **options):
        kernel.run(*arguments, grid=grid, warmup=True, **options)

    triton.JITFunction._do_compile = note
    sizes = {"device": "cuda:1", "tp": 8, "kv_memory": "8GiB", "host_kv_memory": "64MiB"}
    model = settings.pop("model", None)
    with FakeCuda() as cuda:
        cuda.launch_hook = launch
        engine = seeded_rank(role, EngineConfig(**sizes | settings), layers=2, model=model)
        warmed = set(variants)
        steps = sum(1 for _ in serve(engine, role, 60))
    return {"steps": steps, "warmed": len(warmed), "late": sorted({name for name, _ in variants - warmed})}


if __name__ == "__main__":
    CompilingKernels(90)  # takes the driver's place
    for role, settings in json.loads(sys.argv[1]):
        if settings.pop("warms_no_short_row", False):
            readiness.MAX_DECODE_TOKENS, readiness._largest_step = 1, lambda *_: [1]
        print(json.dumps(late_variants(role, settings)))
