"""Reads a model's config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transom.checkpoint.spec import AttentionShape, ModelSpec, read_json
from transom.errors import SetupError

_FAMILY_ALIASES = {"mimo_v2_flash": "mimo_v2", "gemma3_text": "gemma3"}
# Gemma's published configs leave out whatever equals transformers' default.
_GEMMA_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}
_IS_WINDOWED = {"full_attention": False, "global": False, 0: False}
_IS_WINDOWED |= {"sliding_attention": True, "local": True, 1: True}


def read_spec(folder: Path) -> ModelSpec:
    return parse_spec(read_json(folder / "config.json"))


def parse_spec(config: Mapping[str, Any]) -> ModelSpec:
    """Read transformers' usual keys, and the spellings of GPT-Neo and of MiMo's published configs."""
    model_type = str(config.get("model_type"))
    family = _FAMILY_ALIASES.get(model_type, model_type)
    if family == "gemma3":
        config = {**_GEMMA_DEFAULTS, **config, **(config.get("text_config") or {})}
    if family == "smolvlm":
        config = _smolvlm_text(config)
    windowed_layers = _windowed_layers(config)
    hidden_size = _size(config, "hidden_size")
    heads = _size(config, "num_attention_heads", "num_heads")
    kv_heads = _size(config, "num_key_value_heads", default=heads)
    key_dim = _size(config, "head_dim", default=hidden_size // heads)
    value_dim = _size(config, "v_head_dim", default=key_dim)
    # transformers has no key for MiMo's window KV heads: it always doubles the full layers' count.
    window_kv_heads = 2 * kv_heads if family == "mimo_v2" else kv_heads
    return ModelSpec(
        family=family,
        vocab_size=_size(config, "vocab_size"),
        hidden_size=hidden_size,
        max_positions=_size(config, "max_position_embeddings"),
        windowed_layers=windowed_layers,
        full=AttentionShape(windowed_layers.count(False), heads, kv_heads, key_dim, value_dim),
        windowed=AttentionShape(
            layers=windowed_layers.count(True),
            query_heads=_size(config, "swa_num_attention_heads", default=heads),
            kv_heads=_size(config, "swa_num_key_value_heads", default=window_kv_heads),
            key_dim=_size(config, "swa_head_dim", default=key_dim),
            value_dim=_size(config, "swa_v_head_dim", default=value_dim),
            window=_window(config) if any(windowed_layers) else None,
        ),
        config=config,
    )


def _smolvlm_text(config: Mapping[str, Any]) -> dict[str, Any]:
    text = config.get("text_config") or {}
    if (kind := text.get("model_type", "llama")) != "llama":
        raise SetupError(f"config.json: text_config's model_type {kind!r} is not supported, only 'llama'")
    # A nested config may leave out what equals transformers' default.
    return {"num_attention_heads": 32, **config, **text}


def _size(config: Mapping[str, Any], *keys: str, default: int | None = None) -> int:
    for key in keys:
        if (value := config.get(key)) is not None:
            if not isinstance(value, int) or value < 1:
                raise SetupError(f"config.json: {key} must be a positive integer, not {value!r}")
            return value
    if default is None:
        raise SetupError(f"config.json lacks {keys[0]}")
    return default


def _window(config: Mapping[str, Any]) -> int:
    if config.get("sliding_window_size") is not None:
        return _size(config, "sliding_window_size") + 1  # MiMo's key leaves out the query itself
    return _size(config, "sliding_window", "window_size")


def _windowed_layers(config: Mapping[str, Any]) -> tuple[bool, ...]:
    layers = _size(config, "num_hidden_layers", "num_layers")
    if (runs := config.get("attention_types")) and not config.get("attention_layers"):
        try:
            config = {"attention_layers": [kind for kinds, count in runs for kind in kinds * count]}
        except (TypeError, ValueError) as error:
            raise SetupError("config.json: attention_types must list [kinds, repeats] pairs") from error
    for key in ("hybrid_layer_pattern", "layer_types", "attention_layers"):
        if (kinds := config.get(key)) is None:
            continue
        if len(kinds) != layers:
            raise SetupError(f"config.json: {key} lists {len(kinds)} layers, but the model has {layers}")
        if unknown := [kind for kind in kinds if kind not in _IS_WINDOWED]:
            raise SetupError(f"config.json: {key} has the unsupported layer kind {unknown[0]!r}")
        return tuple(_IS_WINDOWED[kind] for kind in kinds)
    period = _size(config, "sliding_window_pattern", default=1)
    return tuple(layer % period < period - 1 for layer in range(layers))
