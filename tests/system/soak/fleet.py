"""Two of every service and a Mooncake master, each on a fixed port, and what can be done to them."""

import os
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.stack import free_port, wait_for
from tests.services.server import SMALL, TRANSOM

WORKER_ROLES = ("prefill", "decode", "encoder")
LINK_TIMEOUT = 4
_ENGINE = (*SMALL, "--kv-memory=96MiB", "--host-kv-memory=32MiB", "--store-size=128MiB", "--max-context=2048")
_FLAGS = {
    "prefill": (*_ENGINE, "--threads=1"),
    "decode": (*_ENGINE, "--threads=1", "--local-prefill-tokens=32"),
    "encoder": ("--threads=1", "--embedding-cache-size=0", "--media-spool=16MiB"),
}


@dataclass(eq=False)
class Service:
    role: str
    port: int
    command: list
    log: Path
    process: subprocess.Popen = None
    kills: int = 0
    crashes: int = 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        variables = {k: v for k, v in os.environ.items() if not k.startswith(("TRANSOM_", "TRITON_"))}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, env=variables | {"UCX_TLS": "tcp"}
            )

    def processes(self):
        """Those that live as long as the service does. An encoder's readers come and go."""
        own = psutil.Process(self.process.pid)
        return [own] if self.role == "encoder" else [own, *own.children(recursive=True)]


class Fleet(ExitStack):
    def __init__(self, model, folder):
        super().__init__()
        self.http = self.enter_context(httpx.Client(timeout=30, trust_env=False))
        self._ending, self._restarting = threading.Event(), threading.Lock()
        self._ports = iter({free_port() for _ in range(20)})
        self.services, self._folder = [], folder
        master = [
            Path(sys.executable).with_name("mooncake_master"),
            "--rpc_address=127.0.0.1",
            "--metrics_host=127.0.0.1",
        ]
        store = self._add("store", [*master, f"--metrics_port={next(self._ports)}"], "--rpc_port")
        for role in WORKER_ROLES * 2:
            own = [f"--store=mooncake://127.0.0.1:{store.port}"] * (role != "encoder")
            self._add(role, [*TRANSOM, role, model, f"--link-timeout={LINK_TIMEOUT}", *_FLAGS[role], *own])
        urls = [f"--{worker.role}-url={worker.url}" for worker in self.of(*WORKER_ROLES)]
        for _ in range(2):
            self._add("router", [*TRANSOM, "router", model, f"--link-timeout={LINK_TIMEOUT}", *urls])

    def __enter__(self):
        self.callback(self._end)
        for service in self.services:
            service.start()
        threading.Thread(target=self._restart_the_crashed, daemon=True).start()
        return self

    def of(self, *roles):
        return [service for service in self.services if service.role in roles]

    def statuses(self):
        return [
            w for router in self.of("router") for w in self.http.get(f"{router.url}/status").json()["workers"]
        ]

    def await_whole(self):
        def is_whole():
            with suppress(httpx.TransportError):
                return all(worker["ready"] for worker in self.statuses())

        wait_for(is_whole, 180)

    def restart(self, service, *, gracefully):
        with self._restarting:
            service.kills += not gracefully
            if gracefully:
                service.process.terminate()
            else:
                service.processes()[-1 if service.role != "router" and service.kills % 2 else 0].kill()
            service.process.wait(90)
            service.start()

    def _add(self, role, command, port_flag="--port"):
        port = next(self._ports)
        log = self._folder / f"{role}-{len(self.of(role))}.log"
        self.services.append(Service(role, port, [*command, f"{port_flag}={port}"], log))
        return self.services[-1]

    def _restart_the_crashed(self):
        """Over TCP, UCX can abort a worker whose reader was killed."""
        while not self._ending.wait(0.2):
            with self._restarting:
                for service in self.services:
                    if service.process.poll() is not None and not self._ending.is_set():
                        service.crashes += 1
                        service.start()

    def _end(self):
        self._ending.set()
        with self._restarting:
            for service in self.services:
                service.process.kill()
                service.process.wait()
