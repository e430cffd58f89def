import platform

import pytest
import torch

from tests.kernels.builds import cpu_kernels_built_with
from transom.errors import SetupError
from transom.kernels import select
from transom.kernels.check_products import Operands, assert_rows_close
from transom.kernels.cpu.backend import CpuKernels
from transom.kernels.cpu.check import INT8_EXPERT_TOLERANCE, INT8_TOLERANCE, check_int8
from transom.kernels.reference import Kernels

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16]
OTHER_BUILDS = {"portable": ["-DPORTABLE_INT8"]}
if platform.machine() == "x86_64":
    OTHER_BUILDS = {"portable": ["-mno-avx"], "avx2": ["-mno-avx512f"]}
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        OTHER_BUILDS |= {"avx512 without vnni": ["-mno-avx512vnni"], "vnni in 256 bits": ["-DLANES=8"]}


def products(kernels, dtype):
    """Every size of tile, and inputs that end within a vector, a span and a group."""
    make = Operands(dtype, CPU)
    for outputs, inputs in [(33, 7), (70, 64), (40, 200), (500, 576)]:
        linear = kernels.linear(make.weight(outputs, inputs), make.activations(outputs) / 4, dtype)
        for rows in [*range(14), 17, 97, 200]:
            yield linear(make.activations(rows, inputs), make.activations(rows, outputs) / 4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_are_close_to_exact_ones(dtype):
    kernels = CpuKernels(2, int8=True)
    for actual, expected in zip(products(kernels, dtype), products(Kernels(), dtype), strict=True):
        assert_rows_close(actual, expected, INT8_TOLERANCE, "linear")
    check_int8(kernels, dtype)


def extremes(kernels):
    """One value in a span rotates to codes that are all 127 or -127, the worst case for narrow sums."""
    spikes = 127 * torch.eye(64).repeat(1, 6)
    return kernels.linear(torch.cat([spikes, -spikes]), None, torch.float32)(spikes)


def test_the_largest_codes_are_summed_exactly():
    expected = 6 * 127**2 * torch.eye(64)
    assert torch.equal(extremes(CpuKernels(2, int8=True)), torch.cat([expected, -expected], dim=1))


@pytest.mark.parametrize("name", OTHER_BUILDS)
def test_every_instruction_set_gives_the_same_bits(name, monkeypatch):
    native = CpuKernels(2, int8=True)
    expected = [*products(native, torch.float32), extremes(native)]
    other = cpu_kernels_built_with(OTHER_BUILDS[name], monkeypatch, int8=True)
    for actual, wanted in zip([*products(other, torch.float32), extremes(other)], expected, strict=True):
        assert torch.equal(actual, wanted)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_token_does_not_depend_on_its_batch(dtype):
    make, kernels = Operands(dtype, CPU), CpuKernels(2, int8=True)
    x, (chosen, shares) = make.activations(205, 300), make.choices(205, 3, 2)
    x[1], x[2, 7] = 1e6 * x[1], torch.nan
    linear = kernels.gated_linear(make.weight(140, 300), None, dtype, gelu=False)
    experts = kernels.experts(make.weight(3, 100, 300), make.weight(3, 300, 50), 0, dtype)
    for layer, arguments in [(linear, [x]), (experts, [x, chosen, shares])]:
        alone = torch.cat([layer(*row) for row in zip(*(each.split(1) for each in arguments), strict=True)])
        torch.testing.assert_close(layer(*arguments), alone, atol=0, rtol=0, equal_nan=True)
        assert alone.isnan().any(dim=1).nonzero().tolist() == [[2]]


def test_inputs_of_any_size_and_shape_keep_their_precision():
    make = Operands(torch.float32, CPU)
    weight, x = make.weight(200, 576), make.activations(5, 576)
    linear = CpuKernels(2, int8=True).linear(weight, None, torch.float32)
    x[0], x[1], x[2, 100] = 1, x[1].abs() + 5, 3000
    for size in (1e-25, 1.0, 1e30):
        assert_rows_close(linear(size * x) / size, x @ weight.T, INT8_TOLERANCE, f"inputs of {size}")
    assert not linear(torch.zeros(1, 576)).any() and not linear(torch.full((1, 576), 1e-42)).any()
    assert linear(x.index_fill(1, torch.tensor(400), torch.inf)).isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_experts_with_biases_and_odd_sizes_are_close_to_exact_ones(dtype):
    make = Operands(dtype, CPU)
    weights, form = (make.weight(3, 2 * 61, 139), make.weight(3, 139, 61)), make.form("capped", 3, 139, 61)
    arguments = make.activations(300, 139), *make.choices(300, 6, 3), make.activations(300, 139) / 16
    both = CpuKernels(2, int8=True), Kernels()
    actual, expected = (each.experts(*weights, 2, dtype, form)(*arguments) for each in both)
    assert_rows_close(actual, expected, INT8_EXPERT_TOLERANCE, "experts")


def test_routers_and_weights_that_are_already_quantised_stay_exact():
    make, both = Operands(torch.float32, CPU), (CpuKernels(2, int8=True), CpuKernels(2))
    x, routing = make.activations(9, 256), make.routing(12, 256, 3, "sigmoid")
    assert torch.equal(*(each.router(routing)(x, None)[1] for each in both))
    for weight in (make.weight(40, 256, scale_rows=32), make.nibbles(40, 256, coding="fp4")):
        assert torch.equal(*(each.linear(weight, None, torch.float32)(x) for each in both))


@pytest.mark.parametrize(
    ("name", "device", "message"),
    [
        ("auto", "cuda:0", "not for a GPU"),
        ("triton", "cpu", "not for --kernels triton"),
        ("auto", "cpu", "gcc"),
    ],
)
def test_other_kernels_refuse_int8_by_name(name, device, message, monkeypatch):
    monkeypatch.setattr(select, "find_compiler", lambda: None)
    with pytest.raises(SetupError, match=f"--weight-dtype int8 .*{message}"):
        select.select_kernels(name, torch.device(device), torch.float32, 1, "int8")
