"""Products, routing, experts, norms and gates: on a GPU if there is one, else in the interpreter."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.interpreting import faithful_narrow_floats, skip_discarded_overflow_checks  # noqa: F401
from tests.kernels.test_triton import WatchedKernels, needs_fp8, needs_gpu
from transom.errors import SetupError
from transom.kernels.check import TOLERANCES
from transom.kernels.check_products import Operands, assert_routes_alike, assert_rows_close, check_products
from transom.kernels.operands import FP8, FP8_MAX, SCALE_BLOCK, Fp8Weight, plain
from transom.kernels.reference import Kernels
from transom.kernels.triton import experts, tuning
from transom.kernels.triton.backend import TritonKernels
from transom.kernels.triton.fp8 import quantise
from transom.kernels.triton.router import bfloat16_terms
from transom.kernels.triton.sort import CHOICES_AT_ONCE, sort_choices

BF16, F32 = torch.bfloat16, torch.float32

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the NaNs planted here
both_dtypes = pytest.mark.parametrize("dtype", [BF16, F32], ids=["bfloat16", "float32"])


def fp8(*values):
    return pytest.param(*values, marks=needs_fp8)


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch):
    """All ones is NaN as a float. As an integer it would be -1, which has a meaning."""
    allocate = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        tensor = allocate(*arguments, **options)
        tensor.view(-1).view(torch.uint8).fill_(0xFF if tensor.is_floating_point() else 0x7F)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def early_tilings(monkeypatch):
    """The interpreter has no time for the thousands of tokens at which the tilings change."""
    monkeypatch.setattr(tuning, "EXPERTS_FEW", 30)
    monkeypatch.setattr(tuning, "EXPERTS_SOME", 80)
    monkeypatch.setattr(tuning, "LINEAR_SOME_AT_MOST", 128)


def as_multiplied(x, weight, dtype):
    """`x` after the published quantisation of activations, where that applies."""
    if not isinstance(weight, Fp8Weight) or dtype == F32:
        return x.to(dtype).float()
    blocks = F.pad(x.float(), (0, -x.shape[1] % SCALE_BLOCK)).unflatten(1, (-1, SCALE_BLOCK))
    peaks = blocks.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30)
    rounded = (blocks * (torch.full_like(peaks, FP8_MAX) / peaks)).to(FP8).float()
    return (rounded * peaks / FP8_MAX).flatten(1)[:, : x.shape[1]]


def product(x, weight, dtype):
    return as_multiplied(x, weight, dtype) @ plain(weight).float().T


def one_expert(weight, index):
    if isinstance(weight, Fp8Weight):
        return Fp8Weight(weight.values[index], weight.scales[index], weight.scale_rows)
    return weight[index]


def expert_sum(x, chosen, shares, ups, downs, first, held):
    out = torch.zeros_like(x, dtype=F32)
    for index in range(held):
        tokens, places = (chosen == first + index).nonzero(as_tuple=True)
        hidden = Kernels().silu_gate(product(x[tokens], one_expert(ups, index), x.dtype))
        outputs = product(hidden, one_expert(downs, index), x.dtype)
        out.index_add_(0, tokens, outputs * shares[tokens, places, None])
    return out


@needs_fp8
def test_quantising_rounds_to_the_nearest_value_at_every_tie(device):
    grid = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (grid[1:] + grid[:-1]) / 2
    x = F.pad(torch.stack([grid[1:], ties, -ties, ties * 1.001, ties * 0.999]), (0, 2), value=FP8_MAX)
    x = torch.cat([x, torch.zeros(1, SCALE_BLOCK)]).to(device)
    values, scales = quantise(TritonKernels(), x)
    assert torch.equal(values.float(), x.to(FP8).float())
    torch.testing.assert_close(scales[:, 0].cpu(), torch.tensor([1.0] * 5 + [0.0]))


@needs_fp8
@both_dtypes
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "scale_rows"),
    [(1, 256, 256, 128), (16, 200, 130, 64), (17, 70, 300, 32), (70, 136, 144, 1), (130, 320, 200, 64)],
)
def test_an_fp8_product_matches_in_every_tiling(
    device, early_tilings, dtype, tokens, outputs, inputs, scale_rows
):
    make = Operands(dtype, device)
    weight, bias = make.weight(outputs, inputs, scale_rows=scale_rows), make.activations(outputs)
    x, residual = make.activations(tokens, inputs), make.activations(tokens, outputs)
    actual = TritonKernels().linear(weight, bias, dtype)(x, residual)
    expected = product(x, weight, dtype) + bias + residual
    assert_rows_close(actual, expected.to(dtype), TOLERANCES[dtype] / 2, "linear")


@needs_fp8
@both_dtypes
@pytest.mark.parametrize("extras", [False, True])
def test_split_inputs_get_their_bias_and_residual_once(device, dtype, extras):
    make, kernels = Operands(dtype, device), WatchedKernels(multiprocessors=5)
    weight, x = make.weight(100, 1700, scale_rows=128), make.activations(3, 1700)
    bias, residual = (make.activations(100), make.activations(3, 100)) if extras else (None, None)
    actual = kernels.linear(weight, bias, dtype)(x, residual)
    assert [name for name, _ in kernels.launches] == ["linear_kernel", "sum_splits_kernel"]
    expected = product(x, weight, dtype) + (bias.float() + residual if extras else 0)
    assert_rows_close(actual, expected.to(dtype), TOLERANCES[dtype] / 2, "linear")


@needs_fp8
def test_tiles_cover_more_tokens_than_one_band(device):
    make = Operands(F32, device)
    weight, x = make.weight(130, 16, scale_rows=16), make.activations(32 * 17 + 1, 32)[:, ::2]
    actual = TritonKernels().linear(weight, None, F32)(x)
    assert_rows_close(actual, Kernels().linear(weight, None, F32)(x), TOLERANCES[F32], "linear")


@both_dtypes
@pytest.mark.parametrize(
    ("tokens", "count", "choices", "hidden", "scoring"),
    [
        (3, 390, 8, 72, "sigmoid"),
        (18, 5, 5, 600, "sigmoid"),
        (3, 32, 4, 72, "softmax"),
        (4, 11, 8, 40, "softmax"),
    ],
)
def test_routing_matches_and_ignores_padding(device, dtype, tokens, count, choices, hidden, scoring):
    make = Operands(dtype, device)
    routing, x = make.routing(count, hidden, choices, scoring), make.activations(tokens, hidden)
    assert_routes_alike(TritonKernels(), replace(routing, normalise=False), x[:2], None)
    live = torch.arange(tokens, device=device) % 3 != 1
    assert_routes_alike(TritonKernels(), routing, x.where(live[:, None], torch.nan), live)


@pytest.mark.parametrize("offset", [-300, 300])
def test_a_softmax_router_takes_logits_far_from_zero(device, offset):
    make = Operands(F32, device)
    routing = make.routing(5, 16, 2, "softmax")
    routing.logit_bias.add_(offset)
    assert_routes_alike(TritonKernels(), routing, make.activations(2, 16), None)


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_a_live_token_of_nans_chooses_experts_that_exist(device, scoring):
    routing = Operands(F32, device).routing(5, 16, 3, scoring)
    chosen, _ = TritonKernels().router(routing)(torch.full((1, 16), torch.nan, device=device), None)
    assert len(set(chosen[0].tolist()) & set(range(5))) == 3


def test_a_router_s_terms_add_up_exactly_and_are_no_more_than_needed(device):
    weight = Operands(F32, device).normal(4, 256)
    assert torch.equal(bfloat16_terms(weight).double().view(3, 4, 256).sum(0), weight.double())
    assert len(bfloat16_terms(weight.bfloat16().float())) == 4


def test_sorting_lists_each_held_choice_once_under_its_expert(device):
    count = 2 * CHOICES_AT_ONCE.value + 5
    chosen = torch.randint(-1, 7, (count,), generator=torch.Generator().manual_seed(0)).int().to(device)
    chosen[chosen == 3] = 0
    blocks = sort_choices(TritonKernels(), chosen, first=2, held=3, size=64)
    owners, listed = blocks.experts[: blocks.used], blocks.choices[: blocks.used]
    for expert in range(3):
        wanted = (chosen == 2 + expert).nonzero()[:, 0].tolist()
        assert listed[owners == expert].flatten().tolist() == wanted + [-1] * (-len(wanted) % 64)


@pytest.mark.parametrize(
    ("dtype", "tokens", "hidden", "width", "scale_rows"),
    [
        *(fp8(BF16, tokens, 144, 256, 128) for tokens in (25, 75)),
        fp8(BF16, 140, 136, 192, 64),
        fp8(BF16, 3, 40, 24, 128),
        fp8(BF16, 40, 40, 136, 8),
        fp8(F32, 40, 136, 72, 64),
        *((BF16, tokens, 72, 136, None) for tokens in (25, 75, 140)),
        (F32, 40, 24, 10, None),
    ],
)
def test_experts_match_in_every_tiling(device, early_tilings, dtype, tokens, hidden, width, scale_rows):
    make = Operands(dtype, device)
    ups = make.weight(3, 2 * width, hidden, scale_rows=scale_rows)
    downs = make.weight(3, hidden, width, scale_rows=scale_rows)
    x, residual = make.activations(tokens, hidden), make.activations(tokens, hidden) / 16
    chosen, shares = make.choices(tokens, 7, 3)
    chosen[chosen == 3] = 6  # a held expert that no one chooses,
    chosen[:, 0] = 4  # and one with more than a block
    x[0], shares[0], chosen[0] = torch.nan, torch.nan, -1
    actual = TritonKernels().experts(ups, downs, 2, dtype)(x, chosen, shares, residual)
    expected = (expert_sum(x, chosen, shares, ups, downs, 2, 3) + residual).to(dtype)
    # Hidden values that round the other way in FP8 leave more error than bfloat16 does.
    tolerance = 0.04 if scale_rows and dtype == BF16 else TOLERANCES[dtype]
    assert_rows_close(actual, expected, tolerance, "experts")
    assert torch.equal(actual[0], residual[0])


def test_a_long_step_passes_through_the_experts_in_pieces(device, monkeypatch):
    monkeypatch.setattr(experts, "MAX_EXPERT_TOKENS", 4)
    make = Operands(F32, device)
    weights = make.weight(2, 32, 16), make.weight(2, 16, 16), 0, F32
    arguments = make.activations(9, 16), *make.choices(9, 4, 1), make.activations(9, 16)
    actual, expected = (kernels.experts(*weights)(*arguments) for kernels in (TritonKernels(), Kernels()))
    assert_rows_close(actual, expected, TOLERANCES[F32], "experts")


def test_choices_of_experts_held_elsewhere_give_zeros(device):
    make = Operands(BF16, device)
    apply = TritonKernels().experts(make.weight(2, 32, 16), make.weight(2, 16, 16), 6, BF16)
    assert not apply(make.activations(5, 16), *make.choices(5, 6, 2)).any()


@both_dtypes
@pytest.mark.parametrize(("tokens", "width"), [(2, 6144), (9, 256), (70, 10)])
def test_norms_and_gates_match(device, dtype, tokens, width):
    make = Operands(dtype, device)
    x, gains = 3 * make.activations(tokens, width), make.normal(width)
    x[0] *= 1e-3  # small enough for epsilon to count
    actual, expected = (
        [k.rms_norm(x, gains, 1e-5), k.rms_norm(x, gains, 1e-5, x.flip(0)), k.silu_gate(x), k.gelu_gate(x)]
        for k in (TritonKernels(), Kernels())
    )
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def moe_layer(kernels, make, hidden, width, count, held):
    """Every operation of this file in one function."""
    ups = make.weight(held, 2 * width, hidden, scale_rows=128)
    apply = kernels.experts(ups, make.weight(held, hidden, width, scale_rows=128), 0, BF16)
    route, gains = kernels.router(make.routing(count, hidden, 8)), make.normal(hidden)
    linear = kernels.linear(make.weight(2 * hidden, hidden, scale_rows=64), None, BF16)

    def run(x, live):
        normed = kernels.rms_norm(kernels.silu_gate(linear(x)), gains, 1e-5)
        return apply(normed, *route(normed, live), x)

    return run


@needs_fp8
def test_no_tokens_launch_nothing(device):
    kernels, make = WatchedKernels(), Operands(BF16, device)
    assert moe_layer(kernels, make, 32, 16, 8, 2)(make.activations(0, 32), None).shape == (0, 32)
    assert not kernels.launches


@needs_gpu
@needs_fp8
@pytest.mark.parametrize("tokens", [4, 300, 2100])
def test_a_captured_layer_replays_bit_for_bit_with_other_tokens(device, tokens):
    make, graph = Operands(BF16, device), torch.cuda.CUDAGraph()
    run, x = moe_layer(TritonKernels(), make, 4096, 256, 256, 32), make.activations(tokens, 4096)
    live = torch.ones(tokens, dtype=torch.bool, device=device)
    run(x, live)  # compiles, which cannot happen during capture
    with torch.cuda.graph(graph):
        out = run(x, live)
    x.copy_(make.activations(tokens, 4096))
    x[-1], live[-1] = torch.nan, False
    graph.replay()
    assert torch.equal(out[:-1], run(x, live)[:-1])


@needs_gpu
@needs_fp8
@pytest.mark.parametrize("tokens", [1, 16, 100, 300, 2100, 9000])
def test_pro_at_full_size(device, tokens):
    make, kernels = Operands(BF16, device), TritonKernels()
    x, qkv = make.activations(tokens, 6144), make.weight(3392, 6144, scale_rows=64)
    assert_rows_close(kernels.linear(qkv, None, BF16)(x), product(x, qkv, BF16).to(BF16), 0.01, "linear")
    assert_routes_alike(kernels, make.routing(384, 6144, 8), x, None)
    ups, downs = make.weight(12, 4096, 6144, scale_rows=128), make.weight(12, 6144, 2048, scale_rows=128)
    routed = make.choices(tokens, 96, 8)
    expected = expert_sum(x, *routed, ups, downs, 24, 12).to(BF16)
    assert_rows_close(kernels.experts(ups, downs, 24, BF16)(x, *routed), expected, 0.04, "experts")


@pytest.mark.parametrize(
    ("dtype", "codings"),
    [fp8(BF16, ["fp8"]), (torch.float16, []), pytest.param(BF16, ["fp4", "int4"], marks=needs_gpu)],
)
def test_the_self_check_passes(device, dtype, codings, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr("transom.kernels.check_products._HIDDEN", 128)  # the interpreter is slow
    check_products(TritonKernels(), dtype, device, codings=codings)


@pytest.mark.parametrize("method", ["linear", "experts", "router", "rms_norm", "silu_gate", "gelu_gate"])
def test_the_self_check_catches_each_wrong_operation(device, method):
    def spoil(result):
        if callable(result):
            return lambda *arguments: spoil(result(*arguments))
        return (result[0], result[1] * 1.01) if isinstance(result, tuple) else result * 1.2

    broken, right = Kernels(), getattr(Kernels(), method)
    setattr(broken, method, lambda *arguments: spoil(right(*arguments)))
    with pytest.raises(AssertionError, match="shares" if method == "router" else method):
        check_products(broken, BF16, device, codings=["fp8"])


@pytest.mark.parametrize("capability", [80, 89])
def test_an_older_card_refuses_fp8_weights(device, capability):
    kernels, make = TritonKernels(tuning.Card(capability, 4)), Operands(BF16, device)
    with pytest.raises(SetupError, match=rf"sm_{capability}.*FP8 weights.*sm_90"):
        kernels.linear(make.weight(16, 16, scale_rows=128), None, BF16)
    with pytest.raises(SetupError, match="FP8 weights"):
        kernels.experts(make.weight(1, 32, 16, scale_rows=16), make.weight(1, 16, 16, scale_rows=16), 0, BF16)
