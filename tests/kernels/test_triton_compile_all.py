"""Compiles every entry of every tuning table for every served head shape. This takes minutes."""

import pytest

from tests.kernels.test_triton_compile import MIMO, assert_fit_their_card, run_audits
from transom.kernels.triton.audit import LAYERS

DTYPES = ["bfloat16", "float32"]
JOBS = {f"sm_{card}-{dtype}": (card, LAYERS, [dtype], [64]) for dtype in DTYPES for card in (100, 90, 80)}
# MiMo's heads are the widest, so they stand for the rest on other page sizes and on the smaller cards.
JOBS["sm_90-pages"] = (90, MIMO, DTYPES, [4, 16, 32, 256])
JOBS |= {f"sm_{card}-pages": (card, MIMO, ["bfloat16"], [4, 256]) for card in (100, 80, 86)}
JOBS |= {f"sm_{card}": (card, MIMO, DTYPES, [64]) for card in (86, 89, 120)}


@pytest.fixture(scope="module")
def audits():
    yield from run_audits(JOBS)


@pytest.mark.parametrize("job", JOBS)
def test_every_variant_fits(audits, job):
    reports = audits[job].result()
    _, layers, dtypes, page_sizes = JOBS[job]
    assert len({(r.layer, r.dtype, r.page_size) for r in reports}) == len(layers) * len(dtypes) * len(
        page_sizes
    )
    assert_fit_their_card(reports)
