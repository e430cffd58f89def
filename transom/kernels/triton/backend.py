"""Launches the Triton kernels. Grids follow from shapes and counts alone: no device tensor is read here."""

from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from transom.kernels.operands import (
    FP8,
    SILU_EXPERTS,
    Adjustments,
    Draws,
    ExpertForm,
    Fp8Weight,
    HeadNorms,
    Routing,
    Weight,
)
from transom.kernels.paged import LayerKV, PagedBatch
from transom.kernels.reference import Experts, Kernels, Linear, Router
from transom.kernels.triton import copy, pointwise, rope, sharing
from transom.kernels.triton.adjust import adjust
from transom.kernels.triton.block import Layer, Partials
from transom.kernels.triton.cache_keys import settle_cache_keys
from transom.kernels.triton.decode import decode_kernel
from transom.kernels.triton.experts import GroupedExperts
from transom.kernels.triton.geometry import Geometry, configure
from transom.kernels.triton.launcher import batch_arguments, launch_options
from transom.kernels.triton.linear import TiledLinear
from transom.kernels.triton.merge import merge_kernel
from transom.kernels.triton.plan import MAX_REQUESTS
from transom.kernels.triton.prefill import prefill_kernel
from transom.kernels.triton.product import Matrix
from transom.kernels.triton.router import TopRouter
from transom.kernels.triton.sample import sample
from transom.kernels.triton.tuning import MERGE, Card

# The interpreter runs programs one by one, so it poses as a very small Hopper.
INTERPRETER_CARD = Card(capability=90, multiprocessors=4)


