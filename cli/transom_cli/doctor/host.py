"""The operating system's memory settings."""

from contextlib import suppress
from pathlib import Path

from transom.worker import shared_memory
from transom_cli.doctor.finding import Finding, format_size

_CGROUP_LIMITS = ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_shared_memory(free: int, *, uses_nccl: bool) -> Finding:
    if (problem := shared_memory.shortage(free, uses_nccl=uses_nccl)) is None:
        return Finding("ok", f"{format_size(free)} free in /dev/shm")
    is_fatal = shared_memory.is_fatal(free, uses_nccl=uses_nccl)
    return Finding("failed" if is_fatal else "warning", problem, shared_memory.REMEDY)


def check_numa_balancing(root: Path) -> Finding:
    nodes = root / "sys/devices/system/node/online"  # such as 0 or 0-3
    if not nodes.exists() or nodes.read_text().strip().isdigit():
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
