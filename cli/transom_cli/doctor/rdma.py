"""Whether KV and collectives can cross machines by RDMA. Without it they use TCP, which works but is slow."""

import ctypes
import re
from pathlib import Path

from transom_cli.doctor.finding import Finding, format_size
from transom_cli.doctor.gpus import DRIVER_VERSION

_CAP_IPC_LOCK = 1 << 14
_FIRST_KERNEL_WITH_DMA_BUF = (5, 12)
_NO_RDMA = Finding("skipped", "no RDMA port is active", "It matters only with RDMA.")


def has_verbs_library() -> bool:
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return False
    return True


def check_rdma(root: Path, *, spans_machines: bool, has_library: bool) -> Finding:
    if not (ports := _ports(root)):
        return Finding(
            "warning" if spans_machines else "skipped",
            "no devices, so traffic between machines uses TCP",
            "To serve from several machines at full speed, add InfiniBand or RoCE and load its driver.",
        )
    if not (active := _active_ports(root)):
        return Finding(
            "warning",
            f"no port is active: {', '.join(f'{port} is {state}' for port, state in ports.items())}",
            "Check the cables and the link with ibstat. InfiniBand also needs a subnet manager.",
        )
    if not any(root.glob("dev/infiniband/uverbs*")):
        return Finding(
            "warning",
            "/dev/infiniband has no verbs device, so TCP is used",
            "Run 'modprobe ib_uverbs'. Give a container --device /dev/infiniband, or a pod an RDMA resource.",
        )
    if not has_library:
        remedy = "Install it: 'apt install libibverbs1 ibverbs-providers' or 'dnf install libibverbs'."
        return Finding("warning", "libibverbs is missing, so TCP is used", remedy)
    return Finding("ok", f"{len(active)} of {len(ports)} ports are active: {', '.join(active)}")


def check_memlock(root: Path, *, spans_machines: bool) -> Finding:
    """RDMA pins whole KV pools, so any limit is too low."""
    if not _active_ports(root):
        return _NO_RDMA
    limit = _field(root / "proc/self/limits", "Max locked memory")
    if limit == "unlimited" or int(_field(root / "proc/self/status", "CapEff:"), 16) & _CAP_IPC_LOCK:
        return Finding("ok", "locked memory is not limited")
    return Finding(
        "failed" if spans_machines else "warning",
        f"only {format_size(int(limit))} may be locked, so registering memory for RDMA can fail",
        "Set 'ulimit -l unlimited', Docker's --ulimit memlock=-1, or a pod's IPC_LOCK capability.",
    )


def check_gpu_direct(root: Path, *, on_gpu: bool) -> Finding:
    if not _active_ports(root):
        return _NO_RDMA
    if not on_gpu:
        return Finding("skipped", "no GPU would serve", "It matters only with GPUs.")
    for module in ("nvidia_peermem", "nv_peer_mem"):
        if (root / "sys/module" / module).exists():
            return Finding("ok", f"{module} is loaded")
    driver = root / DRIVER_VERSION
    kernel = tuple(map(int, re.findall(r"\d+", (root / "proc/sys/kernel/osrelease").read_text())[:2]))
    if (
        driver.exists()
        and "Open Kernel Module" in driver.read_text()
        and kernel >= _FIRST_KERNEL_WITH_DMA_BUF
    ):
        return Finding("ok", "the open driver and this kernel support DMA-BUF")
    return Finding(
        "warning",
        "network cards cannot reach GPU memory, so transfers pass through the host",
        "Run 'modprobe nvidia_peermem', or use NVIDIA's open driver on Linux 5.12 or later.",
    )


def _ports(root: Path) -> dict[str, str]:
    """Such as mlx5_0:1, whose file reads '4: ACTIVE'."""
    files = sorted(root.glob("sys/class/infiniband/*/ports/*/state"))
    return {f"{file.parents[2].name}:{file.parent.name}": file.read_text().split()[-1] for file in files}


def _active_ports(root: Path) -> list[str]:
    return [port for port, state in _ports(root).items() if state == "ACTIVE"]


def _field(path: Path, label: str) -> str:
    return path.read_text().partition(label)[2].split()[0]
