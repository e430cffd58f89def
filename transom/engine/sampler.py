"""Chooses tokens. The noise depends only on a request's seed and the position, never on the batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from transom.engine.device import upload
from transom.kernels.reference import Kernels
from transom.models.parallel import Group
from transom.scheduler.step import Row
from transom.wire.messages import Sampling

_GREEDY_BELOW = 1e-5


@dataclass(slots=True)
class _Line:
    """Of logits."""

    row: int
    depth: int  # the row's drafts that it has seen
    options: Sampling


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
        masks: Mapping[int, NDArray[np.uint8]] | None = None,
    ) -> Tensor:
        """Return a line of tokens for each row, with -1 after those that count.

        `logits`, which are overwritten, and `positions` have 1 + `row.drafts` lines for each row. `masks`
        has a bit for each token that a line may take.
        """
        options = [row.sampling for row in rows if row.sampling]
        penalised = self._adjust(logits, rows, positions, drafts) if any(map(_adjusts, options)) else []
        if drafts is not None:
            options = [
                option for option, row in zip(options, rows, strict=True) for _ in range(1 + row.drafts)
            ]
        if masks:
            chosen, packed = self._integers(list(masks)), upload(list(masks.values()), np.uint8, self._device)
            bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=self._device) & 1
            logits[chosen] = logits[chosen].masked_fill_(
                bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf
            )

        tokens = argmax(logits)
        if drawn := [i for i, option in enumerate(options) if option.temperature >= _GREEDY_BELOW]:
            chosen = self._integers(drawn)
            tokens[chosen] = self._draw(logits[chosen], [options[i] for i in drawn], positions[chosen])
        self._group.agree(tokens)  # a GPU's cumulative sums may differ in the last bit
        sampled = tokens[:, None] if drafts is None else self._verify(tokens, rows, drafts)
        if counted := [(line.row, rows[line.row].slot) for line in penalised if not line.depth]:
            chosen, slots = self._integers(counted).unbind(1)
            entries = slots[:, None] * logits.shape[1] + sampled[chosen].clamp(min=0)
            self._occurrences.view(-1).index_add_(
                0, entries.flatten(), 2 * (sampled[chosen] >= 0).flatten().int()
            )
        return sampled

    def _adjust(
        self, logits: Tensor, rows: Sequence[Row], positions: Tensor, drafts: Tensor | None
    ) -> list[_Line]:
        """Return the lines that have a penalty."""
        lines = [
            _Line(index, depth, row.sampling)
            for index, row in enumerate(rows)
            if row.sampling
            for depth in range(1 + row.drafts)
        ]
        self._add_biases(logits, lines)
        indices = [i for i, line in enumerate(lines) if _has_penalty(line.options)]
        if penalised := [lines[i] for i in indices]:
            chosen = self._integers(indices)
            logits[chosen] = self._penalise(logits[chosen], rows, penalised, drafts)
        self._forbid_early_stops(logits, rows, lines, positions)
        return penalised

    def _verify(self, tokens: Tensor, rows: Sequence[Row], drafts: Tensor) -> Tensor:
        counts = self._integers([1 + row.drafts for row in rows])[:, None]
        depths = torch.arange(1 + drafts.shape[1], device=self._device)
        sampled = tokens[(counts.cumsum(0) - counts + depths).clamp_(max=len(tokens) - 1)]
        misses = F.pad((sampled[:, :-1] != drafts).cumsum(1), (1, 0))
        return sampled.masked_fill_((misses > 0) | (depths >= counts), -1)

    def _integers(self, values: Sequence[object]) -> Tensor:
        return upload(values, np.int64, self._device)

    def _columns(self, options: Sequence[Sampling], *names: str) -> Sequence[Tensor]:
        values = [[*map(attrgetter(name), options)] for name in names]
        return upload(values, np.float32, self._device)[:, :, None].unbind()

    def _add_biases(self, logits: Tensor, lines: Sequence[_Line]) -> None:
        if biases := [(i, *entry) for i, line in enumerate(lines) for entry in line.options.logit_bias]:
            indices, tokens = self._integers([entry[:2] for entry in biases]).unbind(1)
            logits[indices, tokens] += upload([entry[2] for entry in biases], np.float32, self._device)

    def _count_history(self, row: Row) -> None:
        if row.history is not None:
            prompt, output = self._integers(row.history).tensor_split([row.prompt_length])
            counts = self._occurrences[row.slot].zero_().index_fill_(0, prompt, 1)
            counts.index_add_(0, output, torch.full_like(output, 2, dtype=counts.dtype))

    def _penalise(
        self, logits: Tensor, rows: Sequence[Row], lines: Sequence[_Line], drafts: Tensor | None
    ) -> Tensor:
        for line in lines:
            self._count_history(rows[line.row])
        repetition, presence, frequency = self._columns(
            [line.options for line in lines], "repetition_penalty", "presence_penalty", "frequency_penalty"
        )
        owners, depths, slots = self._integers(
            [(line.row, line.depth, rows[line.row].slot) for line in lines]
        ).unbind(1)
        occurrences = self._occurrences[slots]
        if drafts is not None:  # a line counts only if the drafts before it are accepted
            before = torch.arange(drafts.shape[1], device=self._device) < depths[:, None]
            occurrences.scatter_add_(1, drafts[owners], 2 * before.int())
        factor = torch.where(occurrences > 0, repetition, 1.0)
        logits = torch.where(logits > 0, logits / factor, logits * factor).nan_to_num()
        return logits - frequency * (occurrences // 2) - presence * (occurrences > 1)

    def _forbid_early_stops(
        self, logits: Tensor, rows: Sequence[Row], lines: Sequence[_Line], positions: Tensor
    ) -> None:
        stops = [
            (index, token, rows[line.row].prompt_length + line.options.min_tokens - 1)
            for index, line in enumerate(lines)
            if line.options.min_tokens
            for token in line.options.stop_token_ids
        ]
        if stops:
            indices, tokens, allowed_from = self._integers(stops).unbind(1)
            logits[indices, tokens] = logits[indices, tokens].masked_fill_(
                positions[indices] < allowed_from, -torch.inf
            )

    def _draw(self, logits: Tensor, options: Sequence[Sampling], positions: Tensor) -> Tensor:
        temperature, top_k, top_p, min_p = self._columns(options, "temperature", "top_k", "top_p", "min_p")
        weights = _weights(logits, temperature)
        if any(option.top_k or option.top_p < 1 or option.min_p for option in options):
            weights *= weights >= torch.maximum(min_p, _smallest_kept(weights, top_k, top_p))
        return _pick(weights, self._integers([option.seed for option in options]), positions)


def guess(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """A draft uses the noise that the real draw will, so the two agree if their distributions are close."""
    return _pick(_weights(logits, temperatures.float().clamp_(min=_GREEDY_BELOW)[:, None]), seeds, positions)


def _weights(logits: Tensor, temperatures: Tensor) -> Tensor:
    return logits.sub_(logits.amax(dim=-1, keepdim=True)).div_(temperatures).exp_()  # the best is 1


def _pick(weights: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    # Two Gumbel draws, of a block and then within it, need noise for only twice the square root of the
    # vocabulary. Inverting a cumulative sum needs less, but a rounding error there changes the token.
    side = math.isqrt(weights.shape[1] - 1) + 1
    blocks = F.pad(weights, (0, side * side - weights.shape[1])).view(-1, side, side)
    noise = _exponential_noise(seeds, positions, 2 * side)
    block = argmax(blocks.sum(dim=-1) / noise[:, :side])
    within = blocks[torch.arange(len(block), device=block.device), block]
    return (block * side + argmax(within / noise[:, side:])).clamp_(max=weights.shape[1] - 1)


def _has_penalty(option: Sampling) -> bool:
    return option.repetition_penalty != 1 or option.presence_penalty != 0 or option.frequency_penalty != 0


def _adjusts(option: Sampling) -> bool:
    return bool(option.logit_bias or option.min_tokens or _has_penalty(option))


def argmax(values: Tensor) -> Tensor:
    # NumPy's search and sort are vectorised on a CPU, and PyTorch's are not.
    return torch.from_numpy(values.numpy().argmax(axis=-1)) if values.is_cpu else values.argmax(dim=-1)


def _smallest_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The weight of the last token that top-k and then top-p keep."""
    ascending = torch.from_numpy(np.sort(weights.numpy())) if weights.is_cpu else weights.sort().values
    descending, size = ascending.flip(-1), weights.shape[1]
    last = torch.where(top_k > 0, top_k.clamp(max=size), size).long() - 1
    mass = descending.cumsum(dim=-1)
    enough = torch.searchsorted(mass, top_p * mass.gather(1, last))
    return descending.gather(1, torch.where(top_p < 1, torch.minimum(enough, last), last))


def _exponential_noise(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    stream = _mix(_mix(seeds) + positions)[:, None]
    bits = _mix(stream + torch.arange(count, device=seeds.device) * -0x61C8864680B583EB)
    uniform = (_shift(bits, 12).double() + 0.5) / 2**52
    return uniform.log().neg().float()


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser, in signed arithmetic."""
    x = (x ^ _shift(x, 30)) * -0x40A7B892E31B1A47
    x = (x ^ _shift(x, 27)) * -0x6B2FB644ECCEEE15
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)
