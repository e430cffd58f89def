"""Compiles every entry of every tuning table for every served head shape. This takes minutes."""

import pytest

from tests.kernels.test_triton_compile import (
    MIMO,
    assert_fit_their_card,
    assert_products_fit_their_card,
    run_audits,
)
from transom.kernels.triton.audit import LAYERS, PRODUCTS

DTYPES = ["bfloat16", "float32"]
GEMMA = [layer for layer in LAYERS if "gemma" in layer]
NARROW = [layer for layer in LAYERS if layer not in GEMMA]
JOBS = {f"sm_{card}-{dtype}": (card, NARROW, [dtype], [64]) for dtype in DTYPES for card in (100, 90, 80)}
# MiMo's heads are the widest of those, so they stand for the rest on other page sizes and on the smaller cards.
JOBS["sm_90-pages"] = (90, MIMO, DTYPES, [4, 16, 32, 256])
JOBS |= {f"sm_{card}-pages": (card, MIMO, ["bfloat16"], [4, 256]) for card in (100, 80, 86)}
JOBS |= {f"sm_{card}": (card, MIMO, DTYPES, [64]) for card in (86, 89, 120)}
JOBS |= {f"sm_{card}-gemma": (card, ["gemma-full"], ["bfloat16"], [64]) for card in (100, 90, 86)}
JOBS["sm_80-gemma"] = (80, GEMMA, ["bfloat16"], [64])
JOBS |= {f"sm_{card}-fp8-kv": (card, MIMO, ["fp8"], [64]) for card in (100, 90)}
# The audit also fails if a step of any size compiles a variant that the warm-up sizes did not.
PRODUCT_JOBS = {
    "sm_90-products": (90, PRODUCTS, ["fp8"], [64]),
    "sm_100-products": (100, ["mimo-tp1", "pro-tp8"], ["fp8"], [64]),
    "sm_80-products": (80, ["mimo-tp8", "pro-tp1"], ["bfloat16"], [64]),
}


@pytest.fixture(scope="module")
def audits():
    yield from run_audits(PRODUCT_JOBS | JOBS)


@pytest.mark.parametrize("job", PRODUCT_JOBS)
def test_every_product_fits(audits, job):
    reports = audits[job].result()
    assert {r.layer for r in reports} == set(PRODUCT_JOBS[job][1])
    assert_products_fit_their_card(reports)


@pytest.mark.parametrize("job", JOBS)
def test_every_variant_fits(audits, job):
    reports = audits[job].result()
    _, layers, dtypes, page_sizes = JOBS[job]
    assert len({(r.layer, r.dtype, r.page_size) for r in reports}) == len(layers) * len(dtypes) * len(
        page_sizes
    )
    assert_fit_their_card(reports)
