"""Moves pages between two NIXL agents on loopback, as a hand-over does."""

import time
from functools import partial

import torch

from transom.engine.device import choose_device, use_in_this_thread
from transom.scheduler.step import Read
from transom.transport.agent import Agent
from transom_cli.doctor.finding import Finding
from transom_cli.doctor.isolation import ProbeError, run_isolated

_PROCESS_SECONDS, _READ_SECONDS = 120, 20
_POOL_SHAPE = (4, 1, 1, 1 << 16)  # pages, KV heads, layers, values
_LOOPBACK = {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR"}
_kept_until_exit: list[Agent] = []  # taking an agent down can crash


def check_transfer(device: str) -> Finding:
    try:
        where = run_isolated(partial(_read_pages, device), _PROCESS_SECONDS, _LOOPBACK)
    except ProbeError as error:
        remedy = "Reinstall the nixl that Transom pins, and unset UCX_* variables to rule them out."
        for_gpus = "" if device == "cpu" else " UCX_TLS, if set, must include cuda_copy."
        return Finding("failed", str(error), remedy + for_gpus)
    return Finding("ok", f"two agents moved pages of {where} memory over loopback")


def _read_pages(device_name: str) -> str:
    device = choose_device(device_name)
    use_in_this_thread(device)
    sent, received = torch.rand(_POOL_SHAPE).to(device), torch.zeros(_POOL_SHAPE).to(device)
    source, reader = _agent("doctor-source", sent), _agent("doctor-reader", received)
    pages = list(range(len(sent)))
    read = Read(0, "doctor-source", 0, "full", pages, pages[::-1])
    handle = reader.start_read(reader.connect(source.memory), read)
    deadline = time.monotonic() + _READ_SECONDS
    while not reader.is_done(handle):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the read did not finish in {_READ_SECONDS} s")
        time.sleep(0.001)
    if not torch.equal(received, sent.flip(0)):
        raise RuntimeError("the pages arrived changed")
    return "host" if device.type == "cpu" else "GPU"


def _agent(name: str, pool: torch.Tensor) -> Agent:
    agent = Agent(name, {"full": pool})
    _kept_until_exit.append(agent)
    return agent
