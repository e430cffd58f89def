"""Reads the keys that most of transformers' configs share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transom.checkpoint.spec import AttentionShape, Config, ModelSpec, WeightCounts
from transom.errors import SetupError

_IS_WINDOWED = {"full_attention": False, "global": False, 0: False}
_IS_WINDOWED |= {"sliding_attention": True, "local": True, 1: True}


def usual_spec(
    config: Config,
    windowed_layers: Sequence[bool] | None = None,
    *,
    full: AttentionShape | None = None,
    windowed: AttentionShape | None = None,
    sharing_layers: int = 0,
    tied: bool = False,
    outer: Config | None = None,
) -> ModelSpec:
    """A family passes what it spells otherwise. The shapes get their counts of layers here.

    `tied` is its default. `outer` is the config that `with_text_keys` was given, which may tie the head too.
    """
    tied = bool(config.get("tie_word_embeddings", tied) or (outer or {}).get("tie_word_embeddings"))
    kinds = tuple(layer_kinds(config) if windowed_layers is None else windowed_layers)
    full, windowed = full or attention_shape(config), windowed or attention_shape(config)
    owners = kinds[: len(kinds) - sharing_layers]
    window = (windowed.window or size(config, "sliding_window")) if any(kinds) else None
    return ModelSpec(
        vocab_size=size(config, "vocab_size"),
        hidden_size=size(config, "hidden_size"),
        max_positions=size(config, "max_position_embeddings"),
        windowed_layers=kinds,
        full=replace(full, layers=owners.count(False)),
        windowed=replace(windowed, layers=owners.count(True), window=window),
        counts=_counts(config, len(kinds), tied),
        config=config,
        is_tied=tied,
        sharing_layers=sharing_layers,
    )


def with_text_keys(config: Config, defaults: Config) -> dict[str, Any]:
    """A model with towers nests its text model's keys, and may leave out what equals a default."""
    return {**defaults, **config, **(config.get("text_config") or {})}


def size(config: Config, *keys: str, default: int | None = None, least: int = 1) -> int:
    for key in keys:
        if (value := config.get(key)) is not None:
            if not isinstance(value, int) or value < least:
                raise SetupError(f"config.json: {key} must be a positive integer, not {value!r}")
            return value
    if default is None:
        raise SetupError(f"config.json lacks {keys[0]}")
    return default


def number(config: Config, key: str, default: float | None = None) -> float:
    if not isinstance(value := config.get(key, default), int | float):
        raise SetupError(f"config.json: {key} must be a number, not {value!r}")
    return value


def attention_shape(config: Config) -> AttentionShape:
    heads = size(config, "num_attention_heads", "num_heads")
    key_dim = size(config, "head_dim", default=size(config, "hidden_size") // heads)
    kv_heads = size(config, "num_key_value_heads", default=heads)
    return AttentionShape(0, heads, kv_heads, key_dim, size(config, "v_head_dim", default=key_dim))


def layer_count(config: Config) -> int:
    return size(config, "num_hidden_layers", "num_layers")


def layer_kinds(config: Config, *keys: str, period: int = 1) -> list[bool]:
    """Whether each layer has a window. With no list, the last layer of each period is full."""
    layers = layer_count(config)
    for key in (*keys, "layer_types"):
        if (kinds := config.get(key)) is None:
            continue
        if len(kinds) != layers:
            raise SetupError(f"config.json: {key} lists {len(kinds)} layers, but the model has {layers}")
        if unknown := [kind for kind in kinds if kind not in _IS_WINDOWED]:
            raise SetupError(f"config.json: {key} has the unsupported layer kind {unknown[0]!r}")
        return [_IS_WINDOWED[kind] for kind in kinds]
    period = size(config, "sliding_window_pattern", default=period)
    return [layer % period < period - 1 for layer in range(layers)]


def rope_parameters(config: Config, theta: float) -> dict[str, Any]:
    """For a family whose layers share them. Older configs spell them in two keys."""
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    trained = {"original_max_position_embeddings": config.get("max_position_embeddings")}
    return {"rope_theta": config.get("rope_theta", theta), **trained, **scaling}


def _counts(config: Config, layers: int, tied: bool) -> WeightCounts:
    hidden = size(config, "hidden_size")
    width = size(config, "intermediate_size", default=4 * hidden)
    experts = config.get("n_routed_experts") or config.get("num_local_experts") or config.get("num_experts")
    pattern = config.get("moe_layer_freq") or config.get("mlp_layer_types")
    sparse = sum(kind in (1, "sparse") for kind in pattern) if isinstance(pattern, list) else layers
    sparse = sparse if experts else 0
    return WeightCounts(
        dense=(layers - sparse) * 3 * hidden * width,
        tables=(1 if tied else 2) * size(config, "vocab_size") * hidden,
        expert=sparse * 3 * hidden * size(config, "moe_intermediate_size", default=width),
        experts=experts or 1,
        experts_per_token=config.get("num_experts_per_tok") or 1,
    )
