"""The calls that use prepared weights."""

import torch
from torch import Tensor

from transom.kernels.cpu.library import address, variant_library
from transom.kernels.cpu.panels import Packer, shape_of
from transom.kernels.operands import ExpertForm, Routing, Weight


class PackedLinear:
    def __init__(self, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> None:
        packer = Packer(dtype)
        self._multiply, self._dtype = packer.library.linear, dtype
        self._outputs, self._inputs = shape_of(weight)
        self._matrix, self._bias = packer.weight(weight), packer.bias(bias)
        self._operands = dtype if packer.library.multiplies_pairs() else torch.float32
        self._weights = self._matrix.address, address(self._bias)
        self._sizes = self._inputs, self._outputs

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, inputs = x.shape
        assert inputs == self._inputs
        if x.dtype is not self._operands:
            x = x.to(self._operands)
        out = torch.empty(rows, self._outputs, dtype=self._dtype)
        self._multiply(address(x), *self._weights, address(residual), out.data_ptr(), rows, *self._sizes)
        return out


class PackedRouter:
    def __init__(self, routing: Routing) -> None:
        self._route = variant_library(
            "route.c", torch.float32, f"SOFTMAX={int(routing.scoring == 'softmax')}"
        ).route
        self._routing, self._experts = routing, len(routing.weight)
        assert (routing.weight.dtype, routing.tally.dtype) == (torch.float32, torch.int64)
        assert routing.experts_per_token <= self._experts == len(routing.tally)
        for each in (routing.choice_bias, routing.logit_bias, routing.expert_scales):
            assert each is None or (each.dtype, each.shape) == (torch.float32, (self._experts,))
        self._logits = PackedLinear(routing.weight, routing.logit_bias, torch.float32)

    def __call__(self, x: Tensor, live: Tensor | None) -> tuple[Tensor, Tensor]:
        routing, tokens, logits = self._routing, x.shape[0], self._logits(x)
        assert live is None or (live.dtype, live.shape) == (torch.bool, (tokens,))
        shares = logits.new_empty(tokens, routing.experts_per_token)
        chosen = torch.empty_like(shares, dtype=torch.int32)
        self._route(
            *map(address, (logits, routing.choice_bias, routing.expert_scales, live)),
            *map(address, (chosen, shares, routing.tally)),
            *(tokens, self._experts, routing.experts_per_token, routing.normalise, routing.scale),
        )
        return chosen, shares


class PackedExperts:
    def __init__(
        self, gate_and_up: Weight, down: Weight, first: int, dtype: torch.dtype, form: ExpertForm
    ) -> None:
        packer = Packer(dtype)
        self._run = variant_library("experts.c", dtype, f"GATE={form.gate.upper()}").experts
        self._first, self._dtype = first, dtype
        self._held, self._hidden, width = shape_of(down)
        up_bias, down_bias = form.gate_and_up_bias, form.down_bias
        assert shape_of(gate_and_up) == (self._held, 2 * width, self._hidden)
        assert up_bias is None or up_bias.shape == (self._held, 2 * width)
        assert down_bias is None or down_bias.shape == (self._held, self._hidden)
        spare = -width % (packer.panel_width // 2)
        self._width = width + spare
        self._gate_and_up = packer.weight(gate_and_up, gated=True)
        self._down = packer.weight(down, spare_inputs=spare)
        self._biases = packer.bias(up_bias, gated=True), packer.bias(down_bias)
        self._cap = form.limit, form.slope
        self._scratch_width = self._width + self._hidden + -self._hidden % packer.panel_width

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor, residual: Tensor | None = None) -> Tensor:
        tokens, choices = chosen.shape
        assert (x.shape, shares.shape) == ((tokens, self._hidden), chosen.shape)
        assert (x.dtype, chosen.dtype, shares.dtype) == (self._dtype, torch.int32, torch.float32)
        x, chosen, shares = x.contiguous(), chosen.contiguous(), shares.contiguous()
        out, row_of_choice = torch.empty_like(x), torch.empty_like(chosen)
        scratch = shares.new_empty(tokens * choices, self._scratch_width)
        self._run(
            *map(address, (x, chosen, shares, residual, out)),
            *(self._gate_and_up.address, self._down.address),
            *map(address, (*self._biases, row_of_choice, scratch)),
            *(tokens, choices, self._first, self._held, self._hidden, self._width, *self._cap),
        )
        return out