class TritonKernels(Kernels):
    """Runs on the current CUDA device and stream, or in Triton's interpreter."""

    name = "triton"

    def __init__(self, card: Card | None = None) -> None:
        self.card = card or (INTERPRETER_CARD if triton.knobs.runtime.interpret else Card.current())
        self._no_partials: dict[torch.device, Partials] = {}
        settle_cache_keys()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: int) -> None:
        kernel.run(*arguments, grid=grid, warmup=False, **options)

    def linear(self, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> Linear:
        if isinstance(weight, Tensor):
            return super().linear(weight, bias, dtype)  # cuBLAS
        return TiledLinear(self, self._matrix(weight, dtype), None if bias is None else bias.to(dtype))

    def router(self, routing: Routing) -> Router:
        return TopRouter(self, routing)

    def experts(
        self,
        gate_and_up: Weight,
        down: Weight,
        first: int,
        dtype: torch.dtype,
        form: ExpertForm = SILU_EXPERTS,
    ) -> Experts:
        return GroupedExperts(self, self._matrix(gate_and_up, dtype), self._matrix(down, dtype), first, form)

    def _matrix(self, weight: Weight, dtype: torch.dtype) -> Matrix:
        if isinstance(weight, Fp8Weight):
            self.card.require_fp8("weights")
        return Matrix.prepare(weight, dtype)

    def _check_pool(self, pool: Tensor) -> None:
        if pool.dtype == FP8:
            self.card.require_fp8("KV")

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        return pointwise.rms_norm(self, x, weight, eps, residual)

    def silu_gate(self, gate_and_up: Tensor) -> Tensor:
        return pointwise.gate(self, gate_and_up, "silu")

    def gelu_gate(self, gate_and_up: Tensor) -> Tensor:
        return pointwise.gate(self, gate_and_up, "gelu")

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> None:
        adjust(self, logits, adjustments)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sample(self, logits, draws)

    def copy_pages(self, target: Tensor, target_pages: Tensor, source: Tensor, source_pages: Tensor) -> None:
        self._check_pool(target)
        _, heads, run = target.shape
        sizes = (len(target_pages) * heads, heads, *target.stride()[:2], run, copy.BLOCK)
        tensors = (target, target_pages, source, source_pages)
        self.launch(copy.copy_kernel, (copy.PROGRAMS,), *tensors, *sizes, num_warps=copy.WARPS)

    def rope_and_write(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        kv: LayerKV,
        batch: PagedBatch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        self._check_pool(kv.keys)
        tokens, width = qkv.shape
        pairs = 0 if rotation is None else rotation.shape[1] // 2
        g = rope.configure_rope(width, kv.keys.shape[1:], kv.values.shape[3], pairs)
        queries = qkv.new_empty((tokens, g.query_heads, g.key_dim))
        grid = (tokens, g.query_programs + g.kv_programs)
        tensors = (qkv, rotation, batch.write_slots, queries, kv.keys, kv.values)
        gains = (norms.queries, norms.keys, float(norms.eps)) if norms else (None, None, 0.0)
        arguments = (*tensors, *kv.keys.stride()[:2], *gains, bool(norms and norms.of_values), g)
        self.launch(rope.rope_kernel, grid, *arguments, num_warps=rope.WARPS)
        return queries

    def find_prefixes(
        self, batch: PagedBatch, kv: LayerKV, query_heads: int, dtype: torch.dtype, *, any_gain: bool = False
    ) -> PagedBatch:
        heads = (query_heads, kv.keys.shape[1:], kv.values.shape[3])
        g = configure(self.card, dtype, kv.keys.dtype == FP8, *heads, None, None)
        plan = sharing.make_plan(self, batch, kv, g, any_gain)
        return batch if plan is None else replace(batch, prefixes=plan)

    def attention(
        self,
        queries: Tensor,
        kv: LayerKV,
        batch: PagedBatch,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        self._check_pool(kv.keys)
        tokens, heads, _ = queries.shape
        requests, value_dim = batch.lengths.shape[0], kv.values.shape[3]
        if not requests:
            return queries.new_zeros((tokens, heads, value_dim))
        out = queries.new_empty((tokens, heads, value_dim))
        page_stride, head_stride, _, _ = kv.keys.stride()
        layer = Layer(queries.contiguous(), kv.keys, kv.values, out, page_stride, head_stride, float(scale))
        shape = (self.card, queries.dtype, kv.keys.dtype == FP8, heads, kv.keys.shape[1:], value_dim, window)
        if batch.decode_requests:
            prefix = configure(*shape, None) if window is None and batch.prefixes is not None else None
            self._decode(layer, sinks, batch, configure(*shape, batch.decode_query_len), prefix)
        if batch.decode_requests < requests:
            self._prefill(layer, sinks, batch, configure(*shape, None))
        return out

    def _decode(
        self, layer: Layer, sinks: Tensor | None, batch: PagedBatch, g: Geometry, prefix: Geometry | None
    ) -> None:
        requests, planned = batch.decode_requests, sharing.planned_requests(batch) if prefix else 0
        row_blocks = -(-batch.decode_query_len * g.group // g.rows)
        shared_slots = self.card.multiprocessors * g.tiling.resident // g.kv_heads
        if g.long_range and shared_slots > 1 and requests <= MAX_REQUESTS.value:
            blocks = min(requests * row_blocks, requests + layer.out.shape[0] * g.group // g.rows)
            slots = shared_slots + blocks
            runs, merged_slots = requests, slots
        else:
            shared_slots, slots = 0, requests * row_blocks
            runs, merged_slots = planned, planned * row_blocks
        own_rows = merged_slots * g.kv_heads * g.rows
        prefix_rows = sharing.partial_rows(self, batch, prefix) if prefix else 0
        partials = self._partials(layer, runs, own_rows + prefix_rows, g)
        plan = (batch.prefixes if prefix else partials.runs, planned)  # with none planned, it is never read
        if prefix:
            sharing.attend_prefixes(self, layer, partials, own_rows, batch, prefix)
        # In a mixed batch the later tokens are the prefill kernel's, spare ones included.
        tokens = layer.out.shape[0] if requests == batch.lengths.shape[0] else 0
        counts = (requests, row_blocks, shared_slots, tokens)
        arguments = (layer, sinks, partials, *batch_arguments(batch), *plan, *counts, g)
        self.launch(decode_kernel, (slots * g.kv_heads,), *arguments, **launch_options(g.tiling))
        if runs:
            self._merge(partials, (own_rows, *plan), layer.out, g)

    def _prefill(self, layer: Layer, sinks: Tensor | None, batch: PagedBatch, g: Geometry) -> None:
        first, stop, tokens = batch.decode_requests, batch.lengths.shape[0], layer.out.shape[0]
        blocks = tokens * g.group // g.rows + stop - first
        programs = blocks * g.kv_heads
        # A short turn after a long cached prefix has too few blocks to fill the card.
        splits = max(1, self.card.multiprocessors * g.tiling.resident // programs) if g.long_range else 1
        partials = self._partials(layer, blocks if splits > 1 else 0, programs * splits * g.rows, g)
        ahead = (batch.lengths, 0) if batch.lookahead is None else (batch.lookahead, 1)  # 0: it is never read
        arguments = (layer, sinks, partials, *batch_arguments(batch), *ahead, first, stop, tokens, g)
        self.launch(prefill_kernel, (programs, splits), *arguments, **launch_options(g.tiling))
        if splits > 1:
            self._merge(partials, (0, partials.runs, 0), layer.out, g)

    def _merge(
        self, partials: Partials, shared: tuple[int, Tensor | None, int], out: Tensor, g: Geometry
    ) -> None:
        runs = partials.runs.shape[0]
        programs = self.card.multiprocessors * MERGE.resident
        row_sharers = min(max(1, programs // (runs * g.kv_heads)), g.rows)
        self.launch(
            merge_kernel, (runs, g.kv_heads, row_sharers), partials, *shared, out, g, **launch_options(MERGE)
        )

    def _partials(self, layer: Layer, runs: int, rows: int, g: Geometry) -> Partials:
        """Scratch for one launch. Without splits the kernel needs only pointers of the right types."""
        device = layer.out.device
        if runs:
            return _allocate_partials(runs, rows, g.value_width, device)
        if device not in self._no_partials:
            self._no_partials[device] = _allocate_partials(0, 0, 0, device)
        return self._no_partials[device]


def _allocate_partials(runs: int, rows: int, width: int, device: torch.device) -> Partials:
    return Partials(
        outputs=torch.empty((rows, width), dtype=torch.float32, device=device),
        log_totals=torch.empty(rows, dtype=torch.float32, device=device),
        runs=torch.empty((runs, 4), dtype=torch.int32, device=device),
    )
