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

from transom.kernels.check import Span, make_case, with_norms
from transom.kernels.operands import (
    FP8,
    NIBBLE_GROUP,
    SCALE_BLOCK,
    ExpertForm,
    Fp8Weight,
    NibbleWeight,
    Routing,
    Weight,
)
from transom.kernels.paged import MAX_DECODE_TOKENS, LayerKV
from transom.kernels.reference import Kernels
from transom.kernels.triton.backend import TritonKernels
from transom.kernels.triton.geometry import Geometry
from transom.kernels.triton.product import Product
from transom.kernels.triton.shapes import (
    FAMILY_LAYERS,
    LAYERS,
    LINEARS,
    MIXTURES,
    POINTWISE,
    PRODUCTS,
    RANK_LAYERS,
    LayerKind,
    Mixture,
    ProductShapes,
)
from transom.kernels.triton.tuning import MERGE, WARM_UP_TOKENS, Card

LATER_TOKENS = (2, 16, 64, 129, 256, 500, 1024, 1025, 2048, 4096, 8193)
# The activations, and what weights or KV are stored in.
DTYPES: dict[str, tuple[torch.dtype, torch.dtype]] = {
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "float32": (torch.float32, torch.float32),
    "fp8": (torch.bfloat16, FP8),
    "fp8-float32": (torch.float32, FP8),
    "fp4": (torch.bfloat16, torch.uint8),
    "int4": (torch.bfloat16, torch.uint8),
    "fp4-float32": (torch.float32, torch.uint8),
    "int4-float32": (torch.float32, torch.uint8),
}
# Meta tensors take no memory, and reading one on the host raises.
empty = partial(torch.empty, device="meta")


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
    shape, rotary_dim, sinks, normed = layer
    (element, stored), cpu = DTYPES[dtype], torch.device("cpu")
    steps = [[Span(queries, 8)] * queries for queries in range(1, MAX_DECODE_TOKENS + 1)]
    steps += [[Span(9, 9)], [Span(1, 1)] * 16 + [Span(16, 16), Span(224, 224)]]
    steps.append([Span(9, 9, images=(range(2, 8),))])
    for spans in steps:
        case = make_case(
            shape, spans, page_size, element, cpu, rotary_dim=rotary_dim, sinks=sinks, kv_dtype=stored
        )
        case = with_norms(case, of_values=normed == "values") if normed else case
        queries = kernels.rope_and_write(case.qkv, case.rotation, case.kv, case.batch, case.norms)
        batch = case.batch
        if shape.window is None:
            batch = kernels.find_prefixes(batch, case.kv, shape.query_heads, element)
        kernels.attention(queries, case.kv, batch, 1.0, shape.window, case.sinks)
    if normed == "values":  # Gemma 4, some of whose layers read another's KV
        no_heads = LayerKV(case.kv.keys[:, :0], case.kv.values[:, :0])
        kernels.rope_and_write(queries.flatten(1), case.rotation, no_heads, case.batch, case.norms)
    pages = torch.zeros(1, dtype=torch.int64)
    kernels.copy_pages(case.kv.keys.flatten(2), pages, case.kv.keys.flatten(2), pages)


def blank_weight(dtype: str, *size: int, scale_rows: int = 128) -> Weight:
    stored, (*rows, inputs) = DTYPES[dtype][1], size
    if stored != torch.uint8:
        elements = empty(size, dtype=stored)
        scales = empty(*rows[:-1], -(-rows[-1] // scale_rows), -(-inputs // SCALE_BLOCK))
        return Fp8Weight(elements, scales, scale_rows) if stored == FP8 else elements
    codes, scales = (empty(*rows, inputs // count, dtype=stored) for count in (2, NIBBLE_GROUP))
    return (
        NibbleWeight(codes, scales, "fp4")
        if "fp4" in dtype
        else NibbleWeight(codes, scales.bfloat16(), "int4")
    )


def run_products(kernels: Kernels, shapes: ProductShapes, dtype: str, token_counts: Iterable[int]) -> None:
    element, hidden, weight = DTYPES[dtype][0], shapes.hidden, partial(blank_weight, dtype)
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


def run_mixture(kernels: Kernels, mixture: Mixture, dtype: str, token_counts: Iterable[int]) -> None:
    (hidden, width, count, choices, gate, scoring), element = mixture, DTYPES[dtype][0]
    biases = (empty(count, 2 * width), empty(count, hidden)) if gate == "capped" else (None, None)
    logit_bias, scales = (empty(count) if gate == kind else None for kind in ("capped", "gelu"))
    tally = empty(count, dtype=torch.int64)
    route = kernels.router(
        Routing(
            torch.ones(count, hidden), empty(count), choices, True, 1.0, tally, scoring, logit_bias, scales
        )
    )
    weights = blank_weight(dtype, count, 2 * width, hidden), blank_weight(dtype, count, hidden, width)
    experts = kernels.experts(*weights, 0, element, ExpertForm(gate, 7.0, 1.702, *biases))
    for tokens in token_counts:
        x = empty(tokens, hidden, dtype=element)
        experts(x, *route(x, None), x)


def run_linears(
    kernels: Kernels, sizes: list[tuple[int, int]], dtype: str, token_counts: Iterable[int]
) -> None:
    element = DTYPES[dtype][0]
    for (outputs, inputs), tokens in product(sizes, token_counts):
        linear = kernels.linear(blank_weight(dtype, outputs, inputs), None, element)
        linear(empty(tokens, inputs, dtype=element))


def run_weights(kernels: Kernels, layer: str, dtype: str, token_counts: Iterable[int]) -> None:
    if layer in MIXTURES:
        run_mixture(kernels, MIXTURES[layer], dtype, token_counts)
    elif layer in LINEARS:
        run_linears(kernels, LINEARS[layer], dtype, token_counts)
    else:
        run_products(kernels, PRODUCTS[layer], dtype, token_counts)


def run_pointwise(kernels: Kernels, hidden: int, width: int, dtype: str) -> None:
    element, gains = DTYPES[dtype][0], empty(hidden)
    for tokens in (*WARM_UP_TOKENS, *LATER_TOKENS):
        x = kernels.rms_norm(empty(tokens, hidden, dtype=element), gains, 1e-6)
        kernels.rms_norm(x, gains, 1e-6, residual=x)
        kernels.gelu_gate(empty(tokens, 2 * width, dtype=element))


def audit(
    capability: int, layer: str, dtype: str, page_size: int, tokens: list[int] | None
) -> Iterator[Report]:
    """Run steps of every kind through the launch code, and describe each variant that they compile."""
    kernels = CompilingKernels(capability)
    if kind := (LAYERS | RANK_LAYERS | FAMILY_LAYERS).get(layer):
        run_attention(kernels, kind, dtype, page_size)
    elif layer in POINTWISE:
        run_pointwise(kernels, *POINTWISE[layer], dtype)
    elif tokens:
        run_weights(kernels, layer, dtype, tokens)
    else:
        run_weights(kernels, layer, dtype, WARM_UP_TOKENS)
        warmed = len(kernels.compiled)
        run_weights(kernels, layer, dtype, LATER_TOKENS)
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
    layers = [*LAYERS, *RANK_LAYERS, *FAMILY_LAYERS, *PRODUCTS, *MIXTURES, *LINEARS, *POINTWISE]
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
