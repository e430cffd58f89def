"""Gemma 4's two ways from pixels to rows. A cell is the square of patches that becomes one row."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.errors import SetupError
from transom.models.towers.attention import Rotation, attend
from transom.models.towers.reader import Layer, Reader

# Configs may leave out whatever equals transformers' default.
_SHARED_DEFAULTS: dict[str, Any] = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
_TOWER_DEFAULTS = _SHARED_DEFAULTS | {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "position_embedding_size": 10_240,
}
_EMBEDDER_DEFAULTS = _SHARED_DEFAULTS | {
    "mm_embed_dim": 3840,
    "mm_posemb_size": 1120,
    "output_proj_dims": 3840,
}
_THETA, _LAYER_NORM_EPS = 100.0, 1e-5
_PROJECTORS = ["model.embed_vision", "model.embed_vision.multimodal_embedder"]


class _Block(NamedTuple):
    attention_norm: Layer
    qkv: list[Layer]
    head_norms: list[Layer]
    out: Layer
    out_norm: Layer
    mlp: Layer


class VisionTower:
    """A transformer over a picture's patches, which are then averaged over each cell."""

    def __init__(self, config: Mapping[str, Any], hidden: int, read: Reader) -> None:
        config, stem = {**_TOWER_DEFAULTS, **config}, "model.vision_tower"
        if (activation := config["hidden_activation"]) != _TOWER_DEFAULTS["hidden_activation"]:
            raise SetupError(
                f"config.json: vision_config's hidden_activation {activation!r} is not supported"
            )
        size, places = config["hidden_size"], config["position_embedding_size"]
        self._patch: int = config["patch_size"]
        self._pooling: int = config["pooling_kernel_size"]
        self.cell: int = self._patch * self._pooling  # in pixels
        self.longest_side: int = places * self._patch
        self._head_size: int = config["head_dim"]
        self._theta: float = (config.get("rope_parameters") or config).get("rope_theta", _THETA)
        self._embed = read.linear(f"{stem}.patch_embedder.input_proj", size, 3 * self._patch**2, bias=False)
        self._places = read.tensor(f"{stem}.patch_embedder.position_embedding_table", 2, places, size)
        self._blocks = [
            _block(config, f"{stem}.encoder.layers.{layer}", read)
            for layer in range(config["num_hidden_layers"])
        ]
        standardising = ("std_bias", "std_scale") if config.get("standardize") else ()
        self._statistics = [read.tensor(f"{stem}.{name}", size) for name in standardising]
        self._project = _projector(size, hidden, config["rms_norm_eps"], read)

    def __call__(self, pictures: Sequence[Tensor]) -> Tensor:
        grids = [(picture.shape[1] // self._patch, picture.shape[2] // self._patch) for picture in pictures]
        lengths, dtype = [rows * columns for rows, columns in grids], self._places.dtype
        x, positions = _squares(pictures, self._patch)
        x = self._embed((2 * (x - 0.5)).to(dtype))
        x = x + (self._places[0][positions[:, 0]] + self._places[1][positions[:, 1]])
        rotate = Rotation(positions, self._head_size, self._theta)
        for block in self._blocks:
            x = x + block.out_norm(block.out(self._attend(block, block.attention_norm(x), rotate, lengths)))
            x = x + block.mlp(x)
        cells = [
            own.view(-1, self._pooling, columns // self._pooling, self._pooling, x.shape[1]).mean((1, 3))
            for own, (_, columns) in zip(x.split(lengths), grids, strict=True)
        ]
        # The values are large here, and standardising cancels most of their digits.
        pooled = torch.cat([own.flatten(0, 1) for own in cells]).float() * x.shape[1] ** 0.5
        if self._statistics:
            bias, scale = self._statistics
            pooled = (pooled - bias) * scale
        return self._project(pooled.to(dtype))

    def _attend(self, block: _Block, x: Tensor, rotate: Rotation, lengths: Sequence[int]) -> Tensor:
        q, k, v = (
            norm(linear(x).unflatten(1, (-1, self._head_size)))
            for linear, norm in zip(block.qkv, block.head_norms, strict=True)
        )
        # Gemma pairs features within each axis's half of a head. Reordering both sides changes no score.
        q, k = (rotate(part.unflatten(2, (2, 2, -1)).transpose(2, 3).flatten(2)) for part in (q, k))
        return attend(q, k, v, lengths, scale=1.0)


class CellEmbedder:
    """The 12B has no tower. It projects each cell's pixels, and the text model does the rest."""

    def __init__(self, config: Mapping[str, Any], hidden: int, read: Reader) -> None:
        config = {**_EMBEDDER_DEFAULTS, **config}
        stem = read.stem(["model.vision_embedder", "model.embed_vision"], "pos_embedding")
        size, places = config["mm_embed_dim"], config["mm_posemb_size"]
        self.cell: int = config["patch_size"] * config["pooling_kernel_size"]  # in pixels
        self.longest_side: int = places * self.cell
        self._pixel_norm = read.layer_norm(f"{stem}.patch_ln1", 3 * self.cell**2, _LAYER_NORM_EPS)
        self._embed = read.linear(f"{stem}.patch_dense", size, 3 * self.cell**2)
        self._cell_norm = read.layer_norm(f"{stem}.patch_ln2", size, _LAYER_NORM_EPS)
        self._places = read.tensor(f"{stem}.pos_embedding", places, 2, size)
        self._placed_norm = read.layer_norm(f"{stem}.pos_norm", size, _LAYER_NORM_EPS)
        self._project = _projector(config["output_proj_dims"], hidden, config["rms_norm_eps"], read)

    def __call__(self, pictures: Sequence[Tensor]) -> Tensor:
        cells, positions = _squares(pictures, self.cell)
        x = self._cell_norm(self._embed(self._pixel_norm(cells.to(self._places.dtype))))
        x = x + (self._places[:, 0][positions[:, 0]] + self._places[:, 1][positions[:, 1]])
        return self._project(self._placed_norm(x))


def _squares(pictures: Sequence[Tensor], side: int) -> tuple[Tensor, Tensor]:
    """All pictures' squares line by line, each holding y, x, channel; and the column and row of each."""
    squares, positions = [], []
    for picture in pictures:
        grid = picture.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 3, 4, 0)
        squares.append(grid.reshape(-1, 3 * side**2))
        positions.append(torch.cartesian_prod(torch.arange(len(grid)), torch.arange(grid.shape[1])).flip(1))
    return torch.cat(squares), torch.cat(positions).to(pictures[0].device)


def _block(config: Mapping[str, Any], name: str, read: Reader) -> _Block:
    size, width, head, eps = (
        config[k] for k in ("hidden_size", "intermediate_size", "head_dim", "rms_norm_eps")
    )
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]

    def linear(part: str, outputs: int, inputs: int) -> Layer:
        plain = read.linear(f"{name}.{part}_proj.linear", outputs, inputs, bias=False)
        if not config.get("use_clipped_linears"):
            return plain
        before, after = (
            [read.tensor(f"{name}.{part}_proj.{side}_{end}") for end in ("min", "max")]
            for side in ("input", "output")
        )
        return lambda x: plain(x.clamp(*before)).clamp_(*after)

    def norm(part: str) -> Layer:
        return read.rms_norm(f"{name}.{part}_layernorm", size, eps)

    gate, up = (linear(f"mlp.{part}", width, size) for part in ("gate", "up"))
    down, before, after = linear("mlp.down", size, width), norm("pre_feedforward"), norm("post_feedforward")

    def mlp(x: Tensor) -> Tensor:
        x = before(x)
        return after(down(F.gelu(gate(x), approximate="tanh").mul_(up(x))))

    return _Block(
        norm("input"),
        [linear(f"self_attn.{part}", queries if part == "q" else keys, size) for part in "qkv"],
        [
            *(read.rms_norm(f"{name}.self_attn.{part}_norm", head, eps) for part in "qk"),
            _plain_norm(head, eps),
        ],
        linear("self_attn.o", size, queries),
        norm("post_attention"),
        mlp,
    )


def _plain_norm(size: int, eps: float) -> Layer:
    return partial(F.rms_norm, normalized_shape=(size,), eps=eps)


def _projector(size: int, hidden: int, eps: float, read: Reader) -> Layer:
    stem, norm = read.stem(_PROJECTORS, "embedding_projection.weight"), _plain_norm(size, eps)
    project = read.linear(f"{stem}.embedding_projection", hidden, size, bias=False)
    return lambda x: project(norm(x))
