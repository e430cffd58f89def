"""How one memory figure becomes an arena of frames, each of which holds pages of either kind."""

from dataclasses import dataclass
from itertools import count
from math import gcd, lcm

from transom.errors import SetupError
from transom.kv.layout import KVLayout, PoolName

_PAGE_ALIGNMENT = 128  # a GPU's cache line


@dataclass(frozen=True, slots=True)
class ArenaSize:
    """With three full pages or one window page to a frame, window page 1 and full pages 3 to 5 share bytes:

    frame    0       | 1       | 2
    full     0  1  2 | 3  4  5 | 6  7  8
    window   0       | 1       | 2
    """

    frames: int
    full_per_frame: int
    window_per_frame: int
    full_frames: int  # the most that each kind may have
    window_frames: int

    @classmethod
    def split(cls, full: int, window: int) -> "ArenaSize":
        """A frame for each page, and a fixed number of each kind."""
        return cls(full + window, 1, 1, full, window)

    @property
    def full(self) -> int:
        """The most full pages at once. Their numbers go up to `numbers("full")`."""
        return self.full_frames * self.full_per_frame

    @property
    def window(self) -> int:
        return self.window_frames * self.window_per_frame

    def per_frame(self, pool: PoolName) -> int:
        return self.full_per_frame if pool == "full" else self.window_per_frame

    def numbers(self, pool: PoolName) -> int:
        return self.frames * self.per_frame(pool)

    def frames_for(self, full: int, window: int) -> int:
        """For so many pages, packed tight."""
        return -(-full // self.full_per_frame) + -(-window // self.window_per_frame)

    def share(self, full: int, window: int) -> float:
        """What so many pages take of it; over 1 if they do not fit. A fixed split fills one kind first."""
        limits = (self.frames_for(full, window), self.frames), (full, self.full), (window, self.window)
        return max(taken / max(1, most) for taken, most in limits)


NO_ARENA = ArenaSize.split(0, 0)


def pages_per_frame(layout: KVLayout) -> tuple[int, int]:
    """The smallest frame that full pages fill exactly, and window pages to nine tenths or more."""
    if not layout.window_page_bytes:
        return 1, 1
    for full in count(1):
        window, padding = divmod(frame := full * layout.full_page_bytes, layout.window_page_bytes)
        if 10 * padding <= frame:
            break
    return full, window


def frame_bytes(layout: KVLayout, full_per_frame: int, window_per_frame: int) -> int:
    """On a rank whose share of a page is `layout`. Each kind cuts a frame into equal, aligned places."""
    full, window = layout.full_page_bytes, layout.window_page_bytes
    unit = lcm(full_per_frame, window_per_frame) * gcd(full, window, _PAGE_ALIGNMENT)
    return -(-max(full_per_frame * full, window_per_frame * window) // unit) * unit


def size_arena(layout: KVLayout, memory: int, window_memory: int | None = None, ranks: int = 1) -> ArenaSize:
    """Full pages leave a frame for each window page of one request, so a lone request can always advance.

    The memory figures count `ranks` ranks, each of which has at most `layout` of a page.
    """
    layout.require_full_layer()
    full_per_frame, window_per_frame = pages_per_frame(layout)
    frame = ranks * frame_bytes(layout, full_per_frame, window_per_frame)
    frames, reserved = memory // frame, layout.window_pages + 1 if layout.window else 0
    window_frames = frames if layout.window else 0
    if layout.window and window_memory is not None:
        if window_memory < (least := ranks * reserved * layout.window_page_bytes):
            raise SetupError(f"--window-memory is too small: one request needs {least} bytes")
        window_frames = reserved = max(window_memory // frame, -(-reserved // window_per_frame))
    if frames <= reserved:
        least = (reserved + 1) * frame
        raise SetupError(f"--kv-memory of {memory} bytes is too small: the pages need at least {least}")
    return ArenaSize(frames, full_per_frame, window_per_frame, frames - reserved, window_frames)


@dataclass(frozen=True, slots=True)
class PoolUse:
    """Frames, or one kind's pages. Free frames are free pages of either kind, so a kind's total moves."""

    total: int = 0
    free: int = 0
    cached: int = 0
    pinned: int = 0
    quarantined: int = 0
