"""A step's rows as one array of integers, so that it takes one copy and can lie in a graph's fixed buffer."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from transom.engine.step.numbers import DEVICE_FIELDS, Numbers
from transom.kernels.paged import MAX_DECODE_TOKENS
from transom.wire.work import FED_BACK, Outline, Row

_TOKEN_FIELDS = 6


class Shape(NamedTuple):
    """All that the host may know of a step. With padding, it is larger than the rows need."""

    tokens: int
    rows: int
    decode_rows: int  # places for the causal rows of at most `decode_query_len` tokens
    decode_query_len: int
    prompt_rows: int  # places for the others
    takes_media: bool
    domains: int
    domain_span: int  # the tokens that each cache domain brings to the experts, padding included

    @classmethod
    def of(cls, outline: Outline, domain_tokens: Sequence[int]) -> "Shape":
        """With no padding."""
        tokens, rows, longer_rows, has_media, image_rows = outline
        short = longer_rows[: bisect_right(longer_rows, MAX_DECODE_TOKENS)]
        prompts = len(longer_rows) - len(short) + image_rows
        domains = len(domain_tokens), max(domain_tokens)
        return cls(tokens, rows, rows - prompts, max(short, default=1), prompts, has_media, *domains)

    def holds(self, outline: Outline) -> bool:
        short = outline.rows - outline.image_rows - len(outline.longer_rows)
        short += bisect_right(outline.longer_rows, self.decode_query_len)
        return (
            outline.tokens <= self.tokens
            and outline.rows <= self.rows
            and outline.rows - min(short, self.decode_rows) <= self.prompt_rows
            and outline.has_media <= self.takes_media
        )


def pack(
    rows: Sequence[Row], numbers: Numbers, shape: Shape, domain_tokens: Sequence[int], spare_slot: int
) -> NDArray[np.int64]:
    per_row = np.zeros((DEVICE_FIELDS, shape.rows), np.int64)
    per_row[0] = spare_slot
    per_row[:, : len(rows)] = numbers[:, None].view(np.int64).T[:DEVICE_FIELDS]
    offsets, owners = np.zeros(shape.rows + 1, np.int64), np.arange(shape.rows).repeat(per_row[2])
    per_row[2].cumsum(out=offsets[1:])
    per_token = np.zeros((_TOKEN_FIELDS, shape.tokens), np.int64)
    per_token[2:5] = -1
    tokens, own_rows, places = per_token[:3, : len(owners)]
    tokens[:], own_rows[:], places[:] = FED_BACK, owners, np.arange(len(owners)) - offsets[owners]
    causal_rows = len(rows)
    for place in numbers["brings_tokens"].nonzero()[0].tolist():
        row, first = rows[place], offsets[place]
        tokens[first : (end := first + len(row.tokens))] = row.tokens
        tokens[end : end + len(row.guesses)] = row.guesses
        if row.media_rows:
            per_token[4, np.add(row.media_tokens, first)] = row.media_rows
            causal_rows -= bool(row.images)
            for start, stop in row.images:
                image = first + start - row.start
                per_token[5, image : image + stop - start] = np.arange(stop - start)[::-1]
    attended = _place_for_attention(numbers["count"], causal_rows, shape)
    return np.concatenate([per_token.ravel(), per_row.ravel(), offsets, *attended, domain_tokens])


def _place_for_attention(
    counts: NDArray[np.int64], causal_rows: int, shape: Shape
) -> tuple[NDArray[np.int64], ...]:
    """Each attention kernel has a fixed run of places. Return the row in each, and where its queries start.

    rows      d d p p . .
    places    d d . . | p p .
    """
    short = min(int(np.count_nonzero(counts[:causal_rows] <= shape.decode_query_len)), shape.decode_rows)
    places = (rows := np.arange(len(counts))).copy()
    places[short:] += shape.decode_rows - short
    attended, queries = np.zeros((2, shape.decode_rows + shape.prompt_rows + 1), np.int64)
    attended[places], queries[1:][places] = rows, counts
    return attended[:-1], queries.cumsum()


class Batch:
    """Views of a packed step on the device. A padding row has no tokens, and a padding token no place."""

    def __init__(self, packed: Tensor, shape: Shape) -> None:
        self.shape = shape
        places = shape.decode_rows + shape.prompt_rows
        sizes = [_TOKEN_FIELDS * shape.tokens, DEVICE_FIELDS * shape.rows, shape.rows + 1, places, places + 1]
        per_token, per_row, self.offsets, self.attended, self.query_starts, self._domain_tokens = (
            packed.split([*sizes, shape.domains])
        )
        # Fed-back tokens and starts, and all positions, are filled in by `Slots.resolve`.
        fields = per_token.view(_TOKEN_FIELDS, shape.tokens).unbind()
        self.tokens, self.owners, self.places, self.positions, self.media_rows, self.rest_of_image = fields
        fields = per_row.view(DEVICE_FIELDS, shape.rows).unbind()
        self.slots, self.starts, self.counts = fields[:3]
        self.first_window_positions, self.first_full_writes, self.first_provisional = fields[3:6]
        self.samples, self.seeds, self.temperatures = fields[6], fields[7], fields[8].view(torch.float64)

    def live(self) -> Tensor:
        """Which of the tokens that the experts see are real."""
        span = torch.arange(self.shape.domain_span, device=self.offsets.device)
        return span.lt(self._domain_tokens[:, None]).flatten()
