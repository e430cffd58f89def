"""Fixed tile sizes for each architecture, chosen from compiled resource use rather than from timings."""

from typing import NamedTuple

import torch

from transom.errors import SetupError

# Rows of the smallest tensor-core product, and its least extent in every other dimension.
MIN_TILE = 16
# The tables are sized for MiMo's heads, the widest served.
MAX_TUNED_KEY_DIM, MAX_TUNED_VALUE_DIM = 192, 128


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int

    @classmethod
    def current(cls) -> "Card":
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        if gpu.major < 8:
            raise SetupError(f"{gpu.name} is too old: the Triton kernels need compute capability 8.0 or more")
        return cls(10 * gpu.major + gpu.minor, gpu.multi_processor_count)


class Tiling(NamedTuple):
    rows: int  # (query token, head) pairs that share each load of KV
    keys: int  # keys in a tile
    warps: int
    stages: int  # depth of the load pipeline
    resident: int  # programs that fit on a multiprocessor at once

    @property
    def max_registers(self) -> int:
        """A thread's share of the register file when `resident` programs run."""
        return min(255, 65536 // (32 * self.warps * self.resident))


class Table(NamedTuple):
    prefill: Tiling
    window_prefill: Tiling  # a few tiles a program, so neighbours must hide each other's start and end
    decode: Tiling
    wide_decode: Tiling  # more rows than `decode` has: drafts times heads in a group


_AMPERE = Table(
    prefill=Tiling(rows=128, keys=64, warps=8, stages=3, resident=1),
    window_prefill=Tiling(rows=64, keys=32, warps=4, stages=3, resident=2),
    decode=Tiling(rows=16, keys=64, warps=4, stages=2, resident=3),
    wide_decode=Tiling(rows=64, keys=32, warps=4, stages=3, resident=2),
)
_HOPPER = Table(
    prefill=Tiling(rows=128, keys=64, warps=8, stages=3, resident=1),
    window_prefill=Tiling(rows=128, keys=32, warps=8, stages=3, resident=2),
    decode=Tiling(rows=16, keys=64, warps=4, stages=3, resident=2),
    wide_decode=Tiling(rows=64, keys=32, warps=4, stages=4, resident=2),
)
_BLACKWELL = _HOPPER._replace(window_prefill=Tiling(rows=128, keys=32, warps=4, stages=3, resident=2))
# Cards with 99 KiB of shared memory, and any that are not listed.
_COMPACT = Table(
    prefill=Tiling(rows=128, keys=32, warps=8, stages=3, resident=1),
    window_prefill=Tiling(rows=64, keys=32, warps=4, stages=2, resident=2),
    decode=Tiling(rows=16, keys=64, warps=4, stages=2, resident=2),
    wide_decode=Tiling(rows=64, keys=32, warps=4, stages=2, resident=2),
)
_TABLES = {80: _AMPERE, 90: _HOPPER, 100: _BLACKWELL, 103: _BLACKWELL}
# Fits every card: for float32, which does without tensor cores, and for heads wider than the tables allow.
_MODEST = Tiling(rows=32, keys=64, warps=8, stages=2, resident=1)
# The merge kernel takes one row at a time, and its "keys" are splits.
MERGE = Tiling(rows=1, keys=32, warps=4, stages=1, resident=8)


def choose_table(card: Card, dtype: torch.dtype, key_dim: int, value_dim: int) -> Table:
    if dtype == torch.float32 or key_dim > MAX_TUNED_KEY_DIM or value_dim > MAX_TUNED_VALUE_DIM:
        return Table(_MODEST, _MODEST, _MODEST, _MODEST)
    return _TABLES.get(card.capability, _COMPACT)
