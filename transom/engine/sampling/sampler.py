"""Chooses tokens. The noise depends only on a request's seed and the position, never on the batch."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from transom.engine.step.numbers import numbers_of
from transom.kernels.device import upload
from transom.kernels.operands import Adjustments, Draws
from transom.kernels.reference import Kernels
from transom.models.parallel import Group
from transom.wire.work import Row

_SCORED_ROWS = 64  # whose logits are copied at a time

Masks = Mapping[int, NDArray[np.uint8]]


class _Plan(NamedTuple):
    """The changes to a call's logits, on the device. Options are float64, and the rest int64."""

    adjusted: Tensor  # as in `Adjustments`, with the next
    penalties: Tensor
    biased: Tensor  # [line, token]
    biases: Tensor
    stops: Tensor  # [line, token, the first position that allows it]
    counted: Tensor  # [row, slot], where there is a penalty


class Sampler:
    """A draft is accepted only if it is the very token that is sampled, so it cannot change the output."""

    def __init__(
        self, kernels: Kernels, slots: int, vocab_size: int, device: torch.device, group: Group | None = None
    ) -> None:
        self._kernels, self._device, self._group = kernels, device, group or Group()
        # Per slot and token: twice its count in the output, plus one if the prompt has it.
        self._occurrences = torch.empty(slots, vocab_size, dtype=torch.int32, device=device)

    def __call__(
        self,
        logits: Tensor,
        rows: Sequence[Row],
        positions: Tensor,
        drafts: Tensor | None = None,
        masks: Masks | None = None,
    ) -> Tensor:
        """Return a line of tokens for each row, with -1 after those that count.

        `logits` and `positions` have 1 + `row.drafts` lines for each row. `masks` has a bit for each token
        that a line may take. The logits are overwritten, unless a row asks for log probabilities.
        """
        masks = masks or {}
        if not [row for row in rows if row.sampling and row.sampling.logprobs is not None]:
            return self._sample(logits, rows, positions, drafts, masks, in_place=True)
        starts, pieces = [*accumulate((1 + row.drafts for row in rows), initial=0)], []
        for first in range(0, len(rows), _SCORED_ROWS):
            some = slice(first, min(first + _SCORED_ROWS, len(rows)))
            start, stop = starts[some.start], starts[some.stop]
            own_masks = {line - start: mask for line, mask in masks.items() if start <= line < stop}
            own_drafts = None if drafts is None else drafts[some]
            arguments = logits[start:stop], rows[some], positions[start:stop], own_drafts, own_masks
            pieces.append(self._sample(*arguments, in_place=False))
        return torch.cat(pieces)

    def _sample(
        self,
        logits: Tensor,
        rows: Sequence[Row],
        positions: Tensor,
        drafts: Tensor | None,
        masks: Masks,
        *,
        in_place: bool,
    ) -> Tensor:
        numbers = numbers_of(rows)
        counts = 1 + numbers["drafts"]
        starts, plan = counts.cumsum() - counts, None
        if len(adjusted := numbers["adjusts_logits"].nonzero()[0]) or masks:
            logits = logits if in_place else logits.clone()
            plan = _plan(rows, adjusted.tolist(), starts.tolist(), masks, self._device)
            self._adjust(logits, rows, plan, positions, drafts, masks)
        by_line = numbers if drafts is None else numbers.repeat(counts)
        parts = [by_line[name] for name in ("temperature", "seed", "filters")]
        if drafts is not None:
            depths = np.arange(1 + drafts.shape[1])
            parts.append(np.where(depths < counts[:, None], starts[:, None] + depths, -1))
        temperatures, seeds, filters, *row_lines = _upload_together(parts, self._device)
        draws = Draws(temperatures, seeds, positions.contiguous(), filters)
        tokens = self._group.agree(self._kernels.sample(logits, draws))  # only the first rank has masks
        sampled = tokens[:, None] if drafts is None else _verify(tokens, row_lines[0], drafts)
        if plan and plan.counted.shape[0]:
            owners, slots = plan.counted.unbind(1)
            own = sampled[owners]
            entries = slots[:, None] * logits.shape[1] + own.clamp(min=0)
            self._occurrences.view(-1).index_add_(0, entries.flatten(), (own >= 0).flatten().int(), alpha=2)
        return sampled

    def _adjust(
        self,
        logits: Tensor,
        rows: Sequence[Row],
        plan: _Plan,
        positions: Tensor,
        drafts: Tensor | None,
        masks: Masks,
    ) -> None:
        if len(plan.biased):
            logits[plan.biased.unbind(1)] += plan.biases.float()
        if len(plan.stops):
            lines, tokens, allowed_from = plan.stops.unbind(1)
            early = positions[lines] < allowed_from
            logits[lines, tokens] = logits[lines, tokens].masked_fill_(early, -torch.inf)
        for row in rows:
            if row.history is not None and row.sampling and row.sampling.has_penalty:
                history = upload(row.history, np.int64, self._device)
                prompt, output = history[: row.prompt_length], history[row.prompt_length :]
                counts = self._occurrences[row.slot].zero_().index_fill_(0, prompt, 1)
                counts.index_add_(0, output, torch.full_like(output, 2, dtype=counts.dtype))
        if len(plan.adjusted):
            bits = upload([*masks.values()], np.uint8, self._device) if masks else None
            adjustments = Adjustments(plan.adjusted, plan.penalties, self._occurrences, drafts, bits)
            self._kernels.adjust(logits, adjustments)


