"""Reads a tower's tensors as plain PyTorch layers, and names them by their content."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.models.checkpoint import Checkpoint, Expected

Layer = Callable[[Tensor], Tensor]
Built = TypeVar("Built")


class Reader:
    """Every read states the shape that the config implies. On the meta device it only lists them."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
        self._checkpoint, self.dtype, self.device = checkpoint, dtype, device

    def tensor(self, name: str, *shape: int) -> Tensor:
        self._checkpoint.expected[name] = Expected(shape, torch.bfloat16)
        if self.device.type == "meta":
            return torch.zeros(()).expand(shape)
        return self._checkpoint.read(name).to(self.device, self.dtype, copy=True)

    def stem(self, stems: Sequence[str], tensor: str) -> str:
        """Of the prefixes that a part has had, the one under which the files hold `tensor`, or the first."""
        return next((stem for stem in stems if self._checkpoint.has(f"{stem}.{tensor}")), stems[0])

    def linear(self, name: str, outputs: int, *inputs: int, bias: bool = True) -> Layer:
        """Several `inputs` read a convolution, for flattened windows."""
        weight = self.tensor(f"{name}.weight", outputs, *inputs).flatten(1)
        return partial(F.linear, weight=weight, bias=self.tensor(f"{name}.bias", outputs) if bias else None)

    def layer_norm(self, name: str, size: int, eps: float, *, bias: bool = True) -> Layer:
        weight = self.tensor(f"{name}.weight", size)
        shift = self.tensor(f"{name}.bias", size) if bias else None
        return partial(F.layer_norm, normalized_shape=(size,), weight=weight, bias=shift, eps=eps)

    def rms_norm(self, name: str, size: int, eps: float) -> Layer:
        weight = self.tensor(f"{name}.weight", size)
        return partial(F.rms_norm, normalized_shape=(size,), weight=weight, eps=eps)

    def mlp(self, name: str, size: int, width: int, activation: Layer) -> Layer:
        up, down = self.linear(f"{name}.fc1", width, size), self.linear(f"{name}.fc2", size, width)
        return lambda x: down(activation(up(x)))

    def gated_mlp(self, name: str, size: int, width: int, *, bias: bool) -> Layer:
        gate, up = (self.linear(f"{name}.{part}_proj", width, size, bias=bias) for part in ("gate", "up"))
        down = self.linear(f"{name}.down_proj", size, width, bias=bias)
        return lambda x: down(F.silu(gate(x)) * up(x))


def survey(build: Callable[[Reader], object], checkpoint: Checkpoint | None = None) -> dict[str, Expected]:
    """Without a checkpoint, the names are those of the published layout."""
    checkpoint = checkpoint or Checkpoint(None)
    build(Reader(checkpoint, torch.float32, torch.device("meta")))
    return checkpoint.expected


class Loader:
    """Builds networks from files, and keeps a digest of all that it read."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._digest = hashlib.sha256(str(dtype).encode())

    def load(self, paths: Iterable[Path], build: Callable[[Reader], Built], *, ignore: str) -> Built:
        checkpoint = Checkpoint(paths)
        checkpoint.ignore(ignore)
        survey(build, checkpoint)
        checkpoint.verify()

        def digest(name: str) -> bytes:
            stored = checkpoint.read(name)
            return hashlib.sha256(stored.flatten().view(torch.uint8).numpy().data).digest()

        with ThreadPoolExecutor(8) as threads:
            self._digest.update(b"".join(threads.map(digest, sorted(checkpoint.expected))))
        return build(Reader(checkpoint, self.dtype, self.device))

    def identity(self, *settings: object) -> str:
        digest = self._digest.copy()
        digest.update(json.dumps(settings, sort_keys=True, default=repr).encode())
        return digest.hexdigest()[:32]
