"""Weights in the panels that `linear.h` describes, and the calls that use them."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.kernels.cpu.library import address
from transom.kernels.operands import ExpertForm, Routing

_GATES = "silu", "gelu", "capped"  # as experts.c numbers them


def _pack(weight: Tensor, library: ctypes.CDLL, dtype: torch.dtype) -> Tensor:
    """Cut the rows of [..., outputs, inputs] into panels, for activations of `dtype`."""
    panel_width = library.panel_width()
    # Widening bfloat16 is exact, so such weights stay narrow in float32 too, and half the bytes are read.
    narrow = torch.bfloat16 in (dtype, weight.dtype)
    weight = weight.to(torch.bfloat16 if narrow else torch.float32)
    padded = F.pad(weight, (0, 0, 0, -weight.shape[-2] % panel_width))
    if library.multiplies_pairs():
        pairs: Tensor = F.pad(padded, (0, weight.shape[-1] % 2)).unflatten(-1, (-1, 2))
        return pairs.reshape(-1, panel_width, *pairs.shape[-2:]).transpose(1, 2).contiguous()
    halves = padded.reshape(-1, 2, panel_width // 2, weight.shape[-1])
    return (halves.permute(0, 3, 2, 1) if narrow else halves.permute(0, 3, 1, 2)).contiguous()


def _whole(bias: Tensor | None, multiple: int, dtype: torch.dtype) -> Tensor | None:
    return None if bias is None else F.pad(bias.to(dtype), (0, -bias.shape[-1] % multiple)).contiguous()


def _paired(gate_and_up: Tensor, lanes: int) -> Tensor:
    """A panel holds gates beside the values that they gate, so the activation needs no pass of its own."""
    halves = gate_and_up.unflatten(1, (2, -1))
    padded = F.pad(halves, (0, 0, 0, -halves.shape[2] % lanes))
    paired: Tensor = padded.unflatten(2, (-1, lanes)).transpose(1, 2).flatten(1, 3)
    return paired


class PackedLinear:
    def __init__(self, library: ctypes.CDLL, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._multiply = library.linear
        self._outputs, self._inputs = weight.shape
        self._bias = None if bias is None else bias.to(dtype)
        self._panels = _pack(weight, library, dtype)
        self._dtype, self._operands = dtype, dtype if library.multiplies_pairs() else torch.float32
        self._weights = address(self._panels), address(self._bias)
        self._sizes = self._inputs, self._outputs, self._panels.element_size()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, inputs = x.shape
        assert inputs == self._inputs
        if x.dtype is not self._operands:
            x = x.to(self._operands)
        out = torch.empty(rows, self._outputs, dtype=self._dtype)
        self._multiply(address(x), *self._weights, address(residual), out.data_ptr(), rows, *self._sizes)
        return out


class PackedRouter:
    def __init__(self, library: ctypes.CDLL, routing: Routing) -> None:
        self._route = library.route
        self._routing = routing
        self._experts, self._hidden = routing.weight.shape
        assert routing.weight.dtype == routing.choice_bias.dtype == torch.float32
        assert routing.tally.dtype == torch.int64
        assert routing.experts_per_token <= self._experts == len(routing.tally) == len(routing.choice_bias)
        self._panels = _pack(routing.weight, library, torch.float32)
        self._padded_experts = len(self._panels) * library.panel_width()
        self._logit_bias = _whole(routing.logit_bias, library.panel_width(), torch.float32)
        for each in (routing.logit_bias, routing.expert_scales):
            assert each is None or (each.dtype, each.shape) == (torch.float32, (self._experts,))

    def __call__(self, x: Tensor, live: Tensor | None) -> tuple[Tensor, Tensor]:
        routing, (tokens, hidden) = self._routing, x.shape
        assert hidden == self._hidden
        assert live is None or (live.dtype, live.shape) == (torch.bool, (tokens,))
        x = x.float()
        logits = x.new_empty(tokens, self._padded_experts)
        shares = x.new_empty(tokens, routing.experts_per_token)
        chosen = torch.empty_like(shares, dtype=torch.int32)
        self._route(
            *map(address, (x, self._panels, self._logit_bias, routing.choice_bias, routing.expert_scales)),
            *map(address, (live, logits, chosen, shares, routing.tally)),
            *(tokens, hidden, self._experts, routing.experts_per_token, routing.normalise),
            *(routing.scoring == "softmax", routing.scale),
        )
        return chosen, shares


class PackedExperts:
    def __init__(
        self,
        library: ctypes.CDLL,
        gate_and_up: Tensor,
        down: Tensor,
        first: int,
        dtype: torch.dtype,
        form: ExpertForm,
    ) -> None:
        self._run = library.experts
        self._first, self._dtype = first, dtype
        self._held, self._hidden, width = down.shape
        assert gate_and_up.shape == (self._held, 2 * width, self._hidden)
        panel_width = library.panel_width()
        lanes = panel_width // 2
        spare = -width % lanes
        self._width = width + spare
        self._gate_and_up = _pack(_paired(gate_and_up, lanes), library, dtype)
        self._down = _pack(F.pad(down, (0, spare)), library, dtype)
        up_bias, down_bias = form.gate_and_up_bias, form.down_bias
        assert up_bias is None or up_bias.shape == (self._held, 2 * width)
        assert down_bias is None or down_bias.shape == (self._held, self._hidden)
        up_bias = None if up_bias is None else _paired(up_bias[..., None], lanes)[..., 0]
        self._biases = [_whole(bias, panel_width, dtype) for bias in (up_bias, down_bias)]
        self._gate = _GATES.index(form.gate), form.limit, form.slope
        self._scratch_width = self._width + self._hidden + -self._hidden % panel_width

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor, residual: Tensor | None = None) -> Tensor:
        tokens, choices = chosen.shape
        assert (x.shape, shares.shape) == ((tokens, self._hidden), chosen.shape)
        assert (x.dtype, chosen.dtype, shares.dtype) == (self._dtype, torch.int32, torch.float32)
        x, chosen, shares = x.contiguous(), chosen.contiguous(), shares.contiguous()
        out, row_of_choice = torch.empty_like(x), torch.empty_like(chosen)
        scratch = shares.new_empty(tokens * choices, self._scratch_width)
        self._run(
            *map(address, (x, chosen, shares, residual, out)),
            *map(address, (self._gate_and_up, self._down, *self._biases, row_of_choice, scratch)),
            *(tokens, choices, self._first, self._held, self._hidden, self._width),
            *(self._gate_and_up.element_size(), self._down.element_size(), *self._gate),
        )
        return out
