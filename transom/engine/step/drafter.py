"""Runs the MTP layers after each step: their KV always, and their guesses when asked.

Layer k's row t joins the model's state at t with token t + k + 1. With x sampled after position 9:

    row        7    8    9
    layer 0    t8   t9   x    -> guess a
    layer 1    t9   x    a    -> guess b
    layer 2    x    a    b    -> guess c

So a layer's last k rows rest on guesses, and the next step writes them again from the states that are kept
here. No layer reads another's output, so only each request's last row needs attention and the MLP.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from transom.engine.step.batch import Batch
from transom.engine.step.slots import WINDOW, Slots
from transom.kernels.operands import Draws
from transom.kernels.paged import LayerKV, PagedBatch
from transom.kernels.reference import Kernels
from transom.models.layers import Decoder, StepInputs
from transom.settings.engine import USUAL_ROWS, EngineConfig


class Drafter:
    def __init__(
        self, model: Decoder, kernels: Kernels, kv: Sequence[LayerKV], slots: Slots, config: EngineConfig
    ) -> None:
        self._model, self._kernels, self._kv, self._slots = model, kernels, kv, slots
        self._takes_normed, self._skips_prompt = config.mtp_state == "normed", config.prefill_mtp == "off"
        table = model.embedding.table
        self._kept = table.new_zeros(
            slots.spare + 1, len(kv) - 1, table.shape[1], dtype=model.embedding.dtype
        )

    def __call__(self, batch: Batch, states: Tensor, *, drafting: bool) -> None:
        """Call it once the step's tokens are fed back. It follows the step's rows with the kept ones."""
        model, slots, layers, step_tokens = self._model, self._slots, len(self._kv), len(states)
        rows = torch.arange(batch.shape.rows, device=states.device)
        kept_places = torch.arange(1 - layers, 0, device=states.device)
        owners = torch.cat([batch.owners, rows[:, None].expand(-1, layers - 1).flatten()])
        places = torch.cat([batch.places, kept_places.repeat(len(rows))])
        positions = batch.starts[owners] + places
        provisional = positions >= batch.first_provisional[owners]
        live = torch.cat([batch.places >= 0, (provisional & (batch.counts[owners] > 0))[step_tokens:]])
        write_slots = slots.state.write_slots(batch.slots[owners], positions.clamp_(min=0))[WINDOW]

        states = model.norm(states) if self._takes_normed else states
        states = torch.cat([states, self._kept[batch.slots].flatten(0, 1)])
        offsets, lengths = batch.offsets[:-1], slots.next_positions[batch.slots]
        accepted = lengths - batch.starts  # of each row's tokens
        to_keep = accepted[:, None] + kept_places
        kept_ends = step_tokens + (rows + 1) * (layers - 1)
        self._kept[batch.slots] = states[
            to_keep + torch.where(to_keep >= 0, offsets[:, None], kept_ends[:, None])
        ]

        last = (offsets + accepted - 1).clamp_(min=0)
        queries_so_far = torch.arange(len(rows) + 1, device=states.device).clamp_(
            max=(batch.counts > 0).sum()
        )
        asking = PagedBatch(
            query_starts=queries_so_far.int(),
            lengths=lengths.int(),
            first_positions=batch.first_window_positions.int(),
            table_rows=batch.slots.int(),
            page_table=slots.page_tables[WINDOW],
            write_slots=write_slots,
            decode_requests=len(rows),
            decode_query_len=1,
        )
        upcoming = slots.upcoming[batch.slots]
        for k, (layer, kv) in enumerate(zip(model.draft_layers, self._kv, strict=True)):
            joined = places + k + 1
            beyond = joined - accepted[owners]
            within = batch.tokens[(offsets[owners] + joined).clamp_(0, step_tokens - 1)]
            tokens = torch.where(beyond < 0, within, upcoming[owners, beyond.clamp(0, layers)])
            x = layer.join(model.embedding(tokens), states)
            if self._skips_prompt:
                x *= provisional[:, None]
            writing = replace(asking, write_slots=write_slots.masked_fill(~live | (joined < 1), -1))
            queries = layer.block.write(x, kv, StepInputs(tokens, positions, writing, writing))
            if drafting:
                final = layer.norm(layer.block.finish(x[last], queries[last], kv, asking, None))
                # The real draw will use this very noise, so the two agree if their distributions are close.
                drafts = self._guess(final, batch.temperatures, batch.seeds, lengths + k)
                upcoming[:, k + 1] = torch.where(batch.samples > 0, drafts, upcoming[:, k + 1])
        if drafting:
            slots.upcoming[batch.slots] = model.head.group.agree(upcoming)

    def _guess(self, *by_row: Tensor) -> Tensor:
        """Some rows at a time, as the logits of thousands would take gigabytes."""
        if len(by_row[0]) > USUAL_ROWS:
            pieces = zip(*(tensor.split(USUAL_ROWS) for tensor in by_row), strict=True)
            return torch.cat([self._guess(*piece) for piece in pieces])
        states, temperatures, seeds, positions = by_row
        return self._kernels.sample(self._model.head(states), Draws(temperatures, seeds, positions))
