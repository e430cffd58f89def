"""A rank's place among its worker's ranks, and what passes between them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from transom.checkpoint.spec import AttentionShape
from transom.errors import SetupError

# PyTorch 2.13 renames these.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Heads(NamedTuple):
    queries: range
    kv: range
    is_replica: bool = False  # an earlier rank holds the same KV head


@dataclass(frozen=True, slots=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: "dist.ProcessGroup | None" = None

    def share(self, count: int, unit: int = 1) -> range:
        """This rank's run of `count` things, cut at multiples of `unit`, as evenly as that allows."""
        units = -(-count // unit)
        start, stop = (min(count, rank * units // self.size * unit) for rank in (self.rank, self.rank + 1))
        return range(start, stop)

    def heads(self, shape: AttentionShape) -> Heads:
        """With more ranks than KV heads, several hold the same one and split its queries."""
        if self.size > shape.query_heads:
            raise SetupError(f"--tp {self.size} is more than the model's {shape.query_heads} attention heads")
        group = shape.query_heads // shape.kv_heads
        if self.size <= shape.kv_heads:
            kv = self.share(shape.kv_heads)
            return Heads(range(kv.start * group, kv.stop * group), kv)
        head = self.rank * shape.kv_heads // self.size
        first, stop = (-(-h * self.size // shape.kv_heads) for h in (head, head + 1))
        own = Group(self.rank - first, stop - first).share(group)
        return Heads(
            range(head * group + own.start, head * group + own.stop), range(head, head + 1), self.rank > first
        )

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.handle and x.numel():
            dist.all_reduce(x, group=self.handle)
        return x

    def agree(self, x: Tensor) -> Tensor:
        """Overwrite `x` with the first rank's."""
        if self.handle:
            dist.broadcast(x, group=self.handle, group_src=0)
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's lines, in order."""
        if self.size == 1:
            return x
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        _all_gather(out, x.contiguous(), group=self.handle)
        return out

    def scatter_sum(self, x: Tensor) -> Tensor:
        """This rank's lines of the sum."""
        if self.size == 1:
            return x
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        _reduce_scatter(out, x, group=self.handle)
        return out


@dataclass(frozen=True, slots=True)
class Mesh:
    """The ranks of `tensor` share a cache domain's requests and split its heads. Those of `data` hold the
    same heads for different domains. Experts are spread over all ranks."""

    tensor: Group = Group()
    data: Group = Group()

    @property
    def world(self) -> Group:
        return Group(self.data.rank * self.tensor.size + self.tensor.rank, self.data.size * self.tensor.size)
