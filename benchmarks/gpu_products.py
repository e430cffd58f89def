"""Times the FP8 products, the router, the experts, the norm and FP8 attention on MiMo-V2.5's shapes.

Run `python -m benchmarks.gpu_products` on a GPU. `--tiny` runs toy shapes, on a CPU too, only to show that
the script works.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu_kernels import PAGE_SIZE, Workload
from benchmarks.gpu_timer import Timer, start
from transom.kernels.check import Span, make_case
from transom.kernels.check_products import Operands
from transom.kernels.operands import FP8, SCALE_BLOCK, Routing, plain
from transom.kernels.reference import Kernels
from transom.kernels.triton.tuning import MIN_FP8_CAPABILITY
from transom.spec import AttentionShape

Call = Callable[[], object]


class Suite(NamedTuple):
    hidden: int
    linears: dict[str, tuple[int, int, int]]  # outputs, inputs, scale rows
    experts: int
    choices: int
    shards: dict[str, tuple[int, int]]  # experts held, their width
    token_counts: tuple[int, ...]
    attention: list[Workload]
    peak_size: int  # of the square product that measures the card's arithmetic


def mimo_suite() -> Suite:
    full = AttentionShape(1, 64, 4, 192, 128)
    return Suite(
        hidden=4096,
        linears={"qkv": (14848, 4096, 64), "qkv TP 8": (1856, 4096, 64), "down": (4096, 16384, 128)},
        experts=256,
        choices=8,
        shards={"EP 4": (64, 2048), "EP 8": (32, 2048), "EP 32": (8, 2048)},
        token_counts=(1, 16, 64, 256, 1024, 8192),
        attention=[Workload(full, *size) for size in [(16, 1, 32768), (16, 4, 32768), (1, 2048, 32768)]],
        peak_size=8192,
    )


def tiny_suite() -> Suite:
    attention = [Workload(AttentionShape(1, 2, 1, 16, 16), 1, 1, 8)]
    return Suite(32, {"qkv": (48, 32, 16)}, 4, 2, {"EP 2": (2, 16)}, (2,), attention, peak_size=32)


class Bench:
    def __init__(self, suite: Suite, timer: Timer) -> None:
        self.suite, self.timer, self.kernels, self.dtype = suite, timer, timer.kernels, timer.dtype
        self.make, on_gpu = Operands(timer.dtype, timer.device), timer.device.type == "cuda"
        self.fp8 = not on_gpu or torch.cuda.get_device_capability() >= divmod(MIN_FP8_CAPABILITY, 10)
        square = self.make.activations(suite.peak_size, suite.peak_size)
        self.peak = self.fp8_peak = 2 * suite.peak_size**3 / timer.seconds(partial(F.linear, square, square))
        if on_gpu and self.fp8:
            narrow, one = square.to(FP8), torch.ones((), device=timer.device)
            product = partial(torch._scaled_mm, narrow, narrow.T, one, one, out_dtype=self.dtype)
            self.fp8_peak = 2 * suite.peak_size**3 / timer.seconds(product)

    def row(self, label: str, call: Call, moved: float, arithmetic: float, peer: Call, name: str) -> None:
        """`moved` is the fewest bytes that do the job, and `arithmetic` its seconds at the card's peak."""
        ours, memory = self.timer.seconds(call), moved / self.timer.bandwidth
        share = f"{max(memory, arithmetic) / ours:.0%} of {'memory' if memory > arithmetic else 'arithmetic'}"
        try:
            theirs = self.timer.seconds(peer)
            baseline = f"{1e6 * theirs:.1f} | {theirs / ours:.2f} | {name}"
        except (RuntimeError, AttributeError):
            baseline = f"| | this PyTorch or card has no {name}"
        print(f"| {label} | {1e6 * ours:.1f} | {share} | {baseline} |", flush=True)

    def linear(self, name: str, outputs: int, inputs: int, scale_rows: int) -> None:
        weight = self.make.weight(outputs, inputs, scale_rows=scale_rows)
        apply, widened = self.kernels.linear(weight, None, self.dtype), plain(weight).to(self.dtype)
        for tokens in self.suite.token_counts:
            x = self.make.activations(tokens, inputs)
            moved = outputs * inputs + tokens * (inputs + outputs) * self.dtype.itemsize
            arithmetic = 2 * tokens * outputs * inputs / self.fp8_peak
            peer = partial(F.linear, x, widened), "F.linear, widened weights"
            self.row(f"linear {name} x{tokens}", partial(apply, x), moved, arithmetic, *peer)

    def router(self) -> None:
        suite = self.suite
        routing = self.make.routing(suite.experts, suite.hidden, suite.choices)
        route = self.kernels.router(routing)
        for tokens in suite.token_counts:
            x = self.make.activations(tokens, suite.hidden)
            arithmetic = 2 * tokens * routing.weight.numel() / self.peak
            moved, peer = routing.weight.nbytes + x.nbytes, partial(eager_route, x, routing)
            self.row(f"router x{tokens}", partial(route, x, None), moved, arithmetic, peer, "eager top-k")

    def experts(self, name: str, held: int, width: int) -> None:
        suite, scale_rows = self.suite, SCALE_BLOCK if self.fp8 else None
        ups = self.make.weight(held, 2 * width, suite.hidden, scale_rows=scale_rows)
        downs = self.make.weight(held, suite.hidden, width, scale_rows=scale_rows)
        apply, size = self.kernels.experts(ups, downs, 0, self.dtype), 3 * width * suite.hidden
        widened = [plain(weight).to(self.dtype).mT for weight in (ups, downs)]
        for tokens in suite.token_counts:
            x = self.make.activations(tokens, suite.hidden)
            chosen, shares = self.make.choices(tokens, suite.experts, suite.choices)
            loads = chosen.flatten().bincount(minlength=suite.experts)[:held]
            moved = int((loads > 0).sum()) * size * (1 if self.fp8 else self.dtype.itemsize) + 2 * x.nbytes
            arithmetic = 2 * int(loads.sum()) * size / self.fp8_peak
            rows = self.make.activations(int(loads.sum()), suite.hidden)
            peer = partial(grouped_products, rows, loads.cumsum(0).int(), *widened), "grouped_mm, widened"
            self.row(f"experts {name} x{tokens}", partial(apply, x, chosen, shares), moved, arithmetic, *peer)

    def pointwise(self, tokens: int) -> None:
        x, gains = self.make.activations(tokens, self.suite.hidden), self.make.normal(self.suite.hidden)
        peer = partial(F.rms_norm, x, gains.shape, gains.to(self.dtype), 1e-5)
        norm = partial(self.kernels.rms_norm, x, gains, 1e-5)
        self.row(f"rms_norm x{tokens}", norm, 2 * x.nbytes, 0, peer, "F.rms_norm")
        wide = self.make.activations(tokens, 8 * self.suite.hidden)
        for name in ("silu_gate", "gelu_gate"):
            ours, theirs = (partial(getattr(kernels, name), wide) for kernels in (self.kernels, Kernels()))
            self.row(f"{name} x{tokens}", ours, 1.5 * wide.nbytes, 0, theirs, "eager")

    def attention(self, work: Workload) -> None:
        def call(kv_dtype: torch.dtype) -> Call:
            spans = [Span(work.queries, work.past + work.queries)] * work.requests
            case = make_case(work.shape, spans, PAGE_SIZE, self.dtype, self.timer.device, kv_dtype=kv_dtype)
            queries = self.kernels.rope_and_write(case.qkv, None, case.kv, case.batch)
            return partial(self.kernels.attention, queries, case.kv, case.batch, 0.07, None, None)

        costs = work.elements_moved, work.operations / self.peak
        self.row(f"FP8-KV {work.label}", call(FP8), *costs, call(self.dtype), "Transom, unquantised KV")


