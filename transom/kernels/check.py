"""Judges a back end against the reference, on scattered pages that hold NaN wherever nothing may be read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from transom.checkpoint.spec import AttentionShape
from transom.kernels.operands import FP8, HeadNorms
from transom.kernels.paged import MAX_DECODE_TOKENS, LayerKV, PagedBatch, allocate_pool
from transom.kernels.reference import Kernels

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_SHARED_KEYS = 512  # enough for any back end to read them once for all


class Span(NamedTuple):
    """One request of a made-up step."""

    queries: int
    length: int
    first_position: int = 0
    images: tuple[range, ...] = ()  # runs of its queries that see each other
    shared: int = 0  # its whole pages among this many first keys, which it must have already, are those of
    source: int = 0  # this earlier request


@dataclass(frozen=True)
class Case:
    shape: AttentionShape
    pool: Tensor
    kv: LayerKV  # holds the keys before this step; the step's own are still to be written
    batch: PagedBatch
    qkv: Tensor
    rotation: Tensor | None
    sinks: Tensor | None
    norms: HeadNorms | None = None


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
    kv_dtype: torch.dtype | None = None,
) -> Case:
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device)

    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    page_counts = [-(-span.length // page_size) - span.shared // page_size for span in spans]
    pool, layers = allocate_pool(shape, 1 + sum(page_counts), page_size, kv_dtype or dtype, device)
    pool.fill_(torch.nan)
    kv = layers[-1]
    scattered = 1 + torch.randperm(sum(page_counts), generator=generator, device=device)
    widest = max(-(-span.length // page_size) for span in spans)
    table = torch.zeros(len(spans), widest + 1, dtype=torch.int32, device=device)
    rows = list(reversed(range(len(spans))))
    write_slots = []
    for span, row, own_pages in zip(spans, rows, scattered.split(page_counts), strict=True):
        pages = torch.cat([table[rows[span.source], : span.shared // page_size], own_pages])
        table[row, : len(pages)] = pages
        start = span.length - span.queries
        first = max(span.first_position, start - shape.window + 1 if shape.window else 0)
        positions = torch.arange(first, span.length, device=device)
        slots = pages[positions // page_size] * page_size + positions % page_size
        past = slots[: start - first]
        for view in (kv.keys, kv.values):
            content = normal(len(past), shape.kv_heads, view.shape[-1])
            view[past // page_size, :, past % page_size] = content.to(pool.dtype)
        write_slots.append(slots[start - first :])

    counts = [span.queries for span in spans]
    decoding = [span.queries for span in takewhile(_decodes, spans)]
    batch = PagedBatch(
        query_starts=integers([0, *accumulate(counts)]),
        lengths=integers([span.length for span in spans]),
        first_positions=integers([span.first_position for span in spans]),
        table_rows=integers(rows),
        page_table=table,
        write_slots=torch.cat(write_slots),
        decode_requests=len(decoding),
        decode_query_len=max([1, *decoding]),
        lookahead=integers(_lookahead(spans)) if any(span.images for span in spans) else None,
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


def _decodes(span: Span) -> bool:
    return span.queries <= MAX_DECODE_TOKENS and not span.images


def _lookahead(spans: Sequence[Span]) -> list[int]:
    return [
        next((image[-1] - query for image in span.images if query in image), 0)
        for span in spans
        for query in range(span.queries)
    ]


def with_norms(case: Case, *, of_values: bool) -> Case:
    """Heads differ in size, and epsilon is large, so that a mistake in either shows."""
    noise = torch.randn(2, case.shape.key_dim, generator=torch.Generator().manual_seed(0))
    queries, keys = ((0.5 + row / 8).to(case.qkv.device) for row in noise)
    sizes = torch.linspace(0.5, 2, case.qkv.shape[1], device=case.qkv.device)
    return replace(
        case, qkv=(case.qkv * sizes).to(case.qkv.dtype), norms=HeadNorms(queries, keys, 0.1, of_values)
    )


def assert_queries_alone_match(kernels: Kernels, case: Case) -> None:
    """As in a layer that reads another's KV."""
    queries = case.qkv[:, : case.shape.query_heads * case.shape.key_dim].contiguous()
    arguments = (case.rotation, LayerKV(case.kv.keys[:, :0], case.kv.values[:, :0]), case.batch, case.norms)
    before, tolerance = case.pool.view(torch.uint8).clone(), TOLERANCES[queries.dtype]
    actual, expected = (
        {"queries alone": each.rope_and_write(queries.clone(), *arguments)} for each in (kernels, Kernels())
    )
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert torch.equal(case.pool.view(torch.uint8), before), "queries alone: the pool was written"


