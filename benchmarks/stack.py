"""Runs `transom serve` for a benchmark or a test."""

import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
import psutil

from transom.serving.http import bind

Value = TypeVar("Value")
_reserved_ports = deque[socket.socket](maxlen=256)


def free_port() -> int:
    """It stays bound, or any connection could be given it before its server has started."""
    _reserved_ports.append(bound := bind("127.0.0.1", 0))
    return int(bound.getsockname()[1])


def wait_for(condition: Callable[[], Value], seconds: float = 60, *, pause: float = 0.02) -> Value:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition did not hold within {seconds} s")
        time.sleep(pause)
    return value


class Stack:
    def __init__(self, model: str | Path, *flags: str, env: Mapping[str, str] | None = None) -> None:
        port = free_port()
        self.model, self.url = str(model), f"http://127.0.0.1:{port}"
        self._command = [sys.executable, "-m", "transom_cli", "serve", self.model, f"--port={port}", *flags]
        self._env = env

    def __enter__(self) -> Self:
        self._log = tempfile.NamedTemporaryFile("w")
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.process = subprocess.Popen(self._command, stdout=self._log, stderr=self._log, env=self._env)
        try:
            wait_for(lambda: "Transom is ready" in self.log() or self.process.poll() is not None, 600)
            if self.process.poll() is not None:
                raise RuntimeError(f"the server did not start:\n{self.log()}")
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            print(self.log(), file=sys.stderr)
        self.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.process.kill()
        self.http.close()
        self._log.close()

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def workers(self, role: str | None = None) -> list[dict[str, Any]]:
        return [
            worker for worker in self.http.get("/status").json()["workers"] if role in (None, worker["role"])
        ]

    def processes(self) -> list[psutil.Process]:
        supervisor = psutil.Process(self.process.pid)
        return [supervisor, *supervisor.children(recursive=True)]
