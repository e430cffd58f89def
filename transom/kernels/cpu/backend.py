"""Passes tensors to the C kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from transom.kernels.cpu.huge_pages import HugePages
from transom.kernels.cpu.library import (
    address,
    common_library,
    kv_library,
    sample_library,
    token_library,
)
from transom.kernels.cpu.packed import PackedExperts, PackedLinear, PackedRouter
from transom.kernels.cpu.panels import Packer
from transom.kernels.operands import SILU_EXPERTS, Draws, ExpertForm, HeadNorms, Routing, Weight
from transom.kernels.paged import LayerKV, PagedBatch
from transom.kernels.reference import Experts, Kernels, Linear, Router
from transom.kernels.resolve import OpenStep, Resolved, SlotState


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, threads: int, *, int8: bool = False) -> None:
        """With `int8`, products quantise weights that are not quantised yet. Routers stay exact."""
        self._int8, self._memory = int8, HugePages()
        common_library().start_threads(threads)
        self._sample = sample_library().sample  # loaded now, as a tape may be its first caller

    def _packer(self, dtype: torch.dtype) -> Packer:
        return Packer(dtype, self._memory, int8=self._int8)

    def linear(self, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> Linear:
        return PackedLinear(self._packer(dtype), weight, bias)

    def gated_linear(
        self, weight: Weight, bias: Tensor | None, dtype: torch.dtype, *, gelu: bool
    ) -> Callable[[Tensor], Tensor]:
        return PackedLinear(self._packer(dtype), weight, bias, "gelu" if gelu else "silu")

    def router(self, routing: Routing) -> Router:
        return PackedRouter(Packer(torch.float32, self._memory), routing)

    def experts(
        self,
        gate_and_up: Weight,
        down: Weight,
        first: int,
        dtype: torch.dtype,
        form: ExpertForm = SILU_EXPERTS,
    ) -> Experts:
        return PackedExperts(self._packer(dtype), gate_and_up, down, first, form)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        assert weight.dtype == torch.float32
        out = torch.empty_like(x)
        token_library(x.dtype).rms_norm(*map(address, (x, weight, residual, out)), *x.shape, eps)
        return out

    def silu_gate(self, gate_and_up: Tensor) -> Tensor:
        return self._gate("silu_gate", gate_and_up)

    def gelu_gate(self, gate_and_up: Tensor) -> Tensor:
        return self._gate("gelu_gate", gate_and_up)

    def _gate(self, function: str, gate_and_up: Tensor) -> Tensor:
        tokens, width = gate_and_up.shape
        out = gate_and_up.new_empty(tokens, width // 2)
        getattr(token_library(out.dtype), function)(address(gate_and_up), address(out), *out.shape)
        return out

    def resolve(self, step: OpenStep, state: SlotState) -> Resolved:
        by_place = state.page_tables.new_empty(3, len(step.attended))
        out = Resolved(torch.empty_like(step.tokens), torch.empty_like(step.tokens), by_place)
        common_library().resolve(
            *map(address, (*step, state.page_tables, state.next_positions, state.upcoming, *out)),
            *(len(step.tokens), len(step.slots), len(step.attended), *state.page_tables.stride()[:2]),
            *(state.upcoming.shape[1], state.page_size),
        )
        return out

    def copy_pages(self, target: Tensor, target_pages: Tensor, source: Tensor, source_pages: Tensor) -> None:
        _, heads, run = target.shape
        common_library().copy_pages(
            *(target.data_ptr(), address(target_pages), source.data_ptr(), address(source_pages)),
            *(
                len(target_pages),
                heads,
                *(size * target.element_size() for size in (*target.stride()[:2], run)),
            ),
        )

    def rope_and_write(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        kv: LayerKV,
        batch: PagedBatch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        _, kv_heads, page_size, key_dim = kv.keys.shape
        value_dim = kv.values.shape[-1]
        tokens, width = qkv.shape
        query_heads = (width - kv_heads * value_dim) // key_dim - kv_heads
        queries = qkv.new_empty(tokens, query_heads, key_dim)
        gains = (norms.queries, norms.keys) if norms else (None, None)
        assert all(each is None or (each.dtype, each.shape) == (torch.float32, (key_dim,)) for each in gains)
        variant = f"-DHEAD_NORMS={int(norms is not None)}"
        kv_library("rope.c", qkv.dtype, kv.keys.dtype, key_dim, value_dim, variant).rope_and_write(
            *map(address, (qkv, rotation, *gains, batch.write_slots, queries)),
            *(kv.keys.data_ptr(), kv.values.data_ptr()),
            *(tokens, query_heads, kv_heads, 0 if rotation is None else rotation.shape[1] // 2),
            *(page_size, *kv.keys.stride()[:2]),
            *((norms.of_values, norms.eps) if norms else (False, 0)),
        )
        return queries

    def attention(
        self,
        queries: Tensor,
        kv: LayerKV,
        batch: PagedBatch,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        _, kv_heads, page_size, value_dim = kv.values.shape
        tokens, query_heads, key_dim = queries.shape
        assert batch.lookahead is None or batch.lookahead.dtype == torch.int32
        out = queries.new_empty(tokens, query_heads, value_dim)
        variant = ["-DINEXACT"] if self._int8 and out.dtype == torch.float32 else []
        kv_library("attention.c", out.dtype, kv.keys.dtype, key_dim, value_dim, *variant).attention(
            *(address(queries), kv.keys.data_ptr(), kv.values.data_ptr(), address(sinks), address(out)),
            *map(address, (batch.query_starts, batch.lengths, batch.first_positions, batch.table_rows)),
            *(
                batch.page_table.data_ptr(),
                address(batch.lookahead),
                batch.lengths.shape[0],
                query_heads,
                kv_heads,
            ),
            *(page_size, *kv.keys.stride()[:2], batch.page_table.stride(0), window or 0, scale),
        )
        return out

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        assert logits.dtype == torch.float32
        tokens = logits.new_empty(logits.shape[0], dtype=torch.int64)
        tensors = logits, draws.temperatures, draws.seeds, draws.positions, draws.filters, tokens
        self._sample(*map(address, tensors), *logits.shape)
        return tokens
