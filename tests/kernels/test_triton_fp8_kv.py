"""Attention over an FP8 pool: on a GPU if there is one, else in the interpreter."""

import pytest
import torch

from tests.kernels.interpreting import faithful_narrow_floats, skip_discarded_overflow_checks  # noqa: F401
from tests.kernels.test_triton import (
    MIMO_FULL,
    MIMO_WINDOW,
    PADDING,
    TINY,
    WatchedKernels,
    needs_fp8,
    needs_gpu,
)
from transom.checkpoint.spec import AttentionShape
from transom.errors import SetupError
from transom.kernels.check import Span, assert_matches_reference, make_case
from transom.kernels.device import allocate_pinned
from transom.kernels.operands import FP8, FP8_MAX
from transom.kernels.reference import Kernels
from transom.kernels.triton.backend import TritonKernels
from transom.kernels.triton.tuning import Card

pytestmark = needs_fp8
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])


@both_dtypes
@pytest.mark.parametrize(
    ("shape", "page_size"),
    [
        pytest.param(AttentionShape(2, 8, 1, 192, 128, 129), 64, id="mimo-window"),
        pytest.param(AttentionShape(2, 5, 1, 10, 6), 4, id="narrower-than-a-tile"),
    ],
)
def test_a_mixed_batch_matches(device, dtype, shape, page_size):
    spans = [Span(1, 140), PADDING, Span(9, 70, 3)]
    case = make_case(shape, spans, page_size, dtype, device, rotary_dim=6, sinks=True, kv_dtype=FP8)
    assert_matches_reference(TritonKernels(), case)


def test_split_decoding_matches(device):
    kernels = WatchedKernels(multiprocessors=2)
    assert_matches_reference(
        kernels, make_case(TINY, [Span(2, 300)], 64, torch.bfloat16, device, kv_dtype=FP8)
    )
    assert kernels.splits == [2]


@both_dtypes
def test_written_values_are_the_nearest_and_saturate(device, dtype):
    case = make_case(TINY, [Span(6, 6)], 4, dtype, device, kv_dtype=FP8)
    case.qkv.mul_(torch.tensor([1e-3, 1e-2, 1, 100, 1000, torch.inf], device=device)[:, None].to(dtype))
    pools = []
    for kernels in (TritonKernels(), Kernels()):
        kernels.rope_and_write(case.qkv, None, case.kv, case.batch)
        pools.append(case.pool.float().nan_to_num(nan=1000))
    assert torch.equal(*pools) and pools[0].min() == -FP8_MAX


def test_pages_are_gathered_from_host_memory_byte_for_byte(device):
    source = allocate_pinned((4, 2, 4112), FP8, device)
    source.view(torch.uint8).random_(generator=torch.Generator().manual_seed(0))
    target = torch.zeros(source.shape, dtype=torch.uint8, device=device)
    targets, sources = torch.tensor([[3, 0], [1, 2]], device=device)
    TritonKernels().copy_pages(target.view(FP8), targets.clone(), source, sources.clone())
    assert torch.equal(target[targets].cpu(), source.view(torch.uint8)[1:3]) and not target[1:3].any()


def test_an_older_card_refuses(device):
    case = make_case(TINY, [Span(1, 1)], 4, torch.bfloat16, device, kv_dtype=FP8)
    with pytest.raises(SetupError, match=r"sm_80.*FP8 KV.*sm_90"):
        assert_matches_reference(TritonKernels(Card(80, 4)), case)


@needs_gpu
@pytest.mark.parametrize("shape", [MIMO_FULL, MIMO_WINDOW], ids=["full", "window"])
@pytest.mark.parametrize("drafts", [1, 4])
def test_mimo_at_full_size(device, shape, drafts):
    spans = [Span(drafts, 50_000), *[Span(1, 300)] * 20, Span(1000, 5000)]
    case = make_case(shape, spans, 64, torch.bfloat16, device, rotary_dim=64, sinks=True, kv_dtype=FP8)
    assert_matches_reference(TritonKernels(), case)
