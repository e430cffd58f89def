"""Turns a step into tensors and runs the model on them."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import cast

import numpy as np
import torch
from torch import Tensor

from transom.engine.device import download, upload
from transom.engine.host import HostMemory
from transom.engine.sampler import Sampler
from transom.kernels.paged import MAX_DECODE_TOKENS, PagedBatch, allocate_pool
from transom.kernels.reference import Kernels
from transom.kv.layout import PoolName, PoolSizes
from transom.models.layers import Decoder, StepInputs
from transom.scheduler.core import SchedulerConfig
from transom.scheduler.step import FED_BACK, Row, Step, StepResult
from transom.spec import ModelSpec


class ModelRunner:
    """Owns the KV bytes and, for each slot, a page table and the last sampled token."""

    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        spec: ModelSpec,
        sizes: PoolSizes,
        page_size: int,
        limits: SchedulerConfig,
    ) -> None:
        slots, max_context = limits.max_running, limits.max_context
        self.device = device = model.embeddings.device
        self._model, self._page_size = model, page_size
        full, full_layers = allocate_pool(spec.full, sizes.full, page_size, model.dtype, device)
        window, window_layers = allocate_pool(spec.windowed, sizes.window, page_size, model.dtype, device)
        self.pools: dict[PoolName, Tensor] = {"full": full, "window": window}
        self._kv = [(window_layers if windowed else full_layers).pop(0) for windowed in spec.windowed_layers]
        self.host = HostMemory(self.pools, limits.host_sizes, spec.windowed_layers, kernels)
        # A multiple of 16 entries keeps both tables aligned, so they share compiled kernels.
        width = -(-max_context // (16 * page_size)) * 16
        self._page_tables = torch.zeros(2, slots, width, dtype=torch.int32, device=device)
        self._last_tokens = torch.zeros(slots, dtype=torch.int64, device=device)
        self._sampler = Sampler(slots, spec.vocab_size, device)

    @torch.inference_mode()
    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Queue the step on the device. The returned function waits for its result."""
        layers = (kv for kv, _ in zip(self._kv, self.host.load(step.loads), strict=True))
        if not step.rows:
            deque(layers, maxlen=0)
            return cast(
                Callable[[], StepResult], download(self._last_tokens[:0])
            )  # it waits for the loads, and yields no row
        inputs = self._prepare(step.rows)
        logits = self._model(inputs, layers)
        tokens = inputs.tokens[:1]  # with nothing sampled, this copy only marks the step's end
        if logits is not None:
            sampling = [row for row in step.rows if row.sampling]
            tokens = self._sampler(logits, sampling, inputs.positions[inputs.sampled_rows])
            self._last_tokens[upload([row.slot for row in sampling], np.int64, self.device)] = tokens
        wait = download(tokens)

        def result() -> StepResult:
            sampled = iter(wait())
            return [[next(sampled)] if row.sampling else [] for row in step.rows]

        return result

    def _prepare(self, rows: Sequence[Row]) -> StepInputs:
        self._update_page_tables(rows)
        counts = [len(row.tokens) for row in rows]
        offsets = [0, *accumulate(counts)]
        per_row = np.array(
            [
                (
                    row.slot,
                    row.start + count,
                    row.first_window_position,
                    row.start - offset,
                    row.first_full_write,
                )
                for row, count, offset in zip(rows, counts, offsets, strict=False)
            ]
        ).T
        slots, _, _, shifts, first_writes = per_row.repeat(counts, axis=1)
        known = list(chain.from_iterable(row.tokens for row in rows))
        per_token = [known, slots, shifts + np.arange(offsets[-1]), first_writes]
        tokens, token_slots, positions, first_full_writes = upload(per_token, np.int64, self.device)
        table_rows, lengths, first_window_positions = (
            upload(line, np.int32, self.device) for line in per_row[:3]
        )

        pages = self._page_tables[:, token_slots, positions // self._page_size].long()
        full_slots, window_slots = pages * self._page_size + positions % self._page_size
        decoding = [count for count in counts if count <= MAX_DECODE_TOKENS]
        full = PagedBatch(
            query_starts=upload(offsets, np.int32, self.device),
            lengths=lengths,
            first_positions=torch.zeros_like(lengths),
            table_rows=table_rows,
            page_table=self._page_tables[0],
            write_slots=full_slots.masked_fill(positions < first_full_writes, -1),
            decode_requests=len(decoding),
            decode_query_len=max(decoding, default=1),
        )
        window = replace(
            full,
            first_positions=first_window_positions,
            page_table=self._page_tables[1],
            write_slots=window_slots.clone(),
        )
        sampled_rows = [end - 1 for row, end in zip(rows, offsets[1:], strict=True) if row.sampling]
        tokens = torch.where(tokens == FED_BACK, self._last_tokens[token_slots], tokens)
        depths = [row.depth for row in rows if row.depth is not None]
        depth = max(depths) if len(depths) == len(rows) else None
        return StepInputs(tokens, positions, full, window, upload(sampled_rows, np.int64, self.device), depth)

    def _update_page_tables(self, rows: Sequence[Row]) -> None:
        _, slots, width = self._page_tables.shape
        entries: list[int] = []
        pages: list[int] = []
        for row in rows:
            for table, (first, new_pages) in enumerate((row.new_full_pages, row.new_window_pages)):
                if new_pages:
                    start = (table * slots + row.slot) * width + first
                    entries += range(start, start + len(new_pages))
                    pages += new_pages
        if entries:
            self._page_tables.view(-1)[upload(entries, np.int64, self.device)] = upload(
                pages, np.int32, self.device
            )
