"""Where a processor cannot multiply bfloat16, products in that dtype use 16-bit integers."""

import platform

import pytest
import torch

from tests.kernels.builds import cpu_kernels_built_with
from transom.kernels.check_products import Operands
from transom.kernels.cpu import panels

CPU, BFLOAT16 = torch.device("cpu"), torch.bfloat16
BUILDS = {"avx2": ["-mno-avx512f"]} if platform.machine() == "x86_64" else {}
if torch.backends.cpu.get_cpu_capability() == "AVX512":
    BUILDS |= {"avx512": ["-mno-avx512bf16"], "without vnni": ["-mno-avx512bf16", "-mno-avx512vnni"]}


@pytest.fixture(params=BUILDS)
def kernels(request, monkeypatch):
    kernels = cpu_kernels_built_with(BUILDS[request.param], monkeypatch)
    assert panels.token_library(BFLOAT16).multiplies_int16()
    return kernels


def error(actual, exact):
    return ((actual.double() - exact).norm(dim=1) / exact.norm(dim=1)).max()


def test_they_add_little_to_the_rounding_of_bfloat16(kernels):
    make = Operands(BFLOAT16, CPU)
    for outputs, inputs in [(330, 7), (400, 200), (500, 576)]:
        weight = make.weight(outputs, inputs).to(BFLOAT16)
        linear = kernels.linear(weight, None, BFLOAT16)
        for rows in [*range(1, 14), 97]:
            x = make.activations(rows, inputs)
            x[0, 3] *= 1000  # an outlier, as real models have
            x[-1] *= 10.0 ** (2 * (rows % 13) - 12)
            exact = x.double() @ weight.double().T
            assert error(linear(x), exact) < 1.1 * error(exact.to(BFLOAT16), exact)


def test_no_sum_overflows_and_only_a_bad_row_is_spoilt(kernels):
    x = torch.cat([torch.ones(1, 400), -torch.ones(1, 400), torch.eye(400)[:3], torch.zeros(1, 400)])
    linear = kernels.linear(x.to(BFLOAT16), None, BFLOAT16)
    bad = torch.tensor([[torch.nan], [torch.inf]]).expand(2, 400)
    actual = linear(torch.cat([x, bad]).to(BFLOAT16)).float()
    assert torch.equal(actual[:-2], x @ x.T) and actual[-2:].isnan().all()
