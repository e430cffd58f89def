"""Builds a rank's share of a model, after checking the whole checkpoint against its config."""

import re

import torch

from transom.checkpoint.spec import ModelSpec
from transom.errors import SetupError
from transom.families import load_family
from transom.kernels.reference import Kernels
from transom.models.checkpoint import Checkpoint, Expected
from transom.models.layers import Decoder
from transom.models.parallel import Group, Mesh
from transom.models.parts import Parts
from transom.models.weights import Weights


def count_draft_layers(checkpoint: Checkpoint) -> int:
    """No config says."""
    found = (re.match(r"model\.mtp\.layers\.(\d+)\.", name) for name in checkpoint.names)
    return max((int(match[1]) + 1 for match in found if match), default=0)


def load_model(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    kernels: Kernels,
    dtype: torch.dtype,
    device: torch.device,
    mesh: Mesh,
) -> Decoder:
    _survey(checkpoint, spec, mesh)
    checkpoint.verify()
    return _build(
        spec, Weights(checkpoint, kernels, dtype, device, mesh, quantisations=spec.quantisations, reads=True)
    )


def expected_tensors(spec: ModelSpec) -> dict[str, Expected]:
    """What a checkpoint in the published layout holds, towers aside."""
    return _survey(Checkpoint(None), spec, Mesh()).checkpoint.expected


def weight_bytes(
    spec: ModelSpec, dtype: torch.dtype, tp: int, dp: int, matrix_bytes: float | None = None
) -> int:
    """Roughly what the fullest rank holds. Unquantised weights count as `dtype`, but for `matrix_bytes`."""
    weights = _survey(Checkpoint(None), spec, Mesh(Group(tp - 1, tp), Group(dp - 1, dp)))
    sizes: dict[str, float] = {kind.coding: kind.bytes_per_weight for kind in spec.quantisations}
    sizes["matrix"] = matrix_bytes or dtype.itemsize
    return int(sum(count * sizes.get(coding, dtype.itemsize) for coding, count in weights.held.items()))


def _survey(checkpoint: Checkpoint, spec: ModelSpec, mesh: Mesh) -> Weights:
    cpu = torch.device("cpu")
    weights = Weights(
        checkpoint, Kernels(), torch.float32, cpu, mesh, quantisations=spec.quantisations, reads=False
    )
    _build(spec, weights)
    return weights


def _build(spec: ModelSpec, weights: Weights) -> Decoder:
    weights.checkpoint.ignore(spec.tower_tensors)
    try:
        return load_family(spec.family).build(
            spec, Parts(spec, weights, spec.config.get("rms_norm_eps", 1e-6))
        )
    except KeyError as error:
        raise SetupError(f"config.json lacks {error}") from error
