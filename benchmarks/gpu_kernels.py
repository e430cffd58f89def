"""Times the Triton kernels on MiMo-V2.5's shapes beside PyTorch's fastest attention for each.

Run `python -m benchmarks.gpu_kernels` on a GPU. `--tiny` runs toy shapes, on a CPU too, only to show that
the script works.
"""

import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_timer import Timer, start
from transom.kernels.check import TOLERANCES, Case, Span, make_case
from transom.kernels.paged import MAX_DECODE_TOKENS
from transom.kernels.reference import Kernels
from transom.spec import AttentionShape

QKV = tuple[Tensor, Tensor, Tensor]

PAGE_SIZE = 64
PEER_WINDOW_BLOCK = 64  # queries that the peer attends at once in a window layer
MAX_MATH_ELEMENTS = 1 << 29  # the math back end keeps every score, and widens its KV
SDPA_BACK_ENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


@dataclass(frozen=True)
class Workload:
    shape: AttentionShape
    requests: int
    queries: int
    past: int

    @property
    def decoding(self) -> bool:
        return self.queries <= MAX_DECODE_TOKENS

    @property
    def label(self) -> str:
        phase, layer = "decode" if self.decoding else "prefill", "window" if self.shape.window else "full"
        return f"{phase} {layer} {self.requests}x{self.queries} after {self.past}"

    @property
    def operations(self) -> int:
        """Only visible keys count, whatever else a kernel multiplies."""
        shape, length = self.shape, self.past + self.queries
        pairs = sum(min(position + 1, shape.window or length) for position in range(self.past, length))
        return 2 * self.requests * pairs * shape.query_heads * (shape.key_dim + shape.value_dim)

    @property
    def elements_moved(self) -> int:
        """Each visible key and value, query and output, once."""
        shape = self.shape
        keys = self.queries + (min(self.past, shape.window - 1) if shape.window else self.past)
        heads = keys * shape.kv_heads + self.queries * shape.query_heads
        return self.requests * heads * (shape.key_dim + shape.value_dim)


class Suite(NamedTuple):
    attention: list[Workload]
    rope: list[Workload]
    rotary_dim: int


def mimo_suite() -> Suite:
    full, window = AttentionShape(1, 64, 4, 192, 128), AttentionShape(1, 64, 8, 192, 128, 129)
    attention = [Workload(full, 1, *size) for size in [(2048, 0), (8192, 0), (2048, 32768), (64, 32768)]]
    attention += [Workload(window, 1, queries, 2048) for queries in (2048, 8192)]
    for queries in (1, 4):
        attention += [Workload(full, n, queries, past) for n, past in [(1, 131072), (16, 32768), (128, 4096)]]
        attention += [Workload(window, n, queries, 1000) for n in (16, 256)]
    rope = [Workload(window, 1, 8192, 0), Workload(window, 128, 1, 1000)]
    return Suite(attention, rope, rotary_dim=64)


def tiny_suite() -> Suite:
    full, window = AttentionShape(1, 4, 2, 24, 16), AttentionShape(1, 4, 2, 24, 16, 9)
    attention = [Workload(full, 1, 8, 0), Workload(full, 1, 8, 8), Workload(window, 1, 8, 16)]
    attention += [Workload(full, 2, 1, 16), Workload(window, 1, 4, 16)]
    return Suite(attention, [Workload(window, 1, 2, 0)], rotary_dim=8)


class Bench:
    def __init__(self, suite: Suite, timer: Timer) -> None:
        self.suite, self.device, self.dtype = suite, timer.device, timer.dtype
        self.kernels, self.seconds, self.bandwidth = timer.kernels, timer.seconds, timer.bandwidth

    def case(self, work: Workload) -> Case:
        spans = [Span(work.queries, work.past + work.queries)] * work.requests
        rotary_dim, sinks = self.suite.rotary_dim, work.shape.window is not None
        return make_case(
            work.shape, spans, PAGE_SIZE, self.dtype, self.device, rotary_dim=rotary_dim, sinks=sinks
        )

    def share(self, elements: int, seconds: float) -> str:
        return f"{elements * self.dtype.itemsize / seconds / self.bandwidth:.0%} of copy"

    def attention(self, work: Workload) -> None:
        case = self.case(work)
        queries = self.kernels.rope_and_write(case.qkv, case.rotation, case.kv, case.batch)
        scale = work.shape.key_dim**-0.5
        attend = partial(self.kernels.attention, queries, case.kv, case.batch, scale, work.shape.window)
        ours = self.seconds(partial(attend, case.sinks))
        peer, name, peer_out = self.fastest_peer(work, *contiguous_inputs(work, case, queries))
        # The peer has no sinks, and when decoding it shows every query the keys of the last one.
        compared = slice(work.queries - 1, None, work.queries) if work.decoding else slice(None)
        tolerance = TOLERANCES[self.dtype]
        torch.testing.assert_close(attend(None)[compared], peer_out[compared], atol=tolerance, rtol=tolerance)
        rate = f"{work.operations / ours / 1e12:.0f} TFLOP/s"
        print_row(
            work.label, ours, self.share(work.elements_moved, ours) if work.decoding else rate, peer, name
        )

    def fastest_peer(self, work: Workload, q: Tensor, k: Tensor, v: Tensor) -> tuple[float, str, Tensor]:
        best: tuple[float, str, Tensor] | None = None
        for form, inputs, options in peer_forms(work, q, k, v):
            call = partial(F.scaled_dot_product_attention, *inputs, **options)
            for name, back_end in SDPA_BACK_ENDS.items():
                kept = inputs[0].shape[:2].numel() * k.shape[2] * max(inputs[0].shape[2:])
                if name == "math" and kept > MAX_MATH_ELEMENTS:
                    continue
                with sdpa_kernel(back_end), warnings.catch_warnings(action="ignore"):
                    try:
                        seconds = self.seconds(call, repeats=1)
                    except RuntimeError:  # the back end does not take this form
                        continue
                    if best is None or seconds < 1.5 * best[0]:
                        seconds = self.seconds(call)
                    if best is None or seconds < best[0]:
                        best = seconds, f"{name}: {form}", call()
        if best is None:
            sys.exit(f"no SDPA back end accepts {work.label}")
        out = best[2][..., : v.shape[-1]].reshape(*q.shape[:3], -1)
        return best[0], best[1], out.transpose(1, 2).flatten(0, 1)

    def rope(self, work: Workload) -> None:
        case = self.case(work)
        arguments = (case.qkv, case.rotation, case.kv, case.batch)
        ours = self.seconds(partial(self.kernels.rope_and_write, *arguments))
        peer = self.seconds(partial(Kernels().rope_and_write, *arguments))
        label = f"rope and write {work.requests}x{work.queries}"
        print_row(label, ours, self.share(2 * case.qkv.numel(), ours), peer, "eager reference")


