"""Head norms, wide heads and images in attention: on a GPU if there is one, else in the interpreter."""

import random
from dataclasses import replace

import pytest
import torch

from tests.kernels.interpreting import faithful_narrow_floats, skip_discarded_overflow_checks  # noqa: F401
from tests.kernels.test_triton import PADDING, TINY, WatchedKernels, assert_close, needs_fp8, needs_gpu
from transom.checkpoint.spec import AttentionShape
from transom.kernels.check import (
    Span,
    assert_matches_reference,
    assert_queries_alone_match,
    make_case,
    with_norms,
)
from transom.kernels.operands import FP8
from transom.kernels.reference import Kernels
from transom.kernels.triton.backend import TritonKernels
from transom.kernels.triton.shapes import FAMILY_LAYERS

BF16, F32 = torch.bfloat16, torch.float32


@pytest.mark.parametrize(
    ("shape", "rotary_dim", "of_values", "dtype", "kv_dtype"),
    [
        pytest.param(AttentionShape(2, 5, 1, 512, 512), 512, True, BF16, None, id="gemma-4"),
        pytest.param(AttentionShape(2, 2, 1, 512, 512), 512, True, F32, None, id="gemma-4-float32"),
        pytest.param(AttentionShape(2, 2, 1, 512, 512), 512, True, BF16, FP8, id="fp8", marks=needs_fp8),
        pytest.param(AttentionShape(2, 4, 2, 128, 128), 128, False, BF16, None, id="qwen3"),
        pytest.param(AttentionShape(2, 2, 1, 24, 24), 0, False, F32, None, id="unrotated"),
        pytest.param(AttentionShape(2, 6, 3, 22, 10), 6, True, F32, None, id="partly-rotated"),
    ],
)
def test_normed_heads_match_with_kv_and_without(device, shape, rotary_dim, of_values, dtype, kv_dtype):
    case = make_case(
        shape, [Span(1, 35), Span(9, 13)], 16, dtype, device, rotary_dim=rotary_dim, kv_dtype=kv_dtype
    )
    case = with_norms(case, of_values=of_values)
    assert_queries_alone_match(TritonKernels(), case)
    assert_matches_reference(TritonKernels(), case)


def test_the_widest_heads_are_split_and_merged(device):
    kernels = WatchedKernels(multiprocessors=20)
    spans = [Span(1, 9 * 128, 9 * 128 - 40)]
    assert_matches_reference(kernels, make_case(AttentionShape(2, 2, 1, 512, 512), spans, 64, BF16, device))
    assert kernels.splits == [9]  # more than one pass of the merge


@pytest.mark.parametrize(
    ("window", "page_size", "span"),
    [
        pytest.param(None, 64, Span(140, 150, 0, (range(1, 140),)), id="blocks-see-beyond-themselves"),
        pytest.param(9, 4, Span(70, 90, 3, (range(2, 50), range(50, 69))), id="longer-than-the-window"),
        pytest.param(1024, 64, Span(70, 1100, 900, (range(70),)), id="split"),
        pytest.param(None, 64, Span(3, 65, 0, (range(3),)), id="as-short-as-a-decode"),
    ],
)
def test_an_image_s_tokens_see_each_other(device, window, page_size, span):
    spans = [Span(1, 5), span, PADDING, Span(5, 5, 0, (range(1, 3),))]
    case = make_case(replace(TINY, window=window), spans, page_size, BF16, device, sinks=True)
    kernels = WatchedKernels(multiprocessors=12)
    assert_matches_reference(kernels, case)
    assert (2 in kernels.splits) == (span.length > 1000)


def test_an_image_shows_nothing_to_the_tokens_before_it(device):
    """Exactly so, and wherever the image lies in a block."""
    rng, kernels = random.Random(0), TritonKernels()
    for start in rng.sample(range(1, 40), 3):
        case = make_case(TINY, [Span(45, 50, 0, (range(start, 45),))], 16, F32, device)
        queries = Kernels().rope_and_write(case.qkv, None, case.kv, case.batch)
        whole, causal = (
            kernels.attention(queries, case.kv, batch, 0.2, None, None)
            for batch in (case.batch, replace(case.batch, lookahead=None))
        )
        assert (whole != causal).flatten(1).any(dim=1).nonzero().flatten().tolist() == list(range(start, 44))


@needs_gpu
@pytest.mark.parametrize("kv_dtype", [BF16, pytest.param(FP8, marks=needs_fp8)], ids=["bfloat16", "fp8"])
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_each_family_at_full_size(device, name, kv_dtype):
    layer = FAMILY_LAYERS[name]
    spans = [Span(1, 12_000), *[Span(1, 300)] * 20, Span(1450, 2500, 0, (range(7, 287), range(300, 1420)))]
    for step in (spans, [Span(20, 12_000)]):
        options = {"rotary_dim": layer.rotary_dim, "sinks": layer.sinks, "kv_dtype": kv_dtype}
        case = make_case(layer.shape, step, 64, BF16, device, **options)
        if layer.normed:
            case = with_norms(case, of_values=layer.normed == "values")
        assert_queries_alone_match(TritonKernels(), case)
        assert_matches_reference(TritonKernels(), case)


@needs_gpu
def test_a_captured_prefill_replays_with_other_images(device):
    spans = [Span(600, 900, 0, (range(10, 590),))]
    case = make_case(AttentionShape(2, 8, 2, 256, 256, 512), spans, 64, BF16, device)
    queries = Kernels().rope_and_write(case.qkv, None, case.kv, case.batch)
    arguments = (queries, case.kv, case.batch, 0.06, 512, None)
    kernels, graph = TritonKernels(), torch.cuda.CUDAGraph()
    kernels.attention(*arguments)  # compiles, which cannot happen during capture
    with torch.cuda.graph(graph):
        out = kernels.attention(*arguments)
    for _ in range(2):
        graph.replay()
        assert_close(out, Kernels().attention(*arguments))
        case.batch.lookahead.zero_()
