"""What all services know of a model from its config. A family's file makes it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from transom.errors import SetupError
from transom.quantisations.base import Coding, Quantisation

MediaKind = Literal["image", "video", "audio"]
Config = Mapping[str, Any]


@dataclass(frozen=True)
class AttentionShape:
    """All of a model's full layers, or all of its window layers."""

    layers: int  # those that hold KV
    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None = None  # keys that a query sees, itself included
    sees_whole_images: bool = False  # a token of a run of media also sees the run's later tokens

    @property
    def values_per_token(self) -> int:
        return self.layers * self.kv_heads * (self.key_dim + self.value_dim)


class KVSlot(NamedTuple):
    """Where a layer's KV lies."""

    windowed: bool
    place: int  # among the layers in a page of that kind
    is_own: bool = True  # otherwise an earlier layer writes it


class WeightCounts(NamedTuple):
    """Roughly, and apart from attention's four projections, which follow from its shapes."""

    dense: int  # every token multiplies them
    tables: int  # embeddings and the head
    expert: int = 0  # one expert of each layer
    experts: int = 1
    experts_per_token: int = 1


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    max_positions: int
    windowed_layers: tuple[bool, ...]
    full: AttentionShape
    windowed: AttentionShape
    counts: WeightCounts
    config: Config = field(repr=False, compare=False)
    family: str = ""
    quantisations: tuple[Quantisation, ...] = field(default=(), compare=False)
    is_tied: bool = False  # whether the embeddings are also the head, if no other is stored
    sharing_layers: int = 0  # so many at the end read the KV of the last layer of their kind that has any
    published_drafts: int = 0  # the draft layers that checkpoints usually have, as no config lists them
    draft_layers: int = 0  # `windowed.layers` counts them, and `windowed_layers` does not
    media_kinds: frozenset[MediaKind] = frozenset()  # what the model takes beside text
    tower_tensors: str = "(?!)"  # matches the names of the tensors that an encoder reads

    @property
    def kv_slots(self) -> list[KVSlot]:
        """For each layer in the order that they run, draft layers last."""
        layers, slots, taken = len(self.windowed_layers), [], {False: 0, True: 0}
        for layer, windowed in enumerate(self.windowed_layers + (True,) * self.draft_layers):
            is_own = not layers - self.sharing_layers <= layer < layers
            taken[windowed] += is_own
            slots.append(KVSlot(windowed, taken[windowed] - 1, is_own))
        return slots

    def shape(self, windowed: bool) -> AttentionShape:
        return self.windowed if windowed else self.full

    @property
    def codings(self) -> frozenset[Coding]:
        return frozenset(quantisation.coding for quantisation in self.quantisations)

    @property
    def is_stored_in_bfloat16(self) -> bool:
        """The CPU kernels keep such weights narrow, whatever --dtype is. gpt-oss's config names no type."""
        stored = self.config.get("dtype") or self.config.get("torch_dtype")
        return stored == "bfloat16" or (stored is None and bool(self.quantisations))

    def with_drafts(self, layers: int) -> "ModelSpec":
        windowed = replace(self.windowed, layers=self.windowed.layers - self.draft_layers + layers)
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
