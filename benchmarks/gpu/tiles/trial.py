"""What a workload gives the sweep."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from transom.kernels.check_products import Operands, assert_rows_close
from transom.kernels.reference import Kernels

Call = Callable[[], Tensor]


class Peer(NamedTuple):
    """Another implementation. `check` raises if it refuses the work or gets it wrong."""

    name: str
    form: str  # of equivalent calls to one peer, the fastest counts
    call: Call
    check: Callable[[], object]


@dataclass
class Trial:
    bind: Callable[[Kernels], Call]
    operations: int
    bytes_moved: int  # the fewest that do the job
    tolerance: float
    peers: Callable[[], Iterator[Peer]]
    own_check: Callable[[Kernels], None] | None = None  # where outputs cannot simply be compared

    @cached_property
    def expected(self) -> Tensor:
        return self.bind(Kernels())()

    def check(self, kernels: Kernels) -> None:
        call = self.bind(kernels)
        # The next output takes this one's memory, where a row never written could otherwise look right.
        call().fill_(torch.nan)
        if self.own_check:
            self.own_check(kernels)
        else:
            assert_rows_close(call(), self.expected, self.tolerance, "wrong result")


class Workload(Hashable, Protocol):
    @property
    def label(self) -> str: ...

    def prepare(self, make: Operands) -> Trial:
        """On the meta device, the trial need only launch the same variants."""
