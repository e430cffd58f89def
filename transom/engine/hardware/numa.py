"""Keeps a rank's threads on the NUMA node of its GPU. Linux gives a thread memory from the node it runs on.

`torch.numa` cannot do this: it binds only what torchrun starts, and refuses to without numactl.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

logger = logging.getLogger(__name__)

_PCI_DEVICES = Path("/sys/bus/pci/devices")


def bind_to_gpu(device: torch.device) -> None:
    """Call it before allocating. Later threads and child processes inherit the binding."""
    if device.type != "cuda":
        return
    try:
        allowed = os.sched_getaffinity(0)
        if not (cpus := _cpus_near(device, allowed)):
            logger.warning("not bound to the NUMA node of %s: this process may use none of its CPUs", device)
        elif cpus != allowed:
            _confine_threads(cpus)
            logger.info("bound to %d CPUs of the NUMA node of %s", len(cpus), device)
    except Exception as error:  # binding is only for speed
        logger.warning("not bound to the NUMA node of %s: %s", device, error)


def _cpus_near(device: torch.device, cpus: set[int]) -> set[int]:
    """All of them, on a machine with one node or for a card whose node is unknown."""
    card: Any = torch.cuda.get_device_properties(device)  # its type stub lacks these fields
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    mask = int((_PCI_DEVICES / address / "local_cpus").read_text().replace(",", ""), 16)
    return {cpu for cpu in cpus if mask >> cpu & 1}


def _confine_threads(cpus: set[int]) -> None:
    for thread in map(int, os.listdir("/proc/self/task")):
        with suppress(ProcessLookupError):  # it has ended
            if allowed := cpus & os.sched_getaffinity(thread):
                os.sched_setaffinity(thread, allowed)
