"""Decode attention reads a shared prefix once for all the requests that share it."""

import random
from dataclasses import replace

import pytest
import torch

from tests.kernels.interpreting import faithful_narrow_floats, skip_discarded_overflow_checks  # noqa: F401
from tests.kernels.test_triton import (
    HALF,
    MIMO_FULL,
    ON_GPU,
    PADDING,
    TINY,
    WatchedKernels,
    assert_close,
    needs_fp8,
    needs_gpu,
    poisoned_empty,
)
from transom.checkpoint.spec import AttentionShape
from transom.kernels.check import Span, assert_matches_reference, make_case
from transom.kernels.operands import FP8
from transom.kernels.reference import Kernels
from transom.kernels.triton import plan, tiles
from transom.kernels.triton.backend import TritonKernels
from transom.kernels.triton.shapes import FAMILY_LAYERS
from transom.kernels.triton.tables import Threshold

SHORT = Threshold(prefix_keys=32, requests=3, saved_mib=0)  # the interpreter is slow
EIGHT_A_BLOCK = AttentionShape(1, 16, 1, 16, 16)


def sharing_from(least=SHORT, multiprocessors=2):
    kernels = WatchedKernels(multiprocessors)
    kernels.card = kernels.card._replace(own_tables=kernels.card.tables.with_entry("sharing.least", least))
    return kernels


def planned(kernels, case):
    return kernels.find_prefixes(case.batch, case.kv, case.shape.query_heads, case.qkv.dtype)


def skipped(batch):
    return batch.prefixes[plan.SKIPPED.value :][: batch.decode_requests].tolist()


def assert_attends_right(kernels, case, batch):
    queries = Kernels().rope_and_write(case.qkv, None, case.kv, batch)
    arguments = (queries, case.kv, batch, 0.2, case.shape.window, case.sinks)
    assert_close(kernels.attention(*arguments), Kernels().attention(*arguments))


def followers(count, shared, source=0, tail=5, queries=1):
    return [Span(queries, shared + tail + queries, shared=shared, source=source)] * count


@pytest.mark.skipif(ON_GPU, reason="it counts inside the interpreter")
def test_shared_tiles_are_loaded_once_for_each_block_of_tokens(device, monkeypatch):
    loads, products = [], tiles._products

    def counted(queries, keys, written, g):
        loads.append(g.tile)
        return products(queries, keys, written, g)

    monkeypatch.setattr(tiles, "_products", counted)
    # Eight share 256 keys. Two more share only 64 of them, and one shares nothing.
    spans = [Span(1, 260), *followers(2, 64), Span(1, 60), *followers(7, 256)]
    case, kernels = make_case(EIGHT_A_BLOCK, spans, 64, HALF, device), sharing_from()
    assert_attends_right(kernels, case, case.batch)
    assert loads == [64] * (8 * 5 + 2 * 2 + 1)
    loads.clear()
    assert_attends_right(kernels, case, planned(kernels, case))
    assert loads == [64] * (4 + 1 + len(spans))


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        pytest.param([Span(1, 99)] * 3, [0] * 3, id="strangers"),
        pytest.param([Span(1, 99), Span(1, 99), *followers(1, 96)], [0] * 3, id="a-pair"),
        pytest.param([Span(1, 99), *followers(2, 16)], [0] * 3, id="too-short"),
        pytest.param([Span(8, 99), *followers(2, 64, queries=8)], [0] * 3, id="each-fills-a-block"),
        pytest.param([Span(1, 99), *followers(1, 16), *followers(2, 96)], [96, 0, 96, 96], id="one-page"),
        pytest.param(
            [Span(1, 40), Span(1, 200, shared=32), *followers(2, 192, 1)],
            [32, 192, 192, 192],
            id="a-short-first",
        ),
        pytest.param(
            [Span(1, 200), *followers(2, 176), *followers(3, 160)], [160] * 6, id="many-beat-a-little-more"
        ),
        pytest.param(
            [Span(1, 200), Span(1, 150, shared=32), *followers(2, 192), *followers(2, 144, 1)],
            [192, 144, 192, 192, 144, 144],
            id="two-under-one-system-prompt",
        ),
        pytest.param(
            [Span(1, 99), Span(1, 99, 3, shared=96), *followers(2, 96)], [96, 0, 96, 96], id="hidden-start"
        ),
    ],
)
def test_who_shares_how_much(device, spans, expected):
    assert skipped(planned(sharing_from(), make_case(EIGHT_A_BLOCK, spans, 16, HALF, device))) == expected


def test_a_step_that_saves_too_little_shares_nothing(device):
    kernels = sharing_from(SHORT._replace(saved_mib=1))
    for keys, expected in ((960, 0), (1088, 1088)):  # three save two reads, of 512 bytes a key
        spans = [Span(1, keys + 1), *followers(2, keys)]
        case = make_case(AttentionShape(1, 1, 1, 128, 128), spans, 64, HALF, device)
        assert skipped(planned(kernels, case)) == [expected] * 3


