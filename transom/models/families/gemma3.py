"""Gemma 3's text model, alone or out of a checkpoint that also has the vision tower."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.checkpoint.spec import ModelSpec
from transom.kernels.reference import Linear
from transom.models.layers import Attention, Block, Decoder, Norm
from transom.models.parts import attention_output, embedding_and_head, gated_mlp, split_qkv
from transom.models.rope import Rope
from transom.models.weights import Weights

# The text model's prefix and its head's name, in the layouts that transformers has written.
_LAYOUTS = [("language_model.model", "language_model.lm_head"), ("model.language_model", "lm_head")]


@dataclass(frozen=True, slots=True)
class _NormedOutput:
    linear: Linear
    norm: Norm

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.norm(self.linear(x), residual=residual)


@dataclass(frozen=True, slots=True)
class _NormedHeads:
    qkv: Linear
    gains: Tensor  # float32 [query heads + KV heads, key dim]
    eps: float

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = self.qkv(x, residual)
        heads = out[:, : self.gains.numel()].unflatten(1, self.gains.shape)
        torch.mul(F.rms_norm(heads.float(), self.gains.shape[1:], None, self.eps), self.gains, out=heads)
        return out


def build(spec: ModelSpec, weights: Weights) -> Decoder:
    spec.require("hidden_activation", "gelu_pytorch_tanh")
    spec.require("use_bidirectional_attention", False)
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        spec.require(key, None)
    weights.checkpoint.ignore(r"(model\.)?(vision_tower|multi_modal_projector)\..*")
    layouts = (layout for layout in _LAYOUTS if weights.checkpoint.has(f"{layout[0]}.norm.weight"))
    prefix, head_name = next(layouts, ("model", "lm_head"))
    config, hidden, eps = spec.config, spec.hidden_size, spec.config.get("rms_norm_eps", 1e-6)
    ropes = {windowed: _rope(spec, windowed, weights.device) for windowed in (False, True)}

    def norm(name: str) -> Norm:
        return weights.rms_norm(name, hidden, eps, offset=1.0)

    def block(name: str, windowed: bool) -> Block:
        shape = spec.windowed if windowed else spec.full
        heads = weights.mesh.tensor.heads(shape)
        gains = [
            weights.tensor(f"{name}.self_attn.{part}_norm.weight", shape.key_dim).float().expand(len(own), -1)
            for part, own in (("q", heads.queries), ("k", heads.kv))
        ]
        out = attention_output(weights, f"{name}.self_attn.o_proj", hidden, shape)
        attention = Attention(
            weights.kernels,
            qkv=_NormedHeads(
                split_qkv(weights, f"{name}.self_attn", hidden, shape), 1 + torch.cat(gains), eps
            ),
            out=_NormedOutput(out, norm(f"{name}.post_attention_layernorm")),
            scale=config["query_pre_attn_scalar"] ** -0.5,
            window=shape.window,
            rope=ropes[windowed],
        )
        mlp = gated_mlp(
            weights, f"{name}.mlp", hidden, config["intermediate_size"], weights.kernels.gelu_gate
        )
        mlp = replace(mlp, down=_NormedOutput(mlp.down, norm(f"{name}.post_feedforward_layernorm")))
        return Block(
            norm(f"{name}.input_layernorm"), attention, norm(f"{name}.pre_feedforward_layernorm"), mlp
        )

    blocks = [
        block(f"{prefix}.layers.{layer}", windowed) for layer, windowed in enumerate(spec.windowed_layers)
    ]
    embedding, head = embedding_and_head(
        spec, weights, f"{prefix}.embed_tokens", tied=True, head=head_name, scale=hidden**0.5
    )
    return Decoder(embedding, blocks, norm(f"{prefix}.norm"), head)


def _rope(spec: ModelSpec, windowed: bool, device: torch.device) -> Rope:
    config, kind = spec.config, "sliding_attention" if windowed else "full_attention"
    parameters = {
        "rope_theta": config.get("rope_local_base_freq", 1e4) if windowed else config.get("rope_theta", 1e6)
    }
    parameters |= (config.get("rope_parameters") or {}).get(kind) or {}
    if not windowed:
        parameters |= config.get("rope_scaling") or {}
    return Rope(parameters, spec.full.key_dim, device)
