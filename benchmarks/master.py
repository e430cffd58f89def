"""Runs a Mooncake master on loopback, for a benchmark or a test."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.stack import free_port, wait_for

_PROGRAM = Path(sys.executable).with_name("mooncake_master")


class Master:
    def __init__(self, *flags: str) -> None:
        if not _PROGRAM.exists():
            sys.exit(f"Mooncake is not installed, since there is no {_PROGRAM}; run 'make mooncake'")
        self.port, self._flags = free_port(), flags
        self.flag = f"--store=mooncake://127.0.0.1:{self.port}"

    @contextmanager
    def running(self) -> Iterator[psutil.Process]:
        addresses = [f"--rpc_port={self.port}", f"--metrics_port={free_port()}"]
        addresses += ["--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1"]
        with subprocess.Popen([_PROGRAM, *addresses, *self._flags], stderr=subprocess.DEVNULL) as process:
            try:
                master = psutil.Process(process.pid)
                wait_for(lambda: any(c.laddr.port == self.port for c in master.net_connections()))
                yield master
            finally:
                process.kill()
