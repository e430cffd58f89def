"""The SigLIP vision tower, which SmolVLM and Gemma 3 share."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from transom.errors import SetupError
from transom.models.towers.attention import attend
from transom.models.towers.reader import Layer, Reader

# Published configs leave out whatever equals transformers' default.
_DEFAULTS: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


class _Block(NamedTuple):
    attention_norm: Layer
    qkv: list[Layer]
    out: Layer
    mlp_norm: Layer
    mlp: Layer


class Siglip:
    def __init__(self, config: Mapping[str, Any], stem: str, read: Reader) -> None:
        config = {**_DEFAULTS, **config}
        if (activation := config["hidden_act"]) != _DEFAULTS["hidden_act"]:
            raise SetupError(f"config.json: vision_config's hidden_act {activation!r} is not supported")
        size, eps, patch = config["hidden_size"], config["layer_norm_eps"], config["patch_size"]
        self.tile: int = config["image_size"]
        self.side: int = self.tile // patch  # in patches
        self.size: int = size
        self.eps: float = eps
        self._heads: int = config["num_attention_heads"]

        def block(name: str) -> _Block:
            return _Block(
                read.layer_norm(f"{name}.layer_norm1", size, eps),
                [read.linear(f"{name}.self_attn.{part}_proj", size, size) for part in "qkv"],
                read.linear(f"{name}.self_attn.out_proj", size, size),
                read.layer_norm(f"{name}.layer_norm2", size, eps),
                read.mlp(
                    f"{name}.mlp", size, config["intermediate_size"], partial(F.gelu, approximate="tanh")
                ),
            )

        self._patch: int = patch
        self._embed = read.linear(f"{stem}.embeddings.patch_embedding", size, 3, patch, patch)
        self._positions = read.tensor(f"{stem}.embeddings.position_embedding.weight", self.side**2, size)
        self._blocks = [
            block(f"{stem}.encoder.layers.{layer}") for layer in range(config["num_hidden_layers"])
        ]
        self._norm = read.layer_norm(f"{stem}.post_layernorm", size, eps)

    def __call__(self, tiles: Tensor) -> Tensor:
        """Normalised [tiles, 3, height, width] to [patches, size], tile by tile and line by line."""
        patches = tiles.unfold(2, self._patch, self._patch).unfold(3, self._patch, self._patch)
        x = self._embed(patches.permute(0, 2, 3, 1, 4, 5).reshape(len(tiles), self.side**2, -1))
        x, lengths = (x + self._positions).flatten(0, 1), [self.side**2] * len(tiles)
        for block in self._blocks:
            normed = block.attention_norm(x)
            q, k, v = (linear(normed).unflatten(1, (self._heads, -1)) for linear in block.qkv)
            x = x + block.out(attend(q, k, v, lengths))
            x = x + block.mlp(block.mlp_norm(x))
        return self._norm(x)
