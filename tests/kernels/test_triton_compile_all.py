"""Compiles every entry of every tuning table for every served head shape. This takes minutes."""

import os
import subprocess
import sys

import pytest
import triton

from tests.kernels.test_triton_compile import (
    MIMO,
    ROOT,
    assert_fit_their_card,
    assert_runs_as_planned,
    run_audit,
    run_audits,
)
from transom.kernels.triton.shapes import FAMILY_LAYERS, LAYERS, LINEARS, POINTWISE, PRODUCTS, RANK_LAYERS
from transom.kernels.triton.tables import Tiling, load_tables

DTYPES = ["bfloat16", "float32"]
GEMMA = [layer for layer in LAYERS if "gemma" in layer]
NARROW = [layer for layer in LAYERS if layer not in GEMMA]
JOBS = {f"sm_{card}-bfloat16": (card, NARROW, ["bfloat16"], [64]) for card in (100, 90, 80)}
# CI has time for float32, which only checks exactness, at the widest and the default model's heads.
JOBS["sm_90-float32"] = (90, [*MIMO, "smollm2"], ["float32"], [64])
JOBS["hopper-float32"] = (
    90,
    [layer for layer in NARROW if layer not in JOBS["sm_90-float32"][1]],
    ["float32"],
    [64],
)
# MiMo's heads are the widest of those, so they stand for the rest on other page sizes and smaller cards.
# So they do in float32, which has one tiling for every card.
JOBS |= {f"sm_{card}-float32": (card, MIMO, ["float32"], [64]) for card in (100, 80)}
JOBS["sm_90-pages"] = (90, MIMO, ["bfloat16"], [4, 16, 32, 256])
JOBS["hopper-float32-pages"] = (90, MIMO, ["float32"], [4, 16, 32, 256])
JOBS |= {f"sm_{card}-pages": (card, MIMO, ["bfloat16"], [4, 256]) for card in (100, 80, 86)}
JOBS |= {f"sm_{card}": (card, MIMO, DTYPES, [64]) for card in (86, 89, 120)}
JOBS |= {f"sm_{card}-gemma": (card, ["gemma-full"], ["bfloat16"], [64]) for card in (100, 90, 86)}
JOBS["sm_80-gemma"] = (80, GEMMA, ["bfloat16"], [64])
JOBS |= {f"sm_{card}-fp8-kv": (card, MIMO, ["fp8"], [64]) for card in (100, 90)}
# `-k deployed` picks what MiMo's ranks launch on Hopper, which CI compiles with the oldest Triton as well.
JOBS |= {f"sm_90-deployed-{kv}-kv": (90, RANK_LAYERS, [kv], [64]) for kv in ("bfloat16", "fp8")}
DEPLOYED = ["mimo-tp4", "mimo-tp8", "pro-tp8"]
# The audit also fails if a step of any size compiles a variant that the warm-up sizes did not.
PRODUCT_JOBS = {
    "sm_90-deployed-products": (90, DEPLOYED, ["fp8"], [64]),
    "sm_90-products": (90, [name for name in PRODUCTS if name not in DEPLOYED], ["fp8"], [64]),
    "sm_100-products": (100, ["mimo-tp1", "pro-tp8"], ["fp8"], [64]),
    "sm_80-products": (80, ["mimo-tp8", "pro-tp1"], ["bfloat16"], [64]),
}
# The other families. Every shape is compiled for Hopper, but CI has time only for the `sm_90` jobs.
WIDEST = ["gemma4-31b-full", "gemma4-31b-1024"]
JOBS["sm_90-gemma4"] = (90, WIDEST[:1], ["bfloat16"], [64])
JOBS["hopper-families"] = (90, FAMILY_LAYERS, ["bfloat16", "fp8"], [64])
JOBS |= {
    f"sm_{card}-families": (card, [*WIDEST, "gpt-oss-full", "muse-2048"], ["bfloat16"], [64])
    for card in (100, 80, 86)
}
JOBS |= {f"sm_{card}-gemma4-fp8-kv": (card, WIDEST, ["fp8"], [64]) for card in (100, 120)}
JOBS["sm_86-gemma4-float32"] = (86, WIDEST, ["float32"], [64])
FAMILY_JOBS = {
    "sm_90-fp4": (90, ["gpt-oss-20b"], ["fp4"], [64]),
    "sm_90-int4": (90, ["gemma4-31b-down"], ["int4"], [64]),
    "hopper-fp4": (90, ["gpt-oss-120b", "mimo-v2.6"], ["fp4"], [64]),
    "hopper-int4": (90, LINEARS, ["int4"], [64]),
    "hopper-experts": (90, ["qwen3-30b", "gemma4-26b"], ["bfloat16"], [64]),
    "hopper-fp8-experts": (90, ["qwen3-30b"], ["fp8"], [64]),
    "sm_100-fp8-experts": (100, ["qwen3-30b"], ["fp8"], [64]),
}
for card in (100, 80, 86):
    FAMILY_JOBS[f"sm_{card}-fp4"] = (card, ["gpt-oss-20b", "mimo-v2.6"], ["fp4"], [64])
    FAMILY_JOBS[f"sm_{card}-int4"] = (card, ["gemma4-31b-down", "gemma4-12b"], ["int4"], [64])
    FAMILY_JOBS[f"sm_{card}-experts"] = (card, ["qwen3-30b", "gemma4-26b"], ["bfloat16"], [64])
