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
        self._page_size, self._page_bits, self._device = page_size, page_size.bit_length() - 1, device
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
            self.page_tables.put_(
                upload(entries, np.int64, self._device), upload(pages, np.int32, self._device)
            )

    def resolve(self, batch: Batch) -> tuple[PagedBatch, PagedBatch]:
        """Fill in what only the device knows, and return the step as the full and the window pool see it."""
        # `take` costs a CPU a third of what indexing does.
        token_slots, places = batch.slots.take(batch.owners), batch.places.clamp(min=0)
        width = self.upcoming.shape[1]
        fed_back = self.upcoming.take(places.clamp(max=width - 1).add_(token_slots, alpha=width))
        torch.where(batch.tokens == FED_BACK, fed_back, batch.tokens, out=batch.tokens)
        resumed = self.next_positions.take(batch.slots)
        torch.where(batch.starts == FED_BACK, resumed, batch.starts, out=batch.starts)
        torch.add(batch.starts.take(batch.owners), places, out=batch.positions)

        full_slots, window_slots = self.write_slots(token_slots, batch.positions).masked_fill_(
            batch.places < 0, -1
        )
        full_slots = full_slots.masked_fill(batch.positions < batch.first_full_writes.take(batch.owners), -1)
        by_row = torch.stack([batch.starts + batch.counts, batch.slots, batch.first_window_positions])
        starts, (lengths, rows, first) = (
            batch.query_starts.int(),
            by_row.int().index_select(1, batch.attended),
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
        entries = (positions >> self._page_bits).add_(slots, alpha=self.page_tables.shape[2])
        pages = self.page_tables.flatten(1).index_select(1, entries)
        return (positions & self._page_size - 1).add(pages, alpha=self._page_size)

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
        if sampled.shape[1] > 1:
            accepted = (sampled[:, 1:] >= 0).sum(dim=1)
            positions, sampled = positions + accepted, sampled.gather(1, accepted[:, None])
        self.next_positions.index_copy_(0, slots, positions + 1)
        self.upcoming.index_copy_(0, slots, sampled.expand(-1, self.upcoming.shape[1]))
