import pytest

from benchmarks.capacity import ALL_FULL, HYBRID, MEMORY, admitted
from transom.errors import SetupError
from transom.flags import parse_size
from transom.kv.frames import size_arena

LIMITS = {"max_running": 256, "chunk_size": 8192, "max_context": 2**20}


def test_two_pools_admit_six_and_a_half_times_the_requests_at_32k():
    assert (HYBRID.full_page_bytes, HYBRID.window_page_bytes) == (51_200 * 64, 307_200 * 64)
    assert admitted(HYBRID, 32_768) >= 6.5 * MEMORY / (ALL_FULL.full_page_bytes * 512)


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("memory", [63 << 20, 1 << 30, MEMORY])
def test_the_pools_fill_the_memory_figure_and_can_run_a_request(role, memory):
    sizes = size_arena(HYBRID, memory, role=role, **LIMITS)
    used = sizes.full * HYBRID.full_page_bytes + sizes.window * HYBRID.window_page_bytes
    assert memory - HYBRID.full_page_bytes < used <= memory
    assert sizes.window > HYBRID.window_pages


def test_too_little_memory_is_refused_with_the_amount_needed():
    with pytest.raises(SetupError, match=r"--kv-memory .* need at least 62259200"):
        size_arena(HYBRID, 1 << 20, role="decode", **LIMITS)
    with pytest.raises(SetupError, match="--window-memory is too small"):
        size_arena(HYBRID, MEMORY, role="decode", window_memory=1 << 20, **LIMITS)


def test_sizes_are_read_as_people_write_them():
    sizes = {
        "512MiB": 512 << 20,
        "1.5 GiB": 3 << 29,
        "40Gi": 40 << 30,
        "2gb": 2 * 10**9,
        "4096": 4096,
        "0": 0,
    }
    assert {text: parse_size("--kv-memory", text) for text in sizes} == sizes
    for text in ("", "lots", "-1GiB", "1,5GiB", "3 pages"):
        with pytest.raises(SetupError, match="--kv-memory must be a size"):
            parse_size("--kv-memory", text)
