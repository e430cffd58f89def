"""MiMo-V2's text model, from Xiaomi's config keys or from transformers' own."""

import torch

from transom.kernels.reference import Linear
from transom.models.layers import (
    MLP,
    Attention,
    Block,
    Decoder,
    embeddings_and_head,
    gated_mlp,
    qkv_projection,
)
from transom.models.moe import MixtureOfExperts
from transom.models.rope import Rope
from transom.models.weights import Weights
from transom.spec import AttentionShape, ModelSpec


def build(spec: ModelSpec, weights: Weights) -> Decoder:
    for key, supported in {"hidden_act": "silu", "scoring_func": "sigmoid", "n_group": 1}.items():
        spec.require(key, supported)
    spec.require("n_shared_experts", 0)
    config, hidden = spec.config, spec.hidden_size
    eps = config.get("layernorm_epsilon") or config.get("rms_norm_eps", 1e-5)
    kinds = config.get("moe_layer_freq") or config["mlp_layer_types"]
    ropes = {windowed: _rope(spec, windowed, weights.device) for windowed in (False, True)}

    def block(layer: int, windowed: bool) -> Block:
        name = f"model.layers.{layer}"
        return Block(
            weights.rms_norm(f"{name}.input_layernorm", hidden, eps),
            _attention(spec, weights, f"{name}.self_attn", windowed, ropes[windowed]),
            weights.rms_norm(f"{name}.post_attention_layernorm", hidden, eps),
            _experts(spec, weights, f"{name}.mlp")
            if kinds[layer] in (1, "sparse")
            else gated_mlp(weights, f"{name}.mlp", hidden, config["intermediate_size"]),
        )

    blocks = [block(layer, windowed) for layer, windowed in enumerate(spec.windowed_layers)]
    embeddings, head = embeddings_and_head(spec, weights, "model.embed_tokens", tied=False)
    return Decoder(weights.dtype, embeddings, blocks, weights.rms_norm("model.norm", hidden, eps), head)


def _rope(spec: ModelSpec, windowed: bool, device: torch.device) -> Rope:
    config = spec.config
    parameters = {"partial_rotary_factor": config.get("partial_rotary_factor") or 0.334}
    if native := (config.get("rope_parameters") or {}).get(
        "sliding_attention" if windowed else "full_attention"
    ):
        parameters |= native
    else:
        parameters |= config.get("rope_scaling") or {}
        parameters["rope_theta"] = config["swa_rope_theta" if windowed else "rope_theta"]
    return Rope(parameters, (spec.windowed if windowed else spec.full).key_dim, device)


def _attention(spec: ModelSpec, weights: Weights, name: str, windowed: bool, rope: Rope) -> Attention:
    shape = spec.windowed if windowed else spec.full
    sinks = None
    if spec.config.get(
        "add_swa_attention_sink_bias" if windowed else "add_full_attention_sink_bias", windowed
    ):
        spelling = "sinks" if f"{name}.sinks" in weights else "attention_sink_bias"
        sinks = weights.tensor(f"{name}.{spelling}", shape.query_heads).float()
    fused = f"{name}.qkv_proj.weight" in weights
    return Attention(
        weights.kernels,
        qkv=_fused_qkv(spec, weights, name, shape)
        if fused
        else qkv_projection(weights, name, spec.hidden_size, shape),
        out=weights.linear(shape.query_heads * shape.value_dim, {f"{name}.o_proj": spec.hidden_size}),
        scale=shape.key_dim**-0.5,
        window=shape.window,
        rope=rope,
        sinks=sinks,
        value_scale=spec.config.get("attention_value_scale", 0.707) or 1.0,
    )


def _fused_qkv(spec: ModelSpec, weights: Weights, name: str, shape: AttentionShape) -> Linear:
    """The rows are one [Q | K | V] chunk for each KV head of the full layers, in window layers too."""
    chunks = spec.full.kv_heads
    sizes = [
        shape.query_heads * shape.key_dim,
        shape.kv_heads * shape.key_dim,
        shape.kv_heads * shape.value_dim,
    ]
    fused = weights.tensor(f"{name}.qkv_proj.weight", sum(sizes), spec.hidden_size).unflatten(0, (chunks, -1))
    parts = fused.split([size // chunks for size in sizes], dim=1)
    return weights.pack(torch.cat([part.flatten(0, 1) for part in parts]))


def _experts(spec: ModelSpec, weights: Weights, name: str) -> MixtureOfExperts:
    config, hidden = spec.config, spec.hidden_size
    count, width = config["n_routed_experts"], config["moe_intermediate_size"]
    if f"{name}.experts.gate_up_proj" in weights:  # transformers' own layout
        ups = weights.tensor(f"{name}.experts.gate_up_proj", count, 2 * width, hidden)
        downs = weights.tensor(f"{name}.experts.down_proj", count, hidden, width)
        experts = [
            MLP(weights.pack(ups[i]), weights.kernels.silu_gate, weights.pack(downs[i])) for i in range(count)
        ]
    else:
        experts = [gated_mlp(weights, f"{name}.experts.{i}", hidden, width) for i in range(count)]
    return MixtureOfExperts(
        router=weights.kernels.linear(
            weights.tensor(f"{name}.gate.weight", count, hidden), None, torch.float32
        ),
        choice_bias=weights.tensor(f"{name}.gate.e_score_correction_bias", count).float(),
        experts=experts,
        experts_per_token=config["num_experts_per_tok"],
        normalise=config.get("norm_topk_prob", True),
        scale=config.get("routed_scaling_factor") or 1.0,
    )
