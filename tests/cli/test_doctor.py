import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from transom.errors import SetupError
from transom.families import parse_spec
from transom.models.load import weight_bytes
from transom.settings.engine import EngineConfig
from transom.worker.shared_memory import free_shared_memory
from transom_cli.doctor import host, kernels, rdma, report, transfer
from transom_cli.doctor.finding import Finding
from transom_cli.doctor.fit import Memory, check_fit
from transom_cli.doctor.gpus import Gpu, GpuSurvey, check_gpus
from transom_cli.doctor.isolation import ProbeError, run_isolated

GIB = 1 << 30
T4, A100, H100 = Gpu("T4", 75, 16 * GIB), Gpu("A100", 80, 80 * GIB), Gpu("H100", 90, 80 * GIB)
CARD = {"sys/bus/pci/devices/a/vendor": "0x10de", "sys/bus/pci/devices/a/class": "0x030200"}
DRIVER = CARD | {"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86"}
GPU_BOX = DRIVER | {"dev/nvidiactl": ""}
PORT = "sys/class/infiniband/mlx5_0/ports/1/state"
RDMA_BOX = {PORT: "4: ACTIVE", "dev/infiniband/uverbs0": "", "proc/sys/kernel/osrelease": "5.15.0-91-generic"}
# About 13 GiB of weights in bfloat16, and 56 KiB of KV a token.
LLAMA = parse_spec(
    {"model_type": "llama", "vocab_size": 32000, "hidden_size": 8192, "intermediate_size": 32768}
    | {"num_hidden_layers": 7, "num_attention_heads": 64, "num_key_value_heads": 16, "rms_norm_eps": 1e-5}
    | {"max_position_embeddings": 1 << 20, "torch_dtype": "bfloat16", "rope_theta": 1e4}
)


