"""Decode and verify steps as CUDA graphs or a CPU's tapes, one set for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from transom.engine.batch import Batch, Shape, pack
from transom.engine.device import Recorder, upload
from transom.engine.drafter import Drafter
from transom.models.layers import Decoder
from transom.scheduler.step import Outline

PADDED_BUCKETS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, 513, 64))
# A CPU pays for padding in full, and in larger steps its Python no longer matters.
EXACT_BUCKETS = range(1, 33)


@dataclass(frozen=True, slots=True)
class Graph:
    """The sampler runs between `forward` and `draft`, since its work varies with the requests."""

    packed: Tensor
    batch: Batch
    states: Tensor
    forward: Callable[[], object]
    draft: dict[bool, Callable[[], object]]  # by whether it guesses, or only writes KV


class Graphs:
    """All graphs write their states to one buffer, so none keeps memory of the pool that they share."""

    def __init__(
        self,
        model: Decoder,
        forward: Callable[[Batch], Tensor],
        drafter: Drafter | None,
        slots: int,
        domains: int,
        record: Recorder,
        buckets: Sequence[int],
    ) -> None:
        most = min(slots, buckets[-1])
        self._buckets = [*(rows for rows in buckets if rows < most), most]
        self._verify_len = 1 + len(model.draft_layers)
        table = model.embedding.table
        states = table.new_zeros(most * self._verify_len, table.shape[1], dtype=model.embedding.dtype)

        def capture(rows: int, query_len: int) -> Graph:
            shape = Shape(rows * query_len, rows, rows, query_len, domains, rows * query_len)
            only_padding = pack([], shape, [0] * domains, slots)  # which writes nothing
            packed = upload(only_padding, np.int64, table.device)
            batch, own = Batch(packed, shape), states[: shape.tokens]
            run = record(lambda: own.copy_(forward(batch)))
            draft = (
                {on: record(partial(drafter, batch, own, drafting=on)) for on in (True, False)}
                if drafter
                else {}
            )
            return Graph(packed, batch, own, run, draft)

        # The largest first, so that the others fit in the memory that it leaves.
        with torch.inference_mode():
            self._graphs = {
                (rows, query_len): capture(rows, query_len)
                for rows in reversed(self._buckets)
                for query_len in dict.fromkeys((self._verify_len, 1))
            }

    def choose(self, outlines: Sequence[Outline]) -> Graph | None:
        """Every cache domain chooses alike."""
        rows = max(outline.rows for outline in outlines)
        if not (0 < rows <= self._buckets[-1] and all(outline.only_decodes for outline in outlines)):
            return None
        query_len = self._verify_len if any(outline.verifies for outline in outlines) else 1
        return self._graphs[self._buckets[bisect_left(self._buckets, rows)], query_len]
