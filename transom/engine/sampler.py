"""Chooses tokens. The noise depends only on a request's seed and the position, never on the batch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from transom.engine.device import upload
from transom.scheduler.step import Row
from transom.wire.messages import Sampling

_GREEDY_BELOW = 1e-5


class Sampler:
    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._device = device
        # Per slot and token: twice its count in the output, plus one if the prompt has it.
        self._occurrences = torch.empty(slots, vocab_size, dtype=torch.int32, device=device)

    def __call__(self, logits: Tensor, rows: Sequence[Row], positions: Tensor) -> Tensor:
        """`logits` has one line for each row, and is overwritten."""
        options = [row.sampling for row in rows if row.sampling]
        penalised = [i for i, option in enumerate(options) if _has_penalty(option)]
        if penalised:
            lines = self._integers(penalised)
            slots = self._integers([rows[i].slot for i in penalised])
            for i in penalised:
                self._count_history(rows[i])
            logits[lines] = self._penalise(logits[lines], slots, [options[i] for i in penalised])
        self._forbid_early_stops(logits, rows, options)

        tokens = _argmax(logits)
        if drawn := [i for i, option in enumerate(options) if option.temperature >= _GREEDY_BELOW]:
            chosen = self._integers(drawn)
            tokens[chosen] = self._draw(logits[chosen], [options[i] for i in drawn], positions[chosen])
        if penalised:
            self._occurrences[slots, tokens[lines]] += 2
        return tokens

    def _integers(self, values: Sequence[object]) -> Tensor:
        return upload(values, np.int64, self._device)

    def _columns(self, options: Sequence[Sampling], *names: str) -> Sequence[Tensor]:
        values = [[[getattr(option, name)] for option in options] for name in names]
        return upload(values, np.float32, self._device).unbind()

    def _count_history(self, row: Row) -> None:
        if row.history is not None:
            prompt, output = self._integers(row.history).tensor_split([row.prompt_length])
            counts = self._occurrences[row.slot].zero_().index_fill_(0, prompt, 1)
            counts.index_add_(0, output, torch.full_like(output, 2, dtype=counts.dtype))

    def _penalise(self, logits: Tensor, slots: Tensor, options: Sequence[Sampling]) -> Tensor:
        repetition, presence, frequency = self._columns(
            options, "repetition_penalty", "presence_penalty", "frequency_penalty"
        )
        occurrences = self._occurrences[slots]
        factor = torch.where(occurrences > 0, repetition, 1.0)
        logits = torch.where(logits > 0, logits / factor, logits * factor).nan_to_num()
        return logits - frequency * (occurrences // 2) - presence * (occurrences > 1)

    def _forbid_early_stops(self, logits: Tensor, rows: Sequence[Row], options: Sequence[Sampling]) -> None:
        forbidden = [
            line * logits.shape[1] + token
            for line, (row, option) in enumerate(zip(rows, options, strict=True))
            if row.start + len(row.tokens) - row.prompt_length < option.min_tokens
            for token in option.stop_token_ids
        ]
        if forbidden:
            logits.view(-1).index_fill_(0, self._integers(forbidden), -torch.inf)

    def _draw(self, logits: Tensor, options: Sequence[Sampling], positions: Tensor) -> Tensor:
        temperature, top_k, top_p, min_p = self._columns(options, "temperature", "top_k", "top_p", "min_p")
        weights = logits.sub_(logits.amax(dim=-1, keepdim=True)).div_(temperature).exp_()  # the best is 1
        if any(option.top_k or option.top_p < 1 or option.min_p for option in options):
            weights *= weights >= torch.maximum(min_p, _smallest_kept(weights, top_k, top_p))

        # Two Gumbel draws, of a block and then within it, need noise for only twice the square root of the
        # vocabulary. Inverting a cumulative sum needs less, but a rounding error there changes the token.
        side = math.isqrt(weights.shape[1] - 1) + 1
        blocks = F.pad(weights, (0, side * side - weights.shape[1])).view(-1, side, side)
        noise = _exponential_noise(self._integers([option.seed for option in options]), positions, 2 * side)
        block = _argmax(blocks.sum(dim=-1) / noise[:, :side])
        within = blocks[torch.arange(len(block), device=block.device), block]
        return (block * side + _argmax(within / noise[:, side:])).clamp_(max=weights.shape[1] - 1)


def _has_penalty(option: Sampling) -> bool:
    return option.repetition_penalty != 1 or option.presence_penalty != 0 or option.frequency_penalty != 0


def _argmax(values: Tensor) -> Tensor:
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
