"""Gemma 3's text model, alone or out of a checkpoint that also has the vision tower."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transom.checkpoint.spec import Config, KVSlot, ModelSpec
from transom.families.gemma_images import gemma3_media
from transom.families.usual import attention_shape, usual_spec, with_text_keys

if TYPE_CHECKING:
    from transom.models.layers import Block, Decoder
    from transom.models.parts import Parts

_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}
_TOWERS = r"(model\.)?(vision_tower|multi_modal_projector)\..*"


def describe(outer: Config) -> ModelSpec:
    config = with_text_keys(outer, _DEFAULTS)
    sees = bool(config.get("vision_config"))
    shape = replace(attention_shape(config), sees_whole_images=sees)
    spec = usual_spec(config, full=shape, windowed=shape, tied=True, outer=outer)
    return replace(spec, media_kinds=gemma3_media(config), tower_tensors=_TOWERS)


def build(spec: ModelSpec, parts: Parts) -> Decoder:
    spec.require("hidden_activation", "gelu_pytorch_tanh")
    spec.require("use_bidirectional_attention", False)
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        spec.require(key, None)
    config, (stem, head), parts = spec.config, parts.text_model_names(), replace(parts, norm_offset=1.0)
    ropes = [parts.rope(_rope(config, windowed), spec.full) for windowed in (False, True)]

    def block(name: str, slot: KVSlot) -> Block:
        attention = parts.attention(
            f"{name}.self_attn",
            slot,
            scale=config["query_pre_attn_scalar"] ** -0.5,
            rope=ropes[slot.windowed],
            norms=parts.head_norms(f"{name}.self_attn", slot),
        )
        mlp = parts.gated_mlp(f"{name}.mlp", config["intermediate_size"], gelu=True)
        return parts.sandwich(name, attention, mlp)

    blocks = [block(*layer) for layer in parts.layers(f"{stem}.layers")]
    return parts.decoder(stem, blocks, head=head, scale=spec.hidden_size**0.5)


def _rope(config: Config, windowed: bool) -> Config:
    theta = config.get("rope_local_base_freq", 1e4) if windowed else config.get("rope_theta", 1e6)
    own = (config.get("rope_parameters") or {}).get("sliding_attention" if windowed else "full_attention")
    scaling = None if windowed else config.get("rope_scaling")
    return {"rope_theta": theta, **(own or {}), **(scaling or {})}
