"""gpt-oss: alternating window and full layers with sinks, YaRN, and biased experts with capped gates."""

from __future__ import annotations

from typing import TYPE_CHECKING

from transom.checkpoint.spec import Config, KVSlot, ModelSpec
from transom.families.usual import layer_kinds, number, rope_parameters, size, usual_spec

if TYPE_CHECKING:
    from transom.models.layers import Block, Decoder, FeedForward
    from transom.models.parts import Parts

_DEFAULTS = {"head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: Config) -> ModelSpec:
    if not (config.get("rope_scaling") or config.get("rope_parameters")):
        config = {**config, "rope_parameters": _YARN}
    return usual_spec({**_DEFAULTS, **config}, layer_kinds(config, period=2))


def build(spec: ModelSpec, parts: Parts) -> Decoder:
    config = spec.config
    rope = parts.rope(rope_parameters(config, 150_000.0), spec.full)

    def experts(name: str) -> FeedForward:
        mixture, width = (
            parts.mixture(size(config, "num_local_experts", "num_experts")),
            config["intermediate_size"],
        )
        form = mixture.form(
            "capped",
            limit=number(config, "swiglu_limit", 7.0),
            slope=number(config, "swiglu_alpha", 1.702),
            biases=mixture.alternating_biases(f"{name}.experts", width),
        )
        # A softmax of the chosen logits is a softmax of all, normalised over the chosen.
        routing = mixture.routing(
            f"{name}.router", size(config, "num_experts_per_tok"), normalise=True, biased=True
        )
        return mixture.build(routing, *mixture.alternating_matrices(f"{name}.experts", width), form)

    def block(name: str, slot: KVSlot) -> Block:
        attention = parts.attention(f"{name}.self_attn", slot, rope=rope, sinks="sinks")
        return parts.block(name, attention, experts(f"{name}.mlp"))

    return parts.decoder("model", [block(*layer) for layer in parts.layers("model.layers")])
