"""The calls that use prepared weights."""

import torch
from torch import Tensor

from transom.kernels.cpu.library import address, variant_library
from transom.kernels.cpu.panels import Packer, shape_of
from transom.kernels.operands import ExpertForm, Routing, Weight

_GATES = (None, "silu", "gelu")  # as linear.c numbers them


class PackedLinear:
    """With a `gate`, the weight is [gate rows | up rows, inputs], and the outputs are half as many."""

    def __init__(self, packer: Packer, weight: Weight, bias: Tensor | None, gate: str | None = None) -> None:
        self._multiply, self._dtype, gated = packer.library.linear, packer.dtype, gate is not None
        outputs, self._inputs = shape_of(weight)
        self._outputs = outputs // 2 if gated else outputs
        self._matrix, self._bias = packer.weight(weight, gated=gated), packer.bias(bias, gated=gated)
        self._weights = self._matrix.address, address(self._bias)
        self._sizes = self._inputs, self._outputs, _GATES.index(gate)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, inputs = x.shape
        assert inputs == self._inputs and x.dtype in (torch.float32, torch.bfloat16)
        out = torch.empty(rows, self._outputs, dtype=self._dtype)
        pointers = address(x), *self._weights, address(residual), out.data_ptr()
        self._multiply(*pointers, x.itemsize, rows, *self._sizes)
        return out


class PackedRouter:
    def __init__(self, packer: Packer, routing: Routing) -> None:
        self._route = variant_library(
            "route.c", torch.float32, f"SOFTMAX={int(routing.scoring == 'softmax')}"
        ).route
        self._routing, self._experts = routing, len(routing.weight)
        assert (routing.weight.dtype, routing.tally.dtype) == (torch.float32, torch.int64)
        assert routing.experts_per_token <= self._experts == len(routing.tally)
        for each in (routing.choice_bias, routing.logit_bias, routing.expert_scales):
            assert each is None or (each.dtype, each.shape) == (torch.float32, (self._experts,))
        self._logits = PackedLinear(packer, routing.weight, routing.logit_bias)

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
        self, packer: Packer, gate_and_up: Weight, down: Weight, first: int, form: ExpertForm
    ) -> None:
        self._run = variant_library("experts.c", packer.dtype, f"GATE={form.gate.upper()}").experts
        self._first, self._dtype = first, packer.dtype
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
        out, indices = torch.empty_like(x), chosen.new_empty(2, tokens * choices)
        scratch = shares.new_empty(tokens * choices, self._scratch_width)
        self._run(
            *map(address, (x, chosen, shares, residual, out)),
            *(self._gate_and_up.address, self._down.address),
            *map(address, (*self._biases, indices, scratch)),
            *(tokens, choices, self._first, self._held, self._hidden, self._width, *self._cap),
        )
        return out
