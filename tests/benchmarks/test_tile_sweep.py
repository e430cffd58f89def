"""The tile sweep's decisions, with made-up times, and its processes. No test here times anything."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.tiles import sweep
from benchmarks.gpu.tiles.attention import Attention
from benchmarks.gpu.tiles.compiling import Blanks
from benchmarks.gpu.tiles.products import Linear
from benchmarks.gpu.tiles.results import Results
from benchmarks.gpu.tiles.suites import Contest, Suite, mimo_suite
from benchmarks.gpu.tiles.timing import Machine, Timing, time_kernels
from benchmarks.gpu.tiles.worker import CallError, OutOfTimeError, Worker
from transom.checkpoint.spec import AttentionShape
from transom.kernels.check_products import Operands
from transom.kernels.reference import Kernels
from transom.kernels.triton.backend import TritonKernels
from transom.kernels.triton.tables import load_tables
from transom.kernels.triton.tuning import Card

H100 = Card(90, 132, load_tables(90))
CONTESTS = {contest.entry: contest for contest in mimo_suite().contests}
ENTRY = "attention.decode"
IN_FORCE = H100.tables[ENTRY]


def records(folder, kind):
    lines = map(json.loads, (folder / "tiles.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def test_a_worker_outlives_an_error_a_crash_and_a_hang():
    with closing(Worker(GREETING="hello")) as worker:

        def call(function, *arguments, seconds=60, left=120):
            return worker.call(function, *arguments, seconds=seconds, until=time.monotonic() + left)

        pids = {call(os.getpid)}
        for function, argument, limits, error, message in [
            (int, "x", {}, CallError, "ValueError: invalid literal"),
            (signal.raise_signal, signal.SIGKILL, {}, CallError, "crashed with status -9"),
            (time.sleep, 600, {"seconds": 0.1}, CallError, "hung"),
            (time.sleep, 600, {"left": 0.1}, OutOfTimeError, None),
        ]:
            with pytest.raises(error, match=message):
                call(function, argument, **limits)
            pids.add(call(os.getpid))
        assert len(pids) == 5
        assert call(os.getenv, "GREETING") == "hello"
    assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]


class ScriptedWorker:
    """Answers by the candidate's stages, where a process would compile or time it."""

    def __init__(self, flaws, microseconds):
        self.flaws, self.microseconds = flaws, microseconds

    def call(self, function, *arguments, seconds, until):
        if function is sweep.time_peers:
            return [("cuDNN", "GQA", Timing("work", 50e-6, 10**9, 10**8)), ("other", "", "no such kernel")]
        stages = arguments[0].tables[ENTRY].stages
        answer = self.flaws.get(stages) if function is sweep.find_flaw else self.microseconds[stages]
        if isinstance(answer, Exception):
            raise answer
        if function is sweep.find_flaw:
            return answer
        return [Timing("work", answer / 1e6, 10**9, 10**8) for _ in arguments[1]]

    def close(self):
        pass


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """The entry in force has three stages."""

    class Work:
        label = "work"

    def run(microseconds, flaws=None, toy=False):
        worker = ScriptedWorker(flaws or {}, microseconds)
        tilings = [IN_FORCE._replace(stages=stages) for stages in microseconds]
        monkeypatch.setattr(sweep, "Worker", lambda **_: worker)
        monkeypatch.setattr(Contest, "candidates", lambda *_: tilings)
        results = Results(tmp_path, Machine(H100, "H100", 2e12), toy)
        suite = Suite(torch.bfloat16, [Contest(ENTRY, (Work(),), ())], ())
        monkeypatch.setattr(sweep.Sweep, "_time_untuned", lambda _: None)
        sweep.Sweep(suite, H100, worker, results, time.monotonic() + 600).run()
        return results, load_tables(90, results.tables_path)

    return run


def test_the_fastest_sound_tiling_wins(scripted, tmp_path):
    times = {3: 100, 1: 10, 2: CallError("wrong result"), 4: 80, 5: 90, 6: 20, 7: OutOfTimeError(), 8: 30}
    results, tables = scripted(times, {1: "spills", 6: CallError("crashed")})
    assert (tables[ENTRY].stages, tables.timed_on, results.failures) == (4, {ENTRY: "H100"}, [])
    assert [r["tiling"]["stages"] for r in records(tmp_path, "kernel")] == [3, 4, 5]
    assert [r["reason"] for r in records(tmp_path, "broken")] == ["did not compile: crashed", "wrong result"]
    assert list(results.summary())[:2] == [
        f"{ENTRY}: (16, 64, 4, 4, 2) of 3 run and 3 dropped, 1.25 times as fast as (16, 64, 4, 3, 2)",
        "  work: 80.0 us, 12 TFLOP/s, 62% of bandwidth, cuDNN 50.0 us, other refused",
    ]