@pytest.fixture
def tree(tmp_path):
    def make(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return make


def assert_finds(finding, status, words):
    assert finding.status == status and words in f"{finding.detail} {finding.remedy}", finding


@pytest.mark.parametrize(
    ("files", "survey", "device", "status", "words"),
    [
        ({}, GpuSurvey(), "auto", "skipped", "on the CPU"),
        ({}, GpuSurvey(), "cuda", "failed", "no GPU"),
        (GPU_BOX, GpuSurvey(), "cpu", "skipped", "--device cpu"),
        (CARD, GpuSurvey(torch_cuda="13.0"), "auto", "warning", "no driver"),
        (DRIVER, GpuSurvey(torch_cuda="13.0"), "auto", "warning", "--gpus all"),
        (GPU_BOX, GpuSurvey(), "auto", "warning", "CPUs only"),
        (GPU_BOX, GpuSurvey(torch_cuda="13.0", error="too old"), "cuda", "failed", "CUDA 13.0 or later"),
    ],
)
def test_a_missing_gpu_is_explained(tree, files, survey, device, status, words):
    finding = check_gpus(survey, EngineConfig(device=device), tree(files), fp8_weights=False)
    assert_finds(finding, status, words)


@pytest.mark.parametrize(
    ("gpus", "settings", "fp8_weights", "status", "words"),
    [
        ([H100] * 8, {"tp": 4, "dp": 4, "nodes": 2, "rendezvous": "first:1"}, True, "ok", "8 x H100"),
        ([H100] * 4, {"tp": 4, "dp": 2}, True, "failed", "need 8 GPUs"),
        ([H100], {"device": "cuda:1"}, False, "failed", "need 2 GPUs"),
        ([T4], {}, False, "failed", "need sm_80"),
        ([T4, A100], {"device": "cuda:1"}, False, "ok", "1 x A100"),
        ([H100, A100], {"tp": 2}, True, "failed", "FP8 weights need sm_90"),
        ([A100], {"kv_dtype": "fp8"}, False, "failed", "FP8 KV needs sm_90"),
        ([H100], {"weight_dtype": "int8"}, False, "failed", "only for a CPU"),
    ],
)
def test_gpus_must_suit_the_settings(tree, gpus, settings, fp8_weights, status, words):
    survey, engine = GpuSurvey(tuple(gpus), "13.0"), EngineConfig(**settings)
    assert_finds(check_gpus(survey, engine, tree(GPU_BOX), fp8_weights=fp8_weights), status, words)


@pytest.mark.parametrize(
    ("files", "spans_machines", "has_library", "status", "words"),
    [
        ({}, False, False, "skipped", "TCP"),
        ({}, True, True, "warning", "TCP"),
        (RDMA_BOX | {PORT: "1: DOWN"}, False, True, "warning", "mlx5_0:1 is DOWN"),
        ({PORT: "4: ACTIVE"}, False, True, "warning", "--device /dev/infiniband"),
        (RDMA_BOX, False, False, "warning", "libibverbs1"),
        (RDMA_BOX, True, True, "ok", "mlx5_0:1"),
    ],
)
def test_rdma(tree, files, spans_machines, has_library, status, words):
    finding = rdma.check_rdma(tree(files), spans_machines=spans_machines, has_library=has_library)
    assert_finds(finding, status, words)


@pytest.mark.parametrize(
    ("limit", "capabilities", "statuses"),
    [
        ("unlimited", "0", ["ok", "ok"]),
        (8 << 20, "4000", ["ok", "ok"]),
        (8 << 20, "0", ["warning", "failed"]),
    ],
)
def test_locked_memory_matters_only_with_rdma(tree, limit, capabilities, statuses):
    limits = f"Max open files 1024 4096 files\nMax locked memory {limit} unlimited bytes"
    root = tree({"proc/self/limits": limits, "proc/self/status": f"CapPrm:\t0\nCapEff:\t{capabilities}"})
    assert rdma.check_memlock(root, spans_machines=True).status == "skipped"
    assert [rdma.check_memlock(tree(RDMA_BOX), spans_machines=s).status for s in (False, True)] == statuses


def test_gpu_direct_needs_peer_memory_or_dma_buf(tree):
    def status(files):
        return rdma.check_gpu_direct(tree(files), on_gpu=True).status

    assert status(GPU_BOX) == "skipped"
    assert status(RDMA_BOX) == "warning"
    assert status({"proc/driver/nvidia/version": "NVIDIA UNIX Open Kernel Module for x86_64"}) == "ok"
    assert status({"proc/sys/kernel/osrelease": "5.4.0-200"}) == "warning"
    assert status({"sys/module/nvidia_peermem/version": "570.86"}) == "ok"


def test_dockers_default_shared_memory_fails_only_under_nccl(tmp_path):
    assert_finds(host.check_shared_memory(64 << 20, uses_nccl=True), "failed", "--shm-size")
    assert host.check_shared_memory(64 << 20, uses_nccl=False).status == "ok"
    assert host.check_shared_memory(512 << 20, uses_nccl=True).status == "warning"
    assert host.check_shared_memory(8 * GIB, uses_nccl=True).status == "ok"
    assert host.check_shared_memory(free_shared_memory(tmp_path), uses_nccl=False).status == "warning"


@pytest.mark.parametrize(
    ("nodes", "switch", "status"), [("0", 1, "ok"), ("0-1", 0, "ok"), ("0-1", 1, "warning")]
)
def test_numa_balancing_matters_with_several_nodes(tree, nodes, switch, status):
    root = tree({"sys/devices/system/node/online": nodes, "proc/sys/kernel/numa_balancing": switch})
    assert host.check_numa_balancing(root).status == status


def test_a_containers_memory_limit_counts(tree):
    root = tree({"proc/meminfo": "MemTotal:  8388608 kB\nMemFree: 1 kB", "sys/fs/cgroup/memory.max": "max"})
    assert host.host_memory(root) == 8 * GIB
    assert host.host_memory(tree({"sys/fs/cgroup/memory.max": GIB})) == GIB


def test_the_suggested_layout_fits_and_a_smaller_one_does_not():
    memory = Memory(12 * GIB, gpus=2)
    assert_finds(check_fit(LLAMA, EngineConfig(), memory), "failed", "--tp 4 --dp 1 --nodes 2")
    assert check_fit(LLAMA, EngineConfig(tp=2), memory).status == "failed"
    assert check_fit(LLAMA, EngineConfig(tp=4), memory).status == "ok"


def test_room_for_kv_follows_the_settings():
    def tokens(**settings):
        detail = check_fit(LLAMA, EngineConfig(kv_memory="7GiB", **settings), Memory(80 * GIB, 8)).detail
        return int(re.search(r"([\d,]+) tokens", detail)[1].replace(",", ""))

    assert tokens() == 7 * GIB // (7 * 16 * 256 * 2)
    assert tokens(kv_dtype="fp8") == 2 * tokens()
    assert tokens(tp=16) == tokens()
    assert tokens(tp=32) == tokens(dp=2) == tokens() // 2  # heads are held twice, or each domain has half


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        ({"max_context": 1 << 20}, "warning", "1,048,576 tokens is --tp 4"),
        ({"kv_memory": "20GiB"}, "failed", "Set --kv-memory to"),
        ({"tp": 128}, "failed", "attention heads"),
        ({"mtp": 3}, "failed", "MTP layers"),
        ({"window_keys": 64}, "failed", "no window layers"),
        ({"max_context": 1 << 21}, "failed", "positions"),
    ],
)
def test_a_setting_that_does_not_fit_is_named(settings, status, words):
    assert_finds(check_fit(LLAMA, EngineConfig(**settings), Memory(24 * GIB, 8)), status, words)


