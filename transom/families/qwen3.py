"""Qwen3, dense or with experts: a Llama that norms the heads of its queries and keys."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transom.checkpoint.spec import Config, KVSlot, ModelSpec
from transom.families.usual import layer_count, number, rope_parameters, size, usual_spec

if TYPE_CHECKING:
    from transom.models.layers import Block, Decoder, FeedForward
    from transom.models.parts import Parts


def describe(config: Config) -> ModelSpec:
    layers, has_experts = layer_count(config), config["model_type"] == "qwen3_moe"
    kinds = None
    if not config.get("layer_types"):
        first_windowed = 0 if has_experts else config.get("max_window_layers", 28)
        slides = bool(config.get("use_sliding_window") and config.get("sliding_window"))
        kinds = [slides and layer >= first_windowed for layer in range(layers)]
    spec = usual_spec(config if has_experts else {"head_dim": 128, **config}, kinds)
    # Qwen's advice for long contexts adds YaRN to the config, and leaves its count of positions alone.
    rope = rope_parameters(config, 10_000.0)
    if rope.get("rope_type", rope.get("type")) != "yarn":
        return spec
    stretched = size(rope, "original_max_position_embeddings") * number(rope, "factor")
    return replace(spec, max_positions=max(spec.max_positions, int(stretched)))


def build(spec: ModelSpec, parts: Parts) -> Decoder:
    spec.require("hidden_act", "silu")
    config = spec.config
    rope = parts.rope(rope_parameters(config, 10_000.0), spec.full)
    experts = config.get("num_experts") or config.get("num_local_experts")

    def feed_forward(name: str, layer: int) -> FeedForward:
        skipped = layer in (config.get("mlp_only_layers") or ())
        if not experts or skipped or (layer + 1) % size(config, "decoder_sparse_step", default=1):
            return parts.gated_mlp(name, config["intermediate_size"])
        mixture = parts.mixture(experts)
        routing = mixture.routing(
            f"{name}.gate", size(config, "num_experts_per_tok"), normalise=config.get("norm_topk_prob", False)
        )
        return mixture.build(routing, *mixture.matrices(f"{name}.experts", config["moe_intermediate_size"]))

    def block(layer: int, name: str, slot: KVSlot) -> Block:
        norms = parts.head_norms(f"{name}.self_attn", slot)
        attention = parts.attention(f"{name}.self_attn", slot, rope=rope, norms=norms)
        return parts.block(name, attention, feed_forward(f"{name}.mlp", layer))

    blocks = [block(number, *layer) for number, layer in enumerate(parts.layers("model.layers"))]
    return parts.decoder("model", blocks)
