"""What a kind of quantised weights says of itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

# The forms that every back end multiplies. `kernels/operands.py` defines them.
Coding = Literal["fp8", "fp4", "int4"]
Settings = Mapping[str, Any]


class Storage(NamedTuple):
    """The tensors that hold one matrix. Types have PyTorch's names."""

    coding: Coding
    values: str
    values_type: str
    inputs_per_value: int
    scales: str
    scales_type: str
    block: tuple[int, int]  # the rows and the inputs that share a scale
    unused: tuple[str, ...] = ()


class Quantisation(ABC):
    description: ClassVar[str]
    coding: ClassVar[Coding]
    bytes_per_weight: ClassVar[float]  # in memory, scales included

    def __init__(self, settings: Settings) -> None:
        """`settings` is a config's `quantization_config`."""
        self.settings = settings

    @abstractmethod
    def is_declared(self) -> bool: ...

    @abstractmethod
    def unsupported(self) -> dict[str, object]:
        """The settings that ask for a variant which cannot be read."""

    @abstractmethod
    def matrix(self, module: str) -> Storage: ...

    def stack(self, name: str) -> Storage | None:
        """All of a layer's experts in one tensor, if the kind has that layout."""
        return None

    def usually_covers(self, module: str) -> bool:
        """For sizing a model from its config. When loading, the tensors decide."""
        return True


def differing(settings: Settings, supported: Settings) -> dict[str, object]:
    """A setting that is left out has the supported value."""
    return {key: settings[key] for key, value in supported.items() if settings.get(key) not in (None, value)}