def contiguous_inputs(work: Workload, case: Case, queries: Tensor) -> QKV:
    """Q, K and V as [batch, heads, tokens, dim].

    SDPA has no window, so a window layer becomes a batch of short blocks, each with just the keys it sees.
    """
    window, device = work.shape.window, queries.device
    block = min(work.queries, PEER_WINDOW_BLOCK) if window else work.queries
    stops = torch.arange(work.past + block, work.past + work.queries + 1, block, device=device)
    keys = work.past + block if window is None else window if work.decoding else window - 1 + block
    positions = stops[:, None] + torch.arange(-keys, 0, device=device)
    pages = case.batch.page_table[case.batch.table_rows][:, positions // PAGE_SIZE]
    k, v = (view[pages, :, positions % PAGE_SIZE].flatten(0, 1) for view in (case.kv.keys, case.kv.values))
    q = queries.unflatten(0, (-1, block))
    return q.transpose(1, 2).contiguous(), k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous()


def peer_forms(work: Workload, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[str, QKV, dict[str, Any]]]:
    """Equivalent calls, since each back end accepts, and is fast on, different ones."""
    group = q.shape[1] // k.shape[1]
    padded = F.pad(v, (0, k.shape[-1] - v.shape[-1]))
    for (value_form, values), (mask_form, mask) in product(
        [("", v), (", padded V", padded)], peer_masks(work, q, k)
    ):
        form = mask_form + value_form
        yield f"GQA{form}", (q, k, values), {"enable_gqa": True, **mask}
        if work.decoding:  # a group's heads pose as extra queries, so KV is read once
            yield f"packed heads{form}", (q.view(*k.shape[:2], -1, q.shape[-1]), k, values), mask
        else:
            yield (
                f"repeated KV{form}",
                (q, k.repeat_interleave(group, 1), values.repeat_interleave(group, 1)),
                mask,
            )


def peer_masks(work: Workload, q: Tensor, k: Tensor) -> Iterator[tuple[str, dict[str, Any]]]:
    queries, keys = q.shape[2], k.shape[2]
    if work.decoding:
        yield "", {}  # a mask among the drafts would only rule out the peer's fastest forms
    elif queries == keys:
        yield "", {"is_causal": True}
    else:
        visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        if work.shape.window:
            visible = visible.triu()
        else:
            # Imports Triton, which must wait until the interpreter has been chosen or not.
            from torch.nn.attention.bias import causal_lower_right

            yield "", {"attn_mask": causal_lower_right(queries, keys)}
        yield ", dense mask", {"attn_mask": q.new_zeros(queries, keys).masked_fill(~visible, -torch.inf)}


def print_row(label: str, ours: float, rate: str, peer: float, peer_name: str) -> None:
    cells = f"{1e6 * ours:.1f} | {rate} | {1e6 * peer:.1f} | {peer / ours:.2f} | {peer_name}"
    print(f"| {label} | {cells} |", flush=True)


def main() -> None:
    timer, tiny = start(__doc__)
    suite = tiny_suite() if tiny else mimo_suite()
    bench = Bench(suite, timer)
    print(
        "| requests x queries | Transom, µs | rate | PyTorch, µs | PyTorch / Transom | PyTorch's best form |"
    )
    print("| --- | --: | --: | --: | --: | --- |")
    for work in suite.attention:
        bench.attention(work)
    for work in suite.rope:
        bench.rope(work)


if __name__ == "__main__":
    main()
