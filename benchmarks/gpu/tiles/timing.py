"""Runs in the one worker that uses the GPU. The interpreter gets the same calls, but no clock is read."""

import statistics
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import triton

from benchmarks.gpu.tiles.trial import Trial, Workload
from transom.errors import SetupError
from transom.kernels.check_products import Operands
from transom.kernels.triton.backend import TritonKernels
from transom.kernels.triton.tuning import Card

INTERPRETED = bool(triton.knobs.runtime.interpret)
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
REPEATS = 15
FILLER_BYTES = 1 << 10 if INTERPRETED else 1 << 30


class Machine(NamedTuple):
    card: Card
    name: str
    bandwidth: float  # of a large copy, in bytes read and written a second


class Timing(NamedTuple):
    workload: str
    seconds: float
    operations: int
    bytes_moved: int


def describe() -> Machine:
    if not (INTERPRETED or torch.cuda.is_available()):
        raise SetupError("the sweep needs a CUDA GPU and found none; --toy checks it without one")
    gpu = "Triton's interpreter" if INTERPRETED else torch.cuda.get_device_name()
    copy = partial(torch.empty_like(_filler()).copy_, _filler())
    name = f"{gpu}, PyTorch {torch.__version__}, Triton {triton.__version__}"
    card = TritonKernels().card
    return Machine(card._replace(own_tables=card.tables), name, 2 * FILLER_BYTES / _seconds(copy))


def time_kernels(card: Card, workloads: tuple[Workload, ...], dtype: torch.dtype) -> list[Timing]:
    """Raises if any result is wrong."""
    kernels, timings = TritonKernels(card), []
    for workload in workloads:
        trial = _trial(workload, dtype)
        trial.check(kernels)
        seconds = _seconds(trial.bind(kernels))
        timings.append(Timing(workload.label, seconds, trial.operations, trial.bytes_moved))
    return timings


def time_peers(workload: Workload, dtype: torch.dtype) -> list[tuple[str, str, Timing | str]]:
    """Each peer's name and form, with its timing or the reason why it has none."""
    trial = _trial(workload, dtype)
    outcomes: list[tuple[str, str, Timing | str]] = []
    for peer in trial.peers():
        outcome: Timing | str
        try:
            peer.check()
            outcome = Timing(workload.label, _seconds(peer.call), trial.operations, trial.bytes_moved)
        except (RuntimeError, ValueError, AssertionError) as error:
            _filler().sum().item()  # raises again if the error has spoilt the CUDA context
            outcome = str(error)[:300]
        outcomes.append((peer.name, peer.form, outcome))
    return outcomes


@cache
def _trial(workload: Workload, dtype: torch.dtype) -> Trial:
    """All of a suite's operands stay on the device: under 20 GB."""
    return workload.prepare(Operands(dtype, DEVICE))


@cache
def _filler() -> torch.Tensor:
    return torch.zeros(FILLER_BYTES // 4, device=DEVICE)


def _seconds(call: Callable[[], object]) -> float:
    """The median time of a call on the device, from a cold L2 cache."""
    call()
    if INTERPRETED:
        return 1.0  # every tiling ties, so none displaces the entry in force
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    for start, stop in events:
        for _ in range(3):  # evicts the L2 cache, and keeps the card busy while the launches are queued
            _filler().sum()
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(stop) for start, stop in events)) / 1000
