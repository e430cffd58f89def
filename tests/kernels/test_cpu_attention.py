"""A query's result has the same bits however it is batched, and shared pages are read once."""

import ctypes
import hashlib
import platform
import random
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from tests.kernels.builds import cpu_kernels_built_with
from tests.kernels.test_cpu import BUILDS
from transom.checkpoint.spec import AttentionShape
from transom.kernels.check import Span, assert_matches_reference, make_case
from transom.kernels.cpu.backend import CpuKernels
from transom.kernels.cpu.build import build_library
from transom.kernels.operands import FP8
from transom.kernels.reference import Kernels

CPU = torch.device("cpu")
ATTENTION_BUILDS = dict(BUILDS)
if platform.machine() == "x86_64":
    ATTENTION_BUILDS["avx2-bfloat16"] = (["-mno-avx512f"], torch.bfloat16)


@pytest.fixture(params=ATTENTION_BUILDS)
def build(request, monkeypatch):
    flags, dtype = ATTENTION_BUILDS[request.param]
    return cpu_kernels_built_with(flags, monkeypatch), dtype


def nested_spans(rng):
    """Each request shares nothing, a little or nearly all with an earlier one, and may prefill."""
    spans = [Span(1, rng.choice([700, 2700]))]
    for _ in range(rng.randint(3, 12)):
        source = rng.randrange(len(spans))
        past = spans[source].length - spans[source].queries
        shared = min(past, rng.choice([0, 64, 300, past, past]))
        queries = rng.choice([1, 1, 1, 2, 8, 21, 70])
        length = shared + rng.choice([0, 5, 140]) + queries
        spans.append(Span(queries, length, rng.choice([0, 0, 0, shared // 3]), shared=shared, source=source))
    return spans


def attend_to_chunk(kernels, case, queries, request, tokens):
    """Some of a request's tokens, in a step of their own."""
    batch, one = case.batch, slice(request, request + 1)
    alone = replace(
        batch,
        query_starts=torch.tensor([0, len(tokens)], dtype=torch.int32),
        lengths=batch.lengths[one] - (batch.query_starts[request + 1] - tokens.stop),
        first_positions=batch.first_positions[one],
        table_rows=batch.table_rows[one],
    )
    chunk = queries[tokens.start : tokens.stop]
    return kernels.attention(chunk, case.kv, alone, 0.7, case.shape.window, case.sinks)


def assert_batching_changes_no_bit(kernels, case, rng):
    assert_matches_reference(kernels, case)
    # Scores that differ widely make a row's peak move.
    queries = rng.choice([1, 6]) * kernels.rope_and_write(case.qkv, None, case.kv, case.batch)
    together = kernels.attention(queries, case.kv, case.batch, 0.7, case.shape.window, case.sinks)
    apart = []
    for request, (start, end) in enumerate(pairwise(case.batch.query_starts.tolist())):
        cuts = sorted({start, end, end - 1, *(rng.randrange(start, end) for _ in range(2))})
        apart += [attend_to_chunk(kernels, case, queries, request, range(*cut)) for cut in pairwise(cuts)]
    assert torch.equal(together, torch.cat(apart))


def test_no_bit_depends_on_chunks_drafts_shared_prefixes_or_threads(build):
    kernels, dtype = build
    for seed, window in enumerate([None, 129, None, None, 600, None]):
        rng = random.Random(seed)
        kv_heads = rng.choice([1, 2])
        shape = AttentionShape(1, kv_heads * [3, 2, 1, 16, 3, 7][seed], kv_heads, 22, 10, window)
        page_size, sinks = [64, 16, 4, 256, 64, 16][seed], seed % 2 == 1
        case = make_case(shape, nested_spans(rng), page_size, dtype, CPU, sinks=sinks, seed=seed)
        assert_batching_changes_no_bit(kernels, case, rng)


@pytest.mark.parametrize(
    ("name", "sizes", "kv_dtype"),
    [("native", (192, 128), None), ("bfloat16", (192, 128), None), ("native", (22, 10), FP8)],
)
def test_no_bit_depends_on_the_batch_in_other_pools(name, sizes, kv_dtype, monkeypatch):
    (flags, dtype), rng = BUILDS[name], random.Random(1)
    case = make_case(AttentionShape(1, 4, 1, *sizes), nested_spans(rng), 64, dtype, CPU, kv_dtype=kv_dtype)
    assert_batching_changes_no_bit(cpu_kernels_built_with(flags, monkeypatch), case, rng)


def test_hundreds_of_requests_in_several_groups_match_the_reference(monkeypatch):
    rng = random.Random(0)
    spans = [Span(1, 330) for _ in range(3)]
    for _ in range(200):
        shared = rng.choice([64, 320])
        spans.append(Span(1, shared + rng.randint(1, 70), shared=shared, source=rng.randrange(3)))
    case = make_case(AttentionShape(1, 3, 1, 22, 10), spans, 16, torch.float32, CPU)
    assert_matches_reference(cpu_kernels_built_with([], monkeypatch), case)


def count_reads(spans, threads, page_size=64):
    """The keys that a step reads, and the share of the work in its largest task."""
    flags = ["-O0", "-DELEMENT_BYTES=4", "-DFP8_KV=0", "-DKEY_DIM=2", "-DVALUE_DIM=2"]
    here = Path(__file__).parent
    # The cache of builds knows only the headers and the sources that it is given.
    version = hashlib.sha256((here.parents[1] / "transom/kernels/cpu/attention.c").read_bytes()).hexdigest()
    library = ctypes.CDLL(build_library([here / "attention_reads.c"], [*flags, f"-DVERSION={version}"]))
    case = make_case(AttentionShape(1, 3, 1, 2, 2), spans, page_size, torch.float32, CPU)
    batch, counts = case.batch, torch.zeros(3, dtype=torch.int64)
    tensors = batch.query_starts, batch.lengths, batch.first_positions, batch.table_rows, batch.page_table
    library.count_reads(
        *(ctypes.c_void_p(each.data_ptr()) for each in (*tensors, case.qkv, counts)),
        *map(ctypes.c_int64, (len(spans), 3, page_size, batch.page_table.stride(0), threads)),
    )
    keys, pairs, most_pairs = counts.tolist()
    assert pairs == 3 * sum(span.length - back for span in spans for back in range(span.queries))
    return keys, most_pairs / pairs


@pytest.mark.parametrize("page_size", [16, 64])
def test_each_page_of_nested_groups_is_read_once_in_any_order_of_requests(page_size):
    rng = random.Random(0)
    spans = [Span(1, 3000), Span(1, 2500, shared=1024), Span(1, 900)]  # two conversations, and a stranger
    others = [Span(1, 3000, shared=2944)] * 4 + [Span(8, 2500, shared=2432, source=1)] * 3
    others += [Span(1, 1400, shared=64), Span(12, 1100, shared=1024), Span(1, 900, shared=832, source=2)]
    spans += rng.sample(others, len(others))
    assert count_reads(spans, 1, page_size)[0] == sum(span.length - span.shared for span in spans)


@pytest.mark.parametrize("threads", [2, 8])
def test_no_task_keeps_the_other_threads_waiting(threads):
    sharing = [Span(1, 4200), *[Span(1, 4200, shared=4096)] * 15]
    barely_sharing = [Span(1, 200), *[Span(1, 200, shared=64)] * 31]
    for spans in ([Span(1, 8000)], [Span(512, 600)], sharing, barely_sharing):
        assert count_reads(spans, threads)[1] <= 1.1 / threads


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_bfloat16_errs_little_more_than_its_output_is_rounded(size, monkeypatch):
    """As in trained models, a few dimensions of the keys are huge, and values differ in size."""
    case = make_case(AttentionShape(1, 4, 1, 192, 128), [Span(8, 700)], 64, torch.bfloat16, CPU)
    queries = Kernels().rope_and_write(case.qkv, None, case.kv, case.batch) / size
    case.kv.keys[..., :2] += 20
    case.kv.keys.mul_(size)
    case.kv.values.mul_(size * torch.logspace(-2, 1, 64)[:, None])
    arguments = (case.kv, case.batch, 0.2, None, None)
    exact = Kernels().attention(queries.float(), *arguments)
    error = (cpu_kernels_built_with([], monkeypatch).attention(queries, *arguments) - exact).norm()
    assert error < 1.6 * (exact.bfloat16() - exact).norm()


def test_a_key_of_nan_that_a_query_sees_is_not_hidden(build):
    kernels, dtype = build
    case = make_case(AttentionShape(1, 2, 1, 22, 10), [Span(1, 600), Span(1, 600)], 64, dtype, CPU)
    queries = kernels.rope_and_write(case.qkv, None, case.kv, case.batch)
    case.kv.keys[case.batch.page_table[case.batch.table_rows[0], 5], 0, 7, 3] = torch.nan
    out = kernels.attention(queries, case.kv, case.batch, 1.0, None, None)
    assert out[0].isnan().all() and out[1].isfinite().all()


def test_attention_beside_8_bit_weights_is_close_and_no_bit_depends_on_drafts():
    kernels, rng = CpuKernels(2, int8=True), random.Random(0)
    case = make_case(AttentionShape(1, 9, 3, 64, 64, None), nested_spans(rng), 64, torch.float32, CPU)
    queries = kernels.rope_and_write(case.qkv, None, case.kv, case.batch)
    actual, exact = (
        each.attention(queries, case.kv, case.batch, 0.7, None, case.sinks) for each in (kernels, Kernels())
    )
    torch.testing.assert_close(actual, exact, atol=5e-3, rtol=0)
    for request, end in enumerate(case.batch.query_starts[1:].tolist()):
        assert torch.equal(
            attend_to_chunk(kernels, case, queries, request, range(end - 1, end))[0], actual[end - 1]
        )
