import os
import subprocess
import sys
from pathlib import Path


def run_benchmark(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.gpu_kernels", *arguments]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=environment | variables, capture_output=True, text=True)


def test_the_tiny_mode_times_every_kind_of_workload_and_agrees_with_its_peer():
    done = run_benchmark("--tiny")
    assert done.returncode == 0, done.stderr
    kinds = {" ".join(line.split()[1:3]) for line in done.stdout.splitlines() if line.startswith("|")}
    assert kinds >= {"prefill full", "prefill window", "decode full", "decode window", "rope and"}


def test_without_a_gpu_the_real_benchmark_says_so():
    done = run_benchmark(CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "needs a CUDA GPU" in done.stderr
