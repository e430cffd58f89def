"""One server with one choice of settings."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.peers.workloads import Workload

KV_GIB = 2  # for every server, over all its processes and caches


class Server(NamedTuple):
    url: str
    fields: dict[str, Any]  # its own way to name the model and to ignore the end of a text
    group: int | None = None  # if it is slow to start: its process group, which is frozen between its turns


@dataclass(frozen=True, eq=False)
class Entrant:
    server: str  # as --servers names it
    settings: str
    bits: int  # 8 if its weights, activations or KV are quantised, and otherwise 16
    works: tuple[str, ...]
    start: Callable[[Workload], AbstractContextManager[Server]]  # which then serves its model's other works

    @property
    def is_peer(self) -> bool:
        return not self.server.startswith("transom")

    def __str__(self) -> str:
        return f"{self.server} {self.settings}".strip()
