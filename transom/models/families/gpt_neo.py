"""GPT-Neo: alternating full and window layers, learned positions, and unscaled scores."""

from functools import partial

import torch.nn.functional as F

from transom.checkpoint.spec import ModelSpec
from transom.models.layers import MLP, Attention, Block, Decoder
from transom.models.parts import attention_output, embedding_and_head, split_qkv
from transom.models.weights import Weights


def build(spec: ModelSpec, weights: Weights) -> Decoder:
    spec.require("activation_function", "gelu_new")
    hidden, eps = spec.hidden_size, spec.config.get("layer_norm_epsilon", 1e-5)
    width = spec.config.get("intermediate_size") or 4 * hidden

    weights.checkpoint.ignore(r".*\.attention\.(masked_)?bias")  # causal masks
    inner = weights.mesh.tensor.share(width)

    def block(name: str, windowed: bool) -> Block:
        shape = spec.windowed if windowed else spec.full
        attention = Attention(
            weights.kernels,
            qkv=split_qkv(weights, f"{name}.attn.attention", hidden, shape),
            out=attention_output(weights, f"{name}.attn.attention.out_proj", hidden, shape),
            scale=1.0,
            window=shape.window,
        )
        mlp = MLP(
            weights.linear([weights.matrix(f"{name}.mlp.c_fc", width, hidden).cut(inner)]),
            partial(F.gelu, approximate="tanh"),
            weights.summed_linear(weights.matrix(f"{name}.mlp.c_proj", hidden, width), inner),
        )
        first_norm, second_norm = (weights.layer_norm(f"{name}.ln_{i}", hidden, eps) for i in (1, 2))
        return Block(first_norm, attention, second_norm, mlp)

    blocks = [
        block(f"transformer.h.{layer}", windowed) for layer, windowed in enumerate(spec.windowed_layers)
    ]
    embedding, head = embedding_and_head(spec, weights, "transformer.wte", tied=True)
    norm = weights.layer_norm("transformer.ln_f", hidden, eps)
    positions = weights.tensor("transformer.wpe.weight", spec.max_positions, hidden)
    return Decoder(embedding, blocks, norm, head, position_embeddings=positions)
