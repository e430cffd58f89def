# mypy: disable-error-code="untyped-decorator"
"""Chooses each token's experts, with float32 logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom.kernels.operands import Routing
from transom.kernels.triton.geometry import padded
from transom.kernels.triton.launcher import Launcher
from transom.kernels.triton.linear import TiledLinear, sum_rows
from transom.kernels.triton.product import Matrix

WARPS = 2


@triton.jit(do_not_specialize=["terms", "has_live"], do_not_specialize_on_alignment=["live", "tally"])
def choose_kernel(
    partials: tl.tensor,
    logit_bias: tl.tensor,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    live: tl.tensor,
    tally: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    terms: tl.tensor,
    has_live: tl.tensor,
    scale: tl.tensor,
    softmax: tl.constexpr,
    normalise: tl.constexpr,
    experts: tl.constexpr,
    expert_width: tl.constexpr,
    choices: tl.constexpr,
) -> None:
    """The grid is (tokens). A token's logits are the sum of its `terms` rows of `partials`."""
    token, each = tl.program_id(0).to(tl.int64), tl.arange(0, expert_width)
    is_live = tl.load(live + token, has_live != 0, other=1) != 0
    bias = tl.load(choice_bias + each, each < experts, other=0.0)
    logits = sum_rows(partials + token * terms * experts, terms, each, experts)
    if logit_bias is not None:
        logits += tl.load(logit_bias + each, each < experts, other=0.0)
    if softmax:
        logits = tl.where(each < experts, logits, -float("inf"))
        affinity = tl.exp(logits - tl.max(logits))
        affinity /= tl.sum(affinity)
    else:
        affinity = tl.sigmoid(logits)
    # Even a token of NaNs chooses experts that exist.
    scores = tl.where(affinity + bias > -1e30, affinity + bias, -1e30)
    scores = tl.where(each < experts, scores, -float("inf"))
    places = tl.full([expert_width], choices, tl.int32)
    for place in range(choices):
        best = each == tl.argmax(scores, 0)
        places = tl.where(best, place, places)
        scores = tl.where(best, -float("inf"), scores)
    picked = places < choices
    if normalise:
        affinity /= tl.sum(tl.where(picked, affinity, 0.0)) + 1e-20
    if expert_scales is not None:
        affinity *= tl.load(expert_scales + each, each < experts, other=0.0)
    tl.store(chosen + token * choices + places, tl.where(is_live, each, -1), picked)
    tl.store(shares + token * choices + places, affinity * scale, picked)
    tl.atomic_add(tally + each, 1, picked & is_live, sem="relaxed")


def bfloat16_terms(weight: Tensor) -> Tensor:
    """Stack up to three bfloat16 matrices whose sum is the float32 weight.

    Their products with bfloat16 activations are exact, so tensor cores give float32 logits.
    """
    terms = [weight.bfloat16()]
    while len(terms) < 3 and (weight := weight - terms[-1]).any():
        terms.append(weight.bfloat16())
    return torch.cat(terms)


class TopRouter:
    def __init__(self, launcher: Launcher, routing: Routing) -> None:
        self._launcher, self._routing = launcher, routing
        self._float32 = TiledLinear(launcher, Matrix.prepare(routing.weight, torch.float32))
        self._bfloat16 = TiledLinear(launcher, Matrix.prepare(bfloat16_terms(routing.weight), torch.bfloat16))
        self._never_read = routing.weight.new_empty(1, dtype=torch.bool)  # one variant, `live` or not

    def __call__(self, x: Tensor, live: Tensor | None) -> tuple[Tensor, Tensor]:
        routing, tokens = self._routing, len(x)
        experts, choices = len(routing.weight), routing.experts_per_token
        chosen = x.new_empty((tokens, choices), dtype=torch.int32)
        shares = x.new_empty((tokens, choices), dtype=torch.float32)
        if not tokens:
            return chosen, shares
        if x.dtype == torch.bfloat16:
            partials = self._bfloat16.partial_sums(x)
        else:
            partials = self._float32.partial_sums(x.float())
        mask = self._never_read if live is None else live.contiguous()
        by_expert = (routing.logit_bias, routing.choice_bias, routing.expert_scales)
        tensors = (partials, *by_expert, mask, routing.tally, chosen, shares)
        numbers = (partials.shape[1:].numel() // experts, int(live is not None), float(routing.scale))
        constants = (routing.scoring == "softmax", routing.normalise, experts, padded(experts), choices)
        self._launcher.launch(choose_kernel, (tokens,), *tensors, *numbers, *constants, num_warps=WARPS)
        return chosen, shares
