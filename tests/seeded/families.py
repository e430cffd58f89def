"""The smallest config of each family but MiMo."""

import transformers

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
FAMILIES = [
    transformers.LlamaConfig(**SIZES, num_hidden_layers=1),
    transformers.GPTNeoConfig(**SIZES, num_layers=2, attention_types=[[["global", "local"], 1]]),
    transformers.Gemma3TextConfig(
        **SIZES,
        num_key_value_heads=1,
        head_dim=16,
        sliding_window=9,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
    ),
]
