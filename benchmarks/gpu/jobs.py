"""Runs jobs as processes with deadlines, and keeps what they leave in one folder."""

import asyncio
import json
import os
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from transom.serving.process import describe_exit, start_module

GRACE_SECONDS = 10  # for an interrupted job to say how far it came
_MOST_LOG_BYTES = 1 << 20  # of each job
_SHOWN_BYTES = 1500  # of a failed job's log; a remote shell may show only the end of the output


class Job(NamedTuple):
    name: str
    seconds: float
    command: Sequence[str]  # a module and its arguments


Lanes = Sequence[Sequence[Job]]  # lanes run side by side, and the jobs of each in order


def record(folder: Path, what: str, **facts: object) -> None:
    line = json.dumps({"what": what, **facts})
    with (folder / "results.jsonl").open("a") as file:
        file.write(line + "\n")
    print(line, flush=True)


async def run_lanes(lanes: Lanes, folder: Path, until: float, variables: Mapping[str, str]) -> list[str]:
    """Return the jobs that failed. All have ended by `until`, and a grace period later at the worst."""
    failed = []

    async def run_lane(jobs: Sequence[Job]) -> None:
        for job in jobs:
            began, problem = time.monotonic(), "was stopped"
            with tempfile.TemporaryFile() as log:
                try:
                    problem = await _run(job, min(job.seconds, until - began), log, variables)
                finally:
                    _keep(folder, job, problem, time.monotonic() - began, _ends(log))
            if problem:
                failed.append(f"{job.name} {problem}")

    await asyncio.gather(*map(run_lane, lanes))
    return failed


async def _run(job: Job, seconds: float, log: IO[bytes], variables: Mapping[str, str]) -> str:
    """Return what went wrong, if anything did."""
    if seconds <= 0:
        return "was not started, as the stage had no time left"
    process = await start_module(*job.command, stdout=log, stderr=log, env=variables, start_new_session=True)
    try:
        with suppress(TimeoutError):
            status = await asyncio.wait_for(process.wait(), seconds)
            return describe_exit(status) if status else ""
        # One that is stuck in the driver ignores the first signal, and prints its stacks on the second.
        for number, patience in ((signal.SIGINT, GRACE_SECONDS - 1), (signal.SIGABRT, 1)):
            with suppress(TimeoutError, ProcessLookupError):
                process.send_signal(number)
                await asyncio.wait_for(process.wait(), patience)
        return f"ran out of its {seconds:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # what it started would keep the GPU's memory


def _ends(log: IO[bytes]) -> str:
    size, half = log.seek(0, os.SEEK_END), _MOST_LOG_BYTES // 2
    log.seek(0)
    content = log.read(half)
    if size > _MOST_LOG_BYTES:
        content += b"\n[...]\n"
        log.seek(size - half)
    return (content + log.read(half)).decode(errors="replace")


def _keep(folder: Path, job: Job, problem: str, seconds: float, log: str) -> None:
    with (folder / "log.txt").open("a", encoding="utf-8") as file:
        file.write(f"===== {job.name}: python -m {' '.join(job.command)}\n{log}\n")
    if problem:
        print(log[-_SHOWN_BYTES:])
    record(folder, "job", name=job.name, ok=not problem, problem=problem or None, seconds=round(seconds))
