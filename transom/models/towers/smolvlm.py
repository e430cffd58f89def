"""SmolVLM's pictures, cut into tiles, and videos, a tile for each frame, as transformers lays them out."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from transom.checkpoint.files import tower_files
from transom.checkpoint.spec import ModelSpec, read_json
from transom.errors import MediaError, SetupError
from transom.models.towers.inputs import (
    MOST_UNIT_BYTES,
    blank_frames,
    clock,
    frame_runs,
    shown_at,
    spread_frames,
    to_device,
    whole,
)
from transom.models.towers.pixels import PixelValues
from transom.models.towers.plan import (
    MOST_UNIT_ROWS,
    Batch,
    Plan,
    Slice,
    SoundFacts,
    Towers,
    Unit,
    VideoFacts,
)
from transom.models.towers.reader import Loader, Reader
from transom.models.towers.resize import LANCZOS, check_sides, resize
from transom.models.towers.settings import TowerSettings
from transom.models.towers.siglip import Siglip
from transom.wire.media import MediaOptions

_FENCE, _WHOLE = "<fake_token_around_image>", "<global-img>"
# Published configs leave out whatever equals transformers' default.
_VISION_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_SKIPPED_SECONDS = 1  # at each end of a long video
_SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


@dataclass(frozen=True, kw_only=True)
class TileUnit(Unit):
    sizes: tuple[tuple[int, int], ...] = ()  # a picture is resized to each in turn
    is_split: bool = False  # into tiles at the last size, ahead of the tile that shows it whole


class _Tower:
    """SigLIP, and the connector that folds squares of its patches into rows."""

    def __init__(self, spec: ModelSpec, read: Reader) -> None:
        self._siglip = Siglip(_VISION_DEFAULTS | spec.config["vision_config"], "model.vision_model", read)
        self._fold: int = spec.config.get("scale_factor", 2)
        self.tile, self.rows = self._siglip.tile, (self._siglip.side // self._fold) ** 2  # of a tile
        folded = self._siglip.size * self._fold**2
        self._project = read.linear(
            "model.connector.modality_projection.proj", spec.hidden_size, folded, bias=False
        )

    def __call__(self, tiles: Tensor) -> Tensor:
        fold, siglip = self._fold, self._siglip
        squares = siglip(tiles).view(-1, fold, siglip.side // fold, fold * siglip.size)
        return self._project(squares.transpose(1, 2).reshape(len(tiles) * self.rows, -1))


def networks(spec: ModelSpec, settings: TowerSettings, read: Reader) -> _Tower:
    return _Tower(spec, read)


def load(folder: Path, spec: ModelSpec, settings: TowerSettings, loader: Loader) -> Towers:
    return SmolVlmTowers(folder, spec, settings, loader)


class SmolVlmTowers:
    def __init__(self, folder: Path, spec: ModelSpec, settings: TowerSettings, loader: Loader) -> None:
        config = read_json(folder / "preprocessor_config.json")
        self._tower = loader.load(
            tower_files(folder, spec),
            partial(networks, spec, settings),
            ignore=f"(?!{spec.tower_tensors}).*",
        )
        self._tile, self._rows = self._tower.tile, self._tower.rows
        if (
            config.get("resample", LANCZOS) != LANCZOS
            or config["max_image_size"]["longest_edge"] != self._tile
        ):
            raise SetupError(
                f"preprocessor_config.json must ask for Lanczos resampling and tiles of {self._tile} pixels"
            )
        self._longest: int = config["size"]["longest_edge"]
        self._splits: bool = config.get("do_image_splitting", True)
        sampling = {"fps": 1, "max_frames": 64} | config.get("video_sampling", {})
        self._fps, self._most_frames = sampling["fps"], sampling["max_frames"]
        self._token: int = spec.config["image_token_id"]
        self.normalise, self._device = PixelValues(config, loader.dtype, loader.device), loader.device
        self._most_tiles = 4 if loader.device.type == "cpu" else 64  # in a forward pass
        self.kinds, self.batch_rows = spec.media_kinds, self._most_tiles * self._rows
        self.identity = loader.identity(spec.config["vision_config"], config)

    def plan_image(self, height: int, width: int, options: MediaOptions) -> Plan:
        check_sides(height, width)
        sizes, tiles = [_scaled(height, width, self._longest)], 0
        layout: list[str | int | Slice] = []
        if self._splits and not options.low_detail:
            sizes.append(_rounded_up(*sizes[0], self._tile))
        if len(sizes) > 1 and max(sizes[1]) > self._tile:
            for row in range(sizes[1][0] // self._tile):
                for column in range(sizes[1][1] // self._tile):
                    layout += [f"{_FENCE}<row_{row + 1}_col_{column + 1}>", self._slice(0, tiles)]
                    tiles += 1
                layout.append("\n")
            layout.append("\n")
        if (rows := (tiles + 1) * self._rows) > MOST_UNIT_ROWS:
            raise MediaError(f"it would take {rows} tokens, and the most is {MOST_UNIT_ROWS}")
        layout += [_FENCE + _WHOLE, self._slice(0, tiles), _FENCE]
        return Plan(_joined(layout), [TileUnit(rows, sizes=tuple(sizes), is_split=tiles > 0)], "<image>")

    def plan_video(self, video: VideoFacts, sound: SoundFacts | None, options: MediaOptions) -> Plan:
        check_sides(video.height, video.width)
        frames = self._sample(video, options.fps or self._fps)
        runs = frame_runs(video, frames, 1, self._rows)
        length = timedelta(seconds=whole(video.duration))
        layout: list[str | int | Slice] = [
            f"You are provided the following series of {spell(len(frames))} frames "
            f"from a {length} [H:MM:SS] video.\n"
        ]
        for unit, run in enumerate(runs):
            for tile, frame in enumerate(run):
                label = f"\nFrame from {clock(video.times[frame])}:"
                layout += [label + _FENCE + _WHOLE, self._slice(unit, tile), _FENCE]
        return Plan(_joined([*layout, "\n\n"]), [TileUnit(len(run) * self._rows, run) for run in runs])

    def plan_audio(self, sound: SoundFacts) -> Plan:
        raise MediaError("the model takes no audio")

    @torch.inference_mode()
    def embed(self, batch: Batch) -> list[Tensor]:
        tiles = torch.cat([self.tiles(unit, to_device(data, self._device)) for unit, data in batch])
        rows = torch.cat([self._tower(self.normalise(some)) for some in tiles.split(self._most_tiles)])
        return list(rows.split([unit.rows for unit, _ in batch]))

    def worst_batch(self, most_pixels: int, most_rate: int) -> Batch:
        """Small frames fill a pass. The large frame stands for a run of them too."""
        picture = blank_frames(1, most_pixels)
        [largest] = self.plan_image(self._longest, self._longest, MediaOptions()).units
        small = blank_frames(self._most_tiles, self._tile**2)
        return [
            (TileUnit(self.batch_rows, range(len(small))), small),
            (largest, picture),
            (TileUnit(self._rows, [0]), blank_frames(1, max(most_pixels, MOST_UNIT_BYTES // 3))),
        ]

    def tiles(self, unit: Unit, frames: Tensor) -> Tensor:
        """uint8 [tiles, 3, height, width]."""
        assert isinstance(unit, TileUnit)
        pixels, tile = frames.permute(0, 3, 1, 2), self._tile
        for size in unit.sizes:
            pixels = resize(pixels, *size, LANCZOS)
        overview = resize(pixels, tile, tile, LANCZOS)
        if not unit.is_split:
            return overview
        parts = pixels[0].unfold(1, tile, tile).unfold(2, tile, tile).permute(1, 2, 0, 3, 4)
        return torch.cat([parts.flatten(0, 1), overview])

    def _slice(self, unit: int, tile: int) -> Slice:
        return Slice(self._token, unit, tile * self._rows, (tile + 1) * self._rows)

    def _sample(self, video: VideoFacts, fps: float) -> list[int]:
        count = max(round(min(fps * video.duration, self._most_frames)), 1)
        if video.duration - 2 * _SKIPPED_SECONDS > self._most_frames * fps:
            ends = np.array([_SKIPPED_SECONDS, video.duration - _SKIPPED_SECONDS])
            first, last = shown_at(video.times, ends).tolist()
            if first < last:
                return spread_frames(video.times, count, first, last)
        return spread_frames(video.times, count)


def spell(number: int) -> str:
    """As num2words does, which wrote the training prompts. From 1,000 on it is left in digits."""
    if number < 20:
        return _SMALL_NUMBERS.split()[number]
    if number < 100:
        return _TENS.split()[number // 10 - 2] + (f"-{spell(number % 10)}" if number % 10 else "")
    if number < 1000:
        return f"{spell(number // 100)} hundred" + (f" and {spell(number % 100)}" if number % 100 else "")
    return str(number)


def _scaled(height: int, width: int, longest: int) -> tuple[int, int]:
    """Here and below, the float operations are those of transformers, since they decide the truncation."""
    short = int(longest / (width / height)) if width >= height else int(longest * (width / height))
    short = max(short + short % 2, 1)
    return (short, longest) if width >= height else (longest, short)


def _rounded_up(height: int, width: int, tile: int) -> tuple[int, int]:
    long = -(-max(height, width) // tile) * tile
    short = int(long / (width / height)) if width >= height else int(long * (width / height))
    short = max(-(-short // tile), 1) * tile
    return (short, long) if width >= height else (long, short)


def _joined(layout: list[str | int | Slice]) -> list[str | int | Slice]:
    """Neighbouring texts must be tokenised as one."""
    joined: list[str | int | Slice] = []
    for part in layout:
        if isinstance(part, str) and joined and isinstance(last := joined[-1], str):
            joined[-1] = last + part
        else:
            joined.append(part)
    return joined
