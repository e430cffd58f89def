"""What the device remembers of each running request, so that a step need not wait for the one before it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from transom.engine.step.batch import Batch
from transom.kernels.device import upload
from transom.kernels.paged import PagedBatch
from transom.wire.work import FED_BACK, Row

FULL, WINDOW = 0, 1


class Slots:
    def __init__(
        self, count: int, max_context: int, page_size: int, draft_layers: int, device: torch.device
    ) -> None:
        self.spare = count  # padding rows name it
        self._page_size, self._device = page_size, device
        # A multiple of 16 entries keeps both tables aligned, so they share compiled kernels.
        width = -(-max_context // (16 * page_size)) * 16
        self.page_tables = torch.zeros(2, count + 1, width, dtype=torch.int32, device=device)
        self.next_positions = torch.zeros(count + 1, dtype=torch.int64, device=device)
        # The token at the next position, and the drafts or known tokens after it.
        self.upcoming = torch.zeros(count + 1, 1 + draft_layers, dtype=torch.int64, device=device)

    def add_pages(self, rows: Sequence[Row]) -> None:
        _, slots, width = self.page_tables.shape
        entries: list[int] = []
        pages: list[int] = []
        for row in [row for row in rows if row.new_full_pages[1] or row.new_window_pages[1]]:
            for table, (first, new_pages) in enumerate((row.new_full_pages, row.new_window_pages)):
                if new_pages:
                    start = (table * slots + row.slot) * width + first
                    entries += range(start, start + len(new_pages))
                    pages += new_pages
        if entries:
            self.page_tables.view(-1)[upload(entries, np.int64, self._device)] = upload(
                pages, np.int32, self._device
            )

    def resolve(self, batch: Batch) -> tuple[PagedBatch, PagedBatch]:
        """Fill in what only the device knows, and return the step as the full and the window pool see it."""
        token_slots, places = batch.slots[batch.owners], batch.places.clamp(min=0)
        fed_back = self.upcoming[token_slots, places.clamp(max=self.upcoming.shape[1] - 1)]
        torch.where(batch.tokens == FED_BACK, fed_back, batch.tokens, out=batch.tokens)
        torch.where(
            batch.starts == FED_BACK, self.next_positions[batch.slots], batch.starts, out=batch.starts
        )
        torch.add(batch.starts[batch.owners], places, out=batch.positions)

        full_slots, window_slots = self.write_slots(token_slots, batch.positions).masked_fill_(
            batch.places < 0, -1
        )
        full_slots = full_slots.masked_fill(batch.positions < batch.first_full_writes[batch.owners], -1)
        by_row = torch.stack([batch.starts + batch.counts, batch.slots, batch.first_window_positions])
        starts, (lengths, rows, first) = (
            batch.query_starts.int(),
            by_row[:, batch.attended].int().contiguous(),
        )
        decoding = batch.shape.decode_rows, batch.shape.decode_query_len
        return (
            PagedBatch(
                starts, lengths, torch.zeros_like(first), rows, self.page_tables[FULL], full_slots, *decoding
            ),
            PagedBatch(
                starts, lengths, first, rows, self.page_tables[WINDOW], window_slots.clone(), *decoding
            ),
        )

    def write_slots(self, slots: Tensor, positions: Tensor) -> Tensor:
        """A line for each pool."""
        pages = self.page_tables[:, slots, positions // self._page_size].long()
        return pages * self._page_size + positions % self._page_size

    def look_ahead(self, rows: Sequence[Row]) -> None:
        """For rows that sample nothing, the host knows what comes next."""
        width = self.upcoming.shape[1]
        lines = [
            [row.slot, row.start + len(row.tokens), *row.lookahead, *[0] * (width - len(row.lookahead))]
            for row in rows
        ]
        known = upload(lines, np.int64, self._device)
        self.next_positions[known[:, 0]], self.upcoming[known[:, 0]] = known[:, 1], known[:, 2:]

    def feed_back(self, slots: Tensor, positions: Tensor, sampled: Tensor) -> None:
        """`sampled` has each slot's tokens after `positions`, then -1 for each draft that was rejected."""
        count = (sampled >= 0).sum(dim=1)
        self.next_positions[slots] = positions + count
        self.upcoming[slots] = sampled.gather(1, count[:, None] - 1)
