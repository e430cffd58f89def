"""Rotary position angles, computed per step so that no table spans a million positions."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from transom.errors import SetupError


class Rope:
    def __init__(self, parameters: Mapping[str, Any], key_dim: int, device: torch.device) -> None:
        """`parameters` are spelled as in transformers' `rope_parameters`."""
        dims = int(key_dim * parameters.get("partial_rotary_factor", 1.0))
        frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, dims, 2, dtype=torch.float32) / dims)
        match parameters.get("rope_type", parameters.get("type", "default")):
            case "default":
                pass
            case "linear":
                frequencies /= parameters["factor"]
            case "llama3":
                turns = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
                low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
                unscaled = ((turns - low) / (high - low)).clamp(0, 1)
                frequencies = (1 - unscaled) * frequencies / parameters["factor"] + unscaled * frequencies
            case other:
                raise SetupError(f"RoPE scaling {other!r} is not supported; default, linear and llama3 are")
        self._frequencies = frequencies.to(device)

    def rotation(self, positions: Tensor) -> Tensor:
        angles = positions[:, None].float() * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1)
