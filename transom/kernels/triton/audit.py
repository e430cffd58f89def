"""Compiles the kernels for a card that is not there, and reports what each needs of it.

Run `python -m transom.kernels.triton.audit`. The variants come from the real launch code, with every launch
turned into a compilation, so their signatures and alignment hints are those of a server.
"""

import argparse
import io
import json
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from transom.checkpoint.spec import AttentionShape
from transom.kernels.check import Span, make_case
from transom.kernels.operands import FP8, Fp8Weight, Routing, Weight
from transom.kernels.paged import MAX_DECODE_TOKENS
from transom.kernels.reference import Kernels
from transom.kernels.triton.backend import TritonKernels
from transom.kernels.triton.geometry import Geometry
from transom.kernels.triton.product import Product
from transom.kernels.triton.tuning import MERGE, WARM_UP_TOKENS, Card


class LayerKind(NamedTuple):
    shape: AttentionShape
    rotary_dim: int
    sinks: bool = False


# A pool's number of layers changes only its strides, which are not compiled in.
LAYERS = {
    "mimo-full": LayerKind(AttentionShape(2, 64, 4, 192, 128), 64),
    "mimo-window": LayerKind(AttentionShape(2, 64, 8, 192, 128, 129), 64, sinks=True),
    "pro-full": LayerKind(AttentionShape(2, 128, 8, 192, 128), 64),
    "pro-window": LayerKind(AttentionShape(2, 128, 8, 192, 128, 129), 64, sinks=True),
    "smollm2": LayerKind(AttentionShape(2, 9, 3, 64, 64), 64),
    "llama-64-by-4": LayerKind(AttentionShape(2, 32, 8, 64, 64), 64),
    "llama-128-by-1": LayerKind(AttentionShape(2, 32, 32, 128, 128), 128),
    "llama-128-by-4": LayerKind(AttentionShape(2, 32, 8, 128, 128), 128),
    "llama-128-by-8": LayerKind(AttentionShape(2, 64, 8, 128, 128), 128),
    "gemma-full": LayerKind(AttentionShape(2, 8, 4, 256, 256), 256),
    "gemma-window": LayerKind(AttentionShape(2, 4, 1, 256, 256, 512), 256),
    "gemma-1024": LayerKind(AttentionShape(2, 8, 4, 256, 256, 1024), 256),
    "neo-full": LayerKind(AttentionShape(2, 12, 12, 64, 64), 0),
    "neo-window": LayerKind(AttentionShape(2, 12, 12, 64, 64, 256), 0),
}
# One rank's share, as deployed. Pro's full layers at tp 8 are V2.5's at tp 4.
RANK_LAYERS = {
    "mimo-tp4-full": LayerKind(AttentionShape(2, 16, 1, 192, 128), 64),
    "mimo-tp4-window": LayerKind(AttentionShape(2, 16, 2, 192, 128, 129), 64, sinks=True),
    "mimo-tp8-full": LayerKind(AttentionShape(2, 8, 1, 192, 128), 64),
    "mimo-tp8-window": LayerKind(AttentionShape(2, 8, 1, 192, 128, 129), 64, sinks=True),
    "pro-tp8-window": LayerKind(AttentionShape(2, 16, 1, 192, 128, 129), 64, sinks=True),
}


class ProductShapes(NamedTuple):
    """One rank's share of a model. Experts are spread over the ranks whole."""

    hidden: int
    qkv_rows: int
    dense_width: int
    experts: int
    expert_width: int


PRODUCTS = {
    "mimo-tp1": ProductShapes(4096, 14848, 16384, 256, 2048),
    "mimo-tp4": ProductShapes(4096, 3712, 4096, 256, 2048),
    "mimo-tp8": ProductShapes(4096, 1856, 2048, 256, 2048),
    "pro-tp1": ProductShapes(6144, 27136, 16384, 384, 2048),
    "pro-tp8": ProductShapes(6144, 3392, 2048, 384, 2048),
}
# Gemma's hidden size and MLP width. Its products are cuBLAS's, which leaves the norms and the gate.
POINTWISE = {"gemma-1b": (1152, 6912), "gemma-4b": (2560, 10240), "gemma-27b": (5376, 21504)}
LATER_TOKENS = (2, 16, 64, 129, 256, 500, 1024, 1025, 2048, 4096, 8193)
# The activations, and what weights or KV are stored in.
DTYPES = {
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "float32": (torch.float32, torch.float32),
    "fp8": (torch.bfloat16, FP8),
    "fp8-float32": (torch.float32, FP8),
}


