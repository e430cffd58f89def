import platform
import random
from dataclasses import replace

import pytest
import torch

from tests.kernels.builds import cpu_kernels_built_with
from tests.kernels.copying import assert_copies_pages
from transom.checkpoint.spec import AttentionShape
from transom.kernels.check import TOLERANCES, Span, assert_matches_reference, make_case
from transom.kernels.operands import FP8, ExpertForm, Fp8Weight, HeadNorms, Routing
from transom.kernels.paged import LayerKV, allocate_pool
from transom.kernels.reference import Kernels

CPU = torch.device("cpu")
# Vector width follows the instruction set, so narrower machines are tested by switching features off.
BUILDS = {"native": ([], torch.float32), "bfloat16": ([], torch.bfloat16)}
BUILDS["pairs"] = (["-DPLAIN_PAIRS"], torch.bfloat16)
if platform.machine() == "x86_64":
    BUILDS |= {"avx2": (["-mno-avx512f"], torch.float32), "sse": (["-mno-avx"], torch.float32)}


@pytest.fixture(params=BUILDS)
def build(request, monkeypatch):
    flags, dtype = BUILDS[request.param]
    return cpu_kernels_built_with(flags, monkeypatch), dtype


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


@pytest.mark.parametrize(("query_heads", "window", "page_size"), [(2, None, 128), (32, 70, 4)])
def test_attention_over_fp8_kv_matches_the_reference(build, query_heads, window, page_size):
    kernels, dtype = build
    shape = AttentionShape(2, query_heads, 2, 22, 10, window)
    spans = [Span(1, 300), Span(2, 65, 9), Span(0, 0), Span(70, 200)]
    case = make_case(shape, spans, page_size, dtype, CPU, rotary_dim=6, sinks=True, kv_dtype=FP8)
    assert_matches_reference(kernels, case)


def lookahead_of(spans, rng):
    """Cut each long span into runs of text and images."""
    ahead = []
    for span in spans:
        left = span.queries
        while left:
            size = min(left, rng.choice([1, 2, 5, 40]))
            is_image = span.queries > 4 and rng.random() < 0.7
            ahead += reversed(range(size)) if is_image else [0] * size
            left -= size
    return torch.tensor(ahead, dtype=torch.int32)


def test_the_tokens_of_an_image_see_each_other_whatever_the_window(build):
    kernels, dtype = build
    for seed in range(12):
        rng = random.Random(seed)
        shape = AttentionShape(1, 2 * rng.choice([1, 3, 16]), 2, 22, 10, [None, 1, 9][seed % 3])
        spans = [Span(1, 30), Span(70, 70), Span(0, 0), Span(5, 90, 83), Span(67, 131)]
        case = make_case(shape, spans, rng.choice([4, 64]), dtype, CPU, sinks=seed % 2 == 0, seed=seed)
        batch = replace(case.batch, lookahead=lookahead_of(spans, rng))
        assert_matches_reference(kernels, replace(case, batch=batch))


@pytest.mark.parametrize(
    ("name", "size"), [("native", 64), ("bfloat16", 256), *((name, 512) for name in BUILDS)]
)
def test_attention_at_published_head_sizes(name, size, monkeypatch):
    flags, dtype = BUILDS[name]
    kernels = cpu_kernels_built_with(flags, monkeypatch)
    for group, window in [(2, 33), (8, None), (16, None)]:
        shape, spans = AttentionShape(1, group, 1, size, size, window), [Span(1, 150), Span(9, 80)]
        case = make_case(shape, spans, 64, dtype, CPU, rotary_dim=size, sinks=True)
        assert_matches_reference(kernels, case)


