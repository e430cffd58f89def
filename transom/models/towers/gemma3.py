"""Gemma 3's pictures. Each is squeezed into one square, whose SigLIP patches are pooled into rows."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.checkpoint.files import tower_files
from transom.checkpoint.spec import ModelSpec
from transom.families.gemma_images import gemma3_pooling, gemma3_tokens
from transom.models.towers.pictures import PictureTowers, PictureUnit
from transom.models.towers.pixels import read_processor
from transom.models.towers.plan import Plan, Slice, Towers
from transom.models.towers.reader import Loader, Reader
from transom.models.towers.resize import BILINEAR, check_sides
from transom.models.towers.settings import TowerSettings
from transom.models.towers.siglip import Siglip
from transom.wire.media import MediaOptions

_PROCESSOR = {"resample": BILINEAR, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# The published layout comes first, and then those that transformers has written since.
_TOWERS = [
    "vision_tower.vision_model",
    "model.vision_tower.vision_model",
    "vision_tower",
    "model.vision_tower",
]
_PROJECTORS = ["multi_modal_projector", "model.multi_modal_projector"]
_UNUSED = r"(?!(model\.)?(vision_tower|multi_modal_projector)\.).*|.*\.head\..*"


class _Tower:
    def __init__(self, spec: ModelSpec, read: Reader) -> None:
        self._siglip = Siglip(spec.config["vision_config"], read.stem(_TOWERS, "post_layernorm.weight"), read)
        pooling, size = gemma3_pooling(spec.config), self._siglip.size
        assert pooling is not None
        self._pooling = pooling
        self.tile, self.rows = self._siglip.tile, (self._siglip.side // self._pooling) ** 2
        stem = read.stem(_PROJECTORS, "mm_input_projection_weight")
        self._gains = read.tensor(f"{stem}.mm_soft_emb_norm.weight", size)
        self._projection = read.tensor(f"{stem}.mm_input_projection_weight", size, spec.hidden_size)

    def __call__(self, pictures: Sequence[Tensor]) -> Tensor:
        siglip, dtype = self._siglip, self._projection.dtype
        grids = siglip(torch.stack(list(pictures)).to(dtype)).view(-1, siglip.side, siglip.side, siglip.size)
        squares = grids.unfold(1, self._pooling, self._pooling).unfold(2, self._pooling, self._pooling)
        pooled = squares.mean((4, 5)).flatten(0, 2).float()
        normed = F.rms_norm(pooled, (siglip.size,), 1 + self._gains.float(), siglip.eps)
        return normed.to(dtype) @ self._projection


def networks(spec: ModelSpec, settings: TowerSettings, read: Reader) -> _Tower:
    return _Tower(spec, read)


def load(folder: Path, spec: ModelSpec, settings: TowerSettings, loader: Loader) -> Towers:
    return Gemma3Towers(folder, spec, settings, loader)


class Gemma3Towers(PictureTowers):
    def __init__(self, folder: Path, spec: ModelSpec, settings: TowerSettings, loader: Loader) -> None:
        processor = read_processor(folder, _PROCESSOR)
        tower = loader.load(tower_files(folder, spec), partial(networks, spec, settings), ignore=_UNUSED)
        unit = PictureUnit(tower.rows, size=(tower.tile, tower.tile))
        super().__init__(tower, processor, unit, loader.device)
        tokens = gemma3_tokens(spec.config)
        assert tokens is not None
        begin, pad, end = tokens
        layout: list[str | int | Slice] = ["\n\n", begin, Slice(pad, 0, 0, unit.rows), end, "\n\n"]
        self._plan = Plan(layout, [unit], "<start_of_image>")
        self.identity = loader.identity(spec.config["vision_config"], unit.rows, processor)

    def plan_image(self, height: int, width: int, options: MediaOptions) -> Plan:
        check_sides(height, width)
        return self._plan
