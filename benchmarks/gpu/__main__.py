"""Checks and times Transom on this machine's GPU. It needs no installation and no network."""

import argparse
import asyncio
import os
import resource
import signal
import sys
import tempfile
import time
from importlib.machinery import PathFinder
from pathlib import Path

from benchmarks.gpu import packages
from benchmarks.gpu.jobs import GRACE_SECONDS, run_lanes
from benchmarks.gpu.packages import ROOT
from benchmarks.gpu.stages import STAGES, Planner

_SOURCES = [ROOT, ROOT / "cli", *sorted((ROOT / "services").glob("*/"))]


async def run_stage(name: str, out: Path, toy: bool) -> list[str]:
    """Return what failed."""
    stage, planner = STAGES[name], Planner(out, toy)
    until = time.monotonic() + 60 * stage.minutes - GRACE_SECONDS
    with tempfile.TemporaryDirectory() as site:
        if name == "services" or not all(map(PathFinder.find_spec, stage.needs)):
            packages.unpack(Path(site))
        path = [*map(str, _SOURCES), site, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONFAULTHANDLER": "1",
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "TRITON_INTERPRET": str(int(toy)),
            **({"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} if toy else {}),
        }
        if failed := await run_lanes([[planner.job("machine", 120)]], out, until, variables):
            return failed  # with no GPU, the tests would pass on the CPU
        if missing := [module for module in stage.needs if not PathFinder.find_spec(module, path + sys.path)]:
            remedy = "install them, or bring what 'python -m benchmarks.gpu.packages' gathers"
            failed.append(f"Python lacks {', '.join(missing)}: {remedy}")
        return failed + await run_lanes(stage.lanes(planner), out, until, variables)


async def run_stages(names: list[str], out: Path, toy: bool) -> int:
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    lines, status = [], 0
    for name in names:  # all of them, since time on a GPU is scarce
        began, failed = time.monotonic(), await run_stage(name, out, toy)
        lines += [f"{'FAILED' if failed else 'ok':6} {name} ({time.monotonic() - began:.0f} s)"]
        lines += [f"       {problem}" for problem in failed]
        status |= bool(failed)
    print(*lines, f"The results and log.txt are in {out}.", sep="\n")
    return status


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--out", type=Path, required=True, help="the folder that results are appended to")
    parser.add_argument("--toy", action="store_true", help="rehearse at toy sizes, with no GPU")
    options = parser.parse_args()
    try:
        (out := options.out.resolve()).mkdir(parents=True, exist_ok=True)
        (out / "log.txt").touch()
    except OSError as error:
        parser.error(f"cannot write to --out {options.out}: {error.strerror}")
    os.chdir(ROOT)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash would spend minutes on its dump
    try:
        return asyncio.run(run_stages(options.stages, out, options.toy))
    except asyncio.CancelledError:
        sys.exit(f"Stopped. The results so far are in {out}.")


if __name__ == "__main__":
    sys.exit(main())
