"""What a check reports."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True, slots=True)
class Finding:
    status: Status
    detail: str
    remedy: str = ""

    def __post_init__(self) -> None:
        assert bool(self.remedy) == (self.status != "ok")


def format_size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
