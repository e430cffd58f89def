"""Fills in what only the device knows of a step: the tokens just sampled, their positions and their pages."""

from typing import NamedTuple

import torch
from torch import Tensor

from transom.wire.work import FED_BACK


class SlotState(NamedTuple):
    page_tables: Tensor  # int32 [pools, slots, pages]
    next_positions: Tensor  # int64 [slots]
    upcoming: Tensor  # int64 [slots, the token at the next position, and the drafts or known tokens after it]
    page_size: int

    def write_slots(self, slots: Tensor, positions: Tensor) -> Tensor:
        """A line for each pool."""
        pages = self.page_tables[:, slots, positions // self.page_size].long()
        return pages * self.page_size + positions % self.page_size


class OpenStep(NamedTuple):
    """All are contiguous int64. Tokens and starts that are fed back, and all positions, are yet to be set."""

    tokens: Tensor  # by token, as are the next three
    owners: Tensor  # its row
    places: Tensor  # in that row, or -1 for padding
    positions: Tensor
    slots: Tensor  # by row, as are the next four
    starts: Tensor
    counts: Tensor
    first_window_positions: Tensor
    first_full_writes: Tensor
    attended: Tensor  # the row at each of attention's places


class Resolved(NamedTuple):
    """Fields of a `PagedBatch`."""

    full_slots: Tensor
    window_slots: Tensor
    by_place: Tensor  # int32 [(lengths, table rows, first positions in the window pool), places]


def resolve(step: OpenStep, state: SlotState) -> Resolved:
    token_slots, places = step.slots[step.owners], step.places.clamp(min=0)
    fed_back = state.upcoming[token_slots, places.clamp(max=state.upcoming.shape[1] - 1)]
    torch.where(step.tokens == FED_BACK, fed_back, step.tokens, out=step.tokens)
    torch.where(step.starts == FED_BACK, state.next_positions[step.slots], step.starts, out=step.starts)
    torch.add(step.starts[step.owners], places, out=step.positions)
    full, window = state.write_slots(token_slots, step.positions).masked_fill_(step.places < 0, -1)
    full = full.masked_fill(step.positions < step.first_full_writes[step.owners], -1)
    by_row = torch.stack([step.starts + step.counts, step.slots, step.first_window_positions])
    return Resolved(full, window.clone(), by_row[:, step.attended].int().contiguous())