@pytest.mark.parametrize("of_values", [False, True])
def test_heads_are_normed_before_the_rotation(build, of_values):
    kernels, dtype = build
    torch.manual_seed(0)
    norms = HeadNorms(1 + torch.randn(22) / 2, 1 + torch.randn(22) / 2, 0.5, of_values)
    results = []
    for back_end in (kernels, Kernels()):
        case = make_case(
            AttentionShape(1, 6, 2, 22, 10), [Span(1, 9), Span(70, 80)], 4, dtype, CPU, rotary_dim=6
        )
        queries = back_end.rope_and_write(3 * case.qkv, case.rotation, case.kv, case.batch, norms)
        results.append((queries, case.pool.nan_to_num(99)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_queries_alone_write_no_kv(build):
    kernels, dtype = build
    torch.manual_seed(0)
    case = make_case(AttentionShape(1, 6, 2, 22, 10), [Span(40, 40)], 4, dtype, CPU, rotary_dim=6)
    no_heads = LayerKV(case.kv.keys[:, :0], case.kv.values[:, :0])
    for norms in (None, HeadNorms(torch.randn(22), torch.randn(22), 1e-6, of_values=True)):
        arguments = case.qkv[:, : 6 * 22].contiguous(), case.rotation, no_heads, case.batch, norms
        assert_close(kernels.rope_and_write(*arguments), Kernels().rope_and_write(*arguments))
    assert case.pool.isnan().all()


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
    for outputs, inputs in [(0, 5), (1, 1), (33, 7), (130, 96), (500, 300)]:
        weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(weight_dtype), torch.randn(outputs)
        packed, plain = kernels.linear(weight, bias, dtype), Kernels().linear(weight, bias, dtype)
        for rows in [*range(10), 97, 200]:
            x, residual = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs).to(dtype)
            assert_close(packed(x), plain(x))
            assert_close(packed(x, residual), plain(x, residual))


@pytest.mark.parametrize("gelu", [False, True])
def test_a_gated_product_matches_the_reference(build, gelu):
    kernels, dtype = build
    torch.manual_seed(0)
    for width, inputs in [(1, 3), (21, 139), (64, 256)]:
        weight, bias = (torch.randn(2 * width, inputs) / inputs**0.5).bfloat16(), torch.randn(2 * width)
        fused, plain = (each.gated_linear(weight, bias, dtype, gelu=gelu) for each in (kernels, Kernels()))
        for rows in (0, 1, 13, 110):
            x = torch.randn(rows, inputs).to(dtype)
            assert_close(fused(x), plain(x))


def test_a_product_does_not_depend_on_its_batch(build):
    kernels, dtype = build
    torch.manual_seed(0)
    packed, x = kernels.linear(torch.randn(70, 300), None, dtype), torch.randn(101, 300).to(dtype)
    assert torch.equal(packed(x), torch.cat([packed(row[None]) for row in x]))


def test_norm_and_gate_match_the_reference(build):
    kernels, dtype = build
    torch.manual_seed(0)
    for width in [2, 46, 576]:
        x, weight = (40 * torch.randn(70, width)).to(dtype), torch.randn(width)
        for added in (None, torch.randn_like(x)):
            assert_close(kernels.rms_norm(x, weight, 1e-5, added), Kernels().rms_norm(x, weight, 1e-5, added))
        assert_close(kernels.silu_gate(x), Kernels().silu_gate(x))
        assert_close(kernels.gelu_gate(x / 16), Kernels().gelu_gate(x / 16))
        assert kernels.gelu_gate(x * 1e12).isfinite().all()


def test_a_layer_of_scattered_pages_is_gathered(build):
    assert_copies_pages(*build, CPU)


def test_fp8_pages_are_gathered_too(build):
    source = torch.randint(256, (5, 2, 2, 37), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    target = torch.zeros_like(source)
    targets, sources = torch.tensor([[4, 0], [1, 3]])
    build[0].copy_pages(target.view(FP8)[:, :, 1], targets, source.view(FP8)[:, :, 1], sources)
    expected = torch.zeros_like(source)
    expected[targets, :, 1] = source[sources, :, 1]
    assert torch.equal(target, expected)


def fp8_pool(shape, pages, page_size):
    pool, layers = allocate_pool(shape, pages, page_size, FP8, CPU)
    pool.view(torch.uint8).fill_(0x7F)  # NaN
    return pool.view(torch.uint8), layers[-1]


def test_fp8_kv_is_rounded_exactly_as_the_reference_does(build):
    kernels, dtype = build
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = ((codes[1:] + codes[:-1]) / 2).to(dtype)
    neighbours = [ties.nextafter(torch.full_like(ties, side)) for side in (0, 999)]
    sizes = torch.cat([codes, ties, *neighbours, torch.tensor([1e-40, 449, 464, 480, 1e30, torch.inf])])
    edges = torch.cat([sizes, -sizes])
    shape = AttentionShape(1, 1, 1, 22, 10)
    case = make_case(shape, [Span(4000, 4000)], 64, dtype, CPU, rotary_dim=20)
    case.qkv[: len(edges), -1] = edges
    # Keys that nearly cancel show any difference in how the rotation itself is rounded.
    cos, sin = case.rotation[2000:].chunk(2, dim=-1)
    case.qkv[2000:, 22:42] = 1e6 * torch.cat([sin, cos], dim=-1)
    pools = []
    for back_end in (kernels, Kernels()):
        pool, kv = fp8_pool(shape, len(case.pool), 64)
        back_end.rope_and_write(case.qkv, case.rotation, kv, case.batch)
        pools.append(pool)
    assert torch.equal(*pools)


@pytest.mark.parametrize("query_heads", [1, 16])
def test_every_fp8_value_is_read_exactly(build, query_heads):
    kernels, dtype = build
    shape = AttentionShape(1, query_heads, 1, 22, 10)
    case = make_case(shape, [Span(1, 1)] * 26, 1, dtype, CPU)
    _, kv = fp8_pool(shape, 27, 1)
    values = (torch.arange(260) % 256).to(torch.uint8).view(FP8).view(26, 1, 10)
    kv.keys.view(torch.uint8).zero_()
    kv.values[case.batch.write_slots, 0] = values
    out = kernels.attention(torch.ones(26, query_heads, 22, dtype=dtype), kv, case.batch, 1.0, None, None)
    torch.testing.assert_close(out, values.to(dtype).expand_as(out), atol=0, rtol=0, equal_nan=True)


def random_fp8(*shape, scale_rows):
    *leading, outputs, inputs = shape
    scales = (0.5 + torch.rand(*leading, -(-outputs // scale_rows), -(-inputs // 128))) / inputs**0.5
    return Fp8Weight(torch.randn(shape).to(FP8), scales, scale_rows)


@pytest.mark.parametrize("inputs", [200, 201])
def test_an_fp8_weight_is_dequantised_exactly(build, inputs):
    kernels, dtype = build
    torch.manual_seed(0)
    weight = random_fp8(70, inputs, scale_rows=32)
    columns = kernels.linear(weight, None, dtype)(torch.eye(inputs, dtype=dtype))
    assert torch.equal(columns.T, weight.dequantise().to(dtype))


def random_routing(experts, hidden, choices, normalise=True):
    weight, bias = torch.randn(experts, hidden) / hidden**0.5, torch.randn(experts) / 4
    return Routing(weight, bias, choices, normalise, 1.5, torch.zeros(experts, dtype=torch.int64))


@pytest.mark.parametrize(("experts", "choices", "normalise"), [(3, 3, True), (37, 2, False), (256, 8, True)])
def test_routing_matches_the_reference_and_ignores_padding(build, experts, choices, normalise):
    kernels, dtype = build
    torch.manual_seed(0)
    routing = random_routing(experts, 50, choices, normalise)
    twin = replace(routing, tally=routing.tally.clone())
    route, reference = kernels.router(routing), Kernels().router(twin)
    for tokens in [0, 1, 7, 110]:
        x, some = torch.randn(tokens, 50).to(dtype), torch.rand(tokens) < 0.7
        for live, inputs in [(None, x), (some, x.masked_fill(~some[:, None], torch.nan))]:
            (chosen, shares), expected = route(inputs, live), reference(inputs, live)
            assert torch.equal(chosen, expected[0])
            assert_close(shares[some], expected[1][some])
    assert routing.tally.any() and torch.equal(routing.tally, twin.tally)


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_a_router_scores_biases_and_scales_as_the_reference_does(build, scoring):
    kernels, dtype = build
    torch.manual_seed(0)
    for experts, choices, normalise in [(3, 2, False), (37, 4, True), (128, 8, False)]:
        # Logits this low vanish, or lose to a panel's spare outputs, unless a softmax takes care.
        bias = torch.randn(experts) - (100 if scoring == "softmax" else 0)
        routing = random_routing(experts, 50, choices, normalise)
        routing = replace(routing, scoring=scoring, logit_bias=bias, expert_scales=0.5 + torch.rand(experts))
        x = torch.randn(40, 50).to(dtype)
        (chosen, shares), expected = (each.router(routing)(x, None) for each in (kernels, Kernels()))
        assert torch.equal(chosen, expected[0])
        assert_close(shares, expected[1])


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_a_live_token_of_nan_still_gets_distinct_experts(build, scoring):
    kernels, dtype = build
    route = kernels.router(replace(random_routing(5, 8, 5), scoring=scoring))
    chosen, _ = route(torch.full((1, 8), torch.nan, dtype=dtype), None)
    assert sorted(chosen[0].tolist()) == [0, 1, 2, 3, 4]


def random_experts(held, hidden, width, kind):
    shapes = (held, 2 * width, hidden), (held, hidden, width)
    if kind == FP8:
        return [random_fp8(*shape, scale_rows=16) for shape in shapes]
    return [(torch.randn(shape) / shape[-1] ** 0.5).to(kind) for shape in shapes]


def random_choices(tokens, experts, choices):
    return torch.rand(tokens, experts).topk(choices).indices.int(), torch.rand(tokens, choices) / choices


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, FP8])
def test_held_experts_match_the_reference_and_padding_adds_nothing(build, kind):
    kernels, dtype = build
    torch.manual_seed(0)
    for first, held, hidden, width in [(0, 6, 64, 32), (2, 3, 139, 21), (5, 1, 1, 1)]:
        weights = random_experts(held, hidden, width, kind)
        grouped, looped = (each.experts(*weights, first, dtype) for each in (kernels, Kernels()))
        for tokens in [0, 1, 9, 300]:
            x, residual = torch.randn(2, tokens, hidden).to(dtype)
            chosen, shares = random_choices(tokens, 6, 3)
            x[4::5], chosen[4::5], shares[4::5] = torch.nan, -1, torch.nan
            assert_close(grouped(x, chosen, shares), looped(x, chosen, shares))
            assert_close(grouped(x, chosen, shares, residual), looped(x, chosen, shares, residual))


@pytest.mark.parametrize("gate", ["silu", "gelu", "capped"])
def test_every_form_of_experts_matches_the_reference(build, gate):
    kernels, dtype = build
    torch.manual_seed(0)
    for hidden, width in [(64, 32), (39, 21)]:
        weights, biases = (
            random_experts(3, hidden, width, dtype),
            [torch.randn(3, 2 * width), torch.randn(3, hidden)],
        )
        for up_bias, down_bias in [biases, (biases[0], None), (None, biases[1])]:
            form = ExpertForm(gate, 0.9, 1.702, up_bias, down_bias)
            x, choices = torch.randn(50, hidden).to(dtype), random_choices(50, 6, 3)
            assert_close(
                *(each.experts(*weights, 2, dtype, form)(x, *choices) for each in (kernels, Kernels()))
            )


def test_a_mixture_does_not_depend_on_its_batch(build):
    kernels, dtype = build
    torch.manual_seed(0)
    route = kernels.router(random_routing(5, 70, 3))
    experts = kernels.experts(*random_experts(5, 70, 50, dtype), 0, dtype)
    x = torch.randn(200, 70).to(dtype)
    alone = [experts(row, *route(row, None)) for row in x.split(1)]
    assert torch.equal(experts(x, *route(x, None)), torch.cat(alone))
