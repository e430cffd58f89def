"""What a store must do."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
# An object's bytes, in contiguous pieces of registered memory.
Parts = Sequence[Bytes]


class TransferAbandoned(OSError):
    """The store stopped waiting for a transfer, which may yet write to its targets."""


class Backend(Protocol):
    """Objects never change. Calls come from several threads, and may hang or raise OSError."""

    identity: str  # equal for workers that see the same objects

    def register(self, memory: Bytes) -> None: ...

    def touch(self, names: Sequence[str]) -> list[bool]:
        """Which seem to exist. Those count as just used."""

    def get(self, names: Sequence[str], targets: Sequence[Parts]) -> list[bool | None]:
        """True for an object of just its target's size, False for a damaged one, None for one not to be had.

        No byte lands after it ends, unless it raises `TransferAbandoned`.
        """

    def put(self, names: Sequence[str], sources: Sequence[Parts]) -> None: ...

    def remove(self, names: Sequence[str]) -> None: ...