class Report(NamedTuple):
    capability: int
    layer: str
    dtype: str
    page_size: int
    kernel: str
    rows: int | None  # of a tile: attention's rows, or a product's tokens
    resident: int  # programs that the tables expect a multiprocessor to hold
    shared_bytes: int
    registers: int
    stack_bytes: int  # spilled registers
    products: str  # the kind of instruction that multiplies matrices
    fp8_products: bool
    async_loads: bool
    serialised: str  # why ptxas made each `wgmma` wait for the one before, if it did


class CompilingKernels(TritonKernels):
    """Compiles where the server would launch. It replaces Triton's driver for the whole process."""

    def __init__(self, capability: int) -> None:
        super().__init__(Card(capability, multiprocessors=128))
        self.compiled: dict[str, tuple[Any, object]] = {}
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,  # keeps each architecture's variants apart
            get_current_stream=lambda _: None,
        )
        triton.runtime.driver.set_active(driver)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: int) -> None:
        binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
        self.compiled[binary.hash] = binary, arguments[-1]


def run_attention(kernels: Kernels, layer: LayerKind, dtype: str, page_size: int) -> None:
    shape, rotary_dim, sinks = layer
    (element, stored), cpu = DTYPES[dtype], torch.device("cpu")
    steps = [[Span(queries, 8)] * queries for queries in range(1, MAX_DECODE_TOKENS + 1)]
    steps += [[Span(5, 5)], [Span(1, 1)] * 16 + [Span(16, 16), Span(224, 224)]]
    for spans in steps:
        case = make_case(
            shape, spans, page_size, element, cpu, rotary_dim=rotary_dim, sinks=sinks, kv_dtype=stored
        )
        queries = kernels.rope_and_write(case.qkv, case.rotation, case.kv, case.batch)
        kernels.attention(queries, case.kv, case.batch, 1.0, shape.window, case.sinks)
    pages = torch.zeros(1, dtype=torch.int64)
    kernels.copy_pages(case.kv.keys.flatten(2), pages, case.kv.keys.flatten(2), pages)


def run_products(kernels: Kernels, shapes: ProductShapes, dtype: str, token_counts: Iterable[int]) -> None:
    """Tensors are on the meta device: they take no memory, and reading one on the host raises."""
    (element, stored), hidden = DTYPES[dtype], shapes.hidden
    empty = partial(torch.empty, device="meta")

    def weight(*size: int, scale_rows: int = 128) -> Weight:
        elements = empty(size, dtype=stored)
        return Fp8Weight(elements, empty(1), scale_rows) if stored == FP8 else elements

    tally = empty(shapes.experts, dtype=torch.int64)
    gate = torch.randn(shapes.experts, hidden, generator=torch.Generator().manual_seed(0))
    route = kernels.router(Routing(gate, empty(shapes.experts), 8, True, 1.0, tally))
    width = shapes.expert_width
    experts = kernels.experts(weight(32, 2 * width, hidden), weight(32, hidden, width), 32, element)
    qkv = kernels.linear(weight(shapes.qkv_rows, hidden, scale_rows=64), None, element)
    down = kernels.linear(weight(hidden, shapes.dense_width), None, element)
    for tokens in token_counts:
        x = kernels.rms_norm(empty(tokens, hidden, dtype=element), empty(hidden), 1e-5)
        qkv(x)
        down(kernels.silu_gate(empty(tokens, 2 * shapes.dense_width, dtype=element)), x)
        experts(x, *route(x, None), x)