def eager_route(x: Tensor, routing: Routing) -> Tensor:
    """Without the tally, whose count would wait for the host."""
    affinity = F.linear(x.float(), routing.weight).sigmoid()
    shares = affinity.gather(1, (affinity + routing.choice_bias).topk(routing.experts_per_token).indices)
    return shares / shares.sum(dim=-1, keepdim=True)


def grouped_products(rows: Tensor, stops: Tensor, ups: Tensor, downs: Tensor) -> Tensor:
    """PyTorch gets its rows already sorted, and does not add the results up."""
    return torch._grouped_mm(Kernels().silu_gate(torch._grouped_mm(rows, ups, stops)), downs, stops)


def main() -> None:
    timer, tiny = start(__doc__)
    suite = tiny_suite() if tiny else mimo_suite()
    bench = Bench(suite, timer)
    print(
        f"cuBLAS: {bench.peak / 1e12:.0f} TFLOP/s, and {bench.fp8_peak / 1e12:.0f} with the weights below\n"
    )
    print(
        "| operation x tokens | Transom, µs | roofline share | baseline, µs | baseline / Transom | baseline |"
    )
    print("| --- | --: | --: | --: | --: | --- |")
    if bench.fp8:
        for name, sizes in suite.linears.items():
            bench.linear(name, *sizes)
        for work in suite.attention:
            bench.attention(work)
    bench.router()
    for name, shard in suite.shards.items():
        bench.experts(name, *shard)
    for tokens in sorted({suite.token_counts[0], suite.token_counts[-1]}):
        bench.pointwise(tokens)


if __name__ == "__main__":
    main()
