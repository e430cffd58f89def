"""Fixed tile sizes for each architecture, chosen from compiled resource use rather than from timings."""

from typing import NamedTuple

import torch

from transom.errors import SetupError

# Rows of the smallest tensor-core product, and its least extent in every other dimension.
MIN_TILE = 16
# The attention tables are sized for MiMo's heads, and the wide ones for Gemma's.
MAX_TUNED_KEY_DIM, MAX_TUNED_VALUE_DIM, MAX_WIDE_DIM = 192, 128, 256
MIN_FP8_CAPABILITY = 90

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

    @classmethod
    def current(cls) -> "Card":
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        if gpu.major < 8:
            raise SetupError(f"{gpu.name} is too old: the Triton kernels need compute capability 8.0 or more")
        return cls(10 * gpu.major + gpu.minor, gpu.multi_processor_count)

    def require_fp8(self, what: str) -> None:
        if self.capability < MIN_FP8_CAPABILITY:
            raise SetupError(
                f"this GPU is sm_{self.capability}, too old for FP8 {what}: "
                f"that takes sm_{MIN_FP8_CAPABILITY} (H100) or newer"
            )


class Tiling(NamedTuple):
    rows: int  # (query token, head) pairs that share each load of KV
    keys: int  # keys in a tile
    warps: int
    stages: int  # depth of the load pipeline
    resident: int  # programs that fit on a multiprocessor at once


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
# Tiles of FP8 are half the size, so decoding keeps more of them in flight. Widening them takes registers.
_HOPPER_FP8 = _HOPPER._replace(
    window_prefill=Tiling(rows=64, keys=32, warps=4, stages=3, resident=2),
    decode=Tiling(rows=16, keys=64, warps=4, stages=5, resident=2),
    wide_decode=Tiling(rows=64, keys=32, warps=4, stages=6, resident=2),
)
_BLACKWELL_FP8 = _HOPPER_FP8._replace(window_prefill=_BLACKWELL.window_prefill)
_FP8_TABLES = {90: _HOPPER_FP8, 100: _BLACKWELL_FP8, 103: _BLACKWELL_FP8}


def _wide_table(prefill: Tiling, decode_stages: int) -> Table:
    decode = Tiling(rows=16, keys=32, warps=4, stages=decode_stages, resident=2)
    return Table(prefill, prefill, decode, decode)


_WIDE_HOPPER = _wide_table(Tiling(rows=128, keys=32, warps=8, stages=3, resident=1), decode_stages=3)
_WIDE_AMPERE = _wide_table(Tiling(rows=64, keys=16, warps=4, stages=3, resident=2), decode_stages=3)
_WIDE_COMPACT = _wide_table(Tiling(rows=64, keys=16, warps=4, stages=3, resident=1), decode_stages=2)
_WIDE_TABLES = {80: _WIDE_AMPERE, 90: _WIDE_HOPPER, 100: _WIDE_HOPPER, 103: _WIDE_HOPPER}
# Fits every card: for float32, which does without tensor cores, and for heads wider than the tables allow.
_MODEST = Tiling(rows=32, keys=64, warps=8, stages=2, resident=1)
# The merge kernel takes one row at a time, and its "keys" are splits.
MERGE = Tiling(rows=1, keys=32, warps=4, stages=1, resident=8)


def choose_table(card: Card, dtype: torch.dtype, key_dim: int, value_dim: int, fp8_pool: bool) -> Table:
    if dtype == torch.float32 or max(key_dim, value_dim) > MAX_WIDE_DIM:
        return Table(_MODEST, _MODEST, _MODEST, _MODEST)
    if key_dim > MAX_TUNED_KEY_DIM or value_dim > MAX_TUNED_VALUE_DIM:
        return _WIDE_TABLES.get(card.capability, _WIDE_COMPACT)
    return (_FP8_TABLES if fp8_pool else _TABLES).get(card.capability, _COMPACT)


class ProductTiling(NamedTuple):
    tokens: int
    outputs: int  # in each of a program's two tiles of the weight
    warps: int
    stages: int
    resident: int


class ProductTable(NamedTuple):
    few: ProductTiling  # waits on memory, so it keeps as many bytes in flight as fit
    some: ProductTiling
    some_gated: ProductTiling  # with FP8 it needs 128 outputs, so that a program can quantise what it gates
    many: ProductTiling


_HOPPER_PRODUCTS = ProductTable(
    few=ProductTiling(tokens=16, outputs=64, warps=4, stages=5, resident=2),
    some=ProductTiling(tokens=64, outputs=64, warps=4, stages=4, resident=2),
    some_gated=ProductTiling(tokens=64, outputs=128, warps=8, stages=4, resident=1),
    many=ProductTiling(tokens=128, outputs=128, warps=8, stages=4, resident=1),
)
# Blackwell holds the temporaries of both tiles at once, so Hopper's largest tiling would spill.
_BLACKWELL_PRODUCTS = _HOPPER_PRODUCTS._replace(
    many=ProductTiling(tokens=128, outputs=64, warps=8, stages=5, resident=1)
)
_AMPERE_PRODUCTS = ProductTable(
    few=ProductTiling(tokens=16, outputs=64, warps=4, stages=4, resident=2),
    some=ProductTiling(tokens=64, outputs=64, warps=4, stages=4, resident=2),
    some_gated=ProductTiling(tokens=64, outputs=64, warps=4, stages=4, resident=2),
    many=ProductTiling(tokens=128, outputs=64, warps=8, stages=4, resident=1),
)
_COMPACT_PRODUCTS = ProductTable(
    few=ProductTiling(tokens=16, outputs=64, warps=4, stages=3, resident=2),
    some=ProductTiling(tokens=64, outputs=64, warps=4, stages=3, resident=2),
    some_gated=ProductTiling(tokens=64, outputs=128, warps=8, stages=3, resident=1),
    many=ProductTiling(tokens=64, outputs=128, warps=8, stages=3, resident=1),
)
_PRODUCT_TABLES = {
    80: _AMPERE_PRODUCTS,
    90: _HOPPER_PRODUCTS,
    100: _BLACKWELL_PRODUCTS,
    103: _BLACKWELL_PRODUCTS,
}
_EXACT_PRODUCT = ProductTiling(tokens=32, outputs=64, warps=8, stages=2, resident=1)


def _product_table(card: Card, dtype: torch.dtype) -> ProductTable:
    if dtype == torch.float32:
        return ProductTable(_EXACT_PRODUCT, _EXACT_PRODUCT, _EXACT_PRODUCT, _EXACT_PRODUCT)
    return _PRODUCT_TABLES.get(card.capability, _COMPACT_PRODUCTS)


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
