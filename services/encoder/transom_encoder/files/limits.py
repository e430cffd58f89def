"""Limits on one media item. Each field is a flag, and its docstring is the flag's help."""

from dataclasses import dataclass

from transom.settings.flags import require_at_least

MOST_RATE = 768_000
SAMPLE_BYTES = 4
# These two are means over the longest duration allowed. They bound a video's index and a sound's samples.
_MOST_FRAMES_PER_SECOND, _MOST_MEAN_RATE = 240, 96_000
_MOST_EXPANSION = 8  # a container can compress packets, or list the same bytes many times
_INDEX_BYTES = 64  # for each frame
_LONGEST_SECONDS = 1e9  # --max-duration may be inf


@dataclass(frozen=True, kw_only=True)
class FileLimits:
    max_pixels: int = 128_000_000
    """An image or a video's frame may have this many pixels."""
    max_duration: float = 7200.0
    """A video or a sound may last this many seconds."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "max_pixels", "max_duration")

    @property
    def most_frames(self) -> int:
        return int(_MOST_FRAMES_PER_SECOND * min(max(self.max_duration, 60), _LONGEST_SECONDS))

    @property
    def most_samples(self) -> int:
        return int(_MOST_MEAN_RATE * min(self.max_duration + 1, _LONGEST_SECONDS))


def most_packet_bytes(file_bytes: int) -> int:
    return _MOST_EXPANSION * file_bytes + 2**20


def most_derived_bytes(file_bytes: int, limits: FileLimits) -> int:
    """Of a sound's samples, or of a video's notes."""
    notes = most_packet_bytes(file_bytes) + _INDEX_BYTES * limits.most_frames
    return max(notes, SAMPLE_BYTES * limits.most_samples)
