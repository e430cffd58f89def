"""MiMo-V2.5's vision tower. A picture, or a pair of frames, is one sequence of patches."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.models.towers.attention import Band, Rotation, attend
from transom.models.towers.reader import Layer, Reader
from transom.models.towers.settings import TowerSettings

_EPS, _THETA = 1e-6, 10_000.0
_BY_COLUMN = 1  # in vit_window_attn_types


class _Block(NamedTuple):
    attention_norm: Layer
    qkv: Layer
    sinks: Tensor | None
    out: Layer
    mlp_norm: Layer
    mlp: Layer
    is_full: bool
    by_column: bool


class VisionTower:
    """A cell is the square of patches that becomes one row."""

    def __init__(self, config: Mapping[str, Any], hidden: int, settings: TowerSettings, read: Reader) -> None:
        size, heads = config["hidden_size"], config["num_heads"]
        self._patch: int = config["patch_size"]
        self._merge: int = config["spatial_merge_size"]
        self._depth: int = config["temporal_patch_size"]
        self._head_size: int = config.get("qk_channels", 64)
        self._heads = [heads, *[config.get("num_key_value_heads", heads)] * 2]
        self._window: int = config["visual_token_window_size"]
        self._sinks_have_key, self._dtype = settings.vision_sinks == "softmax", read.dtype

        def block(index: int) -> _Block:
            name, is_full = f"visual.blocks.{index}", index in config["fullatt_block_indexes"]
            return _Block(
                read.rms_norm(f"{name}.norm1", size, _EPS),
                read.linear(f"{name}.attn.qkv", sum(self._heads) * self._head_size, size),
                read.tensor(f"{name}.attn.sinks", heads) if config.get("use_sink") and not is_full else None,
                read.linear(f"{name}.attn.proj", size, heads * self._head_size),
                read.rms_norm(f"{name}.norm2", size, _EPS),
                read.gated_mlp(f"{name}.mlp", size, config["intermediate_size"], bias=True),
                is_full,
                config["vit_window_attn_types"][index] == _BY_COLUMN,
            )

        patch = (3, self._depth, self._patch, self._patch)
        self._embed = read.linear("visual.patch_embed.proj", size, *patch, bias=False)
        self._blocks = [block(index) for index in range(config["depth"])]
        if settings.merger_norm == "rms":
            self._norm = read.rms_norm("visual.merger.ln_q", size, _EPS)
        else:
            self._norm = read.layer_norm("visual.merger.ln_q", size, _EPS, bias=False)
        self._cell_size = size * self._merge**2
        self._up = read.linear("visual.merger.mlp.0", self._cell_size, self._cell_size, bias=False)
        self._down = read.linear("visual.merger.mlp.2", hidden, self._cell_size, bias=False)

    def __call__(self, clips: Sequence[Tensor]) -> Tensor:
        """The rows of all clips in turn. A clip is normalised pixels, [frames, 3, height, width]."""
        cell = self._patch * self._merge
        grids = [
            (clip.shape[2] // cell, clip.shape[3] // cell)
            for clip in clips
            for _ in range(len(clip) // self._depth)
        ]
        lengths = [rows * columns * self._merge**2 for rows, columns in grids]
        x = self._embed(torch.cat([self._patches(clip.to(self._dtype)) for clip in clips]))
        positions, by_column = (part.to(x.device) for part in self._places(grids))
        by_row = by_column.argsort()
        rotate = Rotation(positions, self._head_size, _THETA)
        band = Band(lengths, self._window, self._window, x.device)
        for block in self._blocks:
            q, k, v = (
                block.qkv(block.attention_norm(x)).unflatten(1, (-1, self._head_size)).split(self._heads, 1)
            )
            q, k = rotate(q), rotate(k)
            if block.is_full:
                mixed = attend(q, k, v, lengths)
            elif block.by_column:
                q, k, v = q[by_column], k[by_column], v[by_column]
                mixed = band(q, k, v, block.sinks, own_key=self._sinks_have_key)[by_row]
            else:
                mixed = band(q, k, v, block.sinks, own_key=self._sinks_have_key)
            x = x + block.out(mixed)
            x = x + block.mlp(block.mlp_norm(x))
        return self._down(F.gelu(self._up(self._norm(x).view(-1, self._cell_size))))

    def _patches(self, clip: Tensor) -> Tensor:
        """Listed by pair, cell and place in the cell. Each holds channel, time, y, x."""
        axis = (-1, self._merge, self._patch)
        split: Tensor = clip.unflatten(3, axis).unflatten(2, axis).unflatten(0, (-1, self._depth))
        return split.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, 3 * self._depth * self._patch**2)

    def _places(self, grids: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        """Each patch's row and column, and the order that lists cells column by column."""
        merge, start, positions, orders = self._merge, 0, [], []
        for rows, columns in grids:
            index = torch.arange(rows * columns * merge**2)
            y, x, inner_y, inner_x = torch.unravel_index(index, (rows, columns, merge, merge))
            positions.append(torch.stack([y * merge + inner_y, x * merge + inner_x], dim=1))
            orders.append(start + index.view(rows, columns, -1).transpose(0, 1).flatten())
            start += len(index)
        return torch.cat(positions), torch.cat(orders)
