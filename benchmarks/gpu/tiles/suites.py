"""What is swept: each entry of the tables, the workloads that use it, and the tilings to try."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch

from benchmarks.gpu.tiles.attention import Attention, Rope
from benchmarks.gpu.tiles.products import Experts, Linear, Mixture, Pointwise, Router
from benchmarks.gpu.tiles.trial import Workload
from transom.checkpoint.spec import AttentionShape
from transom.kernels.operands import SCALE_BLOCK
from transom.kernels.paged import MAX_DECODE_TOKENS
from transom.kernels.triton.shapes import FAMILY_LAYERS
from transom.kernels.triton.tables import MIN_FP8_CAPABILITY, AnyTiling, ProductTiling
from transom.kernels.triton.tuning import Card

KEY_DIM, VALUE_DIM = 192, 128
MAX_RESIDENT_WARPS = 16  # leaves a thread 128 registers; with fewer, these kernels spill
MAX_SUMS = 192  # of a thread's 255 registers


class Contest(NamedTuple):
    """The tiling with the least total time over the workloads wins the entry."""

    entry: str
    workloads: tuple[Workload, ...]
    grid: tuple[Sequence[int], ...]  # the choices for each field of a tiling but `resident`

    def candidates(self, card: Card) -> list[AnyTiling]:
        """The entry in force comes first, then the others in order of their distance from it."""
        current = card.tables[self.entry]
        found = set()
        for first, second, warps, stages in product(*self.grid):
            tiling = type(current)(first, second, warps, stages, 1)
            if _sums(tiling) > MAX_SUMS * 32 * warps:
                continue
            most = min(card.room_for(self._shared_bytes(tiling)), MAX_RESIDENT_WARPS // warps)
            # Fewer programs than would fit get more registers each.
            found |= {tiling._replace(resident=count) for count in (most, most - 1) if count > 0}

        def distance(tiling: AnyTiling) -> float:
            return sum(max(a / b, b / a) for a, b in zip(tiling, current, strict=True))

        return [current, *sorted(sorted(found - {current}), key=distance)]

    def _shared_bytes(self, tiling: AnyTiling) -> int:
        """An estimate, to save compiling what cannot fit. The compiled size decides."""
        if isinstance(tiling, ProductTiling):
            return tiling.stages * (tiling.tokens + 2 * tiling.outputs) * SCALE_BLOCK
        fp8 = self.entry.startswith("fp8_kv")
        buffers = tiling.stages - (fp8 or tiling.rows < 64)  # only `wgmma` reads a buffer in place
        return 2 * tiling.rows * KEY_DIM + (1 if fp8 else 2) * buffers * tiling.keys * (KEY_DIM + VALUE_DIM)


def _sums(tiling: AnyTiling) -> int:
    """The float32 values that a program accumulates."""
    if isinstance(tiling, ProductTiling):
        return 3 * tiling.tokens * tiling.outputs  # two tiles, and one block's product
    return tiling.rows * (VALUE_DIM + tiling.keys)


class Suite(NamedTuple):
    dtype: torch.dtype
    contests: list[Contest]  # the most valuable first
    untuned: tuple[Workload, ...]  # they choose no entry, and are only checked and timed

    def contests_for(self, card: Card) -> list[Contest]:
        fp8 = card.capability >= MIN_FP8_CAPABILITY
        return [contest for contest in self.contests if fp8 or contest.entry.startswith("attention")]


def mimo_suite() -> Suite:
    """One rank of MiMo-V2.5 at tp 8."""
    full = AttentionShape(1, 8, 1, KEY_DIM, VALUE_DIM)
    window, mixture = replace(full, window=129), Mixture(4096, experts=256, choices=8, held=32, width=2048)

    def attention(table: str) -> list[Contest]:
        def steps(shape: AttentionShape, *sizes: tuple[int, int, int]) -> tuple[Workload, ...]:
            return tuple(Attention(shape, *size, fp8_kv=table == "fp8_kv") for size in sizes)

        def decodes(queries: int) -> tuple[Workload, ...]:
            sizes = [(1, queries, 131072), (32, queries, 32768), (256, queries, 4096)]
            return steps(full, *sizes) + steps(window, (32, queries, 1000), (256, queries, 1000))

        # At tp 4, and in Pro, a verify step has twice the rows, and the same entry must serve it.
        verifies = decodes(4) + steps(replace(full, query_heads=16), (32, 4, 32768))
        verifies += steps(full, (8, MAX_DECODE_TOKENS, 32768))  # drafts from suffix matches
        prefills = steps(full, (1, 8192, 0), (1, 2048, 32768), (1, 64, 32768))
        # Shared prefixes are read in the same tiles.
        prefills += (Attention(full, 64, 1, 33024, table == "fp8_kv", 32768, "together"),)
        windows = steps(window, (1, 8192, 2048), (1, 2048, 2048))
        keys, stages = (32, 64, 128), range(2, 7)
        return [
            Contest(f"{table}.prefill", prefills, ((64, 128, 256), keys, (4, 8), (2, 3, 4))),
            Contest(f"{table}.wide_decode", verifies, ((32, 64), keys, (4,), stages)),
            Contest(f"{table}.decode", decodes(1), ((16,), keys, (2, 4, 8), stages)),
            Contest(f"{table}.window_prefill", windows, ((64, 128), (32, 64), (4, 8), (2, 3, 4))),
        ]

    def products(linear_tokens: Sequence[int], expert_tokens: Sequence[int]) -> tuple[Workload, ...]:
        work: list[Workload] = [Experts(mixture, tokens) for tokens in expert_tokens]
        for tokens in linear_tokens:
            work += [Linear("qkv", 1856, 4096, 64, False, tokens), Router(mixture, tokens)]
            work += [Linear("down", 4096, 2048, SCALE_BLOCK, True, tokens)]
        return tuple(work)

    contests = [
        Contest("products.few", products([4, 16], [8, 32, 128]), ((16,), (64, 128), (4, 8), range(3, 8))),
        Contest("products.many", products([8192], [8192]), ((64, 128, 256), (64, 128), (4, 8), (3, 4, 5))),
        *attention("attention"),
        # Both keep their tokens, which must stay equal.
        Contest("products.some_gated", products([], [512, 1024]), ((64,), (128,), (4, 8), range(2, 6))),
        Contest("products.some", products([128], [512, 1024]), ((64,), (32, 64, 128), (4, 8), range(3, 7))),
        *attention("fp8_kv"),
    ]
    untuned: tuple[Workload, ...] = (
        *(Rope(Attention(window, *size)) for size in [(1, 8192, 0), (256, 1, 1000)]),
        *(Pointwise(name, 4096, n) for name in ("rms_norm", "silu_gate", "gelu_gate") for n in (32, 8192)),
    )
    return Suite(torch.bfloat16, contests, untuned + _sharing(full) + _other_families())


def _sharing(full: AttentionShape) -> tuple[Workload, ...]:
    """Shared prefixes, read apart and together: around each threshold, far beyond them, and with none."""
    sizes = [(16, 1, 1024), (16, 1, 4096), (256, 1, 512), (3, 1, 32768), (64, 1, 32768), (64, 4, 32768)]
    steps = [Attention(full, requests, queries, keys + 256, shared=keys) for requests, queries, keys in sizes]
    strangers = Attention(full, 32, 1, 4096)
    return (
        *(each for step in (*steps, strangers) for each in (step, replace(step, reading="together"))),
        *(replace(step, reading="together with planning") for step in (steps[4], strangers)),
    )


def _other_families() -> tuple[Workload, ...]:
    """The experts of gpt-oss-20b, and Gemma-4-31B's int4 products and full layers."""
    mixture = Mixture(2880, experts=32, choices=4, held=32, width=2880, coding="fp4")
    full = FAMILY_LAYERS["gemma4-31b-full"].shape
    return (
        *(Experts(mixture, tokens) for tokens in (8, 4096)),
        *(Linear("int4 down", 5376, 21504, 1, True, tokens, "int4") for tokens in (1, 4096)),
        *(Attention(full, *size) for size in [(8, 1, 16384), (1, 2048, 8192)]),
    )


