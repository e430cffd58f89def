# mypy: disable-error-code="untyped-decorator"
"""Chooses a token for each line of logits, in a few passes over it and without sorting.

Top-k's threshold is searched for. Top-p's is narrowed only as far as the draw needs: if the winner lies
outside it, so does every logit up to the winner's, and the rest race again with the same noise. That gives
the winner of the exact set, in 1 + ln(1 / top_p) races on average.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom.kernels import noise, operands
from transom.kernels.operands import Draws
from transom.kernels.triton.launcher import Launcher

# One program has a line to itself, so it is as wide as a multiprocessor's registers allow.
LANES, WARPS = tl.constexpr(8192), 16
GREEDY_BELOW, UNIFORM_SCALE = tl.constexpr(operands.GREEDY_BELOW), tl.constexpr(noise.UNIFORM_SCALE)
INF, LOG2_E = tl.constexpr(float("inf")), tl.constexpr(1.4426950408889634)


class Line(NamedTuple):
    logits: tl.tensor
    size: tl.tensor
    best: tl.tensor  # the largest logit
    coldness: tl.tensor  # log2(e) over the temperature


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _exponential_noise(stream: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = tokens.to(tl.uint32) * 0x9E3779B9 + stream.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B + (stream >> 32).to(tl.uint32)
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    u = (((bits ^ (bits >> 16)) >> 1).to(tl.float32) + 0.5) * UNIFORM_SCALE
    # Small values are the ones that win, and 1 - u would round them away.
    return tl.where(u < 1 / 64, u * (1 + u * (1 / 2 + u * (1 / 3))), -tl.log(1 - u))


@triton.jit
def _first_best(maxima: tl.tensor, starts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each lane has its largest value, and the start of the tile that held it."""
    best = tl.max(maxima)
    return best, tl.min(tl.where(maxima == best, starts + tl.arange(0, LANES), 2**31 - 1))


@triton.jit
def _kth_largest(line: Line, k: tl.tensor, maxima: tl.tensor) -> tl.tensor:
    # Few of the k best share a lane, so a search of the lanes' maxima, in registers, ends just below them.
    low, step = -INF, 64.0
    pivot = line.best - step
    for _ in range(16):
        is_low = tl.sum((maxima >= pivot).to(tl.int32)) >= k
        low, step = tl.where(is_low, pivot, low), step / 2
        pivot += tl.where(is_low, step, -step)
    # So the first passes step up from there, and later ones bisect. Each moves an end on to a real logit.
    high, passes = line.best, 0
    while low < high:
        middle = low / 2 + high / 2
        pivot = tl.where((passes > 3) & (low < middle) & (middle < high), middle, low)
        counts = tl.full([LANES], 0, tl.int32)
        over, under = tl.full([LANES], INF, tl.float32), tl.full([LANES], -INF, tl.float32)
        for start in range(0, line.size, LANES):
            tokens = start + tl.arange(0, LANES)
            x = tl.load(line.logits + tokens, tokens < line.size, other=-INF)
            counts += (x > pivot).to(tl.int32)
            over = tl.where(x > pivot, tl.minimum(over, x), over)
            under = tl.where(x <= pivot, tl.maximum(under, x), under)
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(over), low)
        high = tl.where(count > k, high, tl.where(count == k, low, tl.max(under)))
        passes += 1
    return high


@triton.jit
def _race(
    line: Line, stream: tl.tensor, least: tl.tensor, rejected: tl.tensor, min_p: tl.tensor
) -> tl.tensor:
    """The winner among the logits of at least `least` and above `rejected`."""
    records, starts = tl.full([LANES], 0, tl.float32), tl.full([LANES], 0, tl.int32)
    for start in range(0, line.size, LANES):
        tokens = start + tl.arange(0, LANES)
        x = tl.load(line.logits + tokens, tokens < line.size, other=-INF)
        weights = tl.exp2((x - line.best) * line.coldness)
        scores = weights / _exponential_noise(stream, tokens)
        wins = (x >= least) & (x > rejected) & (weights >= min_p) & (scores > records)
        records, starts = tl.where(wins, scores, records), tl.where(wins, start, starts)
    return _first_best(records, starts)[1]


@triton.jit
def _outside_top_p(line: Line, logit: tl.tensor, least: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    above, total = tl.full([LANES], 0, tl.float32), tl.full([LANES], 0, tl.float32)
    for start in range(0, line.size, LANES):
        tokens = start + tl.arange(0, LANES)
        x = tl.load(line.logits + tokens, tokens < line.size, other=-INF)
        weights = tl.exp2((x - line.best) * line.coldness)
        above += tl.where(x > logit, weights, 0.0)
        total += tl.where(x >= least, weights, 0.0)
    return tl.sum(above) >= top_p * tl.sum(total)


@triton.jit(
    do_not_specialize=["size", "has_filters"],
    do_not_specialize_on_alignment=["logits", "temperatures", "seeds", "positions", "filters", "chosen"],
)
def sample_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    filters: tl.tensor,
    chosen: tl.tensor,
    size: tl.tensor,
    has_filters: tl.tensor,
) -> None:
    """The grid is (lines). NaN fails every comparison, so it is never counted and never wins."""
    index = tl.program_id(0).to(tl.int64)
    logits += index * size
    maxima, starts = tl.full([LANES], -INF, tl.float32), tl.full([LANES], 0, tl.int32)
    for start in range(0, size, LANES):
        tokens = start + tl.arange(0, LANES)
        x = tl.load(logits + tokens, tokens < size, other=-INF)
        maxima, starts = tl.where(x > maxima, x, maxima), tl.where(x > maxima, start, starts)
    best, token = _first_best(maxima, starts)

    temperature = tl.load(temperatures + index)
    if (temperature >= tl.full([], GREEDY_BELOW, tl.float64)) & (tl.abs(best) < INF):
        line = Line(logits, size, best, LOG2_E / temperature.to(tl.float32))
        top_k = tl.load(filters + 3 * index, has_filters != 0, other=0.0).to(tl.int64)
        top_p = tl.load(filters + 3 * index + 1, has_filters != 0, other=1.0).to(tl.float32)
        min_p = tl.load(filters + 3 * index + 2, has_filters != 0, other=0.0).to(tl.float32)
        least = tl.full([], -INF, tl.float32)
        if (top_k > 0) & (top_k < size):
            least = _kth_largest(line, top_k.to(tl.int32), maxima)
        stream = _mix(_mix(tl.load(seeds + index).to(tl.uint64)) + tl.load(positions + index).to(tl.uint64))
        rejected, racing = tl.full([], -INF, tl.float32), tl.full([], 1, tl.int1)
        while racing:  # `rejected` rises with each race, and the best logit is never rejected
            token = _race(line, stream, least, rejected, min_p)
            logit = tl.load(logits + token)
            racing = (top_p < 1) & (rejected < logit) & (logit < best)
            if racing:
                racing = _outside_top_p(line, logit, least, top_p)
            rejected = logit
    tl.store(chosen + index, token)


def sample(launcher: Launcher, logits: Tensor, draws: Draws) -> Tensor:
    lines, size = logits.shape
    chosen = logits.new_empty(lines, dtype=torch.int64)
    filters = draws.temperatures if draws.filters is None else draws.filters  # one variant, with or without
    tensors = (logits, draws.temperatures, draws.seeds, draws.positions, filters, chosen)
    assert logits.dtype == torch.float32 and all(tensor.is_contiguous() for tensor in tensors)
    launcher.launch(sample_kernel, (lines,), *tensors, size, int(draws.filters is not None), num_warps=WARPS)
    return chosen