def assert_matches_reference(kernels: Kernels, case: Case) -> None:
    """Compare the rotated queries, every value in the pool and the attention output."""
    reference, tolerance = Kernels(), TOLERANCES[case.qkv.dtype]
    before = case.pool.clone()
    writing = (case.rotation, case.kv, case.batch, case.norms)
    expected_queries = reference.rope_and_write(case.qkv.clone(), *writing)
    expected_pool = case.pool.clone()
    case.pool.copy_(before)
    queries = kernels.rope_and_write(case.qkv.clone(), *writing)
    # Both attend to the same pool, since a key that rounds the other way in FP8 moves the output visibly.
    batch = case.batch
    if case.shape.window is None:
        batch = kernels.find_prefixes(batch, case.kv, case.shape.query_heads, queries.dtype, any_gain=True)
    arguments = (case.kv, batch, case.shape.key_dim**-0.5, case.shape.window, case.sinks)
    actual = {"queries": queries, "output": kernels.attention(queries, *arguments)}
    expected = {"queries": expected_queries, "output": reference.attention(expected_queries, *arguments)}
    if case.pool.dtype == FP8:
        # A norm's last bit can be most of a rotated value in which two terms cancel.
        slack = max(2**-9, tolerance if case.norms else 0)
        _assert_rounded_alike(case.pool.float(), expected_pool.float(), before.float().isnan(), slack)
    else:
        actual["pool"], expected["pool"] = case.pool, expected_pool
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    assert expected["output"].isfinite().all(), "the case reads KV that was never written"


def _assert_rounded_alike(actual: Tensor, expected: Tensor, unwritten: Tensor, slack: float) -> None:
    """A rotation's last bit may tip a rare value over to the neighbouring FP8 number."""
    torch.testing.assert_close(actual, expected, atol=slack, rtol=2**-3, equal_nan=True)
    new = unwritten & expected.isfinite()
    tipped = int((actual != expected)[new].sum())
    assert tipped <= 1 + int(new.sum()) // 100, f"{tipped} values in the FP8 pool are not the nearest"


def check_attention(
    kernels: Kernels,
    shape: AttentionShape,
    page_size: int,
    dtype: torch.dtype,
    kv_dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Raise AssertionError if a layer of this shape is wrong, with or without sinks and norms of heads."""
    make = partial(make_case, shape, page_size=page_size, dtype=dtype, device=device, kv_dtype=kv_dtype)
    images = (range(3, 9), range(20, 149)) if shape.sees_whole_images else ()
    # Any model may verify the most drafts, beside requests that have few or none.
    spans = [Span(1, 1500), Span(3, 9), Span(MAX_DECODE_TOKENS, 520), Span(150, 700, images=images)]
    sinks = shape.window is not None
    assert_matches_reference(kernels, make(spans, rotary_dim=shape.key_dim // 6 * 2, sinks=sinks))
    if shape.window is None:
        # Two groups whose members share different lengths, and a request that shares too little.
        keys, page = -(-_SHARED_KEYS // page_size) * page_size, page_size
        spans = [Span(1, 2 * keys + 9), Span(1, keys + 30), Span(1, page + 5, shared=page)]
        spans += [Span(2, keys + 9, shared=keys), *[Span(1, 2 * keys + 5, shared=2 * keys)] * 3]
        spans += [Span(1, keys + 1, shared=keys, source=1)] * 3
        assert_matches_reference(kernels, make(spans, sinks=True))
    for of_values in (False, True):
        case = make([Span(1, 300), Span(10, 13)], rotary_dim=shape.key_dim // 2 * 2, sinks=not sinks)
        case = with_norms(case, of_values=of_values)
        assert_matches_reference(kernels, case)
    assert_queries_alone_match(kernels, case)
