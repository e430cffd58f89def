import platform
import random
from dataclasses import replace

import pytest
import torch

from tests.kernels.builds import cpu_kernels_built_with
from transom.kernels.check_sampler import (
    assert_adjusts_alike,
    assert_samples_alike,
    check_sampler,
    make_draws,
)
from transom.kernels.cpu.backend import CpuKernels
from transom.kernels.operands import Draws
from transom.kernels.reference import Kernels
from transom.kernels.triton.backend import TritonKernels

CPU = torch.device("cpu")
BUILDS = {"cpu": []} | ({"sse": ["-mno-avx"]} if platform.machine() == "x86_64" else {})


@pytest.fixture(params=[*BUILDS, "triton"])
def back_end(request, device, monkeypatch):
    """The kernels, their device, and how many times more lines they can afford than the interpreter."""
    if request.param == "triton":
        return TritonKernels(), device, 10 if device.type == "cuda" else 1
    return cpu_kernels_built_with(BUILDS[request.param], monkeypatch), CPU, 6


def random_line(rng, size):
    line = rng.choice([0.1, 2, 8]) * torch.randn(
        size, generator=torch.Generator().manual_seed(rng.getrandbits(32))
    )
    line += rng.choice([0, 0, -300, 40])
    line = rng.choice([line, line.bfloat16().float(), line.round(), line.sort().values, line * 0])
    if rng.random() < 0.3:
        line[rng.sample(range(size), rng.choice([size // 2, size - 3, size - 1]))] = -torch.inf
    return line


def random_case(seed, lines, size, device):
    rng = random.Random(seed)
    options = [
        (
            rng.choice([0, 1e-5, 0.6, 1, 1, 2, 2]),
            rng.choice([0, 0, 0, 1, 2, 5, 64, size // 2, size - 1, size, 2**31 - 1]),
            rng.choice([1, 1, 0, 0.3, 0.71, 0.95]),
            rng.choice([0, 0, 0, 0.05, 1]),
        )
        for _ in range(lines)
    ]
    logits = torch.stack([random_line(rng, size) for _ in options])
    return logits.to(device), make_draws(options, device, seed)


def some_lines(draws, lines):
    return Draws(draws.temperatures[lines], draws.seeds[lines], draws.positions[lines], draws.filters[lines])


@pytest.mark.parametrize(("size", "lines"), [(23, 20), (1000, 10), (8193, 6), (49_152, 2), (262_144, 1)])
def test_random_lines_get_the_reference_s_tokens(back_end, size, lines):
    kernels, device, times = back_end
    assert_samples_alike(kernels, *random_case(size, lines * times, size, device))


def test_a_line_s_token_does_not_depend_on_its_batch(back_end):
    kernels, device, times = back_end
    logits, draws = random_case(1, 4 * times, 1001, device)
    tokens = kernels.sample(logits, draws)
    for lines in (slice(1, 2), slice(3, None)):  # these also start at odd addresses
        assert torch.equal(kernels.sample(logits[lines], some_lines(draws, lines)), tokens[lines])


def test_top_k_is_exact_when_the_best_tokens_share_a_lane(back_end):
    kernels, device, times = back_end
    logits = torch.full((2 * times, 8 * 8192), -1.0)
    logits[:, ::8192] = torch.arange(8) / 100
    assert_samples_alike(kernels, logits.to(device), make_draws([(1.0, 2, 1.0, 0.0)] * len(logits), device))


def test_top_p_is_a_share_of_what_top_k_keeps(back_end):
    kernels, device, times = back_end
    logits = torch.linspace(0, -0.1, 100, device=device).repeat(6 * times, 1)
    assert kernels.sample(logits, make_draws([(1.0, 10, 0.25, 0.0)] * len(logits), device)).max() <= 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy
def test_lines_that_are_not_finite_end_with_a_token(back_end):
    kernels, device, _ = back_end
    logits = torch.randn(5, 23, generator=torch.Generator().manual_seed(0))
    logits[0], logits[1, ::2], logits[2], logits[3, 7] = torch.nan, torch.nan, -torch.inf, torch.inf
    logits[4] = torch.tensor([-3e38, -1e-45, -0.0, 0.0, 1e-45] * 4 + [-torch.inf] * 3)
    options = [(1.0, 15, 0.1, 0.0)] * 5 + [(0.0, 0, 1.0, 0.0)] * 5
    assert_samples_alike(kernels, logits.repeat(2, 1).to(device), make_draws(options, device))


@pytest.mark.parametrize("size", [23, 9001])
def test_penalties_and_masks_match_the_reference(back_end, size):
    kernels, device, _ = back_end
    assert_adjusts_alike(kernels, random_case(2, 6, size, device)[0])


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_the_noise_is_fair_and_independent_over_a_long_line(varied):
    """A weak hash would show in how often each token wins, or in the distance between two winners."""
    size, count = 2048, 20_480
    draws = Draws(torch.ones(count, dtype=torch.float64), *torch.zeros(2, count, dtype=torch.int64))
    draws, kernels = replace(draws, filters=torch.tensor([[0.0, 1, 0]] * count).double()), CpuKernels(2)
    draws, logits = replace(draws, **{varied: torch.arange(count)}), torch.zeros(1024, size)
    tokens = torch.cat(
        [kernels.sample(logits, some_lines(draws, part)) for part in torch.arange(count).split(1024)]
    )
    for values in (tokens, tokens.diff() % size):
        chi_square = ((values.bincount(minlength=size) - count / size) ** 2).sum() / (count / size)
        assert abs(chi_square - size) < 4 * (2 * size) ** 0.5


def test_the_start_up_check_passes(back_end):
    check_sampler(*back_end[:2])


@pytest.mark.parametrize("fault", ["top-k", "top-p", "min-p", "position", "drafts", "masks"])
def test_the_start_up_check_catches(fault):
    class Broken(Kernels):
        def sample(self, logits, draws):
            if draws.filters is not None and fault in (ignored := ["top-k", "top-p", "min-p"]):
                draws = replace(draws, filters=draws.filters.clone())
                draws.filters[:, ignored.index(fault)] = float(fault == "top-p")
            return super().sample(logits, replace(draws, positions=draws.positions + (fault == "position")))

        def adjust(self, logits, adjustments):
            super().adjust(
                logits, replace(adjustments, **{fault: None} if fault in ("drafts", "masks") else {})
            )

    with pytest.raises(AssertionError, match=r"sample: |adjust: "):
        check_sampler(Broken(), CPU)
