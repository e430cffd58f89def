"""The stages' job runner. `make gpu-rehearsal` runs the jobs themselves."""

import asyncio
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.gpu import jobs
from benchmarks.gpu.jobs import Job, run_lanes
from benchmarks.gpu.packages import ROOT
from benchmarks.stack import wait_for

HANGS = """
import signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"]).pid, flush=True)
time.sleep(600)
"""


@pytest.fixture
def run(tmp_path):
    def run(scripts, seconds=60):
        for name, script in scripts.items():
            (tmp_path / f"{name}.py").write_text(script)
        variables = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONFAULTHANDLER": "1"}
        lane = [Job(name, 60, [name]) for name in scripts]
        return asyncio.run(run_lanes([lane], tmp_path, time.monotonic() + seconds, variables))

    return run


def test_a_crash_spoils_no_other_job_and_each_result_is_kept_as_it_ends(run, tmp_path):
    failed = run(
        {
            "crashes": "import os; os.write(1, b'first' + b'x' * 5**10 + b'last'); os.kill(os.getpid(), 9)",
            "follows": f"assert 'crashes' in open({str(tmp_path / 'results.jsonl')!r}).read()",
        }
    )
    assert failed == ["crashes was killed by SIGKILL"]
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert [(result["name"], result["ok"]) for result in results] == [("crashes", False), ("follows", True)]
    log = (tmp_path / "log.txt").read_text()
    assert "first" in log and "last" in log and len(log) < 1.1 * 2**20


def test_a_stuck_job_shows_where_and_takes_its_children_along(run, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "GRACE_SECONDS", 1.1)
    assert run({"hangs": HANGS, "late": ""}, seconds=3) == [
        "hangs ran out of its 3 s",
        "late was not started, as the stage had no time left",
    ]
    _, child, stacks = (tmp_path / "log.txt").read_text().split("\n", 2)
    assert 'hangs.py", line 5' in stacks
    wait_for(
        lambda: all(
            p.pid != int(child) or p.info["status"] == "zombie" for p in psutil.process_iter(["status"])
        )
    )


def test_without_a_gpu_a_stage_fails_before_its_tests_can_pass_on_the_cpu(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "right", "--out", tmp_path]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and "sees no GPU" in done.stdout
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == 1
