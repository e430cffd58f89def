"""How paged KV and a ragged batch are presented to every back end."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from transom.checkpoint.spec import AttentionShape
from transom.wire.work import MOST_GUESSES

# Requests with at most this many query tokens count as decoding: one token, or one plus drafts.
MAX_DECODE_TOKENS = 1 + MOST_GUESSES


@dataclass(frozen=True, slots=True)
class LayerKV:
    """One layer's views of a pool. The last two dimensions are contiguous; both share the other strides."""

    keys: Tensor  # [pages, kv heads, page size, key dim]
    values: Tensor  # [pages, kv heads, page size, value dim]


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """One step's requests, as one pool sees them.

    A request's queries are its last positions: query i of n sits at `length - n + i`. It sees the keys from
    `max(first_position, position - window + 1)` to its own. All other KV may be NaN, and the table entries
    of pages without a visible key may be stale. A request with no queries is padding.

    With `lookahead`, a query also sees that many keys after its own, whatever the window is. They are the
    rest of its image, so they are all in this step, and `position + lookahead` never falls from one of a
    request's queries to the next. It is 0 throughout the decode requests.
    """

    query_starts: Tensor  # int32 [requests + 1], offsets into the step's tokens
    lengths: Tensor  # int32 [requests], this step's tokens included
    first_positions: Tensor  # int32 [requests], at most the position of the first query
    table_rows: Tensor  # int32 [requests], rows of `page_table`
    page_table: Tensor  # int32 [rows, pages], indexed by position // page size
    write_slots: Tensor  # int64 [tokens], page * page size + offset, or -1 for no write
    decode_requests: int  # the leading requests, which have at most `decode_query_len` queries each
    decode_query_len: int  # at most MAX_DECODE_TOKENS
    lookahead: Tensor | None = None  # int32 [tokens]
    prefixes: Tensor | None = None  # from `Kernels.find_prefixes`, in the back end's own form


def page_shape(shape: AttentionShape, page_size: int) -> tuple[int, int, int]:
    """A page is one run of bytes: [kv head][layer][keys, values]. A pool may leave gaps between its pages."""
    return shape.kv_heads, shape.layers, page_size * (shape.key_dim + shape.value_dim)


def layer_views(pool: Tensor, shape: AttentionShape, page_size: int) -> list[LayerKV]:
    key_values = page_size * shape.key_dim
    return [
        LayerKV(
            keys=pool[:, :, layer, :key_values].unflatten(-1, (page_size, shape.key_dim)),
            values=pool[:, :, layer, key_values:].unflatten(-1, (page_size, shape.value_dim)),
        )
        for layer in range(shape.layers)
    ]


def allocate_pool(
    shape: AttentionShape, pages: int, page_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, list[LayerKV]]:
    pool = torch.empty((pages, *page_shape(shape, page_size)), dtype=dtype, device=device)
    return pool, layer_views(pool, shape, page_size)


def allocations(pools: Iterable[Tensor]) -> list[Tensor]:
    """The bytes behind the pools. Those of one arena come once, as no range may be registered twice."""
    storages = {pool.untyped_storage().data_ptr(): pool.untyped_storage() for pool in pools if pool.numel()}
    return [torch.empty(0, dtype=torch.uint8, device=each.device).set_(each) for each in storages.values()]
