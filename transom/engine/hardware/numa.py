"""Keeps a rank's threads and host memory on the NUMA node of its GPU."""

import ctypes
import logging
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

logger = logging.getLogger(__name__)

# The C library has no wrappers for these, and libnuma is often not installed.
_SYSTEM_CALLS = {
    "x86_64": {"get_mempolicy": 239, "set_mempolicy": 238},
    "aarch64": {"get_mempolicy": 236, "set_mempolicy": 237},
}
_DEFAULT_POLICY, _PREFERRED_POLICY = 0, 1
_WORD_BITS = 64


def bind_to_gpu(device: torch.device) -> None:
    """Call it before allocating. Later threads and child processes inherit the binding."""
    if device.type != "cuda":
        return
    try:
        bind_to_pci_device(pci_address(device), Path("/"))
    except Exception as error:  # binding is only for speed
        logger.warning("not bound to the NUMA node of %s: %s", device, error)


def pci_address(device: torch.device) -> str:
    card: Any = torch.cuda.get_device_properties(device)  # its type stub lacks these fields
    return f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"


def bind_to_pci_device(address: str, root: Path) -> None:
    if len(online_nodes(root)) < 2 or (node := node_of(address, root)) is None:
        return
    cpus = cpus_of(node, root) & os.sched_getaffinity(0)
    if not cpus:
        logger.warning("not bound to the GPU's NUMA node %d: this process may use none of its CPUs", node)
        return
    _confine_threads(cpus)
    logger.info("bound to %d CPUs of NUMA node %d", len(cpus), node)
    try:
        _prefer_memory(node)
    except OSError as error:
        # Containers often forbid the call. Pages still come from the node of the thread that touches them.
        logger.info("memory policy left as it is: %s", error)


def online_nodes(root: Path) -> set[int]:
    """Empty on a kernel without NUMA."""
    path = root / "sys/devices/system/node/online"
    return parse_ranges(path.read_text()) if path.exists() else set()


def node_of(address: str, root: Path) -> int | None:
    node = int((root / "sys/bus/pci/devices" / address / "numa_node").read_text())
    return node if node >= 0 else None


def cpus_of(node: int, root: Path) -> set[int]:
    return parse_ranges((root / f"sys/devices/system/node/node{node}/cpulist").read_text())


def parse_ranges(text: str) -> set[int]:
    """Read a list such as 0-3,8,10-11."""
    ranges = [part.split("-") for part in text.replace(",", " ").split()]
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}


def _confine_threads(cpus: set[int]) -> None:
    for thread in map(int, os.listdir("/proc/self/task")):
        with suppress(ProcessLookupError):  # it has ended
            if allowed := cpus & os.sched_getaffinity(thread):
                os.sched_setaffinity(thread, allowed)


def _prefer_memory(node: int) -> None:
    """Linux sets a policy only for the caller. Older threads keep the default: the node that they run on."""
    policy = ctypes.c_int()
    _system_call("get_mempolicy", ctypes.addressof(policy), 0, 0, 0, 0)
    if policy.value != _DEFAULT_POLICY:
        return  # chosen by whoever started this process, as with numactl
    mask = (ctypes.c_uint64 * (node // _WORD_BITS + 1))()
    mask[-1] = 1 << node % _WORD_BITS
    # The kernel reads one bit fewer than it is told.
    _system_call("set_mempolicy", _PREFERRED_POLICY, ctypes.addressof(mask), len(mask) * _WORD_BITS + 1)


def _system_call(name: str, *arguments: int) -> None:
    if (numbers := _SYSTEM_CALLS.get(platform.machine())) is None:
        raise OSError(f"{name} is unknown on {platform.machine()}")
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, (numbers[name], *arguments))) < 0:
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")
