"""GPT-Neo: alternating full and window layers, learned positions, and unscaled scores."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transom.checkpoint.spec import Config, KVSlot, ModelSpec
from transom.errors import SetupError
from transom.families.usual import attention_shape, layer_kinds, size, usual_spec

if TYPE_CHECKING:
    from transom.models.layers import Block, Decoder
    from transom.models.parts import Parts


def describe(config: Config) -> ModelSpec:
    listed = config
    if (runs := config.get("attention_types")) and not config.get("attention_layers"):
        try:
            listed = {**config, "attention_layers": [kind for kinds, count in runs for kind in kinds * count]}
        except (TypeError, ValueError) as error:
            raise SetupError("config.json: attention_types must list [kinds, repeats] pairs") from error
    windowed = replace(attention_shape(config), window=size(config, "window_size", default=256))
    spec = usual_spec(config, layer_kinds(listed, "attention_layers"), windowed=windowed, tied=True)
    return replace(spec, counts=spec.counts._replace(dense=spec.counts.dense * 2 // 3))  # it has no gates


def build(spec: ModelSpec, parts: Parts) -> Decoder:
    spec.require("activation_function", "gelu_new")
    weights, hidden, eps = parts.weights, spec.hidden_size, spec.config.get("layer_norm_epsilon", 1e-5)
    width = spec.config.get("intermediate_size") or 4 * hidden
    weights.checkpoint.ignore(r".*\.attention\.(masked_)?bias")  # causal masks

    def block(name: str, slot: KVSlot) -> Block:
        return parts.block(
            name,
            parts.attention(f"{name}.attn.attention", slot, scale=1.0, out="out_proj"),
            parts.gelu_mlp(f"{name}.mlp.c_fc", f"{name}.mlp.c_proj", width),
            norms=[weights.layer_norm(f"{name}.ln_{i}", hidden, eps) for i in (1, 2)],
        )

    blocks = [block(*layer) for layer in parts.layers("transformer.h")]
    norm = weights.layer_norm("transformer.ln_f", hidden, eps)
    model = parts.decoder("transformer", blocks, table="wte", norm=norm)
    positions = weights.tensor("transformer.wpe.weight", spec.max_positions, hidden)
    return replace(model, position_embeddings=positions)
