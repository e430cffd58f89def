"""Reads a checkpoint's tensors into the forms that the kernels take."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from transom.errors import SetupError
from transom.kernels.reference import Kernels, Linear
from transom.models.source import weight_files

Norm = Callable[[Tensor], Tensor]


class Weights:
    """Every read states the shape that the config implies, so a mismatch is named at start-up."""

    def __init__(self, folder: Path, kernels: Kernels, dtype: torch.dtype, device: torch.device) -> None:
        self.kernels, self.dtype, self.device = kernels, dtype, device
        self._files: dict[str, safe_open] = {}
        for path in weight_files(folder):
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read the safetensors file {path}: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str, *shape: int) -> Tensor:
        """On the device, in the checkpoint's own dtype."""
        if name not in self._files:
            raise SetupError(f"the checkpoint lacks the tensor {name}")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise SetupError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise SetupError(f"{name} is {tensor.dtype}, and only unquantised weights are supported")
        return tensor.to(self.device)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return self.kernels.linear(weight, bias, self.dtype)

    def linear(self, inputs: int, outputs: Mapping[str, int]) -> Linear:
        """One product for modules that share an input, given as their names and output sizes."""
        weight = torch.cat([self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        if not any(f"{name}.bias" in self for name in outputs):
            return self.pack(weight)
        return self.pack(
            weight, torch.cat([self.tensor(f"{name}.bias", size) for name, size in outputs.items()])
        )

    def rms_norm(self, name: str, size: int, eps: float) -> Norm:
        return partial(
            self.kernels.rms_norm, weight=self.tensor(f"{name}.weight", size).to(self.dtype), eps=eps
        )

    def layer_norm(self, name: str, size: int, eps: float) -> Norm:
        weight, bias = (self.tensor(f"{name}.{part}", size).to(self.dtype) for part in ("weight", "bias"))
        return partial(F.layer_norm, normalized_shape=(size,), weight=weight, bias=bias, eps=eps)
