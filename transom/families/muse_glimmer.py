"""Muse Glimmer's text model: gated attention, and full layers with no positions."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transom.checkpoint.spec import Config, KVSlot, ModelSpec
from transom.errors import SetupError
from transom.families.usual import layer_count, rope_parameters, usual_spec, with_text_keys

if TYPE_CHECKING:
    from transom.models.layers import Block, Decoder
    from transom.models.parts import Parts

_DEFAULTS = {
    "head_dim": 128,
    "sliding_window": 2048,
    "rms_norm_eps": 1e-5,
    "post_norm_eps": 1e-8,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
    "final_logit_softcapping": 20.0,
}


def describe(outer: Config) -> ModelSpec:
    config = with_text_keys(outer, _DEFAULTS)
    spec = usual_spec(config, None if config.get("layer_types") else _usually_windowed(config), outer=outer)
    gates = layer_count(config) * spec.hidden_size * spec.full.query_heads * spec.full.value_dim
    return replace(spec, counts=spec.counts._replace(dense=spec.counts.dense + gates))


def _usually_windowed(config: Config) -> list[bool]:
    """Every fourth layer from the last is full."""
    return [from_last % 4 > 0 for from_last in reversed(range(layer_count(config)))]


def build(spec: ModelSpec, parts: Parts) -> Decoder:
    spec.require("hidden_activation", "silu")
    parts.weights.checkpoint.ignore(r"(model\.)?vision_(tower|adapter|projection)\..*")
    config, (stem, head), centred = spec.config, parts.text_model_names(), replace(parts, norm_offset=1.0)
    layers, rope = parts.layers(f"{stem}.layers"), parts.rope(rope_parameters(config, 10_000.0), spec.full)
    rotates = config.get("layer_rope_theta") or _usually_windowed(config)
    if len(rotates) != len(layers):
        raise SetupError(f"config.json: layer_rope_theta must list each of the {len(layers)} layers")

    def block(name: str, slot: KVSlot, rotated: bool) -> Block:
        attention = parts.attention(
            f"{name}.self_attn",
            slot,
            scale=config["qk_scale_factor"] * spec.full.key_dim**-0.5,
            rope=rope if rotated else None,
            norms=parts.weightless_head_norms(slot),
        )
        mlp = parts.gated_mlp(f"{name}.mlp", config["intermediate_size"])
        whole = centred.sandwich(name, attention, mlp, output_eps=config["post_norm_eps"])
        return replace(whole, attention_gate=parts.attention_gate(f"{name}.self_attn", slot))

    blocks = [block(*layer, bool(rotated)) for layer, rotated in zip(layers, rotates, strict=True)]
    # The head is linear, so the final norm can carry the logits' multiplier.
    gains = (
        parts.weights.tensor(f"{stem}.norm.weight", spec.hidden_size).float() * config["output_multiplier"]
    )
    model = parts.decoder(stem, blocks, head=head, norm=parts.norm_by(gains))
    capped = replace(model.head, cap=config["final_logit_softcapping"])
    return replace(model, head=capped, embedding_norm=parts.norm_by(gains.new_ones(spec.hidden_size)))
