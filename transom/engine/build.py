"""Assembles one rank of an engine: weights, KV memory, and the scheduler's view of it."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from transom.checkpoint.files import weight_files, weights_digest
from transom.checkpoint.spec import ModelSpec
from transom.engine.hardware.memory import (
    affordable_running,
    is_out_of_memory,
    measure_room,
    require_spare,
    taken_of_gpu,
)
from transom.engine.hardware.numa import bind_to_gpu
from transom.engine.readiness import check_kernels, warm_up
from transom.engine.runner import ModelRunner
from transom.engine.share import apply_options, fullest_layout, rank_share
from transom.engine.step.graph_plan import plan_graphs
from transom.errors import SetupError
from transom.families import read_spec
from transom.kernels.device import (
    choose_device,
    choose_dtype,
    choose_kv_dtype,
    default_host_memory,
    dtype_name,
    require_fp8,
    use_in_this_thread,
)
from transom.kernels.reference import Kernels
from transom.kernels.select import select_kernels
from transom.kv.frames import NO_ARENA, ArenaSize
from transom.kv.layout import KVLayout, PoolName
from transom.models.checkpoint import Checkpoint
from transom.models.layers import Decoder
from transom.models.load import count_draft_layers, load_model, weight_bytes
from transom.models.parallel import Heads, Mesh
from transom.settings.engine import DEFAULT_CHUNK_SIZES, EngineConfig
from transom.settings.flags import parse_bucket
from transom.settings.limits import SchedulerConfig
from transom.settings.role import WorkerRole
from transom.settings.sizing import choose_max_running, size_scheduler, wanted_context
from transom.wire.media import WORKER_PAGES

logger = logging.getLogger(__name__)

_KV_LAYOUT_VERSION = 1
_CPU_KV_BYTES, _CPU_CONTEXT = 2 << 30, 8192
_AMPLE_BYTES = 1 << 50


@dataclass(frozen=True)
class Engine:
    spec: ModelSpec
    runner: ModelRunner
    heads: dict[PoolName, Heads]
    layout: KVLayout  # of whole pages, whatever share of them a rank holds
    sizes: ArenaSize
    scheduler_config: SchedulerConfig  # its KV format is known to the first rank of each machine alone


def build_engine(
    folder: Path,
    role: WorkerRole,
    config: EngineConfig,
    mesh: Mesh | None = None,
    least: Callable[[int], int] = int,
    checkpoint: Checkpoint | None = None,
) -> Engine:
    """Every rank calls `least` alike, and gets the smallest of all their values.

    A `checkpoint` takes the place of the folder's weights. Such an engine has no KV format.
    """
    mesh, spec = mesh or Mesh(), read_spec(folder)
    context, local_rank = wanted_context(spec, config), mesh.world.rank % config.local_ranks
    device = choose_device(config.device, local_rank)
    dtype = choose_dtype(config.dtype, device)
    use_in_this_thread(device)
    bind_to_gpu(device)
    if "fp8" in spec.codings or config.kv_dtype == "fp8":
        require_fp8(device, "an FP8 checkpoint" if "fp8" in spec.codings else "--kv-dtype fp8")
    names_format = not (local_rank or checkpoint)
    checkpoint = checkpoint or Checkpoint(weight_files(folder))
    spec = apply_options(spec, config, count_draft_layers(checkpoint))
    if spec.published_drafts and config.mtp is None and not spec.draft_layers:
        logger.warning("serving without MTP, as the checkpoint has no model_mtp.safetensors or MTP tensors")
    threads = config.threads or max(1, len(os.sched_getaffinity(0)) // config.local_ranks)
    kernels = select_kernels(config.kernels, device, dtype, threads, config.weight_dtype)
    precision = dtype_name(dtype) + (" with int8 weights" if config.weight_dtype == "int8" else "")
    logger.info("loading weights: %s on %s, %s kernels", precision, device, kernels.name)
    value_bytes = choose_kv_dtype(config.kv_dtype, dtype).itemsize
    own = rank_share(spec, mesh.tensor)
    try:
        if device.type == "cuda":
            _require_room(spec, config, dtype, torch.cuda.mem_get_info(device)[1])
            check_kernels(kernels, own, config, dtype, device)
        model = load_model(checkpoint, spec, kernels, dtype, device, mesh)
        start = partial(_start_runner, model, kernels, own, role, config)
        sizes, limits = _size_memory(spec, role, config, value_bytes, device, least, start)
        runner = start(sizes, limits)
        if device.type == "cuda":
            require_spare(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise SetupError(
            f"the weights, the largest step, --kv-memory and --host-kv-memory do not fit on {device} "
            f"(lower --max-running or --chunk-size, or ask 'transom doctor' for sizes): {error}"
        ) from error
    layout = KVLayout.of(spec, config.page_size, value_bytes)
    if not mesh.world.rank:
        _log_memory(layout, sizes, limits, context)
    limits = replace(
        limits,
        kv_format=_kv_format(folder, spec, config, dtype) if names_format else "",
        bucket=parse_bucket(config.bucket),
        drafting=config.drafting,
    )
    heads: dict[PoolName, Heads] = {
        "full": mesh.tensor.heads(spec.full),
        "window": mesh.tensor.heads(spec.windowed),
    }
    return Engine(spec, runner, heads, layout, sizes, limits)


def _start_runner(
    model: Decoder,
    kernels: Kernels,
    spec: ModelSpec,
    role: WorkerRole,
    config: EngineConfig,
    sizes: ArenaSize,
    limits: SchedulerConfig,
) -> ModelRunner:
    runner = ModelRunner(model, kernels, spec, sizes, limits, config)
    if plan := plan_graphs(kernels, runner.device, config, limits, spec.draft_layers, samples=role.samples):
        runner.capture_graphs(plan)
    if kernels.name != "triton" or runner.device.type == "cuda":  # the interpreter compiles nothing
        warm_up(runner, limits, samples=role.samples)  # last, since a capture gives cached memory back
    return runner


def _require_room(spec: ModelSpec, config: EngineConfig, dtype: torch.dtype, gpu_bytes: int) -> None:
    """Loading takes minutes, so what cannot fit is refused first."""
    share = 1 if config.kv_memory else config.gpu_share
    if (weights := weight_bytes(spec, dtype, config.tp, config.dp)) >= share * gpu_bytes:
        raise SetupError(
            f"a rank's weights take {weights / 2**30:.1f} GiB, and it may fill {share:.0%} of a GPU of "
            f"{gpu_bytes / 2**30:.1f} GiB; use more ranks ('transom doctor' suggests sizes)"
        )


def _size_memory(
    spec: ModelSpec,
    role: WorkerRole,
    config: EngineConfig,
    value_bytes: int,
    device: torch.device,
    least: Callable[[int], int],
    start: Callable[[ArenaSize, SchedulerConfig], object],
) -> tuple[ArenaSize, SchedulerConfig]:
    """The flags count all of a worker's memory."""
    ranks, chunk_size = config.ranks, DEFAULT_CHUNK_SIZES[device.type]
    cost = fullest_layout(spec, config.tp, config.page_size, value_bytes)
    if device.type == "cuda" and not config.max_running:
        wanted = partial(choose_max_running, spec, cost, role, config)
        running = affordable_running(spec, config, *taken_of_gpu(device, config), wanted)
        config = replace(config, max_running=least(running))

    def size(memory: int, host_memory: int) -> tuple[ArenaSize, SchedulerConfig]:
        sizes, limits = size_scheduler(spec, cost, role, config, memory, chunk_size, host_memory, ranks)
        return sizes, replace(limits, embedding_pages=WORKER_PAGES if spec.media_kinds else 0)

    if (memory := config.memory_bytes()[0]) is None and device.type == "cuda":
        widest = replace(size(_AMPLE_BYTES, 0)[1], host_sizes=NO_ARENA)
        memory = ranks * least(
            measure_room(device, config.gpu_share, lambda: start(ArenaSize.split(1, 1), widest))
        )
    if memory is None:
        memory = max(
            _CPU_KV_BYTES, ranks * _request_bytes(cost, min(_CPU_CONTEXT, wanted_context(spec, config)))
        )
    return size(memory, ranks * least(default_host_memory(device, memory // ranks)))


def _request_bytes(layout: KVLayout, tokens: int) -> int:
    """With a second window for its chunks or its last turn, and a tenth for the padding of frames."""
    windows = 2 * (layout.window_pages + 1) * layout.window_page_bytes
    return (layout.pages_for(tokens) * layout.full_page_bytes + windows) * 11 // 10


def _kv_format(folder: Path, spec: ModelSpec, config: EngineConfig, dtype: torch.dtype) -> str:
    """All that shapes a page's bytes. The number of ranks does not."""
    identity = (
        spec.config_digest,
        weights_digest(folder),
        dtype_name(dtype),
        config.page_size,
        _KV_LAYOUT_VERSION,
    )
    words = ["config={} weights={} dtype={} page-size={} layout={}".format(*identity)]
    if config.weight_dtype != "auto":
        words.append(f"weight-dtype={config.weight_dtype}")
    if config.kv_dtype != "auto":
        words.append(f"kv-dtype={config.kv_dtype}")
    if config.window_keys and spec.windowed.window != read_spec(folder).windowed.window:
        words.append(f"window-keys={config.window_keys}")
    if spec.draft_layers:
        words.append(f"mtp={spec.draft_layers} mtp-state={config.mtp_state} prefill-mtp={config.prefill_mtp}")
    return " ".join(words)


def _log_memory(layout: KVLayout, sizes: ArenaSize, limits: SchedulerConfig, wanted: int) -> None:
    logger.info("KV memory: %s", _describe(layout, sizes))
    if limits.host_sizes.frames:
        logger.info("host memory: %s", _describe(layout, limits.host_sizes))
    logger.info("context: %d tokens; requests at once: %d", limits.max_context, limits.max_running)
    if layout.draft_layers:
        logger.info("MTP: %d draft layers", layout.draft_layers)
    if limits.max_context < wanted:
        logger.warning("KV memory limits the context; raise --kv-memory to reach %d tokens", wanted)


def _describe(layout: KVLayout, size: ArenaSize) -> str:
    tokens = f"{size.full * layout.page_size} tokens"
    if not layout.window:
        return f"{size.full} pages, for {tokens}"
    windows = f"{size.window // (layout.window_pages + 1)} conversations' windows"
    frames = f"{size.frames} frames of {size.full_per_frame} full or {size.window_per_frame} window pages"
    if size.window_frames < size.frames:
        return f"{frames}, split by --window-memory into {tokens} and {windows}"
    return f"{frames}, for up to {tokens} or {windows}, or any mix"
