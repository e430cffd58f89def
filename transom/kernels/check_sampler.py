"""Judges a back end's sampler, penalties and masks against the reference."""

import random
from dataclasses import replace

import torch
from torch import Tensor

from transom.kernels.operands import Adjustments, Draws
from transom.kernels.reference import Kernels

# Temperature, top-k, top-p and min-p. Each takes another way through a kernel.
OPTIONS = (
    (0.0, 5, 0.5, 0.0),
    (1.0, 0, 1.0, 0.0),
    (1.0, 0, 0.95, 0.0),
    (2.0, 0, 0.2, 0.0),
    (1.5, 7, 1.0, 0.0),
    (2.0, 50, 0.15, 0.0),
    (2.0, 0, 1.0, 0.3),
    (0.7, 2**31 - 1, 0.0, 0.0),
    (2.0, 9000, 0.8, 0.01),
)


def make_draws(options: list[tuple[float, int, float, float]], device: torch.device, seed: int = 0) -> Draws:
    rng = random.Random(seed)
    table = torch.tensor(options, dtype=torch.float64, device=device)
    seeds = torch.tensor([rng.randrange(-(2**63), 2**63) for _ in options], device=device)
    positions = torch.tensor([rng.randrange(2**20) for _ in options], device=device)
    return Draws(table[:, 0].contiguous(), seeds, positions, table[:, 1:].contiguous())


def assert_samples_alike(kernels: Kernels, logits: Tensor, draws: Draws) -> None:
    """Rounding may decide a near tie, so a token may also be that of slightly different options."""
    given = logits.clone()
    tokens = kernels.sample(given, draws)
    assert (tokens.shape, tokens.dtype) == (logits.shape[:1], torch.int64), "sample: wrong shape or dtype"
    assert torch.equal(given.view(torch.int32), logits.view(torch.int32)), "sample: the logits were changed"
    assert ((tokens >= 0) & (tokens < logits.shape[1])).all(), "sample: a token is outside the vocabulary"
    right = logits.isnan().any(dim=-1)
    for nudge in (1, 1 - 1e-5, 1 + 1e-5):
        filters = draws.filters
        if filters is not None:
            filters = filters.where((filters <= 0) | (filters >= 1), filters * nudge)
        right |= tokens == Kernels().sample(logits, replace(draws, filters=filters))
        if right.all():
            return
    raise AssertionError(f"sample: lines {(~right).nonzero().flatten().tolist()} have the wrong token")


def assert_adjusts_alike(kernels: Kernels, logits: Tensor) -> None:
    """Of five lines or more, one has a mask, two have penalties, and one has both."""
    size, device, generator = logits.shape[1], logits.device, torch.Generator().manual_seed(0)
    drafts = torch.tensor([[0, 1, 2, 3], [0, size - 1, size - 1, 5]], device=device)[:, 1:]
    adjustments = Adjustments(
        torch.tensor([[4, 1, -1, 0, 0], [0, -1, 1, 0, 0], [1, -1, 2, 0, 3], [3, 0, 0, 1, 2]], device=device),
        torch.tensor([[1, 0, 0], [1.3, 0, 0], [0.5, -1, 0.25], [2, 0.5, 1]], dtype=torch.float64).to(device),
        torch.randint(-4, 6, (3, size), generator=generator).clamp(min=0).to(device, torch.int32),
        drafts,
        torch.randint(256, (2, -(-size // 8)), generator=generator).to(device, torch.uint8),
    )
    actual, expected = logits.clone(), logits.clone()
    kernels.adjust(actual, adjustments)
    Kernels().adjust(expected, adjustments)
    assert actual.isclose(expected, atol=1e-5, equal_nan=True).all(), "adjust: a logit is wrong"


def check_sampler(kernels: Kernels, device: torch.device) -> None:
    """Raise AssertionError if a token is wrong. A GPU gets more lines, and a real vocabulary's size."""
    repeats, size = (4, 152_576) if device.type == "cuda" else (1, 1000)
    options = [*OPTIONS * repeats, OPTIONS[-1]]
    logits = 3 * torch.randn(len(options), size, generator=torch.Generator().manual_seed(0))
    logits[1::2] = logits[1::2].bfloat16().float()  # which has ties
    logits[::3, ::2], logits[-1] = -torch.inf, torch.nan
    logits, draws = logits.to(device), make_draws(options, device)
    assert_samples_alike(kernels, logits, draws)
    assert_samples_alike(kernels, logits, replace(draws, filters=None))
    assert_adjusts_alike(kernels, logits)
