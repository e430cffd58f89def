"""Runs other projects' programs: offline, without telemetry, and with a home of their own."""

import os
import re
import signal
import subprocess
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.stack import free_port, wait_for
from transom.paths import cache_folder

CORES = len(os.sched_getaffinity(0))
FOREIGN = Path(__file__).with_name("foreign")
_START_SECONDS = _CONVERT_SECONDS = 600
_INHERITED = ("PATH", "LANG", "LD_LIBRARY_PATH", "CC", "CXX")
_QUIET = (
    "DO_NOT_TRACK",
    "HF_HUB_DISABLE_TELEMETRY",
    "HF_HUB_DISABLE_UPDATE_CHECK",
    "HF_HUB_OFFLINE",
    "OPENVINO_TELEMETRY_OPTOUT",
    "VLLM_NO_USAGE_STATS",
)

Command = Sequence[str | Path]


class CannotServe(RuntimeError):
    """A peer refused a model. The message is its first error, and a note has the end of its log."""

    def __init__(self, stage: str, log: str) -> None:
        # An error starts a line, or follows a logger's prefix. Warnings may quote one.
        error = re.search(r"(?:^|[\])] )([\w.]+Error\b.*)", log, re.MULTILINE)
        reason = error[1] if error else log.strip().rpartition("\n")[2]
        super().__init__(f"{stage}: {textwrap.shorten(reason, 150)}")
        self.add_note(log[-3000:])


def _environment(extra: Mapping[str, str]) -> dict[str, str]:
    home = cache_folder("benchmarks/home")
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return {**inherited, **dict.fromkeys(_QUIET, "1"), "HOME": str(home), "TMPDIR": str(home), **extra}


def converted(target: Path, command: Callable[[Path], Command]) -> Path:
    """Run the command that writes to the path that it is given, unless an earlier run has."""
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            done = subprocess.run(
                command(written := Path(scratch, target.name)),
                env=_environment({}),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_CONVERT_SECONDS,
            )
            if done.returncode:
                raise CannotServe("the conversion failed", done.stderr)
            written.replace(target)
    return target


@contextmanager
def listening(
    command: Command, env: Mapping[str, str] | None = None, *, probe: bool = False
) -> Iterator[tuple[str, int]]:
    """Give the URL and the process group of a server that takes --host and --port.

    With `probe` it is asked for a token too, since it may load a model that it cannot run.
    """
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            command, env=_environment(env or {}), stdout=log, stderr=log, start_new_session=True
        ) as process,
    ):

        def said() -> str:
            return Path(log.name).read_text(errors="replace")

        def is_up() -> bool:
            if process.poll() is not None:
                raise CannotServe("it did not start", said())
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health", trust_env=False).is_success
            return False

        try:
            wait_for(is_up, _START_SECONDS, pause=0.25)
            if probe and not _answers(url):
                raise CannotServe("its first request failed", said())
            try:
                yield url, process.pid
            except Exception as error:
                error.add_note(said()[-3000:])
                raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _answers(url: str) -> bool:
    body = {"prompt": "Hello", "max_tokens": 1}
    with suppress(httpx.TransportError):
        return httpx.post(
            f"{url}/v1/completions", json=body, timeout=_START_SECONDS, trust_env=False
        ).is_success
    return False
