"""Compiles the sampler for an H100, with no GPU."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest


def compile_every_kind_of_call():
    import torch

    from transom.kernels.operands import Adjustments, Draws
    from transom.kernels.triton.audit import CompilingKernels, resource_usage

    kernels = CompilingKernels(90)
    for lines, size, offset, has_all in product((1, 16, 33), (1, 23, 4096), (0, 1), (False, True)):

        def make(dtype, *shape, offset=offset):
            return torch.zeros(offset + torch.Size(shape).numel(), dtype=dtype)[offset:].view(shape)

        logits, options = make(torch.float32, lines, size), make(torch.float64, lines, 3)
        numbers = make(torch.int64, lines)
        kernels.sample(
            logits, Draws(make(torch.float64, lines), numbers, numbers, options if has_all else None)
        )
        extras = make(torch.int64, lines, lines), make(torch.uint8, lines, -(-size // 8))
        tables = make(torch.int64, lines, 5), options, make(torch.int32, 2, size)
        kernels.adjust(logits, Adjustments(*tables, *(extras if has_all else (None, None))))
    return [(binary.name, resource_usage(binary.asm["cubin"])) for binary, _ in kernels.compiled.values()]


@pytest.mark.long
def test_each_kernel_compiles_once_and_does_not_spill():
    """In a process of its own, since Triton chooses between interpreting and compiling at import."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, "-m", "tests.kernels.test_sample_compile"], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    variants = [(name, usage["STACK"]) for name, usage in json.loads(done.stdout)]
    assert variants == [("sample_kernel", 0), ("adjust_kernel", 0)]


if __name__ == "__main__":
    print(json.dumps(compile_every_kind_of_call()))
