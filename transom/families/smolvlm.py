"""SmolVLM's text model, which is a Llama."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transom.checkpoint.spec import Config, ModelSpec
from transom.errors import SetupError
from transom.families import llama
from transom.families.usual import with_text_keys

if TYPE_CHECKING:
    from transom.models.layers import Decoder
    from transom.models.parts import Parts


_TOWERS = r"model\.(vision_model|connector)\..*"


def describe(config: Config) -> ModelSpec:
    if (kind := (config.get("text_config") or {}).get("model_type", "llama")) != "llama":
        raise SetupError(f"config.json: text_config's model_type {kind!r} is not supported, only 'llama'")
    spec = llama.describe(with_text_keys(config, {"num_attention_heads": 32}), outer=config)
    return replace(spec, media_kinds=frozenset(("image", "video")), tower_tensors=_TOWERS)


def build(spec: ModelSpec, parts: Parts) -> Decoder:
    return llama.build(spec, parts, stem="model.text_model")
