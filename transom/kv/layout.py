"""Page arithmetic."""

from dataclasses import dataclass
from typing import Literal

from transom.checkpoint.spec import ModelSpec
from transom.errors import SetupError

PoolName = Literal["full", "window"]
Tier = Literal["device", "host", "store"]
POOLS: tuple[PoolName, ...] = ("full", "window")
TIERS: tuple[Tier, ...] = ("device", "host", "store")


@dataclass(frozen=True, slots=True)
class KVLayout:
    """With a window of 6 and pages of 4 tokens, the query at position 12 sees pages 1 to 3:

    page       0       | 1       | 2         | 3
    position   0 1 2 3 | 4 5 6 7 | 8 9 10 11 | 12
    seen                       x   x x  x  x    x     window_pages = 2
    """

    page_size: int
    window: int | None  # keys that a query sees, itself included
    full_page_bytes: int
    window_page_bytes: int
    window_layers: int = 0  # with none given, windows are never rebuilt
    draft_layers: int = 0
    whole_images: bool = False  # in some layers, the tokens of one image see each other

    @classmethod
    def of(cls, spec: ModelSpec, page_size: int, value_bytes: int) -> "KVLayout":
        scale = page_size * value_bytes
        full, windowed = spec.full, spec.windowed
        return cls(
            page_size,
            windowed.window,
            full.values_per_token * scale,
            windowed.values_per_token * scale,
            windowed.layers - max(0, spec.draft_layers - 1),  # draft layers lie side by side, not in a stack
            spec.draft_layers,
            full.sees_whole_images or windowed.sees_whole_images,
        )

    @property
    def window_pages(self) -> int:
        """Window pages needed to resume at a page boundary. A running request needs one more."""
        return self.pages_for(self.window - 1) if self.window else 0

    @property
    def replay_pages(self) -> int:
        """Pages to run again, on cached full KV, so that the last `window_pages` of them come out exact.

        The first window layer's KV is exact from the start of the replay. Each later one is exact a window
        further on, where its inputs have seen only exact KV.
        """
        if not (self.window and self.window_layers):
            return 0
        return self.pages_for((self.window_layers - 1) * (self.window - 1)) + self.window_pages

    def replay_depth(self, position: int, first_exact_page: int) -> int | None:
        """The window layers whose KV a replay needs at `position`, or None for all."""
        distance = first_exact_page * self.page_size - position
        if distance <= 0 or not self.window:
            return None
        return max(0, self.window_layers + -distance // (self.window - 1))

    def prefilled(self, length: int) -> int:
        """How much of a prompt can come from a cache or a prefiller.

        Its decoder needs the last token's logits, and a draft layer's KV looks up to `draft_layers` ahead.
        """
        return max(0, length - 1 - self.draft_layers)

    def reusable_pages(self, length: int) -> int:
        return self.prefilled(length) // self.page_size

    def require_full_layer(self) -> None:
        if not self.full_page_bytes:
            raise SetupError("the model has no full-attention layer, and Transom needs at least one")

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def window_behind(self, position: int) -> range:
        """The window pages holding the earlier keys that the query at `position` sees."""
        if self.window is None:
            return range(0)
        return range(max(0, position - self.window + 1) // self.page_size, self.pages_for(position))

    def page_bytes(self, pool: PoolName) -> int:
        return self.full_page_bytes if pool == "full" else self.window_page_bytes
