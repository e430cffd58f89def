"""How a worker is spread over GPUs. Each field is a flag, and its docstring is the flag's help."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from transom.errors import SetupError
from transom.settings.flags import require_at_least

_MOST_RANKS = 256


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    tp: int = 1
    """This many ranks split a request's attention heads and dense layers. A rank is one process and GPU."""
    dp: int = 1
    """A worker has this many data-parallel groups of --tp ranks, each with its own requests and KV cache.
    Experts are spread over all the ranks."""
    nodes: int = 1
    """A worker's ranks are spread equally over this many machines. Each runs the same command."""
    node_rank: int = 0
    """This is the machine's number among --nodes. Routers talk to machine 0."""
    rendezvous: str | None = None
    """With several machines, machine 0 waits for the others at this HOST:PORT."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "tp", "dp", "nodes")
        if self.ranks > _MOST_RANKS:
            raise SetupError(f"--tp times --dp must be at most {_MOST_RANKS}, not {self.ranks}")
        if self.ranks % self.nodes:
            raise SetupError(f"--nodes {self.nodes} does not divide the {self.ranks} ranks of --tp and --dp")
        if not 0 <= self.node_rank < self.nodes:
            raise SetupError(f"--node-rank must be from 0 to {self.nodes - 1}, not {self.node_rank}")
        if self.nodes > 1:
            self.rendezvous_address()

    @property
    def ranks(self) -> int:
        return self.tp * self.dp

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.nodes

    def rendezvous_address(self) -> tuple[str, int]:
        try:
            url = urlsplit(f"//{self.rendezvous or ''}")
            if url.hostname and url.port and not url.path:
                return url.hostname, url.port
        except ValueError:
            pass
        raise SetupError(f"--nodes {self.nodes} needs --rendezvous HOST:PORT, not {self.rendezvous!r}")
