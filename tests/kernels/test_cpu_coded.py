"""FP8 and 4-bit weights in the C back end."""

import gc
import platform
import re
from pathlib import Path

import pytest
import torch

from tests.kernels.builds import cpu_kernels_built_with
from tests.kernels.test_cpu import BUILDS, assert_close, random_choices, random_fp8, random_routing
from transom.kernels.cpu.backend import CpuKernels
from transom.kernels.cpu.panels import Matrix
from transom.kernels.cpu.tape import Tape
from transom.kernels.operands import FP8, ExpertForm, Fp8Weight, NibbleWeight
from transom.kernels.reference import Kernels

CODED_BUILDS = dict(BUILDS)
if platform.machine() == "x86_64":
    CODED_BUILDS["no look-ups"] = (["-mno-ssse3"], torch.float32)
# A kind is named by its scales. Each case is a compilation, so the rarer scales get one build.
KINDS = {"fp8": FP8, "fp4": torch.uint8, "int4": torch.bfloat16}
RARE_KINDS = {"int4 with float16": torch.float16, "int4 with float32": torch.float32}
CASES = [(name, kind) for name in BUILDS for kind in KINDS] + [("native", kind) for kind in RARE_KINDS]
CASES += [(name, "fp4") for name in CODED_BUILDS if name not in BUILDS]


@pytest.fixture(params=CASES, ids="-".join)
def case(request, monkeypatch):
    name, kind = request.param
    flags, dtype = CODED_BUILDS[name]
    torch.manual_seed(0)
    return cpu_kernels_built_with(flags, monkeypatch), dtype, (KINDS | RARE_KINDS)[kind]