def run_pointwise(kernels: Kernels, hidden: int, width: int, dtype: str) -> None:
    empty = partial(torch.empty, device="meta", dtype=DTYPES[dtype][0])
    gains = empty(hidden, dtype=torch.float32)
    for tokens in (*WARM_UP_TOKENS, *LATER_TOKENS):
        x = kernels.rms_norm(empty(tokens, hidden), gains, 1e-6)
        kernels.rms_norm(x, gains, 1e-6, residual=x)
        kernels.gelu_gate(empty(tokens, 2 * width))


def audit(
    capability: int, layer: str, dtype: str, page_size: int, tokens: list[int] | None
) -> Iterator[Report]:
    """Run steps of every kind through the launch code, and describe each variant that they compile."""
    kernels = CompilingKernels(capability)
    if kind := LAYERS.get(layer) or RANK_LAYERS.get(layer):
        run_attention(kernels, kind, dtype, page_size)
    elif layer in POINTWISE:
        run_pointwise(kernels, *POINTWISE[layer], dtype)
    elif tokens:
        run_products(kernels, PRODUCTS[layer], dtype, tokens)
    else:
        run_products(kernels, PRODUCTS[layer], dtype, WARM_UP_TOKENS)
        warmed = len(kernels.compiled)
        run_products(kernels, PRODUCTS[layer], dtype, LATER_TOKENS)
        assert len(kernels.compiled) == warmed, "WARM_UP_TOKENS does not reach every variant"
    for binary, geometry in kernels.compiled.values():
        ptx, usage = binary.asm["ptx"], resource_usage(binary.asm["cubin"])
        tiling = geometry.tiling if isinstance(geometry, Geometry | Product) else None
        if binary.name == "merge_kernel":
            tiling = MERGE
        yield Report(
            capability=capability,
            layer=layer,
            dtype=dtype,
            page_size=page_size,
            kernel="gated" if getattr(geometry, "gated", False) else binary.name.removesuffix("_kernel"),
            rows=tiling[0] if tiling else None,
            resident=tiling.resident if tiling else 1,
            shared_bytes=binary.metadata.shared,
            registers=usage["REG"],
            stack_bytes=usage["STACK"],
            products=next((kind for kind in ("tcgen05.mma", "wgmma", "mma.sync") if kind in ptx), "none"),
            fp8_products=bool(re.search(r"mma\S*(e4m3\.e4m3|kind::f8f6f4)", ptx)),
            async_loads="cp.async" in ptx,
            serialised=why_serialised(binary),
        )


def why_serialised(binary: Any) -> str:
    """Assembles the PTX again, with Triton's own flags, since a kernel from its cache comes with no log."""
    ptx, target = binary.asm["ptx"], binary.metadata.target
    if "wgmma" not in ptx:
        return ""
    with triton.knobs.nvidia.scope(), redirect_stdout(io.StringIO()) as log:
        triton.knobs.nvidia.dump_ptxas_log = True
        make_backend(target).make_cubin(ptx, {}, binary.metadata, target.arch)
    assert "registers" in log.getvalue(), "Triton no longer prints the log of ptxas"
    return "; ".join(re.findall(r"wgmma\S* instructions are serialized (.*)", log.getvalue()))


def resource_usage(cubin: bytes) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", listing)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capabilities", nargs="+", type=int, default=[90])
    layers = [*LAYERS, *RANK_LAYERS, *PRODUCTS, *POINTWISE]
    parser.add_argument("--layers", nargs="+", choices=layers, default=["mimo-full", "mimo-window"])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["bfloat16"])
    parser.add_argument("--page-sizes", nargs="+", type=int, default=[64])
    parser.add_argument("--tokens", nargs="+", type=int, help="compile products for these steps only")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    options = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: the interpreter compiles nothing")
    if not options.json:
        print(*(f"{field:>14}" for field in Report._fields))
    for variant in product(options.capabilities, options.layers, options.dtypes, options.page_sizes):
        for report in audit(*variant, options.tokens):
            cells = " ".join(f"{value!s:>14}" for value in report)
            print(json.dumps(report._asdict()) if options.json else cells, flush=True)


if __name__ == "__main__":
    main()