def toy_suite() -> Suite:
    """Every kind of workload and peer. It is float16, as the interpreter gets bfloat16 products wrong."""
    full = AttentionShape(1, 2, 1, 32, 16)
    window, mixture = replace(full, window=9), Mixture(128, experts=4, choices=2, held=2, width=128)
    prefills = (Attention(full, 1, 9, 0), Attention(full, 1, 9, 8))
    products = (Linear("down", 128, 128, SCALE_BLOCK, True, 4), Experts(mixture, 4))
    decodes = (Attention(window, 2, 1, 16), Attention(window, 2, 4, 16))
    contests = [
        Contest("products.few", products, ((16,), (64,), (4,), (5,))),
        Contest("attention.prefill", prefills, ((64,), (32,), (8,), (2,))),
        Contest("attention.decode", decodes, ((16,), (32,), (8,), (2,))),
    ]
    untuned: tuple[Workload, ...] = (
        Attention(window, 1, 9, 16),
        Attention(full, 1, 1, 8, fp8_kv=True),
        Attention(full, 3, 1, 512, shared=512, reading="together"),
        Rope(Attention(window, 1, 2, 0)),
        Router(mixture, 2),
        Experts(replace(mixture, coding="fp4"), 2),
        Linear("int4 down", 32, 64, 1, True, 2, "int4"),
        *(Pointwise(name, 32, 2) for name in ("rms_norm", "silu_gate")),
    )
    return Suite(torch.float16, contests, untuned)