@pytest.mark.parametrize(("flaws", "stages"), [({}, 3), ({3: "spills"}, 4)])
def test_a_slight_gain_displaces_only_a_flawed_entry(scripted, flaws, stages):
    _, tables = scripted({3: 100, 4: 99}, flaws)
    assert (tables[ENTRY].stages, tables.timed_on) == (stages, {ENTRY: "H100"})


@pytest.mark.parametrize("error", [CallError("hung"), OutOfTimeError()])
def test_the_sweep_fails_unless_the_entry_in_force_was_timed(scripted, error):
    results, _ = scripted({3: error, 4: 99})
    assert ENTRY in results.failures[0]


def test_a_toy_sweep_writes_no_figure_and_no_winner(scripted, tmp_path):
    results, tables = scripted({3: 100, 4: 10}, toy=True)
    assert (tables[ENTRY], tables.timed_on) == (IN_FORCE, {})
    assert set(records(tmp_path, "kernel")[0]) == {"kind", "toy", "entry", "tiling", "workload"}
    assert " us" not in "".join(results.summary())


class Launches(TritonKernels):
    def launch(self, kernel, grid, *arguments, **options):
        self.tilings.add(getattr(arguments[-1], "tiling", None))


@pytest.mark.parametrize("entry", CONTESTS)
def test_every_real_workload_launches_its_candidate_and_any_winner_would_load(entry, tmp_path):
    candidates = CONTESTS[entry].candidates(H100)
    assert candidates[0] == H100.tables[entry]
    assert len(set(candidates)) == len(candidates) > 4
    for tiling in candidates:
        (tmp_path / "tiles.toml").write_text(H100.tables.with_entry(entry, tiling).as_toml(90))
        assert load_tables(90, tmp_path / "tiles.toml")[entry] == tiling
    marked = candidates[0]._replace(stages=8)
    kernels = Launches(H100._replace(own_tables=H100.tables.with_entry(entry, marked)))
    for workload in CONTESTS[entry].workloads:
        kernels.tilings = set()
        workload.prepare(Blanks(torch.bfloat16)).bind(kernels)()
        assert marked in kernels.tilings, workload.label


def test_a_result_that_is_wrong_by_little_after_a_long_past_is_caught():
    """Outputs are then so small that an absolute tolerance would pass anything."""

    class Scaled(Kernels):
        def attention(self, *arguments):
            return 1.05 * super().attention(*arguments)

    work = Attention(AttentionShape(1, 2, 1, 32, 16), 1, 1, 8192)
    trial = work.prepare(Operands(torch.bfloat16, torch.device("cpu")))
    trial.check(Kernels())
    with pytest.raises(AssertionError, match="wrong result"):
        trial.check(Scaled())


def test_a_wrong_kernel_is_never_timed(monkeypatch):
    right = TritonKernels.attention
    monkeypatch.setattr(TritonKernels, "attention", lambda *arguments: -right(*arguments))
    with pytest.raises(AssertionError, match="wrong result"):
        time_kernels(
            TritonKernels().card, (Attention(AttentionShape(1, 2, 1, 32, 16), 1, 1, 8),), torch.float16
        )


def test_pytorch_accepts_the_layout_of_scaled_mm_s_scales():
    """Its meta kernel checks the shapes and strides that cuBLAS needs."""
    linears = {w for contest in CONTESTS.values() for w in contest.workloads if isinstance(w, Linear)}
    assert len(linears) == 8
    for work in linears:
        call, expected = work.scaled_mm(Blanks(torch.bfloat16))
        assert call().shape == expected.shape


def run_sweep(*arguments, **variables):
    command = [sys.executable, "-m", "benchmarks.gpu.tiles", *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.long
def test_the_toy_sweep_runs_rivals_and_peers(tmp_path):
    done = run_sweep("--toy", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert len({str(r["tiling"]) for r in records(tmp_path, "kernel") if r.get("entry") == ENTRY}) > 1
    ran = {r["name"] for r in records(tmp_path, "peer") if "refused" not in r}
    assert ran >= {"FlashAttention-2", "cuBLAS", "grouped_mm"}
    assert not [r for r in records(tmp_path, "peer") if "wrong result" in r.get("refused", "")]
    assert load_tables(90, tmp_path / "tiles.toml").as_toml(90) == H100.tables.as_toml(90)


@pytest.mark.long
def test_without_a_gpu_the_real_sweep_says_so(tmp_path):
    done = run_sweep("--out", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "needs a CUDA GPU" in done.stderr
