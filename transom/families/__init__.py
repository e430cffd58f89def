"""The model families, one file each, and their helpers. The router reads them, so none imports PyTorch."""

from __future__ import annotations

import importlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from transom.checkpoint.spec import Config, ModelSpec, read_json
from transom.checkpoint.towers import without_unusable_towers
from transom.errors import SetupError
from transom.families.usual import usual_spec
from transom.quantisations import check_quantisation, declared_quantisations

if TYPE_CHECKING:
    from transom.models.layers import Decoder
    from transom.models.parts import Parts

# A family's file, and the values of `model_type` that it serves.
FAMILIES = {
    "gemma3": ("gemma3", "gemma3_text"),
    "gemma4": ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    "gpt_neo": ("gpt_neo",),
    "gpt_oss": ("gpt_oss",),
    "llama": ("llama",),
    "mimo_v2": ("mimo_v2", "mimo_v2_flash"),
    "muse_glimmer": ("muse_glimmer",),
    "qwen3": ("qwen3", "qwen3_moe"),
    "smolvlm": ("smolvlm",),
}


class Family(Protocol):
    def describe(self, config: Config, /) -> ModelSpec: ...

    def build(self, spec: ModelSpec, parts: Parts) -> Decoder: ...


def load_family(name: str) -> Family:
    return cast(Family, importlib.import_module(f"{__name__}.{name}"))


def read_spec(folder: Path) -> ModelSpec:
    """Of a model that can be served."""
    check_supported(config := read_json(folder / "config.json"))
    return without_unusable_towers(folder, parse_spec(config))


def parse_spec(config: Config) -> ModelSpec:
    """A model of an unknown family is read by the usual keys, which is enough to plan for it."""
    model_type = str(config.get("model_type"))
    name = next((name for name, types in FAMILIES.items() if model_type in types), model_type)
    spec = load_family(name).describe(config) if name in FAMILIES else usual_spec(config)
    return replace(spec, family=name, quantisations=declared_quantisations(_quantisation(config)))


def check_supported(config: Config) -> None:
    """It comes before `parse_spec`, as an unknown family may have none of the usual keys."""
    supported = [name for names in FAMILIES.values() for name in names]
    if (model_type := config.get("model_type")) not in supported:
        raise SetupError(f"model_type {model_type!r} is not supported; these are: {', '.join(supported)}")
    check_quantisation(_quantisation(config))


def _quantisation(config: Config) -> object:
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
