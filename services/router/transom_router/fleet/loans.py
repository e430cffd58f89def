"""Chooses the decoder, if any, that a worker should borrow part of a prompt's prefix from."""

from collections.abc import Sequence
from typing import NamedTuple

from transom.kv.images import WholeImages
from transom.kv.index import FleetIndex
from transom.kv.layout import KVLayout
from transom.kv.match import Match
from transom.kv.rates import Rates
from transom.kv.resume import Resume
from transom.wire.messages import Holder
from transom_router.fleet.worker import Domain

LEAST_GAIN_PAGES = 2  # a single one is not worth two round trips and a window
_ROUND_TRIPS_SECONDS = 0.005
_NEGLIGIBLE_SECONDS = 0.05  # measured rates are too rough to refuse a hit over less


class _Offer(NamedTuple):
    lender: Domain
    pages: int
    start: int
    on_device: int  # pages from here on must first be loaded from its host memory


class Loans:
    """What decoders could lend for one prompt. A lender needs only the pages that the borrower lacks."""

    def __init__(
        self,
        index: FleetIndex,
        lenders: Sequence[Domain],
        keys: list[bytes],
        length: int,
        layout: KVLayout,
        images: WholeImages,
    ) -> None:
        self._index, self._lenders, self._keys = index, lenders, keys
        self._length, self._layout, self._images = length, layout, images
        self._offers: dict[tuple[int, int], list[_Offer]] = {}

    def choose(
        self, borrower: Domain, own: list[Match], resume: Resume, rates: Rates
    ) -> tuple[Holder | None, Resume]:
        """`resume` is how the borrower would go on without a loan."""
        layout, first = self._layout, max(own[1].full, resume.pages)
        if (need := (first, resume.start + LEAST_GAIN_PAGES)) not in self._offers:
            self._offers[need] = self._find(*need)
        offer = next((o for o in self._offers[need] if o.lender.worker is not borrower.worker), None)
        if offer is None:
            return None, resume
        lender, pages, start, on_device = offer
        size = max(0, pages - first) * layout.full_page_bytes
        size += layout.window_pages * layout.window_page_bytes if start == pages else 0
        seconds = _ROUND_TRIPS_SECONDS + size * borrower.load.rates.borrowed_byte
        seconds += max(0, pages - on_device) * layout.full_page_bytes * lender.load.rates.host_byte
        before, after = (
            rates.prompt_seconds(at * layout.page_size, self._length) for at in (resume.start, start)
        )
        if rates.measured and seconds - _NEGLIGIBLE_SECONDS > before - after:
            return None, resume
        holder = Holder(lender.address, lender.number, pages, start)
        return holder, Resume(pages, pages - start, resume.loading_seconds + seconds)

    def _find(self, first: int, least_start: int) -> list[_Offer]:
        """For a borrower that has `first` full pages. The best comes first."""
        if not self._lenders or least_start > len(self._keys):
            return []
        window, images = self._layout.window_pages, self._images
        skipped = max(0, min(first, least_start - window))
        matches = self._index.match(
            self._keys[skipped:], window, first - skipped, lambda pages: images.allows_hit(skipped + pages)
        )
        offers = []
        for lender in self._lenders:
            device, host, _ = matches[lender.member]
            pages = start = skipped + host.usable
            replay_start, full = images.replay(skipped + host.full, self._layout)
            if self._layout.replay_pages and full > first and replay_start > start:
                pages, start = full, replay_start
            if start >= least_start:
                offers.append(_Offer(lender, pages, start, skipped + device.full))
        return sorted(offers, key=_rank)


def _rank(offer: _Offer) -> tuple[int, bool, int, int]:
    return -offer.start, offer.lender.worker.draining, -offer.on_device, offer.lender.load.running
