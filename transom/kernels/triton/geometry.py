"""The compile-time constants of the attention kernels. Each distinct value is one compiled variant."""

from dataclasses import dataclass
from functools import cache

import torch

from transom.kernels.triton.tables import MIN_TILE, Tiling
from transom.kernels.triton.tuning import MAX_TUNED_VALUE_DIM, Card, choose_table

# A window up to this long is a few tiles: neither splitting it nor a second, unmasked loop would pay.
SHORT_WINDOW = 512
UNLIMITED_WINDOW = 1 << 30


@dataclass(frozen=True, eq=False)  # hashed by identity, because Triton hashes it at every launch
class Geometry:
    kv_heads: int
    group: int  # query heads that share a KV head
    key_dim: int
    value_dim: int
    page_size: int
    window: int
    long_range: bool
    unmask_interior: bool  # beside wide heads' products masks cost little, and a second loop would spill
    exact: bool  # float32
    # Tile extents must be powers of two. Keys are cut in two, so that 192 is 128 + 64 rather than 256.
    key_front: int
    key_back: int  # 0 when the front covers everything
    value_width: int
    tiling: Tiling

    @property
    def rows(self) -> int:
        return self.tiling.rows

    @property
    def tile(self) -> int:
        return self.tiling.keys

    @property
    def min_split_keys(self) -> int:
        """A split must read several times more KV than it writes in partial results."""
        return max(128, 4 * self.rows)


# Equal geometries are one object, and so one variant, however many query lengths lead to them.
_one_of_each = cache(Geometry)


def padded(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


@cache
def configure(
    card: Card,
    dtype: torch.dtype,
    fp8_pool: bool,
    query_heads: int,
    key_shape: tuple[int, ...],
    value_dim: int,
    window: int | None,
    decode_query_len: int | None,
) -> Geometry:
    """Settle a launch of the decode kernel or, when `decode_query_len` is None, of the prefill kernel."""
    kv_heads, page_size, key_dim = key_shape
    group = query_heads // kv_heads
    long_range = window is None or window > SHORT_WINDOW
    table = choose_table(card, dtype, key_dim, value_dim, fp8_pool)
    if decode_query_len is None:
        tiling = table.prefill if long_range else table.window_prefill
    else:
        tiling = table.decode if group * decode_query_len <= table.decode.rows else table.wide_decode
    key_front = max(MIN_TILE, 1 << (key_dim.bit_length() - 1))
    return _one_of_each(
        kv_heads=kv_heads,
        group=group,
        key_dim=key_dim,
        value_dim=value_dim,
        page_size=page_size,
        window=window or UNLIMITED_WINDOW,
        long_range=long_range,
        unmask_interior=long_range and value_dim <= MAX_TUNED_VALUE_DIM,
        exact=dtype == torch.float32,
        key_front=key_front,
        key_back=padded(key_dim - key_front, MIN_TILE) if key_dim > key_front else 0,
        value_width=padded(value_dim, MIN_TILE),
        tiling=tiling,
    )
