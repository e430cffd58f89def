"""Llama and its kin, such as SmolLM2: full attention only."""

from __future__ import annotations

from typing import TYPE_CHECKING

from transom.checkpoint.spec import Config, KVSlot, ModelSpec
from transom.families.usual import layer_count, rope_parameters, usual_spec

if TYPE_CHECKING:
    from transom.models.layers import Block, Decoder
    from transom.models.parts import Parts


def describe(config: Config, outer: Config | None = None) -> ModelSpec:
    return usual_spec(config, [False] * layer_count(config), outer=outer)


def build(spec: ModelSpec, parts: Parts, stem: str = "model") -> Decoder:
    spec.require("hidden_act", "silu")
    rope = parts.rope(rope_parameters(spec.config, 10_000.0), spec.full)

    def block(name: str, slot: KVSlot) -> Block:
        attention = parts.attention(f"{name}.self_attn", slot, rope=rope)
        return parts.block(name, attention, parts.gated_mlp(f"{name}.mlp", spec.config["intermediate_size"]))

    return parts.decoder(stem, [block(*layer) for layer in parts.layers(f"{stem}.layers")])
