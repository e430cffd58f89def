"""How much of /dev/shm a worker needs. A container gets only 64 MiB unless it asks for more."""

import logging
import shutil
from pathlib import Path

from transom.errors import SetupError

logger = logging.getLogger(__name__)

REMEDY = "Give it 1 GiB or more: Docker's --shm-size, or the chart's sharedMemory."
_CONTAINER_DEFAULT, _NCCL_NEED, _UCX_NEED = 64 << 20, 1 << 30, 32 << 20


def free_shared_memory(root: Path = Path("/")) -> int:
    folder = root / "dev/shm"
    return shutil.disk_usage(folder).free if folder.is_dir() else 0


def shortage(free: int, *, uses_nccl: bool) -> str | None:
    if free >= (_NCCL_NEED if uses_nccl else _UCX_NEED):
        return None
    user = "NCCL needs between ranks" if uses_nccl else "NIXL uses between local workers"
    return f"{free >> 20} MiB free in /dev/shm, which {user}"


def is_fatal(free: int, *, uses_nccl: bool) -> bool:
    return uses_nccl and free <= _CONTAINER_DEFAULT


def require_shared_memory(free: int, *, uses_nccl: bool) -> None:
    if problem := shortage(free, uses_nccl=uses_nccl):
        if is_fatal(free, uses_nccl=uses_nccl):
            raise SetupError(f"only {problem}. {REMEDY}")
        logger.warning("only %s. %s", problem, REMEDY)
