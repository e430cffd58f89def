"""Builds a model from its folder."""

import importlib
from pathlib import Path

import torch

from transom.errors import SetupError
from transom.kernels.reference import Kernels
from transom.models.layers import Decoder
from transom.models.source import check_supported
from transom.models.weights import Weights
from transom.spec import ModelSpec


def load_model(
    folder: Path, spec: ModelSpec, kernels: Kernels, dtype: torch.dtype, device: torch.device
) -> Decoder:
    check_supported(spec)
    family = importlib.import_module(f"transom.models.families.{spec.family}")
    try:
        model: Decoder = family.build(spec, Weights(folder, kernels, dtype, device))
    except KeyError as error:
        raise SetupError(f"config.json lacks {error}") from error
    return model
