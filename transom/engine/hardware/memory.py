"""How much of a GPU is left for KV, found by running everything else first."""

import gc
import logging
from bisect import bisect_left
from collections.abc import Callable

import torch

from transom.checkpoint.spec import ModelSpec
from transom.errors import SetupError
from transom.kernels.paged import MAX_DECODE_TOKENS
from transom.settings.engine import DEFAULT_CHUNK_SIZES, USUAL_ROWS, EngineConfig
from transom.settings.sizing import longest_image, slot_bytes

logger = logging.getLogger(__name__)

_GIB = 2**30
_LEAST_SPARE_BYTES = _GIB // 4
# Fitted to MiMo-V2.5, for the graphs' pool and an eager step together.
_BYTES_PER_STATE_VALUE, _BYTES_PER_LOGIT = 64, 12
_BYTES_PER_GATHERED_VALUE = 8  # every rank's experts also get the tokens of the other domains


def spare_bytes(allowance: float) -> int:
    """For what comes after the measurement: NIXL, each thread's cuBLAS handle, and kernels that load late."""
    return int(_GIB / 2 + allowance / 100)


def driver_bytes(gpu_bytes: int) -> int:
    """The most that a process is taken to hold outside PyTorch's allocator: its context, NCCL and graphs."""
    return max(_GIB, gpu_bytes // 25)


def estimate_room(spec: ModelSpec, config: EngineConfig, gpu_bytes: int, max_running: int) -> int:
    """What a decoder's rank will find for its weights and KV together, or a little less."""
    verify_len = 1 + spec.draft_layers
    chunk = max(config.chunk_size or DEFAULT_CHUNK_SIZES["cuda"], longest_image(spec))
    tokens = chunk + max_running * verify_len
    work = tokens * spec.hidden_size * (_BYTES_PER_STATE_VALUE + (config.dp - 1) * _BYTES_PER_GATHERED_VALUE)
    work += min(max_running * MAX_DECODE_TOKENS, USUAL_ROWS * verify_len) * spec.vocab_size * _BYTES_PER_LOGIT
    work += max(0, max_running - USUAL_ROWS) * slot_bytes(spec, config)  # the fit has the first ones
    if config.kv_memory:
        return max(0, gpu_bytes - driver_bytes(gpu_bytes) - work - _LEAST_SPARE_BYTES)
    allowance = config.gpu_share * gpu_bytes - driver_bytes(gpu_bytes)
    return max(0, int(allowance) - work - spare_bytes(allowance))


def taken_of_gpu(device: torch.device, config: EngineConfig) -> tuple[int, int]:
    """What the weights and other programs have taken of `estimate_room`, and the GPU's size."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowance = total if config.kv_memory else int(config.gpu_share * total)
    return max(torch.cuda.memory_reserved(device), allowance - driver_bytes(total) - free), total


def affordable_running(
    spec: ModelSpec, config: EngineConfig, taken: int, gpu_bytes: int, wanted: Callable[[int], int]
) -> int:
    """The default of --max-running on a GPU, which is needed before KV's room can be measured.

    `wanted` gives it for a rank's KV memory. It is lowered until the work of that many leaves that memory.
    """
    given = (config.memory_bytes()[0] or 0) // config.ranks

    def fits(running: int) -> bool:
        room = estimate_room(spec, config, gpu_bytes, running) - taken
        return given <= room and running <= wanted(given or room)

    more = range(USUAL_ROWS + 1, wanted(gpu_bytes) + 1)
    return USUAL_ROWS + bisect_left(more, True, key=lambda running: not fits(running))


def measure_room(device: torch.device, share: float, rehearse: Callable[[], object]) -> int:
    """`rehearse` builds and runs a rank with no KV to speak of. `share` is the rank's part of the GPU."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    weights, rehearsed = torch.cuda.memory_reserved(device), rehearse()
    peak, (free, total) = torch.cuda.max_memory_reserved(device), torch.cuda.mem_get_info(device)
    outside = total - free - torch.cuda.memory_reserved(device)
    del rehearsed
    gc.collect()
    torch.cuda.empty_cache()
    # CUDA does not say whose the memory outside is. A neighbour may also have yet to take its share.
    allowance = min(total - outside, share * total - min(outside, driver_bytes(total)))
    room = int(allowance) - peak - spare_bytes(allowance)
    usage = (
        f"of {total / _GIB:.1f} GiB on {device}, weights take {weights / _GIB:.1f}, "
        f"graphs and the largest step {(peak - weights) / _GIB:.1f}, "
        f"and the driver and other processes {(total - allowance) / _GIB:.1f}"
    )
    if room <= 0:
        raise SetupError(f"no room for KV: {usage}; use more ranks, or lower --max-running or --chunk-size")
    logger.info("%s, which leaves %.1f for KV", usage, room / _GIB)
    return room


def require_spare(device: torch.device) -> None:
    """What comes after warm-up cannot take memory back from PyTorch's allocator."""
    if (free := torch.cuda.mem_get_info(device)[0]) < _LEAST_SPARE_BYTES:
        raise torch.OutOfMemoryError(
            f"{free >> 20} MiB would be left, and serving needs {_LEAST_SPARE_BYTES >> 20}"
        )


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only PyTorch's allocator has a type for it. The driver, cuBLAS and the host have their own words."""
    words = ("out of memory", "ALLOC_FAILED", "allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)
