"""4-bit weights, and every form of expert: on a GPU if there is one, else in the interpreter."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.interpreting import faithful_narrow_floats, skip_discarded_overflow_checks  # noqa: F401
from tests.kernels.test_triton import WatchedKernels, needs_gpu
from tests.kernels.test_triton_products import early_tilings, fp8, poisoned_scratch  # noqa: F401
from transom.kernels.check import TOLERANCES
from transom.kernels.check_products import (
    QUANTISED_EXPERT_TOLERANCE,
    Operands,
    assert_routes_alike,
    assert_rows_close,
)
from transom.kernels.operands import NIBBLE_GROUP, ExpertForm, NibbleWeight
from transom.kernels.reference import Kernels
from transom.kernels.triton.backend import TritonKernels
from transom.kernels.triton.product import Matrix
from transom.kernels.triton.shapes import LINEARS, MIXTURES
from transom.kernels.triton.tuning import Card

BF16, F32 = torch.bfloat16, torch.float32

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the NaNs planted here
both_codings = pytest.mark.parametrize("coding", ["fp4", "int4"])


def assert_experts_match(make, coding, form, count, hidden, width, x, chosen, shares):
    weights = make.coded(coding, count, 2 * width, hidden), make.coded(coding, count, hidden, width)
    actual, expected = (
        kernels.experts(*weights, 2, make.dtype, form)(x, chosen, shares)
        for kernels in (TritonKernels(), Kernels())
    )
    tolerance = QUANTISED_EXPERT_TOLERANCE if coding == "fp8" else TOLERANCES[make.dtype]
    assert_rows_close(actual, expected, tolerance, "experts")


@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize("scale_dtype", [torch.uint8, BF16, torch.float16, F32], ids=str)
def test_every_byte_unpacks_exactly(device, dtype, scale_dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(8, NIBBLE_GROUP)
    if scale_dtype == torch.uint8:
        weight = NibbleWeight(codes, torch.arange(7, 240, 15, device=device).byte().view(8, 2), "fp4")
    else:
        weight = NibbleWeight(codes, Operands(scale_dtype, device).activations(8, 2), "int4")
    identity = torch.eye(2 * NIBBLE_GROUP, dtype=dtype, device=device)
    assert torch.equal(TritonKernels().linear(weight, None, dtype)(identity).T, weight.dequantise().to(dtype))


@both_codings
@pytest.mark.parametrize(
    ("dtype", "tokens", "outputs", "inputs"),
    [(BF16, 1, 128, 256), (BF16, 16, 131, 160), (BF16, 17, 70, 96), (BF16, 130, 264, 96), (F32, 5, 130, 96)],
)
@pytest.mark.usefixtures("early_tilings")
def test_a_packed_product_matches_in_every_tiling(device, coding, dtype, tokens, outputs, inputs):
    make = Operands(dtype, device)
    prepared = make.nibbles(outputs, inputs, coding=coding), make.activations(outputs), dtype
    x, residual = make.activations(tokens, inputs), make.activations(tokens, outputs)
    actual, expected = (kernels.linear(*prepared)(x, residual) for kernels in (TritonKernels(), Kernels()))
    assert_rows_close(actual, expected, TOLERANCES[dtype] / 2, "linear")


@both_codings
def test_a_card_without_fp8_splits_a_packed_product(device, coding):
    make, kernels = Operands(BF16, device), WatchedKernels()
    kernels.card = Card(86, 4)
    weight, x = make.nibbles(40, 1056, coding=coding), make.activations(3, 1056)
    actual, expected = (each.linear(weight, None, BF16)(x) for each in (kernels, Kernels()))
    assert [name for name, _ in kernels.launches] == ["linear_kernel", "sum_splits_kernel"]
    assert_rows_close(actual, expected, TOLERANCES[BF16] / 2, "linear")


@both_codings
def test_a_prepared_weight_keeps_its_packed_size(device, coding):
    weight = Operands(BF16, device).nibbles(3, 40, 256, coding=coding)
    matrix = Matrix.prepare(weight, BF16)
    assert matrix.elements is weight.codes
    assert matrix.scales.untyped_storage().nbytes() == weight.scales.nbytes


@pytest.mark.parametrize(
    ("coding", "gate", "dtype", "tokens", "width"),
    [
        *(("fp4", "capped", BF16, tokens, 160) for tokens in (5, 40, 90)),
        ("fp4", "capped", F32, 5, 96),
        ("int4", "gelu", BF16, 5, 32),
        ("plain", "gelu", F32, 5, 40),
        ("plain", "silu", F32, 5, 40),
        fp8("fp8", "capped", BF16, 40, 136),
    ],
)
@pytest.mark.usefixtures("early_tilings")
def test_experts_of_each_form_match(device, coding, gate, dtype, tokens, width):
    make = Operands(dtype, device)
    x, (chosen, shares) = make.activations(tokens, 160), make.choices(tokens, 5, 3)
    x[0], shares[0], chosen[0] = torch.nan, torch.nan, -1
    assert_experts_match(make, coding, make.form(gate, 2, 160, width), 2, 160, width, x, chosen, shares)


@pytest.mark.parametrize("absent", ["gate_and_up_bias", "down_bias"])
def test_either_bias_may_come_alone(device, absent):
    make = Operands(F32, device)
    form = replace(make.form("capped", 2, 32, 32), **{absent: None})
    assert_experts_match(make, "fp4", form, 2, 32, 32, make.activations(3, 32), *make.choices(3, 4, 3))


@needs_gpu
@pytest.mark.parametrize(
    ("name", "coding"),
    [
        ("gpt-oss-20b", "fp4"),
        ("mimo-v2.6", "fp4"),
        ("gemma4-26b", "plain"),
        ("qwen3-30b", "plain"),
        fp8("qwen3-30b", "fp8"),
    ],
)
def test_each_family_s_experts_at_full_size(device, name, coding):
    (hidden, width, count, choices, gate, scoring), make = MIXTURES[name], Operands(BF16, device)
    form = make.form(gate, 8, hidden, width) if gate == "capped" else ExpertForm(gate)
    for tokens in (1, 300, 2100):
        x = make.activations(tokens, hidden)
        assert_routes_alike(TritonKernels(), make.routing(count, hidden, choices, scoring), x, None)
        assert_experts_match(make, coding, form, 8, hidden, width, x, *make.choices(tokens, 12, choices))


@needs_gpu
@pytest.mark.parametrize(("outputs", "inputs"), LINEARS["gemma4-31b"][-3:] + LINEARS["gemma4-12b"][:2])
def test_gemma_s_int4_products_at_full_size(device, outputs, inputs):
    make = Operands(BF16, device)
    weight = make.nibbles(outputs, inputs, coding="int4")
    actual, expected = (kernels.linear(weight, None, BF16) for kernels in (TritonKernels(), Kernels()))
    for tokens in (1, 100, 2100):
        x = make.activations(tokens, inputs)
        assert_rows_close(actual(x), expected(x), TOLERANCES[BF16] / 2, f"linear, {tokens} tokens")


@needs_gpu
@pytest.mark.parametrize("tokens", [4, 300])
def test_captured_packed_experts_replay_bit_for_bit_with_other_tokens(device, tokens):
    make, kernels, graph = Operands(BF16, device), TritonKernels(), torch.cuda.CUDAGraph()
    weights = (make.nibbles(8, rows, 2880, coding="fp4") for rows in (5760, 2880))
    experts = kernels.experts(*weights, 0, BF16, make.form("capped", 8, 2880, 2880))
    route, x = kernels.router(make.routing(32, 2880, 4, "softmax")), make.activations(tokens, 2880)
    experts(x, *route(x, None))  # compiles, which cannot happen during capture
    with torch.cuda.graph(graph):
        out = experts(x, *route(x, None))
    x.copy_(make.activations(tokens, 2880))
    graph.replay()
    assert torch.equal(out, experts(x, *route(x, None)))