def test_padding_and_stale_entries_join_no_group(device, monkeypatch):
    spans = [Span(1, 99), PADDING, Span(2, 65, shared=48), *followers(2, 96), Span(9, 99, shared=80)]
    case, kernels = make_case(TINY, spans, 16, HALF, device, sinks=True), sharing_from()
    table, rows = case.batch.page_table, case.batch.table_rows
    table[:, 7:] = 2**31 - 1  # following this would fault
    table[rows[2], 5] = table[rows[0], 5]
    rows[1], case.batch.lengths[1] = rows[0], 100_000  # as the engine pads
    batch = planned(kernels, case)
    assert skipped(batch) == [96, 0, 48, 96, 96]
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned_empty)
    assert_attends_right(kernels, case, batch)


def test_tables_that_part_and_meet_again_share_only_their_start(device):
    """As when two requests computed one page at the same time."""
    spans = [Span(1, 200), Span(1, 20), *followers(3, 192)]
    case, kernels = make_case(TINY, spans, 16, HALF, device), sharing_from()
    table, rows = case.batch.page_table, case.batch.table_rows
    table[rows[3], 3] = table[rows[1], 0]
    batch = planned(kernels, case)
    assert skipped(batch) == [192, 0, 192, 48, 192]
    assert_attends_right(kernels, case, batch)


def test_a_layer_with_a_window_ignores_the_plan(device):
    case = make_case(TINY, [Span(1, 600), *followers(2, 64)], 64, HALF, device)
    kernels = sharing_from(multiprocessors=1)
    assert_attends_right(kernels, replace(case, shape=replace(TINY, window=520)), planned(kernels, case))


def random_family(rng, requests, page_size, most_pages, query_counts):
    spans = [Span(1, most_pages * page_size + 1)]
    for _ in range(requests - 1):
        source = rng.randrange(len(spans))
        whole = (spans[source].length - spans[source].queries) // page_size
        shared, queries = rng.choice([whole, rng.randint(0, whole)]) * page_size, rng.choice(query_counts)
        spans.append(
            Span(queries, shared + rng.randint(0, 2 * page_size) + queries, shared=shared, source=source)
        )
    return spans


@pytest.mark.parametrize(
    ("shape", "page_size", "dtype", "kv_dtype", "multiprocessors"),
    [
        pytest.param(AttentionShape(2, 10, 2, 24, 16), 32, HALF, None, 6, id="split"),
        pytest.param(
            AttentionShape(2, 7, 1, 24, 16), 16, torch.float32, None, 1, id="several-blocks-unsplit"
        ),
        pytest.param(AttentionShape(2, 12, 1, 192, 128), 32, HALF, FP8, 2, id="fp8", marks=needs_fp8),
    ],
)
def test_random_families_match(device, monkeypatch, shape, page_size, dtype, kv_dtype, multiprocessors):
    spans = random_family(random.Random(multiprocessors), 7, page_size, 9, [1, 1, 1, 2, 8])
    case = make_case(shape, spans, page_size, dtype, device, sinks=True, kv_dtype=kv_dtype)
    kernels = sharing_from(multiprocessors=multiprocessors)
    batch = planned(kernels, case)
    assert len(set(skipped(batch)) - {0}) > 1
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned_empty)
    assert_attends_right(kernels, case, batch)


@needs_gpu
@pytest.mark.parametrize("requests", [40, plan.MAX_REQUESTS.value + 8])
@pytest.mark.parametrize(
    "shape",
    [MIMO_FULL, *(FAMILY_LAYERS[name].shape for name in ("gpt-oss-full", "gemma4-31b-full"))],
    ids=["mimo", "gpt-oss", "gemma-4"],
)
def test_shared_prefixes_at_full_size(device, shape, requests):
    spans = random_family(random.Random(0), requests, 64, 100, [1, 1, 1, 1, 4, 8])
    case, kernels = make_case(shape, spans, 64, HALF, device, sinks=True), TritonKernels()
    assert any(skipped(planned(kernels, case))[: plan.MAX_REQUESTS.value])
    assert_matches_reference(kernels, case)


@needs_gpu
def test_a_captured_step_replays_with_other_groups(device):
    spans = [Span(1, 9000), Span(1, 9000), *followers(14, 8192)]
    case, kernels = make_case(MIMO_FULL, spans, 64, HALF, device), TritonKernels()
    queries, graph = Kernels().rope_and_write(case.qkv, None, case.kv, case.batch), torch.cuda.CUDAGraph()
    kernels.attention(queries, case.kv, planned(kernels, case), 0.07, None, None)  # compiles
    with torch.cuda.graph(graph):
        batch = planned(kernels, case)
        out = kernels.attention(queries, case.kv, batch, 0.07, None, None)
    table, rows = batch.page_table, batch.table_rows
    for moved, sharers in ((slice(0), 15), (slice(9, 16), 16)):
        table[rows[moved], :128] = table[rows[1], :128]
        graph.replay()
        assert skipped(batch).count(8192) == sharers
        assert_close(out, Kernels().attention(queries, case.kv, batch, 0.07, None, None))