def _plan(
    rows: Sequence[Row], places: list[int], starts: list[int], masks: Masks, device: torch.device
) -> _Plan:
    """For the rows at `places`. `starts` has every row's first line."""
    mask_numbers = {line: number for number, line in enumerate(masks)}
    adjusted = {line: (line, number, -1, 0, 0) for line, number in mask_numbers.items()}
    penalties: dict[int, tuple[float, float, float]] = {}
    biased: list[tuple[int, int]] = []
    biases: list[float] = []
    stops: list[tuple[int, int, int]] = []
    counted: list[tuple[int, int]] = []
    for index in places:
        row, option = rows[index], rows[index].sampling
        assert option is not None
        lines = range(starts[index], starts[index] + 1 + row.drafts)
        biased += [(line, token) for line in lines for token, _ in option.logit_bias]
        biases += [bias for _, bias in option.logit_bias] * len(lines)
        if option.min_tokens:
            allowed_from = row.prompt_length + option.min_tokens - 1
            stops += [(line, token, allowed_from) for line in lines for token in option.stop_token_ids]
        if option.has_penalty:
            counted.append((index, row.slot))
            for depth, line in enumerate(lines):
                adjusted[line] = line, mask_numbers.get(line, -1), row.slot, index, depth
                penalties[line] = option.repetition_penalty, option.presence_penalty, option.frequency_penalty
    parts = [
        np.array([*adjusted.values()], np.int64),
        np.array([penalties.get(line, (1, 0, 0)) for line in adjusted], np.float64),
        np.array(biased, np.int64),
        np.array(biases, np.float64),
        np.array(stops, np.int64),
        np.array(counted, np.int64),
    ]
    return _Plan(*_upload_together(parts, device))


def _upload_together(parts: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """One copy for arrays of int64 and of float64."""
    if device.type == "cpu":  # which copies nothing
        return [torch.from_numpy(part.copy()) for part in parts]
    packed = upload(np.concatenate([part.ravel().view(np.int64) for part in parts]), np.int64, device)
    return [
        (piece.view(torch.float64) if part.dtype == np.float64 else piece).view(part.shape)
        for part, piece in zip(parts, packed.split([part.size for part in parts]), strict=True)
    ]


def _verify(tokens: Tensor, row_lines: Tensor, drafts: Tensor) -> Tensor:
    sampled = tokens[row_lines]
    misses = (sampled[:, :-1] != drafts) | (row_lines[:, 1:] < 0)
    sampled[:, 1:].masked_fill_(misses.cumsum(1) > 0, -1)
    return sampled
