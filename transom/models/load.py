"""Builds a rank's share of a model, after checking the whole checkpoint against its config."""

import importlib
import re

import torch

from transom.checkpoint.spec import ModelSpec
from transom.checkpoint.support import check_supported
from transom.errors import SetupError
from transom.kernels.reference import Kernels
from transom.models.checkpoint import Checkpoint, Expected
from transom.models.layers import Decoder
from transom.models.parallel import Group, Mesh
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
        spec, Weights(checkpoint, kernels, dtype, device, mesh, quantised=spec.is_quantised, reads=True)
    )


def expected_tensors(spec: ModelSpec) -> dict[str, Expected]:
    """What a checkpoint in the published layout holds, towers aside."""
    return _survey(Checkpoint(None), spec, Mesh()).checkpoint.expected


def weight_bytes(spec: ModelSpec, dtype: torch.dtype, tp: int, dp: int, *, on_gpu: bool) -> int:
    """Roughly what the fullest rank holds. Only a GPU keeps FP8 weights narrow."""
    weights = _survey(Checkpoint(None), spec, Mesh(Group(tp - 1, tp), Group(dp - 1, dp)))
    return weights.fp8_values * (1 if on_gpu else dtype.itemsize) + weights.plain_values * dtype.itemsize


def _survey(checkpoint: Checkpoint, spec: ModelSpec, mesh: Mesh) -> Weights:
    check_supported(spec)
    cpu = torch.device("cpu")
    weights = Weights(
        checkpoint, Kernels(), torch.float32, cpu, mesh, quantised=spec.is_quantised, reads=False
    )
    _build(spec, weights)
    return weights


def _build(spec: ModelSpec, weights: Weights) -> Decoder:
    family = importlib.import_module(f"transom.models.families.{spec.family}")
    try:
        model: Decoder = family.build(spec, weights)
    except KeyError as error:
        raise SetupError(f"config.json lacks {error}") from error
    return model
