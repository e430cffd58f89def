"""Which shapes of step a worker records, and with what."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from transom.engine.step.batch import Shape
from transom.kernels.cpu.tape import Tape
from transom.kernels.device import Recorder, cuda_recorder
from transom.kernels.paged import MAX_DECODE_TOKENS
from transom.kernels.reference import Kernels
from transom.settings.engine import USUAL_ROWS, EngineConfig
from transom.settings.limits import SchedulerConfig

_ROW_BUCKETS = (1, 2, 4, *range(8, 64, 8), *range(64, 128, 16), *range(128, 256, 32), *range(256, 513, 64))
# A CPU pays for padding in full, and in larger steps its Python no longer matters.
_EXACT_ROWS, _EXACT_TOKENS, _MOST_CPU_PADDING = range(1, 33), range(2, 49), 1.5
# Each place for a prompt adds to the prefill kernel's grid, and a fuller grid is split less.
_TOKENS_PER_PROMPT, _FEWEST_PROMPTS = 32, 4


class GraphPlan(NamedTuple):
    record: Recorder
    shapes: list[Shape]  # cheapest first
    samples: bool
    is_lazy: bool  # each is recorded when a step first needs it
    most_padding: float = math.inf  # a graph's tokens over its step's


def plan_graphs(
    kernels: Kernels,
    device: torch.device,
    config: EngineConfig,
    limits: SchedulerConfig,
    draft_layers: int,
    *,
    samples: bool,
) -> GraphPlan | None:
    if config.graphs == "off" or kernels.name == "reference":  # which reads values on the host
        return None
    can_tape, verify_len = kernels.name == "cpu" and config.ranks == 1, 1 + draft_layers  # no collectives
    if device.type == "cpu" and config.graphs == "auto":
        shapes = _decode_shapes(_EXACT_ROWS, limits.max_running, verify_len, config.dp)
        shapes += _guessing_shapes(limits.max_running)
        return (
            GraphPlan(Tape, _by_cost(shapes), samples, True, _MOST_CPU_PADDING)
            if can_tape and samples
            else None
        )
    # Padding rows cost time, so a step of the usual few does not pay for all of --max-running.
    shapes = [
        shape
        for slots in {min(USUAL_ROWS, limits.max_running), limits.max_running}
        for shape in _mixed_shapes(limits, slots, verify_len, config.dp, samples)
    ]
    shapes += _decode_shapes(_ROW_BUCKETS, limits.max_running, verify_len, config.dp) if samples else []
    if device.type == "cuda":
        return GraphPlan(cuda_recorder(device), _by_cost(shapes), samples, False)
    return GraphPlan(Tape if can_tape else run_again, _by_cost(shapes), samples, True)


def run_again(function: Callable[[], object]) -> Callable[[], object]:
    """For steps that a CPU cannot record. They are padded like a GPU's, and their Python runs each time."""
    return function


def _decode_shapes(buckets: Iterable[int], slots: int, verify_len: int, domains: int) -> list[Shape]:
    """A hand-over's last tokens are as many as a verifying row's, so they fit too."""
    return [
        Shape(rows * query_len, rows, rows, query_len, 0, False, domains, rows * query_len)
        for rows in {min(rows, slots) for rows in buckets}
        for query_len in {1, verify_len}
    ]


def _guessing_shapes(slots: int) -> list[Shape]:
    """For a CPU's steps whose rows differ in length. A GPU pads them to a mixed shape."""
    sizes = ((tokens, min(tokens - 1, slots)) for tokens in _EXACT_TOKENS)
    return [Shape(tokens, rows, rows, MAX_DECODE_TOKENS, 0, False, 1, tokens) for tokens, rows in sizes]


def _mixed_shapes(
    limits: SchedulerConfig, slots: int, verify_len: int, domains: int, decodes: bool
) -> list[Shape]:
    """The largest holds any step of `slots` rows. Without `decodes`, short rows count as prompts."""
    most, shapes, tokens = limits.most_prompt_tokens + slots * verify_len, [], 0
    while tokens < most:
        # Small steps wait on the weights, so their padding is free. Large ones grow by a quarter at most.
        tokens = min(most, max(8, 2 * tokens) if tokens < 128 else tokens + (1 << tokens.bit_length() - 3))
        rows = min(tokens, slots)
        prompts = rows if tokens == most else min(rows, max(_FEWEST_PROMPTS, tokens // _TOKENS_PER_PROMPT))
        places = (rows, rows, MAX_DECODE_TOKENS, prompts) if decodes else (prompts, 0, 1, prompts)
        shapes.append(Shape(tokens, *places, limits.embedding_pages > 0, domains, tokens))
    return shapes


def _by_cost(shapes: list[Shape]) -> list[Shape]:
    return sorted(set(shapes), key=lambda shape: (shape.tokens, shape.prompt_rows, shape.rows, shape))
