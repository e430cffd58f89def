"""What a rank does before it takes requests: check its kernels, and compile them."""

import torch

from transom.engine.config import EngineConfig
from transom.engine.device import choose_kv_dtype
from transom.engine.runner import ModelRunner
from transom.errors import SetupError
from transom.kernels.check import Span, assert_matches_reference, make_case
from transom.kernels.check_products import check_products
from transom.kernels.reference import Kernels
from transom.kernels.triton.tuning import WARM_UP_TOKENS
from transom.kv.layout import POOLS
from transom.scheduler.config import SchedulerConfig
from transom.scheduler.step import Copy, Row, Step
from transom.spec import ModelSpec
from transom.wire.messages import Sampling


def check_kernels(
    kernels: Kernels, spec: ModelSpec, config: EngineConfig, dtype: torch.dtype, device: torch.device
) -> None:
    spans = [Span(1, 1500), Span(1 + spec.draft_layers, 5), Span(150, 700)]
    kv_dtype = choose_kv_dtype(config.kv_dtype, dtype)
    try:
        check_products(kernels, dtype, device, fp8=spec.is_quantised)
        for shape in (spec.full, spec.windowed):
            if shape.layers:
                rotary_dim, sinks = shape.key_dim // 6 * 2, shape.window is not None
                case = make_case(
                    shape,
                    spans,
                    config.page_size,
                    dtype,
                    device,
                    rotary_dim=rotary_dim,
                    sinks=sinks,
                    kv_dtype=kv_dtype,
                )
                assert_matches_reference(kernels, case)
    except AssertionError as error:
        raise SetupError(f"the {kernels.name} kernels give wrong results on {device}: {error}") from error


def warm_up(runner: ModelRunner, limits: SchedulerConfig, page_size: int) -> None:
    """Page 0 is still unclaimed, and stands for every page."""
    runner.launch(Step([], [Copy(pool, [0], [0]) for pool in POOLS if getattr(limits.host_sizes, pool)]))()
    counts = {1, page_size, *(WARM_UP_TOKENS if runner.device.type == "cuda" else ())}
    for count in sorted({min(count, limits.max_context) for count in counts}):
        row = Row(0, 0, [0] * count, (0, []), (0, []), 0, 0, Sampling(1, temperature=1.0), count, None)
        runner.launch(Step([row], drafting=True))()
    for mixture in runner.model.mixtures:
        mixture.tally.zero_()
