"""The kernel interface, in plain PyTorch. A back end overrides what it can do faster."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.kernels.paged import LayerKV, PagedBatch


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias + residual` for `x` of [tokens, inputs]."""


class Kernels:
    name = "reference"

    def linear(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Linear:
        """Prepare a weight of [outputs, inputs], once, for activations of `dtype`."""
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)

        def apply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out = F.linear(x, weight, bias)
            return out if residual is None else out.add_(residual)

        return apply

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    def silu_gate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def copy_pages(self, target: Tensor, target_pages: Tensor, source: Tensor, source_pages: Tensor) -> None:
        """Both are one layer of a pool, [pages, kv heads, values], with equal strides. Pages are int64.

        `source` may be pinned host memory.
        """
        target[target_pages] = source[source_pages.cpu()].to(target.device)

    def rope_and_write(self, qkv: Tensor, rotation: Tensor | None, kv: LayerKV, batch: PagedBatch) -> Tensor:
        """Rotate queries and keys, write keys and values to their slots, and return the queries.

        `qkv` is contiguous [tokens, all queries | all keys | all values]. `rotation` is contiguous float32
        [tokens, cosines | sines]; with r of each, dimension i < r pairs with i + r and the rest stay as they
        are. The result is contiguous [tokens, query heads, key dim].
        """
        _, kv_heads, page_size, key_dim = kv.keys.shape
        value_width = kv_heads * kv.values.shape[-1]
        queries_and_keys = qkv[:, :-value_width].unflatten(1, (-1, key_dim))
        values = qkv[:, -value_width:].unflatten(1, (kv_heads, -1))
        if rotation is not None:
            cos, sin = rotation[:, None].chunk(2, dim=-1)
            half = cos.shape[-1]
            low, high, rest = queries_and_keys.float().split([half, half, key_dim - 2 * half], dim=-1)
            rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
            queries_and_keys = rotated.to(qkv.dtype)
        written = batch.write_slots >= 0
        slots = batch.write_slots[written]
        kv.keys[slots // page_size, :, slots % page_size] = queries_and_keys[written, -kv_heads:]
        kv.values[slots // page_size, :, slots % page_size] = values[written]
        queries: Tensor = queries_and_keys[:, :-kv_heads]
        return queries.contiguous()

    def attention(
        self,
        queries: Tensor,
        kv: LayerKV,
        batch: PagedBatch,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Causal attention over pages, giving [tokens, query heads, value dim].

        `window` counts the query itself. `sinks` is float32 [query heads]: an unscaled extra logit in each
        softmax, with no value.
        """
        _, kv_heads, page_size, _ = kv.keys.shape
        out = queries.new_zeros(*queries.shape[:2], kv.values.shape[-1])
        starts = batch.query_starts.tolist()
        for request, length in enumerate(batch.lengths.tolist()):
            rows = slice(starts[request], starts[request + 1])
            if rows.start == rows.stop:
                continue
            first_query = length - (rows.stop - rows.start)
            reach = window or length
            first_key = max(int(batch.first_positions[request]), first_query - reach + 1)
            positions = torch.arange(first_key, length, device=queries.device)
            pages = batch.page_table[int(batch.table_rows[request]), positions // page_size].long()
            keys = kv.keys[pages, :, positions % page_size].float()
            values = kv.values[pages, :, positions % page_size].float()

            grouped = queries[rows].float().unflatten(1, (kv_heads, -1))
            scores = torch.einsum("qhgd,khd->qhgk", grouped, keys) * scale
            distance = (positions[first_query - first_key :, None] - positions)[:, None, None]
            scores.masked_fill_((distance < 0) | (distance >= reach), -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(kv_heads, -1, 1).expand(*scores.shape[:3], 1)], dim=-1)
            weights = scores.softmax(dim=-1)[..., : len(positions)]
            out[rows] = torch.einsum("qhgk,khd->qhgd", weights, values).flatten(1, 2).to(out.dtype)
        return out