def test_a_cpu_holds_bfloat16_weights_narrow_and_more_ranks_do_not_help():
    memory = Memory(weight_bytes(LLAMA, torch.bfloat16, 1, 1) + 2 * GIB, gpus=0)
    assert check_fit(LLAMA, EngineConfig(), memory).status == "ok"
    wide = replace(LLAMA, config={**LLAMA.config, "torch_dtype": "float32"})
    assert_finds(check_fit(wide, EngineConfig(tp=4), memory), "failed", "or a smaller model.")


@pytest.mark.parametrize(
    ("probe", "seconds", "words"),
    [
        (partial(int, "x"), 60, "ValueError"),
        (partial(signal.raise_signal, signal.SIGKILL), 60, "signal 9"),
        (partial(time.sleep, 600), 0.3, "no answer"),
    ],
)
def test_a_probe_that_raises_dies_or_hangs_is_reported(probe, seconds, words):
    with pytest.raises(ProbeError, match=words):
        run_isolated(probe, seconds)


def test_wrong_kernels_fail_the_comparison(monkeypatch):
    class ShortWindow(kernels.Kernels):
        def attention(self, queries, kv, batch, scale, window, sinks):
            return super().attention(queries, kv, batch, scale, window and window - 1, sinks)

    def run_here(probe, seconds):
        try:
            return probe()
        except SetupError as error:
            raise ProbeError(error) from error

    monkeypatch.setattr(kernels, "select_kernels", lambda *arguments: ShortWindow())
    monkeypatch.setattr(kernels, "run_isolated", run_here)
    assert_finds(
        kernels.check_back_end(None, EngineConfig(device="cpu"), on_gpu=False), "failed", "not close"
    )


def test_only_a_failure_sets_the_status_and_a_crash_hides_nothing(capsys):
    checks = {
        "Slow": lambda: Finding("warning", "it is [slow]", "Wait."),
        "Last": lambda: Finding("ok", "fine"),
    }
    assert report.report(checks) == 0
    assert report.report({"Broken": lambda: 1 / 0} | checks) == 1
    assert re.search(
        r"failed +Broken .*ZeroDivisionError.*\[slow\]\s+Wait.\nok +Last", capsys.readouterr().out, re.S
    )


def test_an_unreadable_model_fails_but_the_machine_is_still_checked(tmp_path):
    checks = report._list_checks(str(tmp_path), EngineConfig(device="cpu"), tmp_path)
    assert_finds(checks["Model"](), "failed", "config.json")
    assert [checks[name]().status for name in ("Fit", "NUMA balancing")] == ["skipped", "ok"]


@pytest.mark.long
def test_the_nixl_check_names_tcp_when_ucx_takes_it(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    assert_finds(transfer.check_transfer("cpu"), "ok", "by tcp")


def test_the_command_passes_here_and_leaves_nothing_behind(mimo_folder, tmp_path):
    command = [sys.executable, "-m", "transom_cli", "doctor", mimo_folder / "config.json", "--device", "cpu"]
    folders = dict.fromkeys(["XDG_CACHE_HOME", "TMPDIR"], str(tmp_path))
    result = subprocess.run(command, env=os.environ | folders, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {"Model", "Fit", "NIXL", "Kernels"} <= set(re.findall(r"^ok +(\w+)", result.stdout, re.M))
    assert "UCX moves host memory between two processes here by cma" in result.stdout
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
