"""Chooses the tiling of each launch from a card's tables. Nothing is timed while serving."""

from typing import NamedTuple

import torch

from transom.errors import SetupError
from transom.kernels.triton.tables import (
    MIN_FP8_CAPABILITY,
    MIN_TILE,
    AttentionTable,
    ProductTable,
    ProductTiling,
    Tables,
    Tiling,
    tables_in_force,
)

# The attention tables are sized for MiMo's heads, and the wide ones for Gemma's.
MAX_TUNED_KEY_DIM, MAX_TUNED_VALUE_DIM, MAX_WIDE_DIM, MAX_WIDEST_DIM = 192, 128, 256, 512
# A multiprocessor's shared memory, on the cards that have more than 100 KiB.
_SHARED_KIB = {80: 164, 90: 228, 100: 228, 103: 228}

# The most tokens for which a product uses its `few` tiling, and its `some` tiling. A linear layer leaves
# `some` sooner, past the middle figure, if `many` fills the card. An expert sees about one token in 32.
LINEAR_FEW, LINEAR_SOME, LINEAR_SOME_AT_MOST = 16, 128, 1024
EXPERTS_FEW, EXPERTS_SOME = 256, 2048
# Longer steps pass through the experts in pieces, which bounds their scratch.
MAX_EXPERT_TOKENS = 8192
# Steps of these sizes compile every variant of a model's products. Cap each at the largest step served.
WARM_UP_TOKENS = (1, LINEAR_FEW + 1, EXPERTS_FEW + 1, EXPERTS_SOME + 1)


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    own_tables: Tables | None = None  # in place of those in force

    @classmethod
    def current(cls) -> "Card":
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        if gpu.major < 8:
            raise SetupError(f"{gpu.name} is too old: the Triton kernels need compute capability 8.0 or more")
        capability = 10 * gpu.major + gpu.minor
        return cls(capability, gpu.multi_processor_count, tables_in_force(capability))

    @property
    def tables(self) -> Tables:
        return self.own_tables or tables_in_force(self.capability)

    def room_for(self, shared_bytes: int) -> int:
        """How many programs of this size a multiprocessor holds. CUDA reserves 1 KiB for each."""
        return 1024 * _SHARED_KIB.get(self.capability, 100) // (shared_bytes + 1024)

    def require_fp8(self, what: str) -> None:
        if self.capability < MIN_FP8_CAPABILITY:
            raise SetupError(
                f"this GPU is sm_{self.capability}, too old for FP8 {what}: "
                f"that takes sm_{MIN_FP8_CAPABILITY} (H100) or newer"
            )


# Fits every card: for float32, which does without tensor cores, and for heads wider than the tables allow.
_MODEST = Tiling(rows=32, keys=64, warps=8, stages=2, resident=1)
_EXACT_PRODUCT = ProductTiling(tokens=32, outputs=64, warps=8, stages=2, resident=1)
# The merge kernel takes one row at a time, and its "keys" are splits.
MERGE = Tiling(rows=1, keys=32, warps=4, stages=1, resident=8)


def choose_table(
    card: Card, dtype: torch.dtype, key_dim: int, value_dim: int, fp8_pool: bool
) -> AttentionTable:
    widest = max(key_dim, value_dim)
    if dtype == torch.float32 or widest > MAX_WIDEST_DIM:
        modest = _MODEST if widest <= MAX_WIDE_DIM else _MODEST._replace(rows=MIN_TILE, keys=MIN_TILE)
        return AttentionTable(modest, modest, modest, modest)
    if widest > MAX_WIDE_DIM:
        return card.tables.widest_fp8_kv if fp8_pool else card.tables.widest_heads
    if key_dim > MAX_TUNED_KEY_DIM or value_dim > MAX_TUNED_VALUE_DIM:
        return card.tables.wide_heads
    return card.tables.fp8_kv if fp8_pool else card.tables.attention


def _product_table(card: Card, dtype: torch.dtype) -> ProductTable:
    if dtype == torch.float32:
        return ProductTable(_EXACT_PRODUCT, _EXACT_PRODUCT, _EXACT_PRODUCT, _EXACT_PRODUCT)
    return card.tables.products


def fills(card: Card, programs: int) -> bool:
    return 4 * programs >= 3 * card.multiprocessors


def choose_linear_tiling(card: Card, dtype: torch.dtype, tokens: int, outputs: int) -> ProductTiling:
    table = _product_table(card, dtype)
    if tokens <= LINEAR_SOME:
        return table.few if tokens <= LINEAR_FEW else table.some
    large_tiles = -(-tokens // table.many.tokens) * -(-outputs // (2 * table.many.outputs))
    return table.many if tokens > LINEAR_SOME_AT_MOST or fills(card, large_tiles) else table.some


def choose_expert_tilings(card: Card, dtype: torch.dtype, tokens: int) -> tuple[ProductTiling, ProductTiling]:
    """For the gate and up product, and for the down product. Both take the same blocks of tokens."""
    table = _product_table(card, dtype)
    if tokens <= EXPERTS_FEW:
        return table.few, table.few
    if tokens <= EXPERTS_SOME or table.many.outputs < table.some_gated.outputs:
        return table.some_gated, table.some
    return table.many, table.many
