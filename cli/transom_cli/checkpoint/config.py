"""config.json in Xiaomi's spelling: the real window and head sizes on a much narrower model."""

from typing import Any

from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.tokenizer import END_OF_TURN, VOCAB_SIZE
from transom_cli.checkpoint.tower_config import tower_config

Config = dict[str, Any]
BLOCK = 128

_COMMON: Config = {
    # As narrow as leaves every FP8 quirk in place, and whole blocks for each of four ranks.
    "hidden_size": 256,
    "intermediate_size": 512,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "num_attention_heads": 8,
    "swa_num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB_SIZE,
    "eos_token_id": END_OF_TURN,
    # As published.
    "head_dim": 192,
    "swa_head_dim": 192,
    "v_head_dim": 128,
    "swa_v_head_dim": 128,
    "partial_rotary_factor": 0.334,
    "swa_rope_theta": 10_000,
    "sliding_window": 128,
    "sliding_window_size": 128,
    "attention_chunk_size": 128,
    "add_swa_attention_sink_bias": True,
    "add_full_attention_sink_bias": False,
    "attention_bias": False,
    "tie_word_embeddings": False,
    "layernorm_epsilon": 1e-5,
    "hidden_act": "silu",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": None,
    "routed_scaling_factor": None,
}
_FUSED: Config = {
    "model_type": "mimo_v2",
    "architectures": ["MiMoV2ForCausalLM"],
    "attention_projection_layout": "fused_qkv",
    "rope_theta": 10_000_000,
    "max_position_embeddings": 1_048_576,
}
_RELEASES: dict[str, Config] = {
    "flash": {
        "model_type": "mimo_v2_flash",
        "architectures": ["MiMoV2FlashForCausalLM"],
        "rope_theta": 5_000_000,
        "max_position_embeddings": 262_144,
        "attention_value_scale": 0.707,
        "swa_num_key_value_heads": 4,
        "torch_dtype": "bfloat16",
    },
    "v2.5": _FUSED | {"attention_value_scale": 0.707, "swa_num_key_value_heads": 4, "dtype": "bfloat16"},
    "pro": _FUSED | {"attention_value_scale": 0.612, "swa_num_key_value_heads": 2, "torch_dtype": "bfloat16"},
}


def model_config(settings: CheckpointSettings) -> Config:
    full = _full_layers(settings)
    layers = range(full[-1] + 1)
    config = _COMMON | _RELEASES[settings.layout]
    config["num_hidden_layers"] = len(layers)
    config["hybrid_layer_pattern"] = [int(layer not in full) for layer in layers]
    config["moe_layer_freq"] = [int(layer > 0) for layer in layers]
    if settings.layout == "v2.5":
        config |= tower_config(config["hidden_size"])
    if settings.weights == "fp8":
        config["quantization_config"] = _quantisation(settings.layout, layers)
    return config


def _full_layers(settings: CheckpointSettings) -> list[int]:
    """The last layer is always one of them."""
    if settings.size == "tiny":
        return [0, 2]
    if settings.layout == "pro":
        return [0, 7, 15, 23, 31, 39, 47, 55, 62, 69]
    return [0, 5, 11, 17, 23, 29, 35, 41, 47]


def _quantisation(layout: str, layers: range) -> Config:
    unquantised = [f"model.layers.{layer}" for layer in layers]
    if layout != "flash":
        unquantised.append("model.decoder")  # SGLang's name for an MTP layer
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "ignored_layers": [f"{stem}.self_attn.o_proj" for stem in unquantised],
    } | ({"store_dtype": "fp8"} if layout == "v2.5" else {})
