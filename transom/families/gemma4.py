"""Gemma 4's text model in every size, alone or out of a checkpoint that also has towers."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transom.checkpoint.spec import AttentionShape, Config, KVSlot, ModelSpec, WeightCounts
from transom.errors import SetupError
from transom.families.gemma_images import gemma4_media
from transom.families.usual import attention_shape, layer_kinds, size, usual_spec, with_text_keys

if TYPE_CHECKING:
    from transom.models.layers import Block, Decoder
    from transom.models.moe import MixtureOfExperts
    from transom.models.parts import Parts

_DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
}
_UNIFIED_DEFAULTS = _DEFAULTS | {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_ROPES: Config = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_theta": 1e4},
}
_TOWERS = r"(model\.)?(vision_tower|vision_embedder|embed_vision)\..*"


def describe(outer: Config) -> ModelSpec:
    config = with_text_keys(outer, _UNIFIED_DEFAULTS if "unified" in outer["model_type"] else _DEFAULTS)
    kinds = [*layer_kinds(config, period=6)[:-1], False]  # transformers makes the last layer full
    sharing = size(config, "num_kv_shared_layers", default=0, least=0)
    if sharing >= len(kinds) or set(kinds[: len(kinds) - sharing]) != set(kinds):
        raise SetupError(f"config.json: num_kv_shared_layers = {sharing} leaves some layers no KV to read")
    sees = bool(config.get("vision_config"))
    both_ways = sees and config.get("use_bidirectional_attention") == "vision"
    spec = usual_spec(
        config,
        kinds,
        full=_shape(config, kinds, windowed=False),
        windowed=replace(_shape(config, kinds, windowed=True), sees_whole_images=both_ways),
        sharing_layers=sharing,
        tied=True,
        outer=outer,
    )
    return replace(spec, counts=_counts(spec), media_kinds=gemma4_media(config), tower_tensors=_TOWERS)


def _shape(config: Config, kinds: list[bool], *, windowed: bool) -> AttentionShape:
    """The hub's configs have keys for the full layers, and transformers saves changes by layer."""
    if (by_layer := config.get("per_layer_config")) is None:
        changes = {"head_dim": config.get("global_head_dim", 512)}
        if config.get("attention_k_eq_v") and (heads := config.get("num_global_key_value_heads")):
            changes["num_key_value_heads"] = heads
        by_layer = {layer: changes for layer, kind in enumerate(kinds) if not kind}
    by_layer = {int(layer): changes for layer, changes in by_layer.items()}
    own = [by_layer.get(layer) or {} for layer, kind in enumerate(kinds) if kind == windowed] or [{}]
    if any(changes != own[0] or changes.keys() - {"head_dim", "num_key_value_heads"} for changes in own):
        raise SetupError(
            "config.json: per_layer_config may set only head_dim and num_key_value_heads, "
            "alike in all layers of a kind"
        )
    return attention_shape({**config, **own[0]})


def _mlp_width(config: Config, slot: KVSlot) -> int:
    return size(config, "intermediate_size") * (
        2 if config.get("use_double_wide_mlp") and not slot.is_own else 1
    )


def _counts(spec: ModelSpec) -> WeightCounts:
    config, hidden = spec.config, spec.hidden_size
    layer_inputs = len(spec.windowed_layers) * (config["hidden_size_per_layer_input"] or 0)
    dense = 3 * hidden * (layer_inputs + sum(_mlp_width(config, slot) for slot in spec.kv_slots))
    tables = spec.counts.tables + config["vocab_size_per_layer_input"] * layer_inputs
    if not config.get("enable_moe_block"):
        return WeightCounts(dense, tables)
    return spec.counts._replace(dense=dense, tables=tables, experts_per_token=size(config, "top_k_experts"))


def build(spec: ModelSpec, parts: Parts) -> Decoder:
    spec.require("hidden_activation", "gelu_pytorch_tanh")
    spec.require("use_bidirectional_attention", "vision")
    config, weights, (stem, head) = spec.config, parts.weights, parts.text_model_names()
    weights.checkpoint.ignore(r"(model\.)?(audio_tower|embed_audio)\..*")
    rope_by_kind = config.get("rope_parameters") or _ROPES
    ropes = {
        windowed: parts.rope(
            rope_by_kind["sliding_attention" if windowed else "full_attention"], spec.shape(windowed)
        )
        for windowed in set(spec.windowed_layers)
    }

    def block(name: str, slot: KVSlot) -> Block:
        if not slot.is_own:  # published checkpoints have them all the same
            weights.checkpoint.ignore(rf"{name}\.self_attn\.[kv]_(proj|norm)\..*")
        attention = parts.attention(
            f"{name}.self_attn",
            slot,
            scale=1.0,
            rope=ropes[slot.windowed],
            norms=parts.head_norms(f"{name}.self_attn", slot, of_values=True),
            keys_are_values=bool(config.get("attention_k_eq_v")) and not slot.windowed,
        )
        mlp = parts.gated_mlp(f"{name}.mlp", _mlp_width(config, slot), gelu=True)
        beside = parts.beside(name, _experts(spec, parts, name)) if config.get("enable_moe_block") else None
        scale = weights.tensor(f"{name}.layer_scalar", 1).to(weights.dtype)
        return replace(parts.sandwich(name, attention, mlp), beside=beside, output_scale=scale)

    blocks = [block(*layer) for layer in parts.layers(f"{stem}.layers")]
    model = parts.decoder(stem, blocks, head=head, scale=spec.hidden_size**0.5)
    model = replace(model, head=replace(model.head, cap=config.get("final_logit_softcapping")))
    if width := config["hidden_size_per_layer_input"]:
        model = replace(model, layer_inputs=parts.layer_inputs(stem, width))
    return model


def _experts(spec: ModelSpec, parts: Parts, name: str) -> MixtureOfExperts:
    """The router and the experts read the state from before the MLP's norm, each through its own norm."""
    config, hidden = spec.config, spec.hidden_size
    mixture = parts.mixture(size(config, "num_experts"))
    routing = replace(
        mixture.routing(f"{name}.router.proj", config["top_k_experts"], normalise=True),
        expert_scales=parts.weights.tensor(
            f"{name}.router.per_expert_scale", size(config, "num_experts")
        ).float(),
    )
    matrices = mixture.matrices(f"{name}.experts", size(config, "moe_intermediate_size"))
    return replace(
        mixture.build(routing, *matrices, mixture.form("gelu")),
        router_norm=parts.norm_by(
            parts.weights.tensor(f"{name}.router.scale", hidden).float() * hidden**-0.5
        ),
        experts_norm=parts.norm(f"{name}.pre_feedforward_layernorm_2"),
    )
