"""The workloads of quantised products, the router, experts, the norm and gates, each with its peers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.tiles.trial import Call, Peer, Trial
from transom.kernels.check import TOLERANCES
from transom.kernels.check_products import (
    QUANTISED_EXPERT_TOLERANCE,
    QUANTISED_TOLERANCE,
    Operands,
    assert_routes_alike,
    assert_rows_close,
)
from transom.kernels.operands import FP8, SCALE_BLOCK, Fp8Weight, Weight, plain
from transom.kernels.reference import Kernels

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Linear:
    name: str
    outputs: int
    inputs: int
    scale_rows: int
    residual: bool
    tokens: int
    coding: str = "fp8"

    @property
    def label(self) -> str:
        return f"{self.name} {self.outputs}x{self.inputs}, {self.tokens} tokens"

    def prepare(self, make: Operands) -> Trial:
        weight = make.coded(self.coding, self.outputs, self.inputs, scale_rows=self.scale_rows)
        x, size = make.activations(self.tokens, self.inputs), self.outputs * self.inputs
        residual = make.activations(self.tokens, self.outputs) / 16 if self.residual else None
        return Trial(
            bind=lambda kernels: partial(kernels.linear(weight, None, make.dtype), x, residual),
            operations=2 * self.tokens * size,
            bytes_moved=_stored_bytes(weight)
            + x.nbytes
            + (1 + self.residual) * self.tokens * self.outputs * x.itemsize,
            tolerance=QUANTISED_TOLERANCE if self.coding == "fp8" else TOLERANCES[make.dtype],
            peers=partial(self._peers, make, x, weight),
        )

    def _peers(self, make: Operands, x: Tensor, weight: Weight) -> Iterator[Peer]:
        if self.coding == "fp8":
            call, expected = self.scaled_mm(make)
            check = partial(_compare, call, expected, TOLERANCES[make.dtype])
            yield Peer("scaled_mm", "1x128 and 128x128 scales, inputs already quantised", call, check)
        call = partial(F.linear, x, plain(weight).to(make.dtype))
        yield Peer("cuBLAS", "widened weights", call, call)

    def scaled_mm(self, make: Operands) -> tuple[Call, Tensor]:
        """The call and its right result. cuBLAS wants whole blocks, and both scales stored by column."""
        outputs, blocks = -(-self.outputs // SCALE_BLOCK) * SCALE_BLOCK, self.inputs // SCALE_BLOCK
        weight = make.weight(outputs, self.inputs, scale_rows=SCALE_BLOCK)
        assert isinstance(weight, Fp8Weight)
        values = make.normal(self.tokens, self.inputs).to(FP8)
        x = Fp8Weight(values, make.normal(blocks, self.tokens).tanh().exp2().T, scale_rows=1)
        scales = (x.scales, F.ScalingType.BlockWise1x128, weight.scales.T, F.ScalingType.BlockWise128x128)
        call = partial(F.scaled_mm, x.values, weight.values.T, *scales, output_dtype=make.dtype)
        return call, F.linear(x.dequantise(), weight.dequantise()).to(make.dtype)


def _stored_bytes(weight: Weight) -> int:
    if isinstance(weight, Tensor):
        return weight.nbytes
    return (weight.values if isinstance(weight, Fp8Weight) else weight.codes).nbytes + weight.scales.nbytes


def _compare(call: Call, expected: Tensor, tolerance: float) -> None:
    assert_rows_close(call(), expected, tolerance, "wrong result")


@dataclass(frozen=True)
class Mixture:
    hidden: int
    experts: int
    choices: int
    held: int
    width: int
    coding: str = "fp8"


@dataclass(frozen=True)
class Router:
    mixture: Mixture
    tokens: int

    @property
    def label(self) -> str:
        return f"router, {self.tokens} tokens"

    def prepare(self, make: Operands) -> Trial:
        m, x = self.mixture, make.activations(self.tokens, self.mixture.hidden)
        # Its weight's values decide the variant.
        source = Operands(make.dtype, CPU) if make.device.type == "meta" else make
        routing = source.routing(m.experts, m.hidden, m.choices)

        def bind(kernels: Kernels) -> Call:
            route = kernels.router(routing)
            return lambda: route(x, None)[1]

        def eager() -> Tensor:
            """Without the tally, whose count would wait for the host."""
            affinity = F.linear(x.float(), routing.weight).sigmoid()
            shares = affinity.gather(1, (affinity + routing.choice_bias).topk(m.choices).indices)
            return shares / shares.sum(dim=-1, keepdim=True)

        return Trial(
            bind=bind,
            operations=2 * self.tokens * routing.weight.numel(),
            bytes_moved=routing.weight.nbytes + x.nbytes,
            tolerance=0,
            peers=lambda: iter([Peer("eager PyTorch", "top-k", eager, eager)]),
            own_check=lambda kernels: assert_routes_alike(kernels, routing, x, None),
        )


@dataclass(frozen=True)
class Experts:
    mixture: Mixture
    tokens: int

    @property
    def label(self) -> str:
        m = self.mixture
        return f"{m.held} of {m.experts} {m.coding} experts, {self.tokens} tokens"

    def prepare(self, make: Operands) -> Trial:
        m, x = self.mixture, make.activations(self.tokens, self.mixture.hidden)
        ups = make.coded(m.coding, m.held, 2 * m.width, m.hidden)
        downs = make.coded(m.coding, m.held, m.hidden, m.width)
        chosen, shares = Operands(make.dtype, CPU).choices(self.tokens, m.experts, m.choices)
        loads, size = chosen.flatten().bincount(minlength=m.experts)[: m.held], 3 * m.width * m.hidden
        arguments = (x, chosen.to(make.device), shares.to(make.device), x / 256)

        def peers() -> Iterator[Peer]:
            rows, stops = make.activations(int(loads.sum()), m.hidden), loads.cumsum(0).int().to(make.device)
            up, down = (plain(weight).to(make.dtype).mT for weight in (ups, downs))

            def call() -> Tensor:
                return F.grouped_mm(Kernels().silu_gate(F.grouped_mm(rows, up, offs=stops)), down, offs=stops)

            yield Peer("grouped_mm", "widened weights, rows already sorted, results not added up", call, call)

        return Trial(
            bind=lambda kernels: partial(kernels.experts(ups, downs, 0, make.dtype), *arguments),
            operations=2 * int(loads.sum()) * size,
            bytes_moved=int((loads > 0).sum()) * (_stored_bytes(ups) + _stored_bytes(downs)) // m.held
            + 3 * x.nbytes,
            tolerance=QUANTISED_EXPERT_TOLERANCE if m.coding == "fp8" else TOLERANCES[make.dtype],
            peers=peers,
        )


@dataclass(frozen=True)
class Pointwise:
    name: str  # of the kernel's method
    width: int
    tokens: int

    @property
    def label(self) -> str:
        return f"{self.name} of {self.width}, {self.tokens} tokens"

    def prepare(self, make: Operands) -> Trial:
        x, is_norm = make.activations(self.tokens, self.width), self.name == "rms_norm"
        arguments = (x, make.normal(self.width), 1e-5) if is_norm else (x,)

        def bind(kernels: Kernels) -> Call:
            method: Callable[..., Tensor] = getattr(kernels, self.name)
            return partial(method, *arguments)

        eager = Peer("eager PyTorch", "the reference", bind(Kernels()), bind(Kernels()))
        moved = x.nbytes + (x.nbytes if is_norm else x.nbytes // 2)
        return Trial(bind, 0, moved, TOLERANCES[make.dtype], lambda: iter([eager]))
