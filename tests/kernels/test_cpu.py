import platform
import random

import pytest
import torch

from tests.kernels.copying import assert_copies_pages
from transom.kernels.check import TOLERANCES, Span, assert_matches_reference, make_case
from transom.kernels.cpu.backend import CpuKernels
from transom.kernels.reference import Kernels
from transom.spec import AttentionShape

CPU = torch.device("cpu")
# Vector width follows the instruction set, so narrower machines are tested by switching features off.
BUILDS = {"native": ([], torch.float32), "bfloat16": ([], torch.bfloat16)}
if platform.machine() == "x86_64":
    BUILDS |= {"avx2": (["-mno-avx512f"], torch.float32), "sse": (["-mno-avx"], torch.float32)}


@pytest.fixture(params=BUILDS)
def build(request):
    flags, dtype = BUILDS[request.param]
    return CpuKernels(threads=2, compiler_flags=flags), dtype


def assert_close(actual, expected):
    tolerance = 2 * TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("key_dim", "value_dim", "rotary_dim"), [(192, 128, 64), (22, 10, 6)])
def test_attention_matches_the_reference_on_random_ragged_batches(build, key_dim, value_dim, rotary_dim):
    kernels, dtype = build
    for seed in range(25):
        rng = random.Random(seed)
        kv_heads, window = rng.choice([1, 3]), rng.choice([None, 1, 9, 129])
        shape = AttentionShape(2, kv_heads * rng.choice([1, 3, 16]), kv_heads, key_dim, value_dim, window)
        spans = []
        for _ in range(rng.randint(1, 5)):
            queries, past = rng.choice([1, 1, 2, 4, 11, 70]), rng.choice([0, 3, 63, 64, 200])
            spans.append(Span(queries, past + queries, rng.choice([0, 0, rng.randint(0, past)])))
        spans.insert(rng.randrange(len(spans)), Span(0, 0))
        page_size, sinks = rng.choice([4, 64, 128]), rng.random() < 0.5
        rotary = rng.choice([0, rotary_dim])
        case = make_case(shape, spans, page_size, dtype, CPU, rotary_dim=rotary, sinks=sinks, seed=seed)
        assert_matches_reference(kernels, case)


def test_a_slot_of_minus_one_writes_nothing(build):
    kernels, dtype = build
    case = make_case(AttentionShape(1, 2, 1, 22, 10), [Span(5, 5)], 4, dtype, CPU)
    case.batch.write_slots[:4] = -1
    kernels.rope_and_write(case.qkv, None, case.kv, case.batch)
    assert case.pool.isfinite().sum() == 22 + 10


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_packed_products_match_the_reference(build, weight_dtype):
    kernels, dtype = build
    torch.manual_seed(0)
    for outputs, inputs in [(1, 1), (33, 7), (130, 96)]:
        weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(weight_dtype), torch.randn(outputs)
        packed, plain = kernels.linear(weight, bias, dtype), Kernels().linear(weight, bias, dtype)
        for rows in [*range(10), 97, 200]:
            x, residual = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs).to(dtype)
            assert_close(packed(x), plain(x))
            assert_close(packed(x, residual), plain(x, residual))


def test_a_product_does_not_depend_on_its_batch(build):
    kernels, dtype = build
    torch.manual_seed(0)
    packed, x = kernels.linear(torch.randn(70, 300), None, dtype), torch.randn(101, 300).to(dtype)
    assert torch.equal(packed(x), torch.cat([packed(row[None]) for row in x]))


def test_norm_and_gate_match_the_reference(build):
    kernels, dtype = build
    torch.manual_seed(0)
    for width in [2, 46, 576]:
        x, weight = (40 * torch.randn(70, width)).to(dtype), torch.randn(width).to(dtype)
        assert_close(kernels.rms_norm(x, weight, 1e-5), Kernels().rms_norm(x, weight, 1e-5))
        assert_close(kernels.silu_gate(x), Kernels().silu_gate(x))


def test_a_layer_of_scattered_pages_is_gathered(build):
    assert_copies_pages(*build, CPU)
