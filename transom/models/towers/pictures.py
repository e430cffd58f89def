"""Towers that take only pictures, and make one run of rows of each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from transom.checkpoint.spec import MediaKind
from transom.errors import MediaError
from transom.models.towers.inputs import blank_frames, to_device
from transom.models.towers.pixels import PixelValues
from transom.models.towers.plan import Batch, Plan, SoundFacts, Unit, VideoFacts
from transom.models.towers.resize import resize
from transom.wire.media import MediaOptions

_GPU_BATCH_ROWS = 2048


@dataclass(frozen=True, kw_only=True)
class PictureUnit(Unit):
    size: tuple[int, int]  # the height and width that it is resized to


class PictureTowers(ABC):
    identity: str

    def __init__(
        self,
        tower: Callable[[Sequence[Tensor]], Tensor],
        processor: Mapping[str, Any],
        largest: PictureUnit,
        device: torch.device,
    ) -> None:
        """`tower` turns pictures of float32 [3, height, width] into the rows of each in turn."""
        self._tower, self._largest, self._device = tower, largest, device
        self._resample: int = processor["resample"]
        self._values = PixelValues(processor, torch.float32, device)
        self.kinds = frozenset[MediaKind](["image"])
        self.batch_rows = largest.rows * (1 if device.type == "cpu" else -(-_GPU_BATCH_ROWS // largest.rows))

    @abstractmethod
    def plan_image(self, height: int, width: int, options: MediaOptions) -> Plan: ...

    def plan_video(self, video: VideoFacts, sound: SoundFacts | None, options: MediaOptions) -> Plan:
        raise MediaError("the model takes no video")

    def plan_audio(self, sound: SoundFacts) -> Plan:
        raise MediaError("the model takes no audio")

    @torch.inference_mode()
    def embed(self, batch: Batch) -> list[Tensor]:
        pictures = []
        for unit, data in batch:  # one at a time, as they may be large
            assert isinstance(unit, PictureUnit)
            pixels = to_device(data, torch.device("cpu")).permute(0, 3, 1, 2)
            pictures.append(self._values(self._resized(pixels, unit.size))[0])
        return list(self._tower(pictures).split([unit.rows for unit, _ in batch]))

    def worst_batch(self, most_pixels: int, most_rate: int) -> Batch:
        """The last is a quarter over the limit, for the shapes that take more to resize than a square."""
        sizes = [1] * (self.batch_rows // self._largest.rows - 1) + [most_pixels * 5 // 4]
        return [(self._largest, blank_frames(1, pixels)) for pixels in sizes]

    def _resized(self, pixels: Tensor, size: tuple[int, int]) -> Tensor:
        """uint8 [1, 3, height, width], from the host to the device."""
        return resize(pixels.to(self._device), *size, self._resample)
