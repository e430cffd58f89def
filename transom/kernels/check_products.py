"""Judges a back end's products, router, experts, norm, gates and sampler against the reference."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from transom.kernels.check import TOLERANCES
from transom.kernels.check_sampler import check_sampler
from transom.kernels.operands import (
    FP8,
    FP8_MAX,
    NIBBLE_GROUP,
    SCALE_BLOCK,
    ExpertForm,
    Fp8Weight,
    NibbleWeight,
    Routing,
    Weight,
)
from transom.kernels.reference import Kernels

# Rounding activations to FP8 moves a product by about 3% of its size. An expert has three products.
QUANTISED_TOLERANCE = 0.04
QUANTISED_EXPERT_TOLERANCE = 0.12
_HIDDEN, _WIDTH = 1024, 128


class Operands:
    """Seeded inputs and weights."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, device=self.device)

    def activations(self, *size: int) -> Tensor:
        return self.normal(*size).to(self.dtype)

    def weight(self, *size: int, scale_rows: int | None = None) -> Weight:
        """FP8 if `scale_rows` is given, with scales that differ enough for a wrong one to show."""
        *experts, outputs, inputs = size
        if scale_rows is None:
            return self.normal(*size).mul(inputs**-0.5).to(self.dtype)
        values = (64 * self.normal(*size)).clamp(-FP8_MAX, FP8_MAX).to(FP8)
        exponents = self.normal(*experts, -(-outputs // scale_rows), -(-inputs // SCALE_BLOCK))
        return Fp8Weight(values, exponents.tanh().exp2() * inputs**-0.5 / 64, scale_rows)

    def nibbles(self, *size: int, coding: Literal["fp4", "int4"]) -> NibbleWeight:
        *rows, inputs = size
        codes = (self.normal(*rows, inputs // 2) * 4096).int().to(torch.uint8)
        exponents = 1.5 * self.normal(*rows, inputs // NIBBLE_GROUP).tanh() - math.log2(25 * inputs) / 2
        scales = (127 + exponents).round().to(torch.uint8) if coding == "fp4" else exponents.exp2().bfloat16()
        return NibbleWeight(codes, scales, coding)

    def coded(self, coding: str, *size: int, scale_rows: int = SCALE_BLOCK) -> Weight:
        if coding in ("fp4", "int4"):
            return self.nibbles(*size, coding="fp4" if coding == "fp4" else "int4")
        return self.weight(*size, scale_rows={"plain": None, "fp8": scale_rows}[coding])

    def form(
        self, gate: Literal["silu", "gelu", "capped"], experts: int, hidden: int, width: int
    ) -> ExpertForm:
        """With both biases, and a limit that many values reach."""
        return ExpertForm(
            gate, 1.0, 1.702, self.normal(experts, 2 * width) / 2, self.normal(experts, hidden) / 2
        )

    def routing(
        self, experts: int, hidden: int, choices: int, scoring: Literal["sigmoid", "softmax"] = "sigmoid"
    ) -> Routing:
        """A softmax router also gets a bias and a scale for each expert."""
        tally = torch.zeros(experts, dtype=torch.int64, device=self.device)
        weight = self.normal(experts, hidden) * hidden**-0.5
        routing = Routing(weight, 0.1 * self.normal(experts), choices, True, 1.5, tally, scoring)
        if scoring == "sigmoid":
            return routing
        return replace(
            routing,
            choice_bias=routing.choice_bias / experts,
            logit_bias=self.normal(experts),
            expert_scales=0.5 + self.normal(experts).sigmoid(),
        )

    def choices(self, tokens: int, experts: int, choices: int) -> tuple[Tensor, Tensor]:
        shares, chosen = self.normal(tokens, experts).sigmoid().topk(choices)
        return chosen.int(), shares


def assert_rows_close(actual: Tensor, expected: Tensor, tolerance: float, what: str) -> None:
    """Each row's error is measured against its length, since single sums may cancel to nothing."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{what}: wrong shape or dtype"
    errors, lengths = (actual.float() - expected.float()).norm(dim=-1), expected.float().norm(dim=-1)
    wrong = ~(errors <= tolerance * lengths)
    assert not wrong.any(), f"{what}: a row is off by {(errors / lengths)[wrong].max():.2g} of its length"


def assert_routes_alike(kernels: Kernels, routing: Routing, x: Tensor, live: Tensor | None) -> None:
    """Scores are compared rather than experts, since a near tie may fall either way."""
    counted = routing.tally.clone()
    chosen, shares = kernels.router(routing)(x, live)
    expected = Kernels().router(replace(routing, tally=counted.clone()))(x, live)[0]
    assert (chosen.dtype, shares.dtype) == (torch.int32, torch.float32), "router: wrong dtypes"
    assert torch.equal(chosen < 0, expected < 0), "router: exactly the padding must choose -1"
    counted += chosen[chosen >= 0].bincount(minlength=len(counted))
    assert torch.equal(routing.tally, counted), "router: the tally does not count the choices"
    real = expected[:, 0] >= 0
    chosen, expected = chosen[real].long(), expected[real].long()
    assert chosen.sort().values.diff().all(), "router: an expert is chosen twice"
    logits = x[real].double() @ routing.weight.double().T
    if routing.logit_bias is not None:
        logits += routing.logit_bias
    affinity = logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(dim=-1)
    scores, picked = affinity + routing.choice_bias, affinity.gather(1, chosen)
    if routing.normalise:
        picked /= picked.sum(dim=-1, keepdim=True)
    if routing.expert_scales is not None:
        picked *= routing.expert_scales[chosen]
    torch.testing.assert_close(
        {"scores": scores.gather(1, chosen), "shares": shares[real].double()},
        {"scores": scores.gather(1, expected), "shares": picked * routing.scale},
        atol=5e-5,
        rtol=0,
    )


def check_products(
    kernels: Kernels,
    dtype: torch.dtype,
    device: torch.device,
    *,
    codings: Collection[str],
    has_experts: bool = True,
) -> None:
    """Raise AssertionError if an operation is wrong on small shapes. A GPU gets a long step as well."""
    make = Operands(dtype, device)
    for tokens in (5, 2100) if device.type == "cuda" else (5,):
        x, residual = make.activations(tokens, _HIDDEN), make.activations(tokens, _HIDDEN) / 16
        _check_pointwise(kernels, make, x, residual)
        for coding in ("plain", *sorted(codings)):
            _check_linear(kernels, make, coding, x)
        if has_experts:
            for coding in sorted(codings) or ["plain"]:
                _check_experts(kernels, make, coding, x, residual)
            live = torch.arange(tokens, device=device) != 1
            for scoring in ("sigmoid", "softmax"):
                routing = make.routing(12, _HIDDEN, 3, scoring)
                assert_routes_alike(kernels, routing, x.where(live[:, None], torch.nan), live)
    check_sampler(kernels, device)


def _check_pointwise(kernels: Kernels, make: Operands, x: Tensor, residual: Tensor) -> None:
    gains = make.normal(_HIDDEN)
    actual, expected = (
        {
            "rms_norm": back_end.rms_norm(x, gains, 1e-5, residual),
            "silu_gate": back_end.silu_gate(x.clone()),
            "gelu_gate": back_end.gelu_gate(x.clone()),
        }
        for back_end in (kernels, Kernels())
    )
    for name, result in actual.items():
        assert_rows_close(result, expected[name], TOLERANCES[x.dtype], f"{name}, {len(x)} tokens")


def _check_linear(kernels: Kernels, make: Operands, coding: str, x: Tensor) -> None:
    weight, bias = make.coded(coding, 320, _HIDDEN, scale_rows=64), make.activations(320)
    residual = make.activations(len(x), 320)
    actual, expected = (each.linear(weight, bias, x.dtype)(x, residual) for each in (kernels, Kernels()))
    tolerance = QUANTISED_TOLERANCE if _rounds(coding, x) else TOLERANCES[x.dtype]
    assert_rows_close(actual, expected, tolerance, f"{coding} linear, {len(x)} tokens")


def _check_experts(kernels: Kernels, make: Operands, coding: str, x: Tensor, residual: Tensor) -> None:
    weights = make.coded(coding, 3, 2 * _WIDTH, _HIDDEN), make.coded(coding, 3, _HIDDEN, _WIDTH)
    arguments = x, *make.choices(len(x), 6, 2), residual
    tolerance = QUANTISED_EXPERT_TOLERANCE if _rounds(coding, x) else TOLERANCES[x.dtype]
    for form in (ExpertForm("silu"), ExpertForm("gelu"), make.form("capped", 3, _HIDDEN, _WIDTH)):
        actual, expected = (
            each.experts(*weights, 2, x.dtype, form)(*arguments) for each in (kernels, Kernels())
        )
        assert_rows_close(actual, expected, tolerance, f"{coding} {form.gate} experts, {len(x)} tokens")


def _rounds(coding: str, x: Tensor) -> bool:
    """Whether a back end may round the activations to FP8."""
    return coding == "fp8" and x.dtype != torch.float32
