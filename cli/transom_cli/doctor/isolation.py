"""Runs a function in a process of its own, because drivers and native libraries can hang or crash."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar, cast

Result = TypeVar("Result")

_REAP_SECONDS = 5  # a process stuck in a driver outlives even SIGKILL
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")


class ProbeError(Exception):
    """The function raised, its process died, or its time ran out."""


def run_isolated(
    probe: Callable[[], Result], seconds: float, environment: Mapping[str, str] | None = None
) -> Result:
    """`probe` and its result must pickle. Whatever it compiles goes to a folder that is then deleted."""
    with tempfile.TemporaryDirectory(prefix="transom-doctor-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        (folder / "probe").write_bytes(pickle.dumps(probe))
        variables = {**os.environ, **dict.fromkeys(_CACHE_VARIABLES, scratch), **(environment or {})}
        status = _run_child(folder, variables, seconds)
        if status != 0:
            cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
            last_words = (folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
            raise ProbeError(": ".join([f"its process ended with {cause}", *last_words]))
        succeeded, result = pickle.loads((folder / "outcome").read_bytes())
        if not succeeded:
            raise ProbeError(result)
        return cast(Result, result)


def _run_child(folder: Path, variables: Mapping[str, str], seconds: float) -> int:
    with (folder / "log").open("wb") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(folder)],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that a compiler that it starts can be stopped with it
        )
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        raise ProbeError(f"no answer in {seconds:g} s") from None
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(child.pid, signal.SIGKILL)
                child.wait(_REAP_SECONDS)


def _answer(folder: Path) -> NoReturn:
    try:
        outcome = True, pickle.loads((folder / "probe").read_bytes())()
    except Exception as error:
        outcome = False, "".join(traceback.format_exception_only(error)).strip()
    (folder / "outcome").write_bytes(pickle.dumps(outcome))
    os._exit(0)  # a normal exit crashes once NIXL has been used


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
