"""MiMo-V2's text model and MTP layers, from Xiaomi's config keys or from transformers' own."""

import torch

from transom.checkpoint.spec import ModelSpec
from transom.errors import SetupError
from transom.kernels.operands import Routing, Weight
from transom.models.layers import Attention, Block, Decoder, DraftLayer
from transom.models.mimo_qkv import mimo_qkv
from transom.models.moe import MixtureOfExperts
from transom.models.parts import attention_output, embedding_and_head, gated_mlp
from transom.models.rope import Rope
from transom.models.weights import Weights


def build(spec: ModelSpec, weights: Weights) -> Decoder:
    for key, supported in {"hidden_act": "silu", "scoring_func": "sigmoid", "n_group": 1}.items():
        spec.require(key, supported)
    spec.require("n_shared_experts", 0)
    weights.checkpoint.ignore(r"(visual|audio_encoder|speech_embeddings)\..*")
    weights.checkpoint.ignore(rf"model\.mtp\.layers\.[{spec.draft_layers}-9]\..*")
    config, hidden, layers = spec.config, spec.hidden_size, len(spec.windowed_layers)
    eps = config.get("layernorm_epsilon") or config.get("rms_norm_eps", 1e-5)
    kinds = config.get("moe_layer_freq") or config["mlp_layer_types"]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise SetupError(f"config.json: moe_layer_freq must list each of the {layers} layers")
    ropes = {windowed: _rope(spec, windowed, weights.device) for windowed in (False, True)}

    def block(name: str, windowed: bool, sparse: bool, second_norm: str) -> Block:
        return Block(
            weights.rms_norm(f"{name}.input_layernorm", hidden, eps),
            _attention(spec, weights, f"{name}.self_attn", windowed, ropes[windowed]),
            weights.rms_norm(f"{name}.{second_norm}", hidden, eps),
            _experts(spec, weights, f"{name}.mlp")
            if sparse
            else gated_mlp(weights, f"{name}.mlp", hidden, config["intermediate_size"]),
        )

    def draft_layer(name: str) -> DraftLayer:
        return DraftLayer(
            weights.rms_norm(f"{name}.enorm", hidden, eps),
            weights.rms_norm(f"{name}.hnorm", hidden, eps),
            weights.linear([weights.matrix(f"{name}.eh_proj", hidden, 2 * hidden, usually_fp8=False)]),
            block(name, True, False, "pre_mlp_layernorm"),
            weights.rms_norm(f"{name}.final_layernorm", hidden, eps),
        )

    blocks = [
        block(f"model.layers.{layer}", windowed, kinds[layer] in (1, "sparse"), "post_attention_layernorm")
        for layer, windowed in enumerate(spec.windowed_layers)
    ]
    drafts = [draft_layer(f"model.mtp.layers.{layer}") for layer in range(spec.draft_layers)]
    embedding, head = embedding_and_head(spec, weights, "model.embed_tokens", tied=False)
    return Decoder(embedding, blocks, weights.rms_norm("model.norm", hidden, eps), head, drafts)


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
        spelling = "sinks" if weights.checkpoint.has(f"{name}.sinks") else "attention_sink_bias"
        own = weights.mesh.tensor.heads(shape).queries
        sinks = weights.tensor(f"{name}.{spelling}", shape.query_heads, share=own).float()
    return Attention(
        weights.kernels,
        qkv=mimo_qkv(spec, weights, name, shape),
        out=attention_output(weights, f"{name}.o_proj", spec.hidden_size, shape),
        scale=shape.key_dim**-0.5,
        window=shape.window,
        rope=rope,
        sinks=sinks,
        value_scale=spec.config.get("attention_value_scale", 0.707) or 1.0,
    )


def _experts(spec: ModelSpec, weights: Weights, name: str) -> MixtureOfExperts:
    config, hidden, world = spec.config, spec.hidden_size, weights.mesh.world
    count, width = config["n_routed_experts"], config["moe_intermediate_size"]
    if world.size > count:
        raise SetupError(f"--tp times --dp is {world.size} ranks, more than the model's {count} experts")
    own = world.share(count)
    up: Weight
    down: Weight
    if weights.checkpoint.has(f"{name}.experts.gate_up_proj"):  # transformers' own layout
        up = weights.tensor(f"{name}.experts.gate_up_proj", count, 2 * width, hidden, share=own)
        down = weights.tensor(f"{name}.experts.down_proj", count, hidden, width, share=own)
    else:
        experts = [f"{name}.experts.{index}" for index in range(count)]
        ups = [
            [weights.matrix(f"{e}.{part}_proj", width, hidden) for part in ("gate", "up")] for e in experts
        ]
        downs = [[weights.matrix(f"{e}.down_proj", hidden, width)] for e in experts]
        up, down = weights.stack(ups[own.start : own.stop]), weights.stack(downs[own.start : own.stop])
    routing = Routing(
        weights.tensor(f"{name}.gate.weight", count, hidden, stored_as=torch.float32).float(),
        weights.tensor(f"{name}.gate.e_score_correction_bias", count, stored_as=torch.float32).float(),
        experts_per_token=config["num_experts_per_tok"],
        normalise=config.get("norm_topk_prob", True),
        scale=config.get("routed_scaling_factor") or 1.0,
        tally=torch.zeros(count, dtype=torch.int64, device=weights.device),
    )
    held = weights.kernels.experts(up, down, own.start, weights.dtype)
    return MixtureOfExperts(weights.kernels.router(routing), routing.tally, held, weights.mesh)
