"""A checkpoint's tensors, set against those that its config implies."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from transom.checkpoint.files import PLAIN_TYPES
from transom.errors import SetupError
from transom.kernels.operands import FP8

_PACKED_TYPES = {FP8: "F8_E4M3", torch.uint8: "U8", torch.int32: "I32"}
_MOST_NAMED = 5
_MOST_COPIED = 1 << 22  # values


class Expected(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype  # as published; any plain float type will do for another


class Checkpoint:
    """Files are mapped, so only the slices that are asked for are read."""

    def __init__(self, paths: Iterable[Path] | None) -> None:
        """With no paths it stands for a checkpoint in the family's published layout, and cannot be read."""
        self.expected: dict[str, Expected] = {}
        self._is_real = paths is not None
        self._files: dict[str, safe_open] = {}
        self._paths: dict[str, Path] = {}
        self.unused: set[str] = set()  # they may be there, as may the names that `ignore` matches
        self._ignored = [r".*\.rotary_emb\.inv_freq"]
        for path in paths or ():
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read the safetensors file {path}: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)
            self._paths |= dict.fromkeys(file.keys(), path)

    @property
    def names(self) -> Iterable[str]:
        return self._files.keys()

    def has(self, name: str, *, usually: bool = False) -> bool:
        return name in self._files if self._is_real else usually

    def rows(self, name: str) -> int | None:
        return next(iter(self._files[name].get_slice(name).get_shape()), 0) if name in self._files else None

    def holds(self, name: str, dtype: torch.dtype) -> bool:
        """Whether the tensor is there, with one of the types of quantised weights."""
        return name in self._files and self._files[name].get_slice(name).get_dtype() == _PACKED_TYPES[dtype]

    def ignore(self, pattern: str) -> None:
        """Tensors of such names may be there without being used."""
        self._ignored.append(pattern)

    def read(self, name: str, *spans: range) -> Tensor:
        """`spans` cut the leading dimensions."""
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor[tuple(slice(span.start, span.stop) for span in spans)]

    def read_to_keep(self, name: str, span: range) -> Tensor:
        """A view would keep all that was read of its file in memory, so this is a copy or has its own map."""
        if name not in self._paths:
            return self.read(name, span)
        if math.prod(self.expected[name].shape) <= _MOST_COPIED:
            return self.read(name, span).clone()
        self._files[name] = safe_open(self._paths[name], framework="pt")
        return self.read(name, span)

    def verify(self) -> None:
        """Name what is wrong, before any time is spent on reading."""
        missing = [name for name in self.expected if name not in self._files]
        ignored = re.compile("|".join(self._ignored))
        known = self.expected.keys() | self.unused
        extra = [name for name in self._files if name not in known and not ignored.fullmatch(name)]
        unfit = [problem for name in self.expected if name in self._files and (problem := self._misfit(name))]
        problems = [
            *([f"it lacks the tensor {_some(missing, ', ')}"] if missing else []),
            *([_some(unfit, "; ")] if unfit else []),
            *([f"it has the unexpected tensor {_some(extra, ', ')}"] if extra else []),
        ]
        if problems:
            raise SetupError(f"the checkpoint does not fit its config.json: {'; '.join(problems)}")

    def _misfit(self, name: str) -> str | None:
        stored, (shape, dtype) = self._files[name].get_slice(name), self.expected[name]
        supported = (_PACKED_TYPES[dtype],) if dtype in _PACKED_TYPES else PLAIN_TYPES
        if (kind := stored.get_dtype()) not in supported:
            return f"{name} is {kind}, and only {' or '.join(supported)} is supported there"
        if tuple(stored.get_shape()) != shape:
            return f"{name} has shape {stored.get_shape()}, but config.json implies {list(shape)}"
        return None


def _some(items: list[str], separator: str) -> str:
    more = f" (and {len(items) - _MOST_NAMED} more)" if len(items) > _MOST_NAMED else ""
    return separator.join(items[:_MOST_NAMED]) + more
