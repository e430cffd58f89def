"""Whether a Gemma's config lets it take images, and the tokens that stand for one."""

import math
from typing import NamedTuple

from transom.checkpoint.spec import Config, MediaKind


class ImageTokens(NamedTuple):
    begin: int
    pad: int  # one for each row
    end: int


def gemma3_tokens(config: Config) -> ImageTokens | None:
    return _tokens(config, ImageTokens(255_999, 262_144, 256_000))


def gemma4_tokens(config: Config) -> ImageTokens | None:
    return _tokens(config, ImageTokens(255_999, 258_880, 258_882))


def gemma3_pooling(config: Config) -> int | None:
    """The side of the squares of patches whose means give the config's count of rows, if any do."""
    vision, rows = config["vision_config"], config.get("mm_tokens_per_image") or 256
    side = vision.get("image_size", 224) // vision.get("patch_size", 16)
    pooling = side // math.isqrt(rows)
    return pooling if pooling and (side // pooling) ** 2 == rows else None


def is_unified(config: Config) -> bool:
    """The 12B's kind, which has no vision tower."""
    return any("unified" in str(level.get("model_type")) for level in (config, config["vision_config"]))


def gemma3_media(config: Config) -> frozenset[MediaKind]:
    """A model whose tower could not run is served as one for text."""
    sees = config.get("vision_config") and gemma3_tokens(config) and gemma3_pooling(config)
    return frozenset(["image"] if sees and _has_usual_gelu(config, "hidden_act") else [])


def gemma4_media(config: Config) -> frozenset[MediaKind]:
    if not (vision := config.get("vision_config")) or not gemma4_tokens(config):
        return frozenset()
    fits = not is_unified(config) or vision.get("mm_embed_dim", 3840) == vision.get("output_proj_dims", 3840)
    return frozenset(["image"] if fits and _has_usual_gelu(config, "hidden_activation") else [])


def _has_usual_gelu(config: Config, key: str) -> bool:
    return config["vision_config"].get(key) in (None, "gelu_pytorch_tanh")


def _tokens(config: Config, defaults: ImageTokens) -> ImageTokens | None:
    """None unless the model has the two around an image. The pad's own embedding is never used."""
    begin, pad, end = (
        config.get(f"{name}_token_index", config.get(f"{name}_token_id", default))
        for name, default in zip(("boi", "image", "eoi"), defaults, strict=True)
    )
    known = range(config["vocab_size"])
    if not all(isinstance(token, int) and token in known for token in (begin, end)):
        return None
    return ImageTokens(
        begin, pad if isinstance(pad, int) and pad in known else config.get("pad_token_id") or 0, end
    )
