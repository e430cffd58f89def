"""Attention's workloads, and the same work for PyTorch's cuDNN and FlashAttention-2 back ends."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.tiles.trial import Call, Peer, Trial
from transom.checkpoint.spec import AttentionShape
from transom.kernels.check import TOLERANCES, Case, Span, make_case
from transom.kernels.check_products import Operands, assert_rows_close
from transom.kernels.operands import FP8
from transom.kernels.paged import MAX_DECODE_TOKENS, PagedBatch
from transom.kernels.reference import Kernels

PAGE_SIZE = 64
PEER_WINDOW_BLOCK = 64  # queries that a peer attends at once in a window layer


@dataclass(frozen=True)
class Attention:
    shape: AttentionShape
    requests: int
    queries: int
    past: int
    fp8_kv: bool = False
    shared: int = 0  # keys of the past that all requests have in common
    # Whether groups are found, however little they gain, and whether finding them is timed too.
    reading: Literal["apart", "together", "together with planning"] = "apart"

    @property
    def decoding(self) -> bool:
        return self.queries <= MAX_DECODE_TOKENS

    @property
    def label(self) -> str:
        phase = "prefill" if not self.decoding else "verify" if self.queries > 1 else "decode"
        layer = f"{'window' if self.shape.window else 'full'}, {self.shape.query_heads} heads"
        layer += f" of {self.shape.key_dim}"
        layer += ", FP8 KV" * self.fp8_kv
        sharing = f", {self.shared} shared, read {self.reading}" * self._is_about_sharing
        return f"{phase} {layer}, {self.requests}x{self.queries} after {self.past}{sharing}"

    @property
    def _is_about_sharing(self) -> bool:
        return self.shared > 0 or self.reading != "apart"

    def case(self, make: Operands) -> Case:
        if make.device.type == "meta":  # no length selects a variant
            requests, queries = (
                1 if self.reading == "apart" else self.requests,
                min(self.queries, 2 * MAX_DECODE_TOKENS),
            )
            short = replace(self, requests=requests, queries=queries, past=0, shared=0)
            return short.case(Operands(make.dtype, torch.device("cpu")))
        first = Span(self.queries, self.past + self.queries)
        return make_case(
            self.shape,
            [first, *[first._replace(shared=self.shared)] * (self.requests - 1)],
            PAGE_SIZE,
            make.dtype,
            make.device,
            rotary_dim=self.shape.key_dim // 6 * 2,
            sinks=self.shape.window is not None,
            kv_dtype=FP8 if self.fp8_kv else None,
        )

    def prepare(self, make: Operands) -> Trial:
        shape, case = self.shape, self.case(make)
        queries = Kernels().rope_and_write(case.qkv, case.rotation, case.kv, case.batch)
        # Only visible keys count, whatever else a kernel reads or multiplies.
        length, width = self.past + self.queries, self.requests * (shape.key_dim + shape.value_dim)
        reach = shape.window or length
        pairs = sum(min(position + 1, reach) for position in range(self.past, length))
        kv_bytes = (self.queries + min(self.past, reach - 1)) * shape.kv_heads * case.pool.itemsize
        repeats = (self.requests - 1) * self.shared * case.pool[0].nbytes // (PAGE_SIZE * shape.layers)
        return Trial(
            bind=partial(self._bind, case, queries),
            operations=2 * pairs * shape.query_heads * width,
            bytes_moved=(kv_bytes + self.queries * shape.query_heads * queries.itemsize) * width - repeats,
            tolerance=TOLERANCES[make.dtype],
            peers=partial(self._peers, case, queries),
        )

    def _bind(self, case: Case, queries: Tensor, kernels: Kernels) -> Call:
        def plan() -> PagedBatch:
            return kernels.find_prefixes(
                case.batch, case.kv, self.shape.query_heads, queries.dtype, any_gain=True
            )

        def attend(batch: PagedBatch) -> Tensor:
            return kernels.attention(
                queries, case.kv, batch, self.shape.key_dim**-0.5, self.shape.window, case.sinks
            )

        if self.reading == "together with planning":
            return lambda: attend(plan())
        return partial(attend, plan() if self.reading == "together" else case.batch)

    def _peers(self, case: Case, queries: Tensor) -> Iterator[Peer]:
        """They get contiguous KV and no sinks."""
        if self.fp8_kv or self._is_about_sharing:
            return
        shape, (q, k, v) = self.shape, self._contiguous(case, queries)
        expected = Kernels().attention(queries, case.kv, case.batch, shape.key_dim**-0.5, shape.window, None)
        mask = self._mask(q, k)
        compared = slice(None) if mask else slice(self.queries - 1, None, self.queries)

        def check(call: Call) -> None:
            out = call()[..., : shape.value_dim].reshape(*q.shape[:3], -1).transpose(1, 2).flatten(0, 1)
            assert_rows_close(out[compared], expected[compared], TOLERANCES[q.dtype], "wrong result")

        forms = {"GQA": (q, {"enable_gqa": True, **mask})}
        if not mask:  # a group's heads pose as extra queries, so KV is read once
            forms["packed heads"] = q.view(*k.shape[:2], -1, shape.key_dim), {}
        padded = F.pad(v, (0, shape.key_dim - shape.value_dim))
        for form, (rows, options) in forms.items():
            call = partial(_attend, SDPBackend.CUDNN_ATTENTION, rows, k, v, options)
            yield Peer("cuDNN", form, call, partial(check, call))
            call = partial(_attend, SDPBackend.FLASH_ATTENTION, rows, k, padded, options)
            yield Peer("FlashAttention-2", f"{form}, padded V", call, partial(check, call))

    def _contiguous(self, case: Case, queries: Tensor) -> tuple[Tensor, ...]:
        """Q, K and V as [batch, heads, tokens, dim].

        SDPA has no window, so a window layer becomes a batch of short blocks, each with the keys it sees.
        """
        window, device, kv = self.shape.window, queries.device, case.kv
        block = min(self.queries, PEER_WINDOW_BLOCK) if window else self.queries
        stops = torch.arange(self.past + block, self.past + self.queries + 1, block, device=device)
        keys = self.past + block if window is None else window if self.decoding else window - 1 + block
        positions = stops[:, None] + torch.arange(-keys, 0, device=device)
        pages = case.batch.page_table[case.batch.table_rows][:, positions // PAGE_SIZE]
        k, v = (view[pages, :, positions % PAGE_SIZE].flatten(0, 1) for view in (kv.keys, kv.values))
        return tuple(x.transpose(1, 2).contiguous() for x in (queries.unflatten(0, (-1, block)), k, v))

    def _mask(self, q: Tensor, k: Tensor) -> dict[str, Any]:
        """After a long past every query sees the last one's keys, as a mask would rule out fast kernels."""
        queries, keys = q.shape[2], k.shape[2]
        if self.shape.window and not self.decoding:
            visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries).triu()
            return {"attn_mask": q.new_zeros(queries, keys).masked_fill(~visible, -torch.inf)}
        return {} if self.past else {"is_causal": True}


def _attend(back_end: SDPBackend, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    with sdpa_kernel(back_end), warnings.catch_warnings(action="ignore"):
        return F.scaled_dot_product_attention(q, k, v, **options)


@dataclass(frozen=True)
class Rope:
    step: Attention

    @property
    def label(self) -> str:
        return f"rope and write, {self.step.requests}x{self.step.queries}"

    def prepare(self, make: Operands) -> Trial:
        case = self.step.case(make)

        def bind(kernels: Kernels) -> Call:
            return partial(kernels.rope_and_write, case.qkv, case.rotation, case.kv, case.batch)

        # The reference waits for the host, so it is no peer.
        return Trial(bind, 0, 2 * case.qkv.nbytes, TOLERANCES[make.dtype], lambda: iter(()))
