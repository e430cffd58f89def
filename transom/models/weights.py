"""Reads a rank's share of a checkpoint into the forms that the kernels take."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.errors import SetupError
from transom.kernels.operands import NIBBLE_GROUP, SCALE_BLOCK, Fp8Weight, NibbleWeight, Weight, plain
from transom.kernels.reference import Kernels, Linear
from transom.models.checkpoint import Checkpoint, Expected
from transom.models.parallel import Mesh
from transom.models.pieces import Norm, SideBySide, Summed
from transom.quantisations.base import Coding, Quantisation, Storage


class Rows(NamedTuple):
    """A run of a stored matrix's rows."""

    module: str
    span: range
    shape: tuple[int, int]  # of the whole matrix
    storage: Storage | None  # if it is quantised
    grid_row: int = 0  # in FP8, the run's row i takes row (grid_row + i) // SCALE_BLOCK of the scales

    @property
    def coding(self) -> Coding | None:
        return self.storage.coding if self.storage else None

    @property
    def input_unit(self) -> int:
        """Its inputs can be split at multiples of this."""
        return 1 if not self.storage else SCALE_BLOCK if self.storage.coding == "fp8" else NIBBLE_GROUP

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
        quantisations: Sequence[Quantisation],
        reads: bool,
    ) -> None:
        self.checkpoint, self.kernels, self.mesh = checkpoint, kernels, mesh
        self.dtype, self.device = dtype, device
        # This rank's weights, by coding, as an unquantised "matrix", or as "other".
        self.held = Counter[str]()
        self._quantisations, self.reads = quantisations, reads

    def tensor(
        self, name: str, *shape: int, share: range | None = None, stored_as: torch.dtype = torch.bfloat16
    ) -> Tensor:
        """On the device, in the checkpoint's own dtype. `share` cuts the first dimension."""
        self.checkpoint.expected[name] = Expected(shape, stored_as)
        share = range(shape[0]) if share is None else share
        self.held["matrix" if len(shape) == 3 else "other"] += len(share) * math.prod(shape[1:])
        if not self.reads:
            return torch.zeros(()).expand(len(share), *shape[1:])
        return self.checkpoint.read_to_keep(name, share).to(self.device)

    def unpacked(self, module: str, outputs: int, inputs: int) -> Tensor:
        """A small matrix in float32, however it is stored."""
        if (rows := self.matrix(module, outputs, inputs, usually_plain=True)).storage:
            return plain(self.join([rows]))
        return self.tensor(f"{module}.weight", outputs, inputs, stored_as=torch.float32).float()

    def is_copy(self, name: str, original: str) -> bool:
        """Nothing is read before the checkpoint is verified, so until then no tensor is a copy."""
        return self.reads and torch.equal(self.checkpoint.read(name), self.checkpoint.read(original))

    def matrix(
        self, module: str, outputs: int, inputs: int, *, scale_rows: int = 0, usually_plain: bool = False
    ) -> Rows:
        """Declare a module's weight. If it is quantised, it may have an unusual number of `scale_rows`."""
        expected = self.checkpoint.expected
        storage = self._find(module, lambda kind: kind.matrix(module), usually_plain)
        if storage is None:
            expected[f"{module}.weight"] = Expected((outputs, inputs), torch.bfloat16)
            return Rows(module, range(outputs), (outputs, inputs), None)
        if storage.coding != "fp8":
            _require_whole_groups(module, inputs)
        rows, columns = (
            -(-size // block) for size, block in zip((outputs, inputs), storage.block, strict=True)
        )
        self._expect(storage, (outputs, inputs // storage.inputs_per_value), (scale_rows or rows, columns))
        return Rows(module, range(outputs), (outputs, inputs), storage)

    def packed_stack(
        self, name: str, count: int, outputs: int, inputs: int, share: range
    ) -> Tensor | NibbleWeight | None:
        """A run of 4-bit matrices from one tensor, which has a dimension for groups. None if unquantised."""
        if (storage := self._find(name, lambda kind: kind.stack(name), usually_plain=False)) is None:
            return None
        assert storage.coding != "fp8"
        _require_whole_groups(name, inputs)
        groups = count, outputs, inputs // NIBBLE_GROUP
        self._expect(storage, (*groups, NIBBLE_GROUP // storage.inputs_per_value), groups)
        self.held[storage.coding] += len(share) * outputs * inputs
        if not self.reads:
            return torch.zeros(()).expand(len(share), 1, 1)
        codes, scales = (
            self.checkpoint.read(part, share).to(self.device) for part in (storage.values, storage.scales)
        )
        return NibbleWeight(codes.flatten(2).view(torch.uint8), scales, storage.coding)

    def _find(
        self, module: str, stored: Callable[[Quantisation], Storage | None], usually_plain: bool
    ) -> Storage | None:
        """Either of its tensors is enough, so that the other is reported as missing."""
        for kind in self._quantisations:
            if (storage := stored(kind)) and (
                self.checkpoint.has(storage.scales, usually=not usually_plain and kind.usually_covers(module))
                or self.checkpoint.holds(storage.values, getattr(torch, storage.values_type))
            ):
                return storage
        return None

    def _expect(self, storage: Storage, values: tuple[int, ...], scales: tuple[int, ...]) -> None:
        self.checkpoint.expected[storage.values] = Expected(values, getattr(torch, storage.values_type))
        self.checkpoint.expected[storage.scales] = Expected(scales, getattr(torch, storage.scales_type))
        self.checkpoint.unused.update(storage.unused)

    def linear(self, runs: Sequence[Rows]) -> Linear:
        """The outputs are those of the runs in turn. It is one product, if they are quantised alike."""
        bias, runs = self._bias(runs), [run for run in runs if run.span] or runs[:1]
        alike = [list(group) for _, group in groupby(runs, lambda run: run.coding)]
        biases = (
            [None] * len(alike)
            if bias is None
            else bias.split([sum(len(run.span) for run in group) for group in alike])
        )
        linears = [
            self.kernels.linear(self.join(group), own, self.dtype)
            for group, own in zip(alike, biases, strict=True)
        ]
        return linears[0] if len(linears) == 1 else SideBySide(linears)

    def gated_linear(self, runs: Sequence[Rows], *, gelu: bool) -> Callable[[Tensor], Tensor]:
        """The first run's outputs gate the second's."""
        if runs[0].coding == runs[1].coding:
            return self.kernels.gated_linear(self.join(runs), self._bias(runs), self.dtype, gelu=gelu)
        linear, gate = self.linear(runs), self.kernels.gelu_gate if gelu else self.kernels.silu_gate
        return lambda x: gate(linear(x))

    def summed_linear(self, rows: Rows, columns: range) -> Linear:
        """A product of which each tensor-parallel rank has some of the inputs."""
        group, bias = self.mesh.tensor, self._bias([rows])
        if (
            not columns
            or columns.start % rows.input_unit
            or (columns.stop < rows.shape[1] and columns.stop % rows.input_unit)
        ):
            raise SetupError(
                f"the {rows.shape[1]} inputs of {rows.module} cannot be split for --tp {group.size}"
            )
        linear = self.kernels.linear(self.join([rows], columns), None if group.rank else bias, self.dtype)
        return linear if group.size == 1 else Summed(linear, group)

    def join(self, runs: Sequence[Rows], columns: range | None = None) -> Weight:
        """Nothing is quantised again. Runs that are stored in different ways are all unpacked."""
        columns = range(runs[0].shape[1]) if columns is None else columns
        runs = [run for run in runs if run.span] or runs[:1]
        outputs, codings = (
            sum(len(run.span) for run in runs),
            {run.coding for run in runs},
        )
        if len(codings) > 1:
            return torch.cat([plain(self.join([run], columns)).float() for run in runs])
        self.held[(coding := codings.pop()) or "matrix"] += outputs * len(columns)
        if not self.reads:
            return torch.zeros(()).expand(outputs, len(columns))
        if coding is None:
            return self._joined(
                self.checkpoint.read(f"{run.module}.weight", run.span, columns) for run in runs
            )
        stored = [(run, run.storage) for run in runs if run.storage]
        values = self._joined(
            self.checkpoint.read(storage.values, run.span, _divided(columns, storage.inputs_per_value))
            for run, storage in stored
        )
        if coding == "fp8":
            return Fp8Weight(values, *self._block_scales(stored, _divided(columns, SCALE_BLOCK)))
        # A larger group's scale is repeated.
        firsts = torch.arange(columns.start, columns.stop, NIBBLE_GROUP)
        scales = (
            self.checkpoint.read(how.scales, run.span)[:, firsts // how.block[1]] for run, how in stored
        )
        return NibbleWeight(values.view(torch.uint8), self._joined(scales), coding)

    def _block_scales(self, runs: Sequence[tuple[Rows, Storage]], columns: range) -> tuple[Tensor, int]:
        """Where runs cut through blocks, the scales are repeated for fewer rows each."""
        starts = accumulate((len(run.span) for run, _ in runs[:-1]), initial=0)
        step = math.gcd(SCALE_BLOCK, *starts, *(run.grid_row for run, _ in runs))
        scales = (
            self.checkpoint.read(storage.scales)[
                (run.grid_row + torch.arange(0, len(run.span), step)) // SCALE_BLOCK,
                columns.start : columns.stop,
            ]
            for run, storage in runs
        )
        return self._joined(scales).float(), step

    def _joined(self, parts: Iterable[Tensor]) -> Tensor:
        return torch.cat([part.to(self.device) for part in parts])

    def stack(self, matrices: Sequence[Sequence[Rows]]) -> Weight:
        """Join each list of runs, and stack the results."""
        joined = [self.join(runs) for runs in matrices]
        if not self.reads:
            return torch.zeros(()).expand(len(joined), 1, 1)
        if len(fp8 := [weight for weight in joined if isinstance(weight, Fp8Weight)]) == len(joined):
            values, scales = torch.stack([w.values for w in fp8]), torch.stack([w.scales for w in fp8])
            return Fp8Weight(values, scales, fp8[0].scale_rows)
        if len(packed := [weight for weight in joined if isinstance(weight, NibbleWeight)]) == len(joined):
            codes, scales = torch.stack([w.codes for w in packed]), torch.stack([w.scales for w in packed])
            return NibbleWeight(codes, scales, packed[0].coding)
        return torch.stack([plain(weight) for weight in joined])

    def layer_norm(self, name: str, size: int, eps: float) -> Norm:
        weight, bias = (self.tensor(f"{name}.{part}", size).to(self.dtype) for part in ("weight", "bias"))
        return partial(F.layer_norm, normalized_shape=(size,), weight=weight, bias=bias, eps=eps)

    def _bias(self, runs: Sequence[Rows]) -> Tensor | None:
        if not any(self.checkpoint.has(f"{run.module}.bias") for run in runs):
            return None
        return torch.cat([self.tensor(f"{run.module}.bias", run.shape[0], share=run.span) for run in runs])


def _divided(inputs: range, unit: int) -> range:
    return range(inputs.start // unit, -(-inputs.stop // unit))


def _require_whole_groups(name: str, inputs: int) -> None:
    if inputs % NIBBLE_GROUP:
        raise SetupError(
            f"{name} has 4-bit weights for {inputs} inputs, which is no multiple of {NIBBLE_GROUP}"
        )
