"""Small seeded models of the newer families, in which every norm, bias, sink and scale changes the output.

No value is transformers' default, so none can be right by accident. No window is a multiple of a page.
"""

import copy

import torch
import transformers

from tests.seeded import packing, small_mimo

WINDOW = 13
_SIZES = {
    "vocab_size": small_mimo.VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-2,
    "bos_token_id": None,
    "eos_token_id": small_mimo.END_OF_TURN,
}
_YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 16.0, "original_max_position_embeddings": 256}
_QWEN3 = _SIZES | {"num_hidden_layers": 3, "rope_parameters": {"rope_type": "default", "rope_theta": 700.0}}
# Wide enough for several blocks of scales, and for two ranks to split them.
_QWEN3_MOE = _QWEN3 | {
    "hidden_size": 160,
    "intermediate_size": 256,
    "head_dim": 64,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 144,
    "norm_topk_prob": True,
    "mlp_only_layers": [1],
}
_GPT_OSS = _SIZES | {
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "rope_parameters": _YARN | {"truncate": False},
}


def layer_types(pattern):
    return ["sliding_attention" if kind == "w" else "full_attention" for kind in pattern]


GEMMA4 = _SIZES | {
    "num_hidden_layers": 5,
    "layer_types": layer_types("wwfwf"),
    "sliding_window": WINDOW,
    "global_head_dim": 64,
    "final_logit_softcapping": 5.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_DENSE = GEMMA4 | _KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0}
GEMMA4_MOE = GEMMA4_DENSE | {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 24,
}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 8,
    "layer_types": layer_types("wwfwfwwf"),
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": small_mimo.VOCAB_SIZE,
}
_MUSE_GLIMMER = {
    "text_config": _SIZES
    | {
        "num_hidden_layers": 5,
        "sliding_window": WINDOW,
        "rope_parameters": {"rope_type": "default", "rope_theta": 700.0},
        "qk_scale_factor": 1.7,
        "output_multiplier": 0.8,
        "final_logit_softcapping": 5.0,
        "post_norm_eps": 0.2,
    },
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
    "out_hidden_size": 64,
    "projector_hidden_size": 8,
}

# The name of transformers' class, and the settings of its config.
MODELS = {
    "qwen3": ("Qwen3ForCausalLM", _QWEN3 | {"tie_word_embeddings": True}),
    "qwen3-yarn": ("Qwen3ForCausalLM", _QWEN3 | {"rope_parameters": _YARN, "attention_bias": True}),
    "qwen3-sliding": (
        "Qwen3ForCausalLM",
        _QWEN3 | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen3-moe": ("Qwen3MoeForCausalLM", _QWEN3_MOE),
    "qwen3-unnormalised": (
        "Qwen3MoeForCausalLM",
        _QWEN3_MOE | {"norm_topk_prob": False, "decoder_sparse_step": 3},
    ),
    "gpt-oss": ("GptOssForCausalLM", _GPT_OSS),
    "gemma4-dense": ("Gemma4ForConditionalGeneration", {"text_config": GEMMA4_DENSE}),
    "gemma4-moe": ("Gemma4ForCausalLM", GEMMA4_MOE),
    "gemma4-small": ("Gemma4ForConditionalGeneration", {"text_config": GEMMA4_SMALL}),
    "gemma4-unified": ("Gemma4UnifiedForConditionalGeneration", {"text_config": GEMMA4 | _KEYS_AS_VALUES}),
    "muse-glimmer": ("MuseGlimmerForConditionalGeneration", _MUSE_GLIMMER),
}


def publish(name, folder, **changes):
    """A kind of quantisation may follow the name, after a space. Return the folder and the model."""
    name, _, kind = name.partition(" ")
    small_mimo.save(model := build(name, **changes), folder)
    return folder, packing.quantise(model, folder, kind) if kind else model


def build(name, **changes):
    class_name, settings = MODELS[name]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**copy.deepcopy(settings | changes), attn_implementation="eager")
    return perturb(model_class(config))


def perturb(model):
    generator = torch.Generator().manual_seed(1)
    for name, tensor in small_mimo.randomise(model).state_dict().items():
        if name.endswith(("scalar", "scale")):
            tensor.add_(1)
        elif name.endswith("_proj_bias"):
            tensor.normal_(std=0.3, generator=generator)
        elif name.endswith(("q_norm.weight", "k_norm.weight")) and "gemma4" in model.config.model_type:
            tensor.mul_(0.5)  # its scores are not scaled, and sharp attention would magnify rounding
    table = model.get_input_embeddings().weight.data
    if table.data_ptr() == model.get_output_embeddings().weight.data_ptr():
        table.normal_(std=table.shape[1] ** -0.5, generator=generator)
        model.get_decoder().norm.weight.data[::2] *= -1  # or each token would predict only itself
    return model
