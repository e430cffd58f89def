import os
import subprocess
import sys
from pathlib import Path


def run_benchmark(name, *arguments, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=environment | variables, capture_output=True, text=True)


def test_the_tiny_mode_times_every_kind_of_workload_and_agrees_with_its_peer():
    done = run_benchmark("gpu_kernels", "--tiny")
    assert done.returncode == 0, done.stderr
    kinds = {" ".join(line.split()[1:3]) for line in done.stdout.splitlines() if line.startswith("|")}
    assert kinds >= {"prefill full", "prefill window", "decode full", "decode window", "rope and"}


def test_the_tiny_mode_gives_every_product_a_roofline_share_and_a_baseline():
    done = run_benchmark("gpu_products", "--tiny")
    assert done.returncode == 0, done.stderr
    rows = [line.split("|")[1:-1] for line in done.stdout.splitlines() if "% of" in line]
    timed = {row[0].split()[0] for row in rows if row[3].strip()}
    assert timed == {"linear", "router", "experts", "rms_norm", "silu_gate", "gelu_gate", "FP8-KV"}


def test_without_a_gpu_the_real_benchmark_says_so():
    done = run_benchmark("gpu_kernels", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "needs a CUDA GPU" in done.stderr
