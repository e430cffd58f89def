"""What a store must do."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
# An object's bytes, in contiguous pieces of registered memory.
Parts = Sequence[Bytes]


class Standing(NamedTuple):
    """An object's place in its prefix."""

    stamp: int  # its last use in microseconds, less its depth: the lowest goes first
    depth: int = 0
    anchor: str = ""  # an object that it should lie with
    family: int = 0  # where it goes if there is none


class TransferAbandoned(OSError):
    """The store stopped waiting for a transfer, which may yet write to its targets."""


class Backend(Protocol):
    """Objects never change. Calls come from several threads, and may hang or raise OSError."""

    identity: str  # equal for workers that see the same objects

    def register(self, memory: Bytes) -> None: ...

    def touch(self, names: Sequence[str], stamps: Sequence[int] = ()) -> list[bool]:
        """Which seem to exist. Their stamps rise to those given."""

    def reorder(self, names: Sequence[str]) -> None:
        """For a store that keeps no stamps: these were just used, and the last should go first."""

    def get(self, names: Sequence[str], targets: Sequence[Parts]) -> list[bool | None]:
        """True for an object of just its target's size, False for a damaged one, None for one not to be had.

        No byte lands after it ends, unless it raises `TransferAbandoned`.
        """

    def put(
        self, names: Sequence[str], sources: Sequence[Parts], standings: Sequence[Standing]
    ) -> list[bool]:
        """Which it took. A full store refuses what it would evict first. The sources' headers may change."""

    def remove(self, names: Sequence[str]) -> None: ...

    def vacate(self, seconds: float) -> None:
        """This process is about to end, and what it holds should outlive it."""
