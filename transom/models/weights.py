"""Reads a rank's share of a checkpoint into the forms that the kernels take."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.errors import SetupError
from transom.kernels.operands import FP8, SCALE_BLOCK, Fp8Weight, Weight, plain
from transom.kernels.reference import Kernels, Linear
from transom.models.checkpoint import Checkpoint, Expected
from transom.models.layers import Norm, Summed
from transom.models.parallel import Mesh


def blocks(size: int) -> int:
    return -(-size // SCALE_BLOCK)


class Rows(NamedTuple):
    """A run of a stored matrix's rows."""

    module: str
    span: range
    inputs: int
    scales: str | None  # the tensor of their scales, if they are FP8
    grid_row: int = 0  # the run's row i takes row (grid_row + i) // SCALE_BLOCK of those

    def cut(self, part: range, unit: int = 1) -> "Rows":
        """`part` counts from the run's start, in `unit`s such as heads."""
        start, stop = part.start * unit, part.stop * unit
        return self._replace(span=self.span[start:stop], grid_row=self.grid_row + start)


class Weights:
    """Every read states the shape that the config implies.

    Unless it `reads`, its tensors take no memory: building a model then only lists what that needs.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
        mesh: Mesh,
        *,
        quantised: bool,
        reads: bool,
    ) -> None:
        self.checkpoint, self.kernels, self.mesh = checkpoint, kernels, mesh
        self.dtype, self.device = dtype, device
        self.fp8_values = self.plain_values = 0  # this rank's
        self._quantised, self._reads = quantised, reads

    def tensor(
        self, name: str, *shape: int, share: range | None = None, stored_as: torch.dtype = torch.bfloat16
    ) -> Tensor:
        """On the device, in the checkpoint's own dtype. `share` cuts the first dimension."""
        self.checkpoint.expected[name] = Expected(shape, stored_as)
        share = range(shape[0]) if share is None else share
        self.plain_values += len(share) * math.prod(shape[1:])
        if not self._reads:
            return torch.zeros(()).expand(len(share), *shape[1:])
        return self.checkpoint.read(name, share).to(self.device)

    def matrix(
        self, module: str, outputs: int, inputs: int, *, scale_rows: int = 0, usually_fp8: bool = True
    ) -> Rows:
        """Declare a module's weight. It is FP8 if it has scales, which may have unusual `scale_rows`."""
        checkpoint, weight, scales = self.checkpoint, f"{module}.weight", f"{module}.weight_scale_inv"
        fp8 = checkpoint.has(scales, usually=usually_fp8 and self._quantised) or checkpoint.is_fp8(weight)
        checkpoint.expected[weight] = Expected((outputs, inputs), FP8 if fp8 else torch.bfloat16)
        if fp8:
            shape = (scale_rows or blocks(outputs), blocks(inputs))
            checkpoint.expected[scales] = Expected(shape, torch.float32)
        return Rows(module, range(outputs), inputs, scales if fp8 else None)

    def linear(self, runs: Sequence[Rows]) -> Linear:
        """One product, whose outputs are those of the runs in turn."""
        return self.kernels.linear(self.join(runs), self._bias(runs), self.dtype)

    def summed_linear(self, rows: Rows, columns: range) -> Linear:
        """A product of which each tensor-parallel rank has some of the inputs."""
        group, bias = self.mesh.tensor, self._bias([rows])
        if not columns or (rows.scales and columns.start % SCALE_BLOCK):
            raise SetupError(
                f"the {rows.inputs} inputs of {rows.module} cannot be split for --tp {group.size}"
            )
        linear = self.kernels.linear(self.join([rows], columns), None if group.rank else bias, self.dtype)
        return linear if group.size == 1 else Summed(linear, group)

    def join(self, runs: Sequence[Rows], columns: range | None = None) -> Weight:
        """FP8 values are never quantised again: where runs cut through blocks, the scales are repeated."""
        columns = range(runs[0].inputs) if columns is None else columns
        runs = [run for run in runs if run.span]
        *starts, outputs = accumulate((len(run.span) for run in runs), initial=0)
        fp8 = all(run.scales for run in runs)
        if not fp8 and any(run.scales for run in runs):
            return torch.cat([plain(self.join([run], columns)).float() for run in runs])
        self.fp8_values += fp8 * outputs * len(columns)
        self.plain_values += (not fp8) * outputs * len(columns)
        if not self._reads:
            return torch.zeros(()).expand(outputs, len(columns))
        read = self.checkpoint.read
        values = torch.cat([read(f"{run.module}.weight", run.span, columns).to(self.device) for run in runs])
        if not fp8:
            return values
        step = math.gcd(SCALE_BLOCK, *starts, *(run.grid_row for run in runs))
        wanted = slice(columns.start // SCALE_BLOCK, blocks(columns.stop))
        scales = [
            read(str(run.scales))[
                (run.grid_row + torch.arange(0, len(run.span), step)) // SCALE_BLOCK, wanted
            ]
            for run in runs
        ]
        return Fp8Weight(values, torch.cat(scales).to(self.device, torch.float32), step)

    def stack(self, matrices: Sequence[Sequence[Rows]]) -> Weight:
        """Join each list of runs, and stack the results."""
        joined = [self.join(runs) for runs in matrices]
        if not self._reads:
            return torch.zeros(()).expand(len(joined), 1, 1)
        if len(fp8 := [weight for weight in joined if isinstance(weight, Fp8Weight)]) == len(joined):
            values, scales = torch.stack([w.values for w in fp8]), torch.stack([w.scales for w in fp8])
            return Fp8Weight(values, scales, fp8[0].scale_rows)
        return torch.stack([plain(weight) for weight in joined])

    def rms_norm(self, name: str, size: int, eps: float, offset: float = 0.0) -> Norm:
        return partial(
            self.kernels.rms_norm, weight=self.tensor(f"{name}.weight", size).float() + offset, eps=eps
        )

    def layer_norm(self, name: str, size: int, eps: float) -> Norm:
        weight, bias = (self.tensor(f"{name}.{part}", size).to(self.dtype) for part in ("weight", "bias"))
        return partial(F.layer_norm, normalized_shape=(size,), weight=weight, bias=bias, eps=eps)

    def _bias(self, runs: Sequence[Rows]) -> Tensor | None:
        if not any(self.checkpoint.has(f"{run.module}.bias") for run in runs):
            return None
        sizes = [self.checkpoint.expected[f"{run.module}.weight"].shape[0] for run in runs]
        return torch.cat(
            [
                self.tensor(f"{run.module}.bias", size, share=run.span)
                for run, size in zip(runs, sizes, strict=True)
            ]
        )
