"""The kernel interface, in plain PyTorch. A back end overrides what it can do faster."""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.kernels.noise import exponential_noise
from transom.kernels.operands import (
    FP8,
    FP8_MAX,
    GREEDY_BELOW,
    SILU_EXPERTS,
    Adjustments,
    Draws,
    ExpertForm,
    HeadNorms,
    Routing,
    Weight,
    plain,
)
from transom.kernels.paged import LayerKV, PagedBatch
from transom.kernels.resolve import OpenStep, Resolved, SlotState, resolve


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias + residual` for `x` of [tokens, inputs]."""


class Router(Protocol):
    def __call__(self, x: Tensor, live: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each token's experts as int32, and their float32 shares. Both are [tokens, choices].

        Where the bool `live` is false, the token is padding that may hold NaN, and its experts are -1.
        """


class Experts(Protocol):
    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor, residual: Tensor | None = None) -> Tensor:
        """Add the weighted outputs of the chosen experts that are held here. Other choices add nothing."""


class Kernels:
    name = "reference"

    def linear(self, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> Linear:
        """Prepare a weight of [outputs, inputs], once, for activations of `dtype`."""
        matrix = plain(weight).to(dtype)
        bias = None if bias is None else bias.to(dtype)

        def apply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out = F.linear(x, matrix, bias)
            return out if residual is None else out.add_(residual)

        return apply

    def gated_linear(
        self, weight: Weight, bias: Tensor | None, dtype: torch.dtype, *, gelu: bool
    ) -> Callable[[Tensor], Tensor]:
        """Like `linear` for a weight of [gate rows | up rows, inputs], followed by the gate."""
        linear, gate = self.linear(weight, bias, dtype), self.gelu_gate if gelu else self.silu_gate
        return lambda x: gate(linear(x))

    def router(self, routing: Routing) -> Router:
        """Its arithmetic is float32, whatever the activations are."""

        def route(x: Tensor, live: Tensor | None) -> tuple[Tensor, Tensor]:
            logits = F.linear(x.float(), routing.weight, routing.logit_bias)
            affinity = logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(dim=-1)
            chosen = (affinity + routing.choice_bias).topk(routing.experts_per_token, dim=-1).indices
            shares = affinity.gather(1, chosen)
            if routing.normalise:
                shares = shares / (shares.sum(dim=-1, keepdim=True) + 1e-20)
            if routing.expert_scales is not None:
                shares = shares * routing.expert_scales[chosen]
            if live is not None:
                chosen.masked_fill_(~live[:, None], -1)
            routing.tally.add_(chosen[chosen >= 0].bincount(minlength=len(routing.tally)))
            return chosen.int(), shares * routing.scale

        return route

    def experts(
        self,
        gate_and_up: Weight,
        down: Weight,
        first: int,
        dtype: torch.dtype,
        form: ExpertForm = SILU_EXPERTS,
    ) -> Experts:
        """Prepare gated experts, numbered from `first`.

        The weights are [experts, gate rows | up rows, hidden] and [experts, hidden, width].
        """
        ups, downs = plain(gate_and_up).to(dtype), plain(down).to(dtype)

        def product(x: Tensor, matrices: Tensor, biases: Tensor | None, index: int) -> Tensor:
            return F.linear(x, matrices[index], None if biases is None else biases[index].to(dtype))

        def apply(x: Tensor, chosen: Tensor, shares: Tensor, residual: Tensor | None = None) -> Tensor:
            out = torch.zeros_like(x, dtype=torch.float32)
            for index in range(len(ups)):
                tokens, choices = (chosen == first + index).nonzero(as_tuple=True)
                inner = _gated(product(x[tokens], ups, form.gate_and_up_bias, index), form)
                outputs = product(inner, downs, form.down_bias, index)
                out.index_add_(0, tokens, outputs * shares[tokens, choices, None])
            return (out if residual is None else out + residual).to(x.dtype)

        return apply

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        """`x` is contiguous [tokens, width] and `weight` is float32. `residual` is added to the result."""
        out = F.rms_norm(x.float(), weight.shape, weight, eps)
        return (out if residual is None else out + residual).to(x.dtype)

    def silu_gate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def gelu_gate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return F.gelu(gate, approximate="tanh") * up

    def resolve(self, step: OpenStep, state: SlotState) -> Resolved:
        return resolve(step, state)

    def copy_pages(self, target: Tensor, target_pages: Tensor, source: Tensor, source_pages: Tensor) -> None:
        """Both are pools of [pages, kv heads, values], with equal strides. Pages are int64.

        `source` may be pinned host memory.
        """
        target[target_pages] = source[source_pages.cpu()].to(target.device)

    def rope_and_write(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        kv: LayerKV,
        batch: PagedBatch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        """Norm and rotate queries and keys, write keys and values to their slots, and return the queries.

        `qkv` is contiguous [tokens, all queries | all keys | all values]. `rotation` is contiguous float32
        [tokens, cosines | sines]; with r of each, dimension i < r pairs with i + r and the rest stay as they
        are. The result is contiguous [tokens, query heads, key dim]. A layer that reads another's KV passes
        queries alone, with views of no KV heads.

        An FP8 pool has no scales: it takes the nearest value to what a pool of `qkv`'s dtype would hold.
        """
        _, kv_heads, page_size, key_dim = kv.keys.shape
        value_dim = kv.values.shape[-1]
        query_heads = (qkv.shape[1] - kv_heads * value_dim) // key_dim - kv_heads
        first_value = (query_heads + kv_heads) * key_dim
        queries_and_keys = qkv[:, :first_value].unflatten(1, (-1, key_dim))
        values = qkv[:, first_value:].unflatten(1, (kv_heads, value_dim))
        if norms:
            gains = torch.cat([norms.queries.expand(query_heads, -1), norms.keys.expand(kv_heads, -1)])
            normed = F.rms_norm(queries_and_keys.float(), [key_dim], None, norms.eps)
            queries_and_keys = (normed * gains).to(qkv.dtype)
            if norms.of_values:
                values = F.rms_norm(values.float(), [value_dim], None, norms.eps).to(qkv.dtype)
        if rotation is not None:
            cos, sin = rotation[:, None].chunk(2, dim=-1)
            half = cos.shape[-1]
            low, high, rest = queries_and_keys.float().split([half, half, key_dim - 2 * half], dim=-1)
            rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
            queries_and_keys = rotated.to(qkv.dtype)
        written = batch.write_slots >= 0
        slots = batch.write_slots[written]
        for view, new in ((kv.keys, queries_and_keys[written, query_heads:]), (kv.values, values[written])):
            stored = new.clamp(-FP8_MAX, FP8_MAX).to(FP8) if view.dtype == FP8 else new
            view[slots // page_size, :, slots % page_size] = stored
        queries: Tensor = queries_and_keys[:, :query_heads]
        return queries.contiguous()

    def find_prefixes(
        self, batch: PagedBatch, kv: LayerKV, query_heads: int, dtype: torch.dtype, *, any_gain: bool = False
    ) -> PagedBatch:
        """Let a back end note, once in a step, which decode requests start with the same pages.

        The result serves each layer that has no window, KV like `kv`, and such queries. It changes only how
        attention rounds. With `any_gain`, which is for checks, a step is not too small to be worth it.
        """
        return batch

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
            ahead = 0 if batch.lookahead is None else batch.lookahead[rows, None, None, None]
            scores.masked_fill_((distance < -ahead) | (distance >= reach), -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(kv_heads, -1, 1).expand(*scores.shape[:3], 1)], dim=-1)
            weights = scores.softmax(dim=-1)[..., : len(positions)]
            out[rows] = torch.einsum("qhgk,khd->qhgd", weights, values).flatten(1, 2).to(out.dtype)
        return out

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> None:
        """Apply penalties and masks in place, to contiguous float32 [lines, vocabulary]."""
        drafts, masks = adjustments.drafts, adjustments.masks
        places = torch.arange(8, dtype=torch.uint8, device=logits.device)
        for (line, mask, slot, row, depth), (repetition, presence, frequency) in zip(
            adjustments.lines.tolist(), adjustments.penalties.tolist(), strict=True
        ):
            x = logits[line]
            if slot >= 0:
                seen = adjustments.occurrences[slot]
                if drafts is not None:
                    seen = seen.index_add(0, drafts[row, :depth], seen.new_full((depth,), 2))
                x.copy_(torch.where(x > 0, x / repetition, x * repetition).where(seen > 0, x))
                x.sub_(frequency * (seen >> 1)).sub_(presence * (seen > 1))
            if masks is not None and mask >= 0:
                x.masked_fill_((masks[mask, :, None] >> places & 1).flatten()[: len(x)] == 0, -torch.inf)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """Choose an int64 token for each line of contiguous float32 [lines, vocabulary], which is only read.

        Of the tokens that top-k, then top-p, then min-p keep, the one with the most weight for its noise
        wins. A filter keeps all of equal logits or none. A greedy line takes its first best token, and so
        does one whose best is infinite. A line with NaN takes any token. No line depends on another.
        """
        best, first_best = logits.max(dim=-1, keepdim=True)
        temperatures = draws.temperatures[:, None]
        weights = ((logits - best) / temperatures.float()).exp()
        if draws.filters is not None:
            top_k, top_p, min_p = draws.filters[:, :, None].unbind(1)
            descending, order = logits.sort(descending=True)
            last = top_k.long().where(top_k > 0, logits.shape[1]).clamp(max=logits.shape[1]) - 1
            least = descending.gather(1, last)
            mass = (weights * (logits >= least)).gather(1, order).cumsum(dim=-1, dtype=torch.float64)
            enough = (mass < top_p * mass[:, -1:]).sum(dim=-1, keepdim=True)
            least = descending.gather(1, enough).where(top_p < 1, least)
            weights = weights * ((logits >= least) & (weights >= min_p.float()))
        scores = weights / exponential_noise(draws.seeds, draws.positions, logits.shape[1])
        is_drawn = (temperatures >= GREEDY_BELOW) & best.isfinite()
        return scores.argmax(dim=-1, keepdim=True).where(is_drawn, first_best).flatten()


def _gated(gate_and_up: Tensor, form: ExpertForm) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    if form.gate == "capped":
        gate = gate.clamp(max=form.limit)
        return (up.clamp(-form.limit, form.limit) + 1) * gate * (form.slope * gate).sigmoid()
    return (F.gelu(gate, approximate="tanh") if form.gate == "gelu" else F.silu(gate)) * up
