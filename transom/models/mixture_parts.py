"""Reads a layer's router, and this rank's run of its experts."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from transom.errors import SetupError
from transom.kernels.operands import SILU_EXPERTS, ExpertForm, NibbleWeight, Routing, Weight
from transom.models.moe import MixtureOfExperts
from transom.models.weights import Weights


class MixtureParts:
    def __init__(self, weights: Weights, hidden: int, count: int) -> None:
        world = weights.mesh.world
        if world.size > count:
            raise SetupError(f"--tp times --dp is {world.size} ranks, more than the model's {count} experts")
        self._weights, self._hidden, self._count, self._own = weights, hidden, count, world.share(count)

    def routing(self, module: str, choices: int, *, normalise: bool, biased: bool = False) -> Routing:
        """By a softmax."""
        weights, count = self._weights, self._count
        if not 1 <= choices <= count:
            raise SetupError(f"config.json: a token cannot choose {choices} of {count} experts")
        return Routing(
            weights.unpacked(module, count, self._hidden),
            torch.zeros(count, device=weights.device),
            experts_per_token=choices,
            normalise=normalise,
            scale=1.0,
            tally=torch.zeros(count, dtype=torch.int64, device=weights.device),
            scoring="softmax",
            logit_bias=weights.tensor(f"{module}.bias", count).float() if biased else None,
        )

    def sigmoid_routing(self, module: str, choices: int, *, normalise: bool) -> Routing:
        routing = self.routing(module, choices, normalise=normalise)
        bias = self._weights.tensor(f"{module}.e_score_correction_bias", self._count, stored_as=torch.float32)
        return replace(routing, scoring="sigmoid", choice_bias=bias.float())

    def matrices(self, name: str, width: int) -> tuple[Weight, Weight]:
        """From a module for each expert, or from transformers' two tensors for all."""
        weights, hidden, own = self._weights, self._hidden, self._own
        if weights.checkpoint.has(f"{name}.gate_up_proj"):
            return (
                weights.tensor(f"{name}.gate_up_proj", self._count, 2 * width, hidden, share=own),
                weights.tensor(f"{name}.down_proj", self._count, hidden, width, share=own),
            )
        experts = [f"{name}.{index}" for index in range(self._count)]
        ups = [
            [weights.matrix(f"{e}.{part}_proj", width, hidden) for part in ("gate", "up")] for e in experts
        ]
        downs = [[weights.matrix(f"{e}.down_proj", hidden, width)] for e in experts]
        return weights.stack(ups[own.start : own.stop]), weights.stack(downs[own.start : own.stop])

    def alternating_matrices(self, name: str, width: int) -> tuple[Weight, Weight]:
        """From two tensors in which gate and up rows alternate. Unquantised, they are stored transposed."""

        def read(part: str, outputs: int, inputs: int) -> Tensor | NibbleWeight:
            packed = self._weights.packed_stack(f"{name}.{part}", self._count, outputs, inputs, self._own)
            if packed is not None:
                return packed
            return self._weights.tensor(f"{name}.{part}", self._count, inputs, outputs, share=self._own).mT

        up, down = read("gate_up_proj", 2 * width, self._hidden), read("down_proj", self._hidden, width)
        if not self._weights.reads:
            return up, down
        if isinstance(down, Tensor):
            down = down.contiguous()
        if isinstance(up, Tensor):
            return _gates_first(up), down
        return replace(up, codes=_gates_first(up.codes), scales=_gates_first(up.scales)), down

    def alternating_biases(self, name: str, width: int) -> tuple[Tensor, Tensor]:
        up, down = (
            self._weights.tensor(f"{name}.{part}_proj_bias", self._count, size, share=self._own).float()
            for part, size in (("gate_up", 2 * width), ("down", self._hidden))
        )
        return _gates_first(up), down

    def form(
        self,
        gate: Literal["silu", "gelu", "capped"],
        *,
        limit: float = 0.0,
        slope: float = 1.0,
        biases: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> ExpertForm:
        return ExpertForm(gate, float(limit), float(slope), *biases)

    def build(
        self, routing: Routing, up: Weight, down: Weight, form: ExpertForm = SILU_EXPERTS
    ) -> MixtureOfExperts:
        weights, kernels = self._weights, self._weights.kernels
        held = kernels.experts(up, down, self._own.start, weights.dtype, form)
        return MixtureOfExperts(kernels.router(routing), routing.tally, held, weights.mesh)


def _gates_first(alternating: Tensor) -> Tensor:
    return torch.cat([alternating[:, ::2], alternating[:, 1::2]], dim=1).contiguous()
