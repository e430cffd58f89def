"""Compiles MiMo-V2.5's attention kernels for real cards, with no GPU. The whole matrix has its own file."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from transom.kernels.triton.shapes import FAMILY_LAYERS, LAYERS, RANK_LAYERS
from transom.kernels.triton.tuning import Card

pytestmark = pytest.mark.long
ROOT = Path(__file__).parents[2]
MIMO = ["mimo-full", "mimo-window"]
SHARING = {"match", "leader", "line", "tasks", "prefix"}


def run_audit(capability, layers, dtypes, page_sizes, *options, **variables):
    """In a process of its own, since Triton chooses between interpreting and compiling at import."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "transom.kernels.triton.audit", "--json", "--capabilities", capability]
    command += ["--layers", *layers, "--dtypes", *dtypes, "--page-sizes", *page_sizes, *options]
    done = subprocess.run(
        list(map(str, command)), cwd=ROOT, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [SimpleNamespace(**json.loads(line)) for line in done.stdout.splitlines()]


def run_audits(jobs):
    """Yield a future for each named job, working through them two at a time."""
    pool = ThreadPoolExecutor(2)
    yield {name: pool.submit(run_audit, *job) for name, job in jobs.items()}
    pool.shutdown(cancel_futures=True)


def assert_runs_as_planned(report):
    assert not report.serialised, f"wgmma is serialised: {report}"
    assert report.resident <= Card(report.capability, 1).room_for(report.shared_bytes), report


def assert_fit_their_card(reports):
    for layer, dtype, page_size in {(r.layer, r.dtype, r.page_size) for r in reports}:
        kernels = {r.kernel for r in reports if (r.layer, r.dtype, r.page_size) == (layer, dtype, page_size)}
        window = (LAYERS | RANK_LAYERS | FAMILY_LAYERS)[layer].shape.window
        expected = {"copy", "rope", "prefill", "decode"} | (set() if "window" in layer else {"merge"})
        assert kernels == expected | (set() if window else SHARING)
    for report in reports:
        assert_runs_as_planned(report)
        usual = (report.layer, report.dtype, report.page_size) == ("mimo-full", "bfloat16", 64)
        if report.capability == 90 or (usual and report.kernel in SHARING):
            known = (report.layer, report.dtype, report.kernel) == ("gemma4-31b-1024", "fp8", "prefill")
            assert report.stack_bytes <= (8 if known else 0), report  # avoiding it would halve the tile
        if "float32" in report.dtype:
            assert report.products == "none", report  # tensor cores would round to TF32
        elif report.kernel in ("prefill", "prefix", "decode"):
            assert report.async_loads, report
            assert report.products != "none", report
            # Widening FP8 leaves heads of 512 too few registers for the 64 rows of `wgmma`.
            widens_512 = report.dtype == "fp8" and re.fullmatch("gemma4-.*-full", report.layer)
            if report.capability == 90 and report.kernel != "decode" and not widens_512:
                assert report.products == "wgmma", report


CAPABILITIES = [100, 90, 80, 86]


@pytest.fixture(scope="module")
def audits():
    yield from run_audits({card: (card, MIMO, ["bfloat16"], [64]) for card in CAPABILITIES})


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_mimo_s_kernels_fit(audits, capability):
    reports = audits[capability].result()
    assert_fit_their_card(reports)
    # Batches of many sizes were launched: had any compiled a variant of its own, it would be listed here.
    for layer in MIMO:
        variants = [(r.kernel, r.rows) for r in reports if r.layer == layer and r.kernel != "merge"]
        assert len(variants) == len(set(variants)) == 5 + len(SHARING) * ("full" in layer), variants
