"""MiMo-V2.5's towers, put together."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from transom.checkpoint.files import tower_files
from transom.checkpoint.spec import ModelSpec, read_json
from transom.errors import SetupError
from transom.hub import AUDIO_TOKENIZER_FILES
from transom.models.towers.inputs import blank_frames, to_device
from transom.models.towers.mimo_audio import AudioTokenizer, AudioTower
from transom.models.towers.mimo_plans import MimoPlans, PixelUnit, SoundUnit
from transom.models.towers.mimo_vision import VisionTower
from transom.models.towers.plan import Batch, Towers
from transom.models.towers.reader import Loader, Reader
from transom.models.towers.settings import TowerSettings

# Keys that ask for another computation when they have another value.
_FIXED: dict[str, dict[str, object]] = {
    "vision_config": {"hidden_act": "silu", "in_chans": 3},
    "audio_config": {
        "add_post_norm": True,
        "input_full_attention": True,
        "projection_layers": 2,
        "partial_rotary_factor": 1,
    },
    "processor_config": {
        "rope_type": "rope",
        "temporal_compression_ratio": 1,
        "use_video_timestamps": True,
        "video_audio_interleave_length": 0,
    },
}
_FIXED_IN_TOKENIZER = {
    "activation_function": "gelu",
    "avg_pooler": 2,
    "kernel_size": 3,
    "ln_type": "LayerNorm",
    "rope_type": "default",
    "stride_size": 2,
}
_MOST_FLOATS = 1 << 25  # of a frame at full size. Beyond it, its colours are resized in turn.
_UNUSED_IN_TOKENIZER = r"(?!encoder\.).*|.*\.(inited|cluster_size|embed_avg|inv_freq)"


def networks(spec: ModelSpec, settings: TowerSettings, read: Reader) -> tuple[VisionTower, AudioTower | None]:
    """Those in the main checkpoint."""
    vision = VisionTower(spec.config["vision_config"], spec.hidden_size, settings, read)
    hears = "audio" in spec.media_kinds
    return vision, AudioTower(spec.config["audio_config"], spec.hidden_size, read) if hears else None


def load(folder: Path, spec: ModelSpec, settings: TowerSettings, loader: Loader) -> Towers:
    return MimoTowers(folder, spec, settings, loader)


class MimoTowers(MimoPlans):
    def __init__(self, folder: Path, spec: ModelSpec, settings: TowerSettings, loader: Loader) -> None:
        configs = {key: spec.config.get(key) or {} for key in _FIXED}
        for key, fixed in _FIXED.items():
            _require(f"config.json: {key}", configs[key], fixed)
        self.kinds, self._device, self._dtype = spec.media_kinds, loader.device, loader.dtype
        super().__init__(configs["processor_config"], hears="audio" in self.kinds)
        pixels = read_json(folder / "preprocessor_config.json")
        statistics = [pixels["image_mean"], pixels["image_std"]]
        self._mean, self._deviation = 255 * torch.tensor(statistics, device=self._device).view(2, 3, 1, 1)
        self.vision, self.audio = loader.load(
            tower_files(folder, spec),
            partial(networks, spec, settings),
            ignore=f"(?!{spec.tower_tensors}).*",
        )
        self.tokenizer = None
        if self.audio:
            config_file, weight_file = (folder / name for name in AUDIO_TOKENIZER_FILES)
            configs["tokenizer"] = read_json(config_file)
            _require(str(config_file), configs["tokenizer"], _FIXED_IN_TOKENIZER)
            build = partial(AudioTokenizer, configs["tokenizer"], settings)
            self.tokenizer = loader.load([weight_file], build, ignore=_UNUSED_IN_TOKENIZER)
        self.identity = loader.identity(configs, statistics, settings)
        self.batch_rows = 1024 if self._device.type == "cpu" else 4096

    @torch.inference_mode()
    def embed(self, batch: Batch) -> list[Tensor]:
        clips, mels, rows = {}, {}, dict[int, Tensor]()
        for index, (unit, data) in enumerate(batch):
            if isinstance(unit, SoundUnit):
                mels[index] = self.mel(unit.stretch, to_device(data, self._device))
            else:
                assert isinstance(unit, PixelUnit)
                clips[index] = self.pixels(unit, to_device(data, torch.device("cpu")))
        if clips:
            seen = self.vision(list(clips.values()))
            rows |= zip(clips, seen.split([batch[index][0].rows for index in clips]), strict=True)
        if mels:
            assert self.audio and self.tokenizer
            heard = self.audio(self.tokenizer(list(mels.values())))
            rows |= zip(mels, heard.split([batch[index][0].rows for index in mels]), strict=True)
        return [rows[index] for index in range(len(batch))]

    def worst_batch(self, most_pixels: int, most_rate: int) -> Batch:
        sounds = self.longest_sounds(self.batch_rows, most_rate) if self.audio else []
        return [
            (self.largest_pair(self.batch_rows), blank_frames(self.pair, most_pixels)),
            *((unit, np.zeros(len(unit.samples or ()), np.float32)) for unit in sounds),
        ]

    def pixels(self, unit: PixelUnit, frames: Tensor) -> Tensor:
        """[frames, 3, height, width]. A picture stands for a pair of equal frames."""
        clip = torch.empty(len(frames), 3, *unit.size, dtype=self._dtype, device=self._device)
        for frame, place in zip(frames, clip, strict=True):  # one at a time, as they may be large
            place.copy_((_resized(frame.to(self._device), unit.size) - self._mean) / self._deviation)
        return clip.expand(self.pair, -1, -1, -1) if unit.frames is None else clip


def _resized(frame: Tensor, size: tuple[int, int]) -> Tensor:
    """uint8 [height, width, 3] to float32 [3, *size]."""
    parts = frame[None].permute(0, 3, 1, 2).split(3 if frame.numel() <= _MOST_FLOATS else 1, dim=1)
    return torch.cat([F.interpolate(part.float(), size, mode="bilinear")[0] for part in parts])


def _require(where: str, config: Mapping[str, Any], fixed: Mapping[str, object]) -> None:
    for key, supported in fixed.items():
        if (value := config.get(key, supported)) != supported:
            raise SetupError(f"{where}: {key} = {value!r} is not supported, only {supported!r}")
