"""Gemma 4's pictures. Each keeps its shape, and is scaled up or down to fill a budget of tokens."""

import math
from functools import partial
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from transom.checkpoint.files import tower_files
from transom.checkpoint.spec import ModelSpec
from transom.errors import MediaError, SetupError
from transom.families.gemma_images import gemma4_tokens, is_unified
from transom.models.towers.gemma4_vision import CellEmbedder, VisionTower
from transom.models.towers.pictures import PictureTowers, PictureUnit
from transom.models.towers.pixels import read_processor
from transom.models.towers.plan import Plan, Slice, Towers
from transom.models.towers.reader import Loader, Reader
from transom.models.towers.resize import BICUBIC, check_sides
from transom.models.towers.settings import TowerSettings
from transom.wire.media import MediaOptions

_PROCESSOR = {
    "resample": BICUBIC,
    "do_resize": True,
    "do_normalize": False,
    "image_mean": [0.0] * 3,
    "image_std": [1.0] * 3,
    "max_soft_tokens": 280,
}
_BUDGETS = (70, 140, 280, 560, 1120)  # those that the models were trained with
_UNUSED = r"(?!model\.(vision_tower|vision_embedder|embed_vision)\.).*"


def networks(spec: ModelSpec, settings: TowerSettings, read: Reader) -> VisionTower | CellEmbedder:
    kind = CellEmbedder if is_unified(spec.config) else VisionTower
    return kind(spec.config["vision_config"], spec.hidden_size, read)


def load(folder: Path, spec: ModelSpec, settings: TowerSettings, loader: Loader) -> Towers:
    return Gemma4Towers(folder, spec, settings, loader)


class Gemma4Towers(PictureTowers):
    def __init__(self, folder: Path, spec: ModelSpec, settings: TowerSettings, loader: Loader) -> None:
        processor = read_processor(folder, _PROCESSOR)
        self._budget: int = processor["max_soft_tokens"]
        if self._budget not in _BUDGETS or not processor["do_resize"]:
            raise SetupError(f"the image processor must resize, to a max_soft_tokens among {_BUDGETS}")
        tower = loader.load(tower_files(folder, spec), partial(networks, spec, settings), ignore=_UNUSED)
        self._cell, self._longest_side = tower.cell, tower.longest_side
        tokens = gemma4_tokens(spec.config)
        assert tokens is not None
        self._tokens, self._is_unified = tokens, is_unified(spec.config)
        lines = max(count for count in range(1, math.isqrt(self._budget) + 1) if not self._budget % count)
        super().__init__(tower, processor, self._unit(lines, self._budget // lines), loader.device)
        self.identity = loader.identity(spec.config["vision_config"], processor)

    def plan_image(self, height: int, width: int, options: MediaOptions) -> Plan:
        check_sides(height, width)
        budget = _BUDGETS[0] if options.low_detail else self._budget
        unit = self._unit(*_cells(height, width, self._cell, budget))
        if max(unit.size) > self._longest_side:
            raise MediaError(
                f"resized, its long side has {max(unit.size)} pixels, and the model has positions for only "
                f"{self._longest_side}"
            )
        begin, pad, end = self._tokens
        return Plan([begin, Slice(pad, 0, 0, unit.rows), end], [unit], "<|image|>")

    def _unit(self, lines: int, columns: int) -> PictureUnit:
        return PictureUnit(lines * columns, size=(lines * self._cell, columns * self._cell))

    def _resized(self, pixels: Tensor, size: tuple[int, int]) -> Tensor:
        if self._is_unified and self._resample == BICUBIC:
            # The 12B's only processor uses this kernel, which rounds unlike Pillow and runs only on a CPU.
            return F.interpolate(pixels, size, mode="bicubic", antialias=True).to(self._device)
        return super()._resized(pixels, size)


def _cells(height: int, width: int, cell: int, budget: int) -> tuple[int, int]:
    """Lines and columns. The float operations are those of transformers, since they decide the truncation."""
    factor = math.sqrt(budget * cell**2 / (height * width))
    lines, columns = int(factor * height / cell), int(factor * width / cell)
    if not lines:
        return 1, min(width // height, budget)
    return (lines, columns) if columns else (min(height // width, budget), 1)