POINTWISE_JOBS = {f"sm_{card}-gemma-pointwise": (card, POINTWISE, ["bfloat16"], [64]) for card in (90, 86)}
PRODUCT_KERNELS = {"norm", "gate", "linear", "choose", "sort", "gated", "grouped", "combine"}
# The largest tiling uses all 255 registers, and this Triton needs more for one QKV product.
KNOWN_SPILLS = [("mimo-tp4", "linear", 128)] if triton.__version__.startswith("3.6.") else []
TENSOR_CORES = {80: "mma.sync", 86: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}


def assert_products_fit_their_card(reports):
    for report in reports:
        assert_runs_as_planned(report)
        # With 32 experts, most of the router's tile is masked, which costs Ampere two registers.
        allowed = 8 if report.capability < 90 and report.layer == "gpt-oss-20b" else 0
        assert report.stack_bytes <= allowed or (report.layer, report.kernel, report.rows) in KNOWN_SPILLS, (
            report
        )
        if report.kernel in ("linear", "gated", "grouped"):
            assert report.async_loads, report
            assert report.products == TENSOR_CORES[report.capability], report
        if report.kernel in ("gated", "grouped"):
            assert report.fp8_products == (report.dtype == "fp8"), report


@pytest.fixture(scope="module")
def audits(request):
    jobs = PRODUCT_JOBS | FAMILY_JOBS | POINTWISE_JOBS | JOBS
    items = [item for item in request.session.items if item.path == request.path]
    chosen = [item.callspec.params["job"] for item in items if "job" in item.fixturenames]
    yield from run_audits({name: jobs[name] for name in chosen})


@pytest.mark.parametrize("job", PRODUCT_JOBS)
def test_every_product_fits(audits, job):
    reports = audits[job].result()
    assert {r.layer for r in reports} == set(PRODUCT_JOBS[job][1])
    assert {r.kernel for r in reports} >= PRODUCT_KERNELS
    assert_products_fit_their_card(reports)
    # A router's product is bfloat16 whatever the weights are, so only some linear variants are FP8.
    for layer, rows in {(r.layer, r.rows) for r in reports if (r.kernel, r.dtype) == ("linear", "fp8")}:
        assert any(r.fp8_products for r in reports if (r.layer, r.kernel, r.rows) == (layer, "linear", rows))


@pytest.mark.parametrize("job", FAMILY_JOBS)
def test_each_family_s_products_fit(audits, job):
    reports = audits[job].result()
    for layer in FAMILY_JOBS[job][1]:
        kernels = {"linear"} if layer in LINEARS else PRODUCT_KERNELS - {"norm", "gate"}
        assert {r.kernel for r in reports if r.layer == layer} >= kernels
    assert_products_fit_their_card(reports)


@pytest.mark.parametrize("job", POINTWISE_JOBS)
def test_gemma_s_norms_and_gate_compile_once_and_do_not_spill(audits, job):
    variants = [(r.layer, r.kernel, r.stack_bytes) for r in audits[job].result()]
    assert variants == [(layer, kernel, 0) for layer in POINTWISE for kernel in ("norm", "norm", "gate")]


@pytest.mark.parametrize("job", JOBS)
def test_every_variant_fits(audits, job):
    reports = audits[job].result()
    _, layers, dtypes, page_sizes = JOBS[job]
    assert len({(r.layer, r.dtype, r.page_size) for r in reports}) == len(layers) * len(dtypes) * len(
        page_sizes
    )
    assert_fit_their_card(reports)


def test_serialised_wgmma_is_caught_in_a_deployed_sm_90_kernel_even_from_the_cache(tmp_path):
    starved = Tiling(rows=128, keys=128, warps=8, stages=2, resident=2)  # 128 registers a thread
    tables = load_tables(90).with_entry("attention.window_prefill", starved)
    (tmp_path / "tiles.toml").write_text(tables.as_toml(90))
    for _ in range(2):  # the first fills Triton's cache
        reports = run_audit(
            90, ["mimo-tp8-window"], ["bfloat16"], [64], TRANSOM_TILES=tmp_path / "tiles.toml"
        )
        assert [r.kernel for r in reports if r.serialised] == ["prefill"]
        with pytest.raises(AssertionError, match="wgmma is serialised"):
            assert_fit_their_card(reports)


KEYS_IN_ORDER = """
from transom.kernels.triton import audit, experts, fp8, linear, rope
audit.CompilingKernels(90)
kernels = [linear.linear_kernel, experts.grouped_kernel, fp8.quantise_kernel, rope.rope_kernel]
print(sorted(kernel.cache_key for kernel in kernels[::{}]))
"""


def test_a_deployed_sm_90_kernel_has_one_cache_key_whatever_is_launched_first():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    forwards, backwards = (
        subprocess.check_output([sys.executable, "-c", KEYS_IN_ORDER.format(step)], cwd=ROOT, env=environment)
        for step in (1, -1)
    )
    assert forwards == backwards
