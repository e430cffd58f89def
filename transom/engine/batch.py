"""A step's rows as one array of integers, so that it takes one copy and can lie in a graph's fixed buffer."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from transom.kernels.paged import MAX_DECODE_TOKENS
from transom.scheduler.step import FED_BACK, Row

_TOKEN_FIELDS, _ROW_FIELDS = 4, 9


class Shape(NamedTuple):
    """All that the host may know of a step. With padding, it is larger than the rows need."""

    tokens: int
    rows: int
    decode_rows: int  # the leading ones
    decode_query_len: int
    domains: int
    domain_span: int  # the tokens that each cache domain brings to the experts, padding included

    @classmethod
    def of(cls, rows: Sequence[Row], domain_tokens: Sequence[int]) -> "Shape":
        counts = [len(row.tokens) + row.drafts for row in rows]
        short = [count for count in counts if count <= MAX_DECODE_TOKENS]
        return cls(
            sum(counts), len(rows), len(short), max(short, default=1), len(domain_tokens), max(domain_tokens)
        )


def pack(
    rows: Sequence[Row], shape: Shape, domain_tokens: Sequence[int], spare_slot: int
) -> NDArray[np.int64]:
    counts = [len(row.tokens) + row.drafts for row in rows]
    per_row = np.zeros((shape.rows, _ROW_FIELDS), np.int64)
    per_row[:, 0] = spare_slot
    per_token = np.zeros((_TOKEN_FIELDS, shape.tokens), np.int64)
    per_token[2] = -1
    tokens: list[int] = []
    fields: list[int] = []
    for row, count in zip(rows, counts, strict=True):
        tokens += row.tokens
        if row.drafts:
            tokens += [FED_BACK] * row.drafts
        fields += (
            row.slot,
            FED_BACK if row.tokens[0] == FED_BACK else row.start,
            count,
            row.first_window_position,
            row.first_full_write,
            row.first_provisional,
            row.sampling is not None,
            row.sampling.seed if row.sampling else 0,
        )
    if rows:
        per_row[: len(rows), :-1] = np.frombuffer(array("q", fields), np.int64).reshape(len(rows), -1)
        temperatures = [row.sampling.temperature if row.sampling else 0.0 for row in rows]
        per_row[: len(rows), -1] = np.array(temperatures, np.float64).view(np.int64)
    offsets, owners = np.append(0, per_row[:, 2].cumsum()), np.arange(shape.rows).repeat(per_row[:, 2])
    per_token[0, : len(tokens)] = array("q", tokens)
    per_token[1:3, : len(tokens)] = owners, np.arange(len(tokens)) - offsets[owners]
    return np.concatenate([per_token.ravel(), per_row.T.ravel(), offsets, domain_tokens])


class Batch:
    """Views of a packed step on the device. A padding row has no tokens, and a padding token no place."""

    def __init__(self, packed: Tensor, shape: Shape) -> None:
        self.shape = shape
        sizes = [_TOKEN_FIELDS * shape.tokens, _ROW_FIELDS * shape.rows, shape.rows + 1, shape.domains]
        per_token, per_row, self.offsets, self._domain_tokens = packed.split(sizes)
        # Fed-back tokens and starts, and all positions, are filled in by `Slots.resolve`.
        self.tokens, self.owners, self.places, self.positions = per_token.view(_TOKEN_FIELDS, shape.tokens)
        fields = per_row.view(_ROW_FIELDS, shape.rows).unbind()
        self.slots, self.starts, self.counts = fields[:3]
        self.first_window_positions, self.first_full_writes, self.first_provisional = fields[3:6]
        self.samples, self.seeds, self.temperatures = fields[6], fields[7], fields[8].view(torch.float64)

    def live(self) -> Tensor:
        """Which of the tokens that the experts see are real."""
        span = torch.arange(self.shape.domain_span, device=self.offsets.device)
        return span.lt(self._domain_tokens[:, None]).flatten()
