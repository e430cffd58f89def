"""MiMo-V2's text model and MTP layers, from Xiaomi's config keys or from transformers' own."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transom.checkpoint.spec import AttentionShape, Config, KVSlot, MediaKind, ModelSpec
from transom.errors import SetupError
from transom.families.mimo_qkv import mimo_qkv
from transom.families.usual import attention_shape, layer_kinds, rope_parameters, size, usual_spec

if TYPE_CHECKING:
    from transom.models.layers import Attention, Block, Decoder, DraftLayer, FeedForward
    from transom.models.parts import Parts
    from transom.models.rope import Rope


_TOWERS = r"(visual|audio_encoder|speech_embeddings)\..*"


def describe(config: Config) -> ModelSpec:
    full, window = attention_shape(config), None
    if config.get("sliding_window_size") is not None:
        window = size(config, "sliding_window_size") + 1  # this key leaves out the query itself
    windowed = AttentionShape(
        layers=0,
        query_heads=size(config, "swa_num_attention_heads", default=full.query_heads),
        # transformers has no key for them: it always doubles the full layers' count.
        kv_heads=size(config, "swa_num_key_value_heads", default=2 * full.kv_heads),
        key_dim=size(config, "swa_head_dim", default=full.key_dim),
        value_dim=size(config, "swa_v_head_dim", default=full.value_dim),
        window=window,
    )
    kinds: tuple[MediaKind, ...] = ()
    if config.get("processor_config") and config.get("vision_config"):
        kinds = ("image", "video", "audio") if config.get("audio_config") else ("image", "video")
    spec = usual_spec(config, layer_kinds(config, "hybrid_layer_pattern"), windowed=windowed)
    return replace(spec, published_drafts=3, media_kinds=frozenset(kinds), tower_tensors=_TOWERS)


def build(spec: ModelSpec, parts: Parts) -> Decoder:
    for key, supported in {"hidden_act": "silu", "scoring_func": "sigmoid", "n_group": 1}.items():
        spec.require(key, supported)
    spec.require("n_shared_experts", 0)
    config, layers = spec.config, parts.layers("model.layers")
    parts = replace(parts, eps=config.get("layernorm_epsilon") or config.get("rms_norm_eps", 1e-5))
    parts.weights.checkpoint.ignore(rf"model\.mtp\.layers\.[{spec.draft_layers}-9]\..*")
    kinds = config.get("moe_layer_freq") or config["mlp_layer_types"]
    if not isinstance(kinds, list) or len(kinds) != len(layers):
        raise SetupError(f"config.json: moe_layer_freq must list each of the {len(layers)} layers")
    ropes = [parts.rope(_rope(config, windowed), spec.shape(windowed)) for windowed in (False, True)]

    def block(name: str, slot: KVSlot, sparse: bool, second_norm: str = "post_attention_layernorm") -> Block:
        return parts.block(
            name,
            _attention(spec, parts, f"{name}.self_attn", slot, ropes[slot.windowed]),
            _experts(config, parts, f"{name}.mlp")
            if sparse
            else parts.gated_mlp(f"{name}.mlp", config["intermediate_size"]),
            norms=[parts.norm(f"{name}.input_layernorm"), parts.norm(f"{name}.{second_norm}")],
        )

    def draft_layer(name: str, slot: KVSlot) -> DraftLayer:
        return parts.draft_layer(name, block(name, slot, False, "pre_mlp_layernorm"))

    blocks = [block(*layer, kind in (1, "sparse")) for layer, kind in zip(layers, kinds, strict=True)]
    drafts = [
        draft_layer(f"model.mtp.layers.{k}", slot) for k, slot in enumerate(spec.kv_slots[len(layers) :])
    ]
    return replace(parts.decoder("model", blocks), draft_layers=drafts)


def _rope(config: Config, windowed: bool) -> Config:
    parameters = {"partial_rotary_factor": config.get("partial_rotary_factor") or 0.334}
    kind = "sliding_attention" if windowed else "full_attention"
    if native := (config.get("rope_parameters") or {}).get(kind):
        return {**parameters, **native}
    theta = config["swa_rope_theta" if windowed else "rope_theta"]
    return {**parameters, **rope_parameters(config, theta), "rope_theta": theta}


def _attention(spec: ModelSpec, parts: Parts, name: str, slot: KVSlot, rope: Rope) -> Attention:
    sinks, key = None, "add_swa_attention_sink_bias" if slot.windowed else "add_full_attention_sink_bias"
    if spec.config.get(key, slot.windowed):
        sinks = "sinks" if parts.weights.checkpoint.has(f"{name}.sinks") else "attention_sink_bias"
    qkv = mimo_qkv(spec, parts.weights, name, spec.shape(slot.windowed))
    attention = parts.attention(name, slot, rope=rope, sinks=sinks, qkv=qkv, plain_out=True)
    return replace(attention, value_scale=spec.config.get("attention_value_scale", 0.707) or 1.0)


def _experts(config: Config, parts: Parts, name: str) -> FeedForward:
    mixture = parts.mixture(config["n_routed_experts"])
    routing = mixture.sigmoid_routing(
        f"{name}.gate", config["num_experts_per_tok"], normalise=config.get("norm_topk_prob", True)
    )
    return mixture.build(
        replace(routing, scale=config.get("routed_scaling_factor") or 1.0),
        *mixture.matrices(f"{name}.experts", config["moe_intermediate_size"]),
    )
