"""Assembles an engine: weights, pools, and the scheduler's view of them."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from transom.engine.config import DEFAULT_CHUNK_SIZES, EngineConfig
from transom.engine.device import (
    choose_device,
    choose_dtype,
    default_host_memory,
    default_kv_memory,
    use_in_this_thread,
)
from transom.engine.quantities import parse_bucket
from transom.engine.runner import ModelRunner
from transom.engine.sizing import size_scheduler, wanted_context
from transom.errors import SetupError
from transom.kernels.check import Span, assert_matches_reference, make_case
from transom.kernels.reference import Kernels
from transom.kernels.select import select_kernels
from transom.kv.cache import KVCache
from transom.kv.layout import POOLS, KVLayout, PoolSizes
from transom.models.load import load_model
from transom.models.source import weights_digest
from transom.scheduler.core import SchedulerConfig
from transom.scheduler.step import Copy, Row, Step
from transom.spec import ModelSpec, read_spec
from transom.wire.messages import Role, Sampling

logger = logging.getLogger(__name__)

_KV_LAYOUT_VERSION = 1


@dataclass(frozen=True)
class Engine:
    spec: ModelSpec
    runner: ModelRunner
    cache: KVCache
    scheduler_config: SchedulerConfig


def build_engine(folder: Path, role: Role, config: EngineConfig) -> Engine:
    spec = read_spec(folder)
    context = wanted_context(spec, config)
    device = choose_device(config.device)
    dtype = choose_dtype(config.dtype, device)
    use_in_this_thread(device)
    kernels = select_kernels(config.kernels, device, dtype, config.threads or len(os.sched_getaffinity(0)))
    dtype_name = str(dtype).removeprefix("torch.")
    logger.info("loading weights: %s on %s, %s kernels", dtype_name, device, kernels.name)
    try:
        model = load_model(folder, spec, kernels, dtype, device)
        if device.type == "cuda":
            _check_kernels(kernels, spec, config.page_size, dtype, device)

        layout = KVLayout.of(spec, config.page_size, dtype.itemsize)
        if (memory := config.memory_bytes()[0]) is None:
            memory = default_kv_memory(device, config.gpu_share)
        sizes, limits = size_scheduler(
            spec,
            layout,
            role,
            config,
            memory,
            DEFAULT_CHUNK_SIZES[device.type],
            default_host_memory(device, memory),
        )
        max_context = limits.max_context
        runner = ModelRunner(model, kernels, spec, sizes, config.page_size, limits)
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise SetupError(
            f"the weights, --kv-memory and --host-kv-memory do not fit on {device}: {error}"
        ) from error
    _log_pools(layout, sizes, max_context, context)
    if host := limits.host_sizes.full:
        logger.info("host memory: %d full and %d window pages", host, limits.host_sizes.window)
    if kernels.name != "triton" or device.type == "cuda":  # the interpreter compiles nothing
        _warm_up(runner, min(config.page_size, max_context), limits.host_sizes)

    identity = (spec.config_digest, weights_digest(folder), dtype_name, config.page_size, _KV_LAYOUT_VERSION)
    kv_format = "config={} weights={} dtype={} page-size={} layout={}".format(*identity)
    scheduler_config = replace(limits, kv_format=kv_format, bucket=parse_bucket(config.bucket))
    return Engine(spec, runner, KVCache(layout, sizes), scheduler_config)


def _check_kernels(
    kernels: Kernels, spec: ModelSpec, page_size: int, dtype: torch.dtype, device: torch.device
) -> None:
    spans = [Span(1, 1500), Span(1, 3), Span(150, 700)]
    for shape in (spec.full, spec.windowed):
        if shape.layers:
            rotary_dim, sinks = shape.key_dim // 6 * 2, shape.window is not None
            case = make_case(shape, spans, page_size, dtype, device, rotary_dim=rotary_dim, sinks=sinks)
            try:
                assert_matches_reference(kernels, case)
            except AssertionError as error:
                raise SetupError(
                    f"the {kernels.name} kernels give wrong results on {device}: {error}"
                ) from error


def _warm_up(runner: ModelRunner, tokens: int, host: PoolSizes) -> None:
    """Compile the kernels now rather than under the first request. Page 0 is still unclaimed."""
    first_page, sampling = (0, [0]), Sampling(max_tokens=1, temperature=1.0)
    runner.launch(Step([], [Copy(pool, [0], [0]) for pool in POOLS if getattr(host, pool)]))()
    for count in (tokens, 1):
        row = Row(0, 0, [0] * count, first_page, first_page, 0, 0, sampling, count, None)
        runner.launch(Step([row]))()


def _log_pools(layout: KVLayout, sizes: PoolSizes, max_context: int, wanted: int) -> None:
    logger.info(
        "full pool: %d pages (%.1f MiB, %d tokens); window pool: %d pages (%.1f MiB); context: %d tokens",
        *(sizes.full, sizes.full * layout.full_page_bytes / 2**20, sizes.full * layout.page_size),
        *(sizes.window, sizes.window * layout.window_page_bytes / 2**20, max_context),
    )
    if layout.window:
        conversations = sizes.window // (layout.window_pages + 1)
        logger.info("the window pool holds %d conversations; --window-memory changes that", conversations)
    if max_context < wanted:
        logger.warning("the full pool limits the context; raise --kv-memory to reach %d tokens", wanted)
