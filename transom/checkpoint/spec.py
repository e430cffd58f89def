"""A model's geometry, read from its Hugging Face config."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from transom.errors import SetupError

MediaKind = Literal["image", "video", "audio"]


@dataclass(frozen=True)
class AttentionShape:
    """All of a model's full layers, or all of its window layers."""

    layers: int
    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None = None  # keys that a query sees, itself included
    sees_whole_images: bool = False  # a token of a run of media also sees the run's later tokens

    @property
    def values_per_token(self) -> int:
        return self.layers * self.kv_heads * (self.key_dim + self.value_dim)


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    windowed_layers: tuple[bool, ...]
    full: AttentionShape
    windowed: AttentionShape
    config: Mapping[str, Any] = field(repr=False, compare=False)
    draft_layers: int = 0  # `windowed.layers` counts them, and `windowed_layers` does not

    @property
    def kv_layers(self) -> tuple[bool, ...]:
        """Whether each layer that holds KV has a window, in the order that they run."""
        return self.windowed_layers + (True,) * self.draft_layers

    @property
    def is_quantised(self) -> bool:
        return bool(self.config.get("quantization_config"))

    @property
    def media_kinds(self) -> frozenset[MediaKind]:
        """What the model takes beside text."""
        has = self.config.get
        if self.family == "mimo_v2" and has("processor_config") and has("vision_config"):
            return frozenset(("image", "video", "audio") if has("audio_config") else ("image", "video"))
        return frozenset(("image", "video") if self.family == "smolvlm" else ())

    def with_drafts(self, layers: int) -> "ModelSpec":
        windowed = replace(self.windowed, layers=self.windowed_layers.count(True) + layers)
        return replace(self, windowed=windowed, draft_layers=layers)

    @property
    def config_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.config, sort_keys=True).encode()).hexdigest()[:32]

    def require(self, key: str, *supported: object) -> None:
        """Refuse a config that asks for a computation that the family's code does not do."""
        if (value := self.config.get(key)) is not None and value not in supported:
            raise SetupError(f"config.json: {key} = {value!r} is not supported, only {supported[0]!r}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
