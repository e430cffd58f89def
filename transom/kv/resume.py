"""Chooses among resuming earlier, loading from a lower tier and rebuilding a window."""

from collections.abc import Sequence
from typing import NamedTuple

from transom.kv.images import NO_IMAGES, WholeImages
from transom.kv.layout import KVLayout
from transom.kv.match import Match
from transom.kv.rates import Rates

# Measured rates are too rough to refuse a hit over less than this.
_NEGLIGIBLE_LOAD_SECONDS = 0.05


class Resume(NamedTuple):
    pages: int  # whose full KV is reused
    replayed: int  # the last of those, which are run again to rebuild the window
    loading_seconds: float

    @property
    def start(self) -> int:
        """The page at which computing begins."""
        return self.pages - self.replayed


def choose_resume(
    matches: Sequence[Match], length: int, layout: KVLayout, rates: Rates, images: WholeImages = NO_IMAGES
) -> Resume:
    """The quickest way to the prompt's end. `matches[t]` counts the tiers from the device down to tier t."""
    # Until a worker knows how fast it computes, it has no ground to refuse a hit.
    byte_prices = (0.0, rates.host_byte, rates.host_byte + rates.store_byte) if rates.measured else (0.0,) * 3
    options = [Resume(matches[0].usable, 0, 0.0)]

    def loading(pages: int, tier: int) -> float:
        spans = ((t, min(pages, matches[t].full) - matches[t - 1].full) for t in range(1, tier + 1))
        return layout.full_page_bytes * sum(max(0, count) * byte_prices[t] for t, count in spans)

    for tier, (full, usable) in enumerate(matches):
        if tier and usable > matches[tier - 1].usable:
            window = layout.window_pages * layout.window_page_bytes * byte_prices[tier]
            options.append(Resume(usable, 0, loading(usable, tier) + window))
        if layout.replay_pages and full > usable:
            start, end = images.replay(full, layout)
            if start > usable:
                options.append(Resume(end, end - start, loading(end, tier)))

    def seconds(option: Resume) -> float:
        computing = rates.prompt_seconds(option.start * layout.page_size, length)
        return computing + max(0.0, option.loading_seconds - _NEGLIGIBLE_LOAD_SECONDS)

    return min(options, key=seconds) if len(options) > 1 else options[0]
