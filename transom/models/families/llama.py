"""Llama and its kin, such as SmolLM2: full attention only."""

from transom.checkpoint.spec import ModelSpec
from transom.models.layers import Attention, Block, Decoder
from transom.models.parts import attention_output, embedding_and_head, gated_mlp, split_qkv
from transom.models.rope import Rope
from transom.models.weights import Weights


def build(spec: ModelSpec, weights: Weights, stem: str = "model") -> Decoder:
    spec.require("hidden_act", "silu")
    config, hidden, shape = spec.config, spec.hidden_size, spec.full
    eps = config.get("rms_norm_eps", 1e-6)
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = Rope({"rope_theta": config.get("rope_theta", 10_000.0), **scaling}, shape.key_dim, weights.device)

    def block(name: str) -> Block:
        attention = Attention(
            weights.kernels,
            qkv=split_qkv(weights, f"{name}.self_attn", hidden, shape),
            out=attention_output(weights, f"{name}.self_attn.o_proj", hidden, shape),
            scale=shape.key_dim**-0.5,
            rope=rope,
        )
        return Block(
            weights.rms_norm(f"{name}.input_layernorm", hidden, eps),
            attention,
            weights.rms_norm(f"{name}.post_attention_layernorm", hidden, eps),
            gated_mlp(weights, f"{name}.mlp", hidden, config["intermediate_size"]),
        )

    blocks = [block(f"{stem}.layers.{layer}") for layer in range(len(spec.windowed_layers))]
    embedding, head = embedding_and_head(spec, weights, f"{stem}.embed_tokens", tied=False)
    return Decoder(embedding, blocks, weights.rms_norm(f"{stem}.norm", hidden, eps), head)