def random_weight(kind, *shape):
    if kind == FP8:
        return random_fp8(*shape, scale_rows=4)
    *leading, inputs = shape
    codes = torch.randint(256, (*leading, inputs // 2), dtype=torch.uint8)
    scales = (0.2 + torch.rand(*leading, inputs // 32)) / 4 / inputs**0.5
    if kind == torch.uint8:
        return NibbleWeight(codes, (scales.log2() + 127.5).to(kind), "fp4")
    return NibbleWeight(codes, scales.to(kind), "int4")


def columns_of(kernels, weight, inputs, dtype, rows_at_once):
    product = kernels.linear(weight, None, dtype)
    return torch.cat([product(rows) for rows in torch.eye(inputs, dtype=dtype).split(rows_at_once)]).T


@pytest.mark.parametrize("rows_at_once", [1, 320])
def test_every_code_is_read_exactly_from_its_own_place(case, rows_at_once):
    kernels, dtype, kind = case
    weight = random_weight(kind, 70, 320)
    if kind == FP8:
        codes = torch.randint(256, (70, 320), dtype=torch.uint8)
        weight = Fp8Weight(codes.where(codes & 127 != 127, 0).view(FP8), weight.scales, weight.scale_rows)
    assert torch.equal(columns_of(kernels, weight, 320, dtype, rows_at_once), weight.dequantise().to(dtype))


@pytest.mark.parametrize("kind", [torch.uint8, torch.bfloat16, torch.float16])
def test_every_scale_is_read_exactly(kind):
    is_fp4 = kind == torch.uint8
    scales = torch.arange(256).to(kind) if is_fp4 else torch.arange(2**16).to(torch.int16).view(kind)
    ones = torch.full((len(scales), 16), 0x22 if is_fp4 else 0x99, dtype=torch.uint8)
    weight = NibbleWeight(ones, scales[:, None], "fp4" if is_fp4 else "int4")
    actual = CpuKernels(2).linear(weight, None, torch.float32)(torch.eye(32)[:1])[0]
    torch.testing.assert_close(actual, weight.dequantise()[:, 0], atol=0, rtol=0, equal_nan=True)


def test_an_fp8_nan_spoils_its_own_output_only():
    weight = random_fp8(40, 256, scale_rows=128)
    weight.values.view(torch.uint8)[[3, 37], [200, 5]] = torch.tensor([0x7F, 0xFF], dtype=torch.uint8)
    out = CpuKernels(2).linear(weight, None, torch.float32)(torch.ones(1, 256))
    assert out[0].isnan().nonzero().flatten().tolist() == [3, 37]


def test_products_match_the_reference_and_do_not_depend_on_the_batch(case):
    kernels, dtype, kind = case
    for outputs, inputs in [(1, 32), (33, 96), (70, 556 if kind == FP8 else 544)]:
        weight, bias = random_weight(kind, outputs, inputs), torch.randn(outputs)
        coded, reference = (each.linear(weight, bias, dtype) for each in (kernels, Kernels()))
        x, residual = torch.randn(200, inputs).to(dtype), torch.randn(200, outputs).to(dtype)
        whole = coded(x, residual)
        assert_close(whole, reference(x, residual))
        for rows in [*range(18), 97]:
            assert torch.equal(coded(x[:rows], residual[:rows]), whole[:rows])


def test_experts_match_the_reference(case):
    kernels, dtype, kind = case
    for hidden, width in [(64, 32), (140, 20) if kind == FP8 else (288, 96)]:
        weights = random_weight(kind, 3, 2 * width, hidden), random_weight(kind, 3, hidden, width)
        form = ExpertForm("capped", 2.0, 1.702, torch.randn(3, 2 * width), torch.randn(3, hidden))
        coded, reference = (each.experts(*weights, 2, dtype, form) for each in (kernels, Kernels()))
        for tokens in [0, 1, 9, 300]:
            x, residual = torch.randn(2, tokens, hidden).to(dtype)
            arguments = x, *random_choices(tokens, 6, 3), residual
            assert_close(coded(*arguments), reference(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tape_repeats_coded_products(dtype):
    torch.manual_seed(0)
    kernels = CpuKernels(2)
    linear = kernels.linear(random_weight(torch.bfloat16, 64, 64), torch.randn(64), dtype)
    route = kernels.router(random_routing(4, 64, 2))
    weights = random_weight(torch.uint8, 4, 64, 64), random_weight(FP8, 4, 64, 32)
    experts = kernels.experts(*weights, 0, dtype, ExpertForm("gelu", down_bias=torch.randn(4, 64)))
    x, out = torch.zeros(2, 3, 64, dtype=dtype)

    def layer():
        hidden = linear(x)
        return experts(hidden, *route(hidden, None), x)

    tape = Tape(lambda: out.copy_(layer()))
    x.normal_()
    tape()
    assert torch.equal(out, layer())


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        (torch.uint8, [(8, 5760, 2880), (8, 2880, 2880)]),  # gpt-oss's experts
        (torch.bfloat16, [(5376, 21504)]),  # Gemma 4 31B
        (FP8, [(4096, 16384)]),
    ],
)
def test_a_prepared_weight_takes_its_stored_size_even_at_the_peak(kind, shapes):
    kernels = CpuKernels(2)

    def stored(*shape):
        *leading, outputs, inputs = shape
        if kind == FP8:
            codes = torch.ones(shape, dtype=torch.uint8).view(FP8)
            return Fp8Weight(codes, torch.ones(-(-outputs // 128), inputs // 128), 128)
        codes = torch.ones(*leading, outputs, inputs // 2, dtype=torch.uint8)
        scales = torch.ones(*leading, outputs, inputs // 32, dtype=kind)
        return NibbleWeight(codes, scales, "fp4" if kind == torch.uint8 else "int4")

    def prepare(weights):
        if len(weights) == 1:
            return kernels.linear(*weights, None, torch.float32)
        return kernels.experts(*weights, 0, torch.float32)

    prepare(
        [stored(1, 256, 128), stored(1, 128, 128)] if len(shapes) == 2 else [stored(128, 128)]
    )  # compiles
    weights = [stored(*shape) for shape in shapes]
    size = sum(each.scales.nbytes + (each.values if kind == FP8 else each.codes).nbytes for each in weights)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    prepared = prepare(weights)
    assert resident_bytes("VmHWM") - before < 1.2 * size
    held = [each.storage.nbytes for each in vars(prepared).values() if isinstance(each, Matrix)]
    assert size <= sum(held) <= (1.035 if kind == FP8 else 1) * size
