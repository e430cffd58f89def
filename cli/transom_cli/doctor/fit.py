"""Whether one worker's weights and KV fit, judged from the model's config alone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from transom.checkpoint.spec import ModelSpec
from transom.engine.hardware.memory import affordable_running, estimate_room
from transom.engine.share import apply_options, fullest_layout
from transom.errors import SetupError
from transom.kernels.device import choose_dtype, choose_kv_dtype
from transom.kv.frames import size_arena
from transom.models.load import weight_bytes
from transom.settings.engine import USUAL_ROWS, EngineConfig
from transom.settings.sizing import choose_max_running, wanted_context
from transom_cli.doctor.finding import Finding, format_size
from transom_decode import DECODE

_USEFUL_CONTEXT = 8192  # what must fit when --max-context is not given
_POWERS_OF_TWO = [1 << power for power in range(8)]


class Memory(NamedTuple):
    size: int  # of one GPU, or of the host
    gpus: int  # on this machine; 0 when serving from the host


class _Fit(NamedTuple):
    weights: int
    tokens: int  # of one request's KV


@dataclass(frozen=True)
class _Sizer:
    spec: ModelSpec
    engine: EngineConfig
    memory: Memory

    @property
    def budget(self) -> int:
        """What one rank has for its weights and KV."""
        if not self.memory.gpus:
            return self.memory.size // self.engine.local_ranks
        return estimate_room(self.spec, self.engine, self.memory.size, self.engine.max_running or USUAL_ROWS)

    def fit(self, tp: int, dp: int) -> _Fit:
        spec, engine, on_gpu = self.spec, self.engine, bool(self.memory.gpus)
        dtype = choose_dtype(engine.dtype, torch.device("cuda" if on_gpu else "cpu"))
        held_as = torch.bfloat16 if not on_gpu and spec.is_stored_in_bfloat16 else dtype
        matrix_bytes = None if on_gpu else engine.matrix_bytes
        weights = weight_bytes(spec, held_as, tp, dp, matrix_bytes)
        if spec.is_tied and not on_gpu:  # the C kernels lay the head out anew
            weights += int(spec.vocab_size * spec.hidden_size * (matrix_bytes or held_as.itemsize)) // tp
        room = self.budget - weights
        # The flags count all of a worker's ranks.
        ranks, (kv, window) = tp * dp, engine.memory_bytes()
        value_bytes = choose_kv_dtype(engine.kv_dtype, dtype).itemsize
        layout = fullest_layout(spec, tp, engine.page_size, value_bytes)
        layout.require_full_layer()
        if on_gpu and kv is None and not engine.max_running:
            wanted = partial(choose_max_running, spec, layout, DECODE, engine)
            running = affordable_running(spec, engine, weights, self.memory.size, wanted)
            room = estimate_room(spec, engine, self.memory.size, running) - weights
        if kv is None or kv // ranks <= room:
            with suppress(SetupError):  # too little for one request
                arena = size_arena(layout, ranks * room if kv is None else kv, window, ranks)
                return _Fit(weights, arena.full * layout.page_size)
        return _Fit(weights, 0)

    def layouts(self) -> Iterator[tuple[int, int]]:
        """Fewest ranks first, and then the most --tp that holds no KV head twice."""
        least_ranks = self.fit(1, 1).weights / max(1, self.budget)
        for ranks in (count for count in _POWERS_OF_TWO if count >= least_ranks):
            sizes = [tp for tp in _POWERS_OF_TWO if tp <= ranks]
            for tp in sorted(sizes, key=lambda tp: (max(tp, self.spec.full.kv_heads), -tp)):
                yield tp, ranks // tp


def check_fit(spec: ModelSpec, engine: EngineConfig, memory: Memory) -> Finding:
    try:
        sizer = _Sizer(apply_options(spec, engine, spec.published_drafts), engine, memory)
        context = wanted_context(spec, engine)
        fit = sizer.fit(engine.tp, engine.dp)
    except SetupError as error:
        return Finding("failed", str(error), "Change that setting, or choose another model.")
    wanted = engine.max_context or min(context, _USEFUL_CONTEXT)
    place = "GPU" if memory.gpus else "host"
    usage = (
        f"a rank's weights take {format_size(fit.weights)} of {format_size(sizer.budget)} of {place} memory"
    )
    if fit.tokens >= wanted:
        return Finding("ok", f"{usage}, with room for {fit.tokens:,} tokens of KV")
    if fit.tokens:
        detail = f"{usage}, with room for {fit.tokens:,} tokens of KV, short of {wanted:,}"
        return Finding("warning", detail, _remedy(sizer, fit, wanted))
    kv = f"--kv-memory {engine.kv_memory} cannot work" if engine.kv_memory else "there is no room for KV"
    return Finding("failed", f"{usage}, so {kv}", _remedy(sizer, fit, wanted))


def _remedy(sizer: _Sizer, fit: _Fit, wanted: int) -> str:
    engine, gpus = sizer.engine, sizer.memory.gpus
    if engine.kv_memory:
        # More ranks would only split the same --kv-memory.
        sizer = replace(sizer, engine=replace(engine, kv_memory=None))
        if sizer.fit(engine.tp, engine.dp).tokens >= wanted:
            most = (sizer.budget - fit.weights) * engine.ranks
            return f"Set --kv-memory to {most >> 20}MiB, or somewhat less."
    if not gpus:
        if fit.weights >= sizer.budget:
            return "Use GPUs, more memory or a smaller model."
        return "Use GPUs, more memory, a smaller model or a shorter --max-context."
    for tp, dp in sizer.layouts():
        with suppress(SetupError):  # the model cannot be cut that way
            if sizer.fit(tp, dp).tokens >= wanted:
                nodes = next(count for count in _POWERS_OF_TWO if count * gpus >= tp * dp)
                flags = f"--tp {tp} --dp {dp}" + (f" --nodes {nodes}" if nodes > 1 else "")
                flags += ", without --kv-memory" if engine.kv_memory else ""
                return f"The smallest layout that fits {wanted:,} tokens is {flags}."
    return "No layout fits. Use larger GPUs, a smaller model or a shorter --max-context."
