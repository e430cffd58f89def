"""Checks the kernels and the engine on this machine's GPU, then times the kernels: make gpu-check.

It needs only PyTorch, Triton, transformers, NumPy and pytest, and no network.
"""

import subprocess
import sys
import time

import torch

STAGES = {
    "kernels against the reference": [
        "pytest",
        "-q",
        "tests/kernels/test_triton.py",
        "tests/kernels/test_triton_products.py",
        "tests/kernels/test_triton_fp8_kv.py",
    ],
    "engine against transformers": [
        "pytest",
        "-q",
        "tests/engine/test_exact_output.py",
        "tests/engine/test_sampler.py",
        "tests/engine/test_tiers.py",
        "tests/engine/test_graphs.py",
        "tests/engine/test_drafts.py",
        "tests/engine/test_published.py",
        "tests/engine/test_gemma.py",
    ],
    "attention timings": ["benchmarks.gpu_kernels"],
    "product timings": ["benchmarks.gpu_products"],
}


def main() -> int:
    if not torch.cuda.is_available():
        print(
            f"PyTorch {torch.__version__} sees no GPU. 'make test' checks the kernels without one.",
            file=sys.stderr,
        )
        return 1
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    statuses, summary = [], []
    for name, command in STAGES.items():  # all of them, since time on a GPU is scarce
        began = time.monotonic()
        statuses.append(subprocess.run([sys.executable, "-m", *command]).returncode)
        summary.append(f"{'FAILED' if statuses[-1] else 'ok':6} {name} ({time.monotonic() - began:.0f} s)")
    print("\n".join(summary))
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
