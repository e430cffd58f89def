"""Limits on one media item. Each field is a flag, and its docstring is the flag's help."""

from dataclasses import dataclass

from transom.flags import require_at_least


@dataclass(frozen=True, kw_only=True)
class FileLimits:
    max_pixels: int = 128_000_000
    """Most pixels in an image or a video's frame."""
    max_duration: float = 7200.0
    """Most seconds of a video or a sound."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "max_pixels", "max_duration")
