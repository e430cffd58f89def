"""What every back end is given, other than plain tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SCALE_BLOCK = 128  # inputs that share a scale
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


Weight = Tensor | Fp8Weight


def plain(weight: Weight) -> Tensor:
    return weight.dequantise() if isinstance(weight, Fp8Weight) else weight


@dataclass(frozen=True, slots=True)
class Routing:
    """A sigmoid router over all of a layer's experts, those of other ranks included."""

    weight: Tensor  # float32 [experts, hidden]
    choice_bias: Tensor  # float32 [experts]; it steers which experts are chosen, not their shares
    experts_per_token: int
    normalise: bool
    scale: float
    tally: Tensor  # int64 [experts], to which every choice adds one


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
