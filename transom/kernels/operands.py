"""What every back end is given, other than plain tensors."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SCALE_BLOCK = 128  # inputs that share a scale
NIBBLE_GROUP = 32  # likewise, in a 4-bit weight
GREEDY_BELOW = 1e-5  # a temperature


@dataclass(frozen=True, slots=True)
class Fp8Weight:
    """weight[..., r, c] = values[..., r, c] * scales[..., r // scale_rows, c // SCALE_BLOCK]

    Both are contiguous, and the last block of either dimension may be partial. Checkpoints scale 128 rows at
    a time, but reordering or sharding rows can cut those blocks, so `scale_rows` is any power of two to 128.
    """

    values: Tensor  # FP8 [..., outputs, inputs]
    scales: Tensor  # float32
    scale_rows: int

    def dequantise(self) -> Tensor:
        outputs, inputs = self.values.shape[-2:]
        scales = self.scales.repeat_interleave(self.scale_rows, dim=-2)[..., :outputs, :]
        return self.values.float() * scales.repeat_interleave(SCALE_BLOCK, dim=-1)[..., :inputs]


_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEVELS = {"fp4": (*_FP4_MAGNITUDES, *(-size for size in _FP4_MAGNITUDES)), "int4": tuple(range(-8, 8))}


@dataclass(frozen=True, slots=True)
class NibbleWeight:
    """weight[..., r, c] = the level of code c of row r, times scales[..., r, c // NIBBLE_GROUP]

    Both are contiguous, and the inputs fill whole groups. Every back end keeps it at this size.
    """

    codes: Tensor  # uint8 [..., outputs, inputs / 2], with the earlier code in the low four bits
    scales: Tensor  # with "fp4", uint8 that stands for 2 ** (byte - 127); with "int4", a float of any width
    coding: Literal["fp4", "int4"]

    def dequantise(self) -> Tensor:
        levels = torch.tensor(_LEVELS[self.coding], dtype=torch.float32, device=self.codes.device)
        codes = torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(-2)
        scales = (self.scales.float() - 127).exp2() if self.coding == "fp4" else self.scales.float()
        return levels[codes.int()] * scales.repeat_interleave(NIBBLE_GROUP, dim=-1)


Weight = Tensor | Fp8Weight | NibbleWeight


def plain(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantise()


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """RMS norms of each head, before the rotation. Their results are rounded to the activations' dtype."""

    queries: Tensor  # float32 [key dim]
    keys: Tensor  # likewise
    eps: float
    of_values: bool = False  # whether values are normed too, with no weight


@dataclass(frozen=True, slots=True)
class Routing:
    """A router over all of a layer's experts, those of other ranks included."""

    weight: Tensor  # float32 [experts, hidden]
    choice_bias: Tensor  # float32 [experts]; it steers which experts are chosen, not their shares
    experts_per_token: int
    normalise: bool
    scale: float
    tally: Tensor  # int64 [experts], to which every choice adds one
    scoring: Literal["sigmoid", "softmax"] = "sigmoid"
    logit_bias: Tensor | None = None  # float32 [experts]
    expert_scales: Tensor | None = None  # float32 [experts]; like `scale`, they multiply the final shares


@dataclass(frozen=True, slots=True)
class ExpertForm:
    """What experts do beside their two products.

    A "capped" gate g is at most `limit`, and its value v within that either way. The result is
    (v + 1) * g * sigmoid(slope * g).
    """

    gate: Literal["silu", "gelu", "capped"] = "silu"
    limit: float = 0.0
    slope: float = 1.0
    gate_and_up_bias: Tensor | None = None  # float32 [experts, gate rows | up rows]
    down_bias: Tensor | None = None  # float32 [experts, hidden]; an expert's share multiplies it too


SILU_EXPERTS = ExpertForm()


@dataclass(frozen=True, slots=True)
class Draws:
    """How to choose from each line of logits. All are contiguous."""

    temperatures: Tensor  # float64 [lines]
    seeds: Tensor  # int64 [lines]
    positions: Tensor  # int64 [lines]
    filters: Tensor | None = None  # float64 [lines, (top-k or 0, top-p, min-p)]

    def __post_init__(self) -> None:
        assert self.temperatures.dtype == torch.float64
        assert self.seeds.dtype == self.positions.dtype == torch.int64
        assert self.filters is None or self.filters.dtype == torch.float64


@dataclass(frozen=True, slots=True)
class Adjustments:
    """Penalties and masks for some lines of logits. All but the drafts are contiguous."""

    # int64 [n, (line, its mask or -1, its slot or -1, its row of `drafts`, the drafts before it)]
    lines: Tensor
    penalties: Tensor  # float64 [n, (repetition, presence, frequency)]
    occurrences: Tensor  # int32 [slots, vocabulary]: twice the count in the output, plus one if in the prompt
    drafts: Tensor | None  # int64 [rows, drafts]; those before a line count as output
    masks: Tensor | None  # uint8 [masks, bytes], with a bit for each token that is allowed, lowest first
