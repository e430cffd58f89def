"""The operating system's memory settings."""

import shutil
from contextlib import suppress
from pathlib import Path

from transom.engine.numa import online_nodes
from transom_cli.doctor.finding import Finding, format_size

_DOCKER_DEFAULT_SHM, _NCCL_SHM, _UCX_SHM = 64 << 20, 1 << 30, 32 << 20
_CGROUP_LIMITS = ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_shared_memory(root: Path) -> int:
    folder = root / "dev/shm"
    return shutil.disk_usage(folder).free if folder.is_dir() else 0


def check_shared_memory(free: int, *, uses_nccl: bool) -> Finding:
    detail = f"{format_size(free)} free in /dev/shm"
    if free >= (_NCCL_SHM if uses_nccl else _UCX_SHM):
        return Finding("ok", detail)
    return Finding(
        "failed" if uses_nccl and free <= _DOCKER_DEFAULT_SHM else "warning",
        f"{detail}, which {'NCCL needs between ranks' if uses_nccl else 'NIXL uses between local workers'}",
        "Give it 1 GiB or more: Docker's --shm-size, or in a pod an emptyDir of medium Memory at /dev/shm.",
    )


def check_numa_balancing(root: Path) -> Finding:
    if len(online_nodes(root)) < 2:
        return Finding("ok", "one NUMA node, so it has no effect")
    switch = root / "proc/sys/kernel/numa_balancing"
    if not switch.exists() or switch.read_text().strip() == "0":
        return Finding("ok", "off")
    return Finding(
        "warning",
        "on, so the kernel stalls workers to move their pages",
        "On the host, run 'sysctl -w kernel.numa_balancing=0', and keep that in /etc/sysctl.d.",
    )


def host_memory(root: Path) -> int:
    """The machine's, or the container's if that is less."""
    limits = [int((root / "proc/meminfo").read_text().partition("MemTotal:")[2].split()[0]) * 1024]
    for name in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or 'max'
            limits.append(int((root / name).read_text()))
    return min(limits)
