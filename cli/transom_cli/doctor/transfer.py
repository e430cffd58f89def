"""Moves pages between two processes on loopback, as a hand-over does, and names the transport."""

import socket
import subprocess
import sys
import threading
from functools import partial
from queue import Empty, SimpleQueue
from typing import cast

import msgspec
import torch

from transom.kernels.device import choose_device, use_in_this_thread
from transom.transport.agent import TCP_REMEDY, Agent
from transom.transport.reader import PageReader
from transom.vital import run_and_exit
from transom.wire.outcome import Outcome
from transom.wire.status import NixlBackend, RankMemory, Transport
from transom.wire.work import Introduce, Read
from transom_cli.doctor.finding import Finding
from transom_cli.doctor.isolation import ProbeError, run_isolated

_PROCESS_SECONDS, _READ_SECONDS = 120, 20
_PAGES, _PAGE_VALUES = 4, 1 << 16
_LOOPBACK = {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR"}


def check_transfer(device: str, backend: NixlBackend = "UCX") -> Finding:
    try:
        transport = run_isolated(partial(_read_pages, device, backend), _PROCESS_SECONDS, _LOOPBACK)
    except ProbeError as error:
        remedy = "Reinstall the nixl that Transom pins, and unset UCX_* and FI_* variables to rule them out."
        for_gpus = "" if device == "cpu" else " UCX_TLS, if set, must include cuda_copy."
        return Finding("failed", str(error), remedy + for_gpus)
    return judge_transport(transport, backend)


def judge_transport(transport: Transport, backend: NixlBackend) -> Finding:
    memory = "GPU" if transport.memory == "gpu" else "host"
    detail = f"{backend} moves {memory} memory between two processes here by {transport.name}"
    if transport.is_gpu_over_tcp:
        return Finding("warning", f"{detail}, which is slow", TCP_REMEDY)
    if transport.name == "unknown":
        return Finding("warning", detail, "Unset UCX_LOG_FILE and UCX_PROTO_*, which hide UCX's choice.")
    return Finding("ok", detail)


def _read_pages(device_name: str, backend: NixlBackend) -> Transport:
    """The source is a process of its own, since UCX treats a peer in the same process differently."""
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-P", "-m", __name__, device_name, backend]
    with theirs:
        subprocess.Popen(command, stdin=theirs.fileno())
    with ours, ours.makefile("rb") as answers:
        received = _pages(device_name, sign=-1)
        agent, reader = _start("doctor-reader", received, backend, is_source=False)
        if not (described := answers.readline()):
            raise RuntimeError("the process that holds the pages did not start")
        reader.introduce(Introduce("source", [msgspec.json.decode(described, type=RankMemory)]))
        pages, outcomes = list(range(_PAGES)), SimpleQueue[Outcome]()
        reader.submit(Read(0, "source", 0, "full", pages, pages[::-1]), outcomes.put)
        try:
            outcome = outcomes.get(timeout=_READ_SECONDS)
        except Empty:
            raise TimeoutError(f"the read did not finish in {_READ_SECONDS} s") from None
    if outcome.error:
        raise RuntimeError(outcome.error)
    if not torch.equal(received, _pages(device_name).flip(0)):
        raise RuntimeError("the pages arrived changed")
    return max(agent.transports, key=lambda transport: transport.is_gpu_over_tcp)


def _hold_pages(device_name: str, backend: NixlBackend) -> None:
    """Until the reader, on standard input, has gone."""
    pool = _pages(device_name)
    agent, _ = _start("doctor-source", pool, backend, is_source=True)
    with socket.socket(fileno=0) as reader:
        reader.sendall(msgspec.json.encode(agent.memory) + b"\n")
        reader.recv(1)


def _pages(device_name: str, sign: int = 1) -> torch.Tensor:
    use_in_this_thread(device := choose_device(device_name))
    return (sign * torch.arange(_PAGES * _PAGE_VALUES)).view(_PAGES, 1, 1, -1).to(device)


def _start(
    name: str, pool: torch.Tensor, backend: NixlBackend, *, is_source: bool
) -> tuple[Agent, PageReader]:
    agent = Agent(name, {"full": pool}, backend=backend)
    reader = PageReader(agent, 0, is_source=is_source)
    threading.Thread(target=reader.run, daemon=True).start()
    return agent, reader


if __name__ == "__main__":
    run_and_exit(partial(_hold_pages, sys.argv[1], cast(NixlBackend, sys.argv[2])))
