"""A seeded MiMo-V2, small enough for any test, whose output depends on the exact window."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import MiMoV2FlashConfig, MiMoV2FlashForCausalLM

WINDOW = 17
PATTERN = [0, 1, 1, 0, 1]
PADDED_PATTERN = [0, 1, 1, 1, 0, 1, 1, 1, 1, 0]  # as in V2.5, a window page fills 14/15 of five full ones
VOCAB_SIZE = 258
END_OF_TURN = 257
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHARED_KEYS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": len(PATTERN),
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "v_head_dim": 32,
    "max_position_embeddings": 4096,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "attention_value_scale": 0.612,
    "eos_token_id": END_OF_TURN,
}
# Xiaomi's spelling of the same model. No value is transformers' default, so none can be right by accident.
PUBLISHED_CONFIG = SHARED_KEYS | {
    "model_type": "mimo_v2",
    "hybrid_layer_pattern": PATTERN,
    "moe_layer_freq": [0, 1, 1, 0, 1],
    "sliding_window": WINDOW - 1,
    "sliding_window_size": WINDOW - 1,
    "swa_num_key_value_heads": 4,
    "rope_theta": 50_000,
    "swa_rope_theta": 300,
    "partial_rotary_factor": 0.5,
    "layernorm_epsilon": 1e-2,
    "add_swa_attention_sink_bias": True,
    "add_full_attention_sink_bias": False,
    "n_shared_experts": None,
    "routed_scaling_factor": None,
}


def build_model(window=WINDOW, seed=0, pattern=PATTERN, **settings):
    rope = {"rope_type": "default", "partial_rotary_factor": 0.5}
    config = MiMoV2FlashConfig(
        **SHARED_KEYS | {"num_hidden_layers": len(pattern)} | settings,
        layer_types=["sliding_attention" if windowed else "full_attention" for windowed in pattern],
        mlp_layer_types=["sparse" if windowed else "dense" for windowed in pattern],
        sliding_window=window,
        rms_norm_eps=1e-2,
        rope_parameters={
            "full_attention": rope | {"rope_theta": 50_000.0},
            "sliding_attention": rope | {"rope_theta": 300.0},
        },
        attn_implementation="eager",
    )
    return randomise(MiMoV2FlashForCausalLM(config), seed)


def randomise(model, seed=0):
    """Default weights are so small that attention barely matters. These make every part count."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() > 1:
            tensor.copy_(noise * (1.0 if "embed" in name else 1.3 / tensor.shape[-1] ** 0.5))
        else:
            tensor.copy_(2 + noise if "sinks" in name else 0.2 * noise + ("norm" in name))
    return model.eval()


def save(model, folder):
    """With a tokenizer whose ids are bytes, so random output is full of broken UTF-8."""
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
