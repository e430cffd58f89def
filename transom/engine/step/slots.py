"""What the device remembers of each running request, so that a step need not wait for the one before it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from transom.engine.step.batch import Batch
from transom.kernels.device import upload
from transom.kernels.paged import PagedBatch
from transom.kernels.reference import Kernels
from transom.kernels.resolve import OpenStep, SlotState
from transom.wire.work import Row

FULL, WINDOW = 0, 1


class Slots:
    def __init__(
        self, count: int, max_context: int, page_size: int, draft_layers: int, device: torch.device
    ) -> None:
        self.spare = count  # padding rows name it
        self._device = device
        # A multiple of 16 entries keeps both tables aligned, so they share compiled kernels.
        width = -(-max_context // (16 * page_size)) * 16
        self.page_tables = torch.zeros(2, count + 1, width, dtype=torch.int32, device=device)
        self.next_positions = torch.zeros(count + 1, dtype=torch.int64, device=device)
        self.upcoming = torch.zeros(count + 1, 1 + draft_layers, dtype=torch.int64, device=device)
        self.state = SlotState(self.page_tables, self.next_positions, self.upcoming, page_size)
        self._tables = self.page_tables.unbind()

    def add_pages(self, rows: Sequence[Row]) -> None:
        _, slots, width = self.page_tables.shape
        entries: list[int] = []
        pages: list[int] = []
        for row in rows:
            for table, (first, new_pages) in enumerate((row.new_full_pages, row.new_window_pages)):
                if new_pages:
                    start = (table * slots + row.slot) * width + first
                    entries += range(start, start + len(new_pages))
                    pages += new_pages
        if entries:
            self.page_tables.put_(
                upload(entries, np.int64, self._device), upload(pages, np.int32, self._device)
            )

    def resolve(self, batch: Batch, kernels: Kernels) -> tuple[PagedBatch, PagedBatch]:
        """Fill in what only the device knows, and return the step as the full and the window pool see it."""
        step = OpenStep(
            *(batch.tokens, batch.owners, batch.places, batch.positions, batch.slots, batch.starts),
            *(batch.counts, batch.first_window_positions, batch.first_full_writes, batch.attended),
        )
        full_slots, window_slots, by_place = kernels.resolve(step, self.state)
        starts, (lengths, rows, first) = batch.query_starts.int(), by_place.unbind()
        (full, window), decoding = self._tables, (batch.shape.decode_rows, batch.shape.decode_query_len)
        return (
            PagedBatch(starts, lengths, torch.zeros_like(first), rows, full, full_slots, *decoding),
            PagedBatch(starts, lengths, first, rows, window, window_slots, *decoding),
        )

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
