"""Judges a back end against the reference, on scattered pages that hold NaN wherever nothing may be read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from transom.kernels.paged import MAX_DECODE_TOKENS, LayerKV, PagedBatch, allocate_pool
from transom.kernels.reference import Kernels
from transom.spec import AttentionShape

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Span(NamedTuple):
    """One request of a made-up step."""

    queries: int
    length: int
    first_position: int = 0


@dataclass(frozen=True)
class Case:
    shape: AttentionShape
    pool: Tensor
    kv: LayerKV  # holds the keys before this step; the step's own are still to be written
    batch: PagedBatch
    qkv: Tensor
    rotation: Tensor | None
    sinks: Tensor | None


def make_case(
    shape: AttentionShape,
    spans: Sequence[Span],
    page_size: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    rotary_dim: int = 0,
    sinks: bool = False,
    seed: int = 0,
) -> Case:
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device)

    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    page_counts = [-(-span.length // page_size) for span in spans]
    pool, layers = allocate_pool(shape, 1 + sum(page_counts), page_size, dtype, device)
    pool.fill_(torch.nan)
    kv = layers[-1]
    scattered = 1 + torch.randperm(sum(page_counts), generator=generator, device=device)
    table = torch.zeros(len(spans), max(page_counts) + 1, dtype=torch.int32, device=device)
    rows = list(reversed(range(len(spans))))
    write_slots = []
    for span, row, pages in zip(spans, rows, scattered.split(page_counts), strict=True):
        table[row, : len(pages)] = pages
        start = span.length - span.queries
        first = max(span.first_position, start - shape.window + 1 if shape.window else 0)
        positions = torch.arange(first, span.length, device=device)
        slots = pages[positions // page_size] * page_size + positions % page_size
        past = slots[: start - first]
        for view in (kv.keys, kv.values):
            content = normal(len(past), shape.kv_heads, view.shape[-1])
            view[past // page_size, :, past % page_size] = content.to(dtype)
        write_slots.append(slots[start - first :])

    counts = [span.queries for span in spans]
    decoding = list(takewhile(lambda count: count <= MAX_DECODE_TOKENS, counts))
    batch = PagedBatch(
        query_starts=integers([0, *accumulate(counts)]),
        lengths=integers([span.length for span in spans]),
        first_positions=integers([span.first_position for span in spans]),
        table_rows=integers(rows),
        page_table=table,
        write_slots=torch.cat(write_slots),
        decode_requests=len(decoding),
        decode_query_len=max([1, *decoding]),
    )
    width = (shape.query_heads + shape.kv_heads) * shape.key_dim + shape.kv_heads * shape.value_dim
    angles = normal(sum(counts), rotary_dim // 2)
    return Case(
        shape=shape,
        pool=pool,
        kv=kv,
        batch=batch,
        qkv=normal(sum(counts), width).to(dtype),
        rotation=torch.cat([angles.cos(), angles.sin()], dim=-1) if rotary_dim else None,
        sinks=2 + normal(shape.query_heads) if sinks else None,
    )


def assert_matches_reference(kernels: Kernels, case: Case) -> None:
    """Compare the rotated queries, every byte of the pool and the attention output."""
    before = case.pool.clone()

    def run(back_end: Kernels) -> dict[str, Tensor]:
        case.pool.copy_(before)
        queries = back_end.rope_and_write(case.qkv.clone(), case.rotation, case.kv, case.batch)
        scale = case.shape.key_dim**-0.5
        out = back_end.attention(queries, case.kv, case.batch, scale, case.shape.window, case.sinks)
        return {"queries": queries, "pool": case.pool.clone(), "output": out}

    actual, expected = run(kernels), run(Kernels())
    assert expected["output"].isfinite().all(), "the case reads KV that was never written"
    tolerance = TOLERANCES[case.qkv.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
