"""What services say to each other about images, video and sound."""

from dataclasses import dataclass
from typing import Literal

MediaKind = Literal["image", "video", "audio"]


@dataclass(frozen=True, slots=True)
class MediaOptions:
    """What a request may set for one item."""

    fps: float | None = None
    low_detail: bool = False
