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
        self._magnitude = 1.0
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
            case "proportional":  # every dimension has its usual partner, and the later pairs stand still
                every = 1.0 / parameters["rope_theta"] ** (torch.arange(0, key_dim, 2).float() / key_dim)
                frequencies = every * (torch.arange(len(every)) < dims // 2) / parameters.get("factor", 1.0)
            case "yarn":
                scaled = _yarn_ramp(parameters, dims)
                frequencies = scaled * frequencies / parameters["factor"] + (1 - scaled) * frequencies
                self._magnitude = _yarn_magnitude(parameters)
            case other:
                supported = "default, linear, llama3, proportional and yarn"
                raise SetupError(f"RoPE scaling {other!r} is not supported; {supported} are")
        self._frequencies = frequencies.to(device)

    def rotation(self, positions: Tensor) -> Tensor:
        angles = positions[:, None].float() * self._frequencies
        rotation = torch.cat([angles.cos(), angles.sin()], dim=-1)
        return rotation if self._magnitude == 1.0 else rotation.mul_(self._magnitude)


def _yarn_ramp(parameters: Mapping[str, Any], dims: int) -> Tensor:
    """How far each pair is slowed: not at all if it turned often in training, and fully if it barely did."""

    def pair_that_turns(times: float) -> float:
        positions_per_radian = parameters["original_max_position_embeddings"] / (2 * math.pi * times)
        return dims / 2 * math.log(positions_per_radian, parameters["rope_theta"])

    first = pair_that_turns(parameters.get("beta_fast") or 32)
    last = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    return ((torch.arange(dims // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def _yarn_magnitude(parameters: Mapping[str, Any]) -> float:
    if (given := parameters.get("attention_factor")) is not None:
        return float(given)
    growth = 0.1 * math.log(max(parameters["factor"], 1))
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    return float((1 + above * growth) / (1 + below * growth)) if above and below else 1 + growth
