"""Assembles one rank of an engine: weights, pools, and the scheduler's view of them."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from transom.engine.config import DEFAULT_CHUNK_SIZES, GPU_MEMORY_SHARE, EngineConfig
from transom.engine.device import (
    choose_device,
    choose_dtype,
    default_host_memory,
    default_kv_memory,
    require_fp8,
    use_in_this_thread,
)
from transom.engine.numa import bind_to_gpu
from transom.engine.quantities import parse_bucket
from transom.engine.readiness import check_kernels, warm_up
from transom.engine.runner import ModelRunner
from transom.engine.sizing import size_scheduler, wanted_context
from transom.errors import SetupError
from transom.kernels.select import select_kernels
from transom.kv.layout import KVLayout, PoolName, PoolSizes
from transom.models.checkpoint import Checkpoint
from transom.models.load import count_draft_layers, load_model, weight_bytes
from transom.models.parallel import Group, Heads, Mesh
from transom.models.source import weight_files, weights_digest
from transom.scheduler.config import SchedulerConfig
from transom.scheduler.drafting import MOST_DRAFTS
from transom.spec import ModelSpec, read_spec
from transom.wire.media import WORKER_PAGES
from transom.wire.messages import Role

logger = logging.getLogger(__name__)

_KV_LAYOUT_VERSION = 1


@dataclass(frozen=True)
class Engine:
    spec: ModelSpec
    runner: ModelRunner
    heads: dict[PoolName, Heads]
    layout: KVLayout  # of whole pages, whatever share of them a rank holds
    sizes: PoolSizes
    scheduler_config: SchedulerConfig  # its KV format is known to the first rank of each machine alone


def build_engine(
    folder: Path,
    role: Role,
    config: EngineConfig,
    mesh: Mesh | None = None,
    least: Callable[[int], int] = int,
) -> Engine:
    """Every rank calls `least` alike, and gets the smallest of all their values."""
    mesh, spec = mesh or Mesh(), read_spec(folder)
    context, local_rank = wanted_context(spec, config), mesh.world.rank % config.local_ranks
    device = choose_device(config.device, local_rank)
    dtype = choose_dtype(config.dtype, device)
    use_in_this_thread(device)
    bind_to_gpu(device)
    if spec.is_quantised or config.kv_dtype == "fp8":
        require_fp8(device, "an FP8 checkpoint" if spec.is_quantised else "--kv-dtype fp8")
    checkpoint = Checkpoint(weight_files(folder))
    spec = _apply_options(spec, config, count_draft_layers(checkpoint))
    threads = config.threads or max(1, len(os.sched_getaffinity(0)) // config.local_ranks)
    kernels = select_kernels(config.kernels, device, dtype, threads)
    logger.info("loading weights: %s on %s, %s kernels", _name(dtype), device, kernels.name)
    value_bytes = 1 if config.kv_dtype == "fp8" else dtype.itemsize
    own = _share(spec, mesh.tensor)
    try:
        if device.type == "cuda":
            _require_room(spec, config, dtype, torch.cuda.mem_get_info(device)[1])
            check_kernels(kernels, own, config, dtype, device)
        model = load_model(checkpoint, spec, kernels, dtype, device, mesh)
        sizes, limits = _size_pools(spec, role, config, value_bytes, device, least)
        limits = replace(limits, embedding_pages=WORKER_PAGES if spec.media_kinds else 0)
        runner = ModelRunner(model, kernels, own, sizes, limits, config)
        if kernels.name != "triton" or device.type == "cuda":  # the interpreter compiles nothing
            warm_up(runner, limits, config.page_size)
        if role == "decode" and (
            config.graphs == "on" or (config.graphs == "auto" and device.type == "cuda")
        ):
            runner.capture_graphs()
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise SetupError(
            f"the weights, --kv-memory and --host-kv-memory do not fit on {device} "
            f"('transom doctor' suggests sizes): {error}"
        ) from error
    layout = KVLayout.of(spec, config.page_size, value_bytes)
    if not mesh.world.rank:
        _log_pools(layout, sizes, limits, context)
    limits = replace(
        limits,
        kv_format="" if local_rank else _kv_format(folder, spec, config, dtype),
        bucket=parse_bucket(config.bucket),
        drafting=config.drafting,
    )
    heads: dict[PoolName, Heads] = {
        "full": mesh.tensor.heads(spec.full),
        "window": mesh.tensor.heads(spec.windowed),
    }
    return Engine(spec, runner, heads, layout, sizes, limits)


def _apply_options(spec: ModelSpec, config: EngineConfig, stored_drafts: int) -> ModelSpec:
    if config.window_keys:
        if spec.windowed.window is None:
            raise SetupError("--window-keys is set, but the model has no window layers")
        spec = replace(spec, windowed=replace(spec.windowed, window=config.window_keys))
    drafts = min(stored_drafts, MOST_DRAFTS) if config.mtp is None else config.mtp
    if spec.family == "mimo_v2" and config.mtp is None and not drafts:
        logger.warning("serving without MTP, as the checkpoint has no model_mtp.safetensors or MTP tensors")
    if drafts > stored_drafts:
        raise SetupError(f"--mtp {drafts} is more than the checkpoint's {stored_drafts} MTP layers")
    if drafts and (spec.windowed.window or 0) <= drafts:
        raise SetupError(f"{drafts} MTP layers need a window of more than {drafts} keys; set --mtp 0")
    return spec.with_drafts(drafts)


def _require_room(spec: ModelSpec, config: EngineConfig, dtype: torch.dtype, gpu_bytes: int) -> None:
    """Loading takes minutes, so what cannot fit is refused first."""
    share = 1 if config.kv_memory else GPU_MEMORY_SHARE * config.gpu_share
    if (weights := weight_bytes(spec, dtype, config.tp, config.dp, on_gpu=True)) >= share * gpu_bytes:
        remedy = "use more ranks" if config.kv_memory else "use more ranks, or set --kv-memory"
        raise SetupError(
            f"a rank's weights take {weights / 2**30:.1f} GiB, and it may fill {share:.0%} of a GPU of "
            f"{gpu_bytes / 2**30:.1f} GiB; {remedy} ('transom doctor' suggests sizes)"
        )


def _share(spec: ModelSpec, group: Group) -> ModelSpec:
    full, windowed = (
        replace(shape, query_heads=len(group.heads(shape).queries), kv_heads=len(group.heads(shape).kv))
        for shape in (spec.full, spec.windowed)
    )
    return replace(spec, full=full, windowed=windowed)


def _size_pools(
    spec: ModelSpec,
    role: Role,
    config: EngineConfig,
    value_bytes: int,
    device: torch.device,
    least: Callable[[int], int],
) -> tuple[PoolSizes, SchedulerConfig]:
    """The flags count all of a worker's memory, and the last rank holds the most heads."""
    ranks = config.ranks
    cost = KVLayout.of(_share(spec, Group(config.tp - 1, config.tp)), config.page_size, value_bytes * ranks)
    if (memory := config.memory_bytes()[0]) is None:
        memory = ranks * least(default_kv_memory(device, config.gpu_share, ranks))
    host_memory = ranks * least(default_host_memory(device, memory // ranks))
    return size_scheduler(spec, cost, role, config, memory, DEFAULT_CHUNK_SIZES[device.type], host_memory)


def _kv_format(folder: Path, spec: ModelSpec, config: EngineConfig, dtype: torch.dtype) -> str:
    """All that shapes a page's bytes. The number of ranks does not."""
    identity = (
        spec.config_digest,
        weights_digest(folder),
        _name(dtype),
        config.page_size,
        _KV_LAYOUT_VERSION,
    )
    words = ["config={} weights={} dtype={} page-size={} layout={}".format(*identity)]
    if config.kv_dtype != "auto":
        words.append(f"kv-dtype={config.kv_dtype}")
    if config.window_keys and spec.windowed.window != read_spec(folder).windowed.window:
        words.append(f"window-keys={config.window_keys}")
    if spec.draft_layers:
        words.append(f"mtp={spec.draft_layers} mtp-state={config.mtp_state} prefill-mtp={config.prefill_mtp}")
    return " ".join(words)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _log_pools(layout: KVLayout, sizes: PoolSizes, limits: SchedulerConfig, wanted: int) -> None:
    logger.info(
        "full pool: %d pages (%.1f MiB, %d tokens); window pool: %d pages (%.1f MiB); context: %d tokens",
        *(sizes.full, sizes.full * layout.full_page_bytes / 2**20, sizes.full * layout.page_size),
        *(sizes.window, sizes.window * layout.window_page_bytes / 2**20, limits.max_context),
    )
    if layout.window:
        conversations = sizes.window // (layout.window_pages + 1)
        logger.info("the window pool holds %d conversations; --window-memory changes that", conversations)
    if layout.draft_layers:
        logger.info("MTP: %d draft layers", layout.draft_layers)
    if limits.max_context < wanted:
        logger.warning("the full pool limits the context; raise --kv-memory to reach %d tokens", wanted)
    if host := limits.host_sizes.full:
        logger.info("host memory: %d full and %d window pages", host, limits.host_sizes.window)
