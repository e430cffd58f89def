import pytest

from benchmarks.capacity import HYBRID, MEMORY, MIMO_V25_PRO, admitted
from transom.engine.share import fullest_layout
from transom.errors import SetupError
from transom.kv.frames import size_arena
from transom.kv.layout import KVLayout
from transom.settings.engine import SchedulingConfig
from transom.settings.flags import parse_size
from transom.settings.sizing import size_scheduler, slot_bytes
from transom_decode import DECODE
from transom_prefill import PREFILL


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize(("context", "ratio"), [(2048, 4), (32_768, 6.5)])
def test_a_decoder_admits_many_times_the_requests_of_one_that_stores_every_layer_in_full(
    context, ratio, drafts
):
    assert (HYBRID.full_page_bytes, HYBRID.window_page_bytes) == (51_200 * 64, 307_200 * 64)
    most_in_full = MEMORY / (context * (70 + drafts) * 5120)  # whatever its allocator and its limits
    assert admitted(context, drafts=drafts)[0] >= ratio * most_in_full
    assert 0.9 * most_in_full < admitted(context, drafts=drafts, all_full=True)[0] <= most_in_full


def max_running(memory, role=DECODE, tp=8, **settings):
    config = SchedulingConfig(**settings)
    layout = fullest_layout(MIMO_V25_PRO, tp, config.page_size, value_bytes=2)
    return size_scheduler(MIMO_V25_PRO, layout, role, config, memory, 8192, ranks=tp)[1].max_running


def test_max_running_follows_a_decoders_memory_within_bounds_unless_it_is_given():
    request = 32 * HYBRID.full_page_bytes + 3 * HYBRID.window_page_bytes
    assert [max_running(n * request) for n in (2, 256, 1000, 10_000)] == [256, 256, 1000, 4096]
    assert max_running(1000 * request, max_context=1024) > 1400
    assert max_running(MEMORY, PREFILL) == 256
    assert [max_running(MEMORY, max_running=n) for n in (3, 5000)] == [3, 5000]


def test_wide_page_tables_lower_max_running_and_take_no_more_than_a_sixteenth():
    running = max_running(MEMORY, page_size=4)
    assert 256 < running < max_running(MEMORY)
    assert running * slot_bytes(MIMO_V25_PRO, SchedulingConfig(page_size=4)) <= MEMORY / 8 / 16


def test_too_little_memory_is_refused_with_the_amount_needed():
    layout, least = fullest_layout(MIMO_V25_PRO, 8, 64, value_bytes=2), 4 * HYBRID.window_page_bytes
    with pytest.raises(SetupError, match=rf"--kv-memory .* need at least {least}"):
        size_arena(layout, least - 1, ranks=8)
    assert size_arena(layout, least, ranks=8).full == 6
    with pytest.raises(SetupError, match=f"--window-memory is too small: .* {3 * HYBRID.window_page_bytes}"):
        size_arena(layout, MEMORY, window_memory=1 << 20, ranks=8)


def test_window_memory_counts_its_padding_and_leaves_the_rest_to_full_pages():
    layout = KVLayout.of(MIMO_V25_PRO.with_drafts(3), 64, value_bytes=2)
    size = size_arena(layout, 100 << 30, window_memory=95 << 30)
    assert size.full * layout.full_page_bytes == pytest.approx(5 << 30, rel=0.01)
    assert size.full_frames + size.window_frames == size.frames


def test_sizes_are_read_as_people_write_them():
    sizes = {
        "512MiB": 512 << 20,
        "1.5 GiB": 3 << 29,
        "40Gi": 40 << 30,
        "2gb": 2 * 10**9,
        "40G": 40 * 10**9,
        "64k": 64_000,
        "2GIB ": 2 << 30,
        "16b": 16,
        "4096": 4096,
        "0": 0,
    }
    assert {text: parse_size("--kv-memory", text) for text in sizes} == sizes
    for text in ("", "lots", "-1GiB", "1,5GiB", "3 pages", "inf", "nan", "1e3", "8 bits", "1GBB"):
        with pytest.raises(SetupError, match="--kv-memory must be a size"):
            parse_size("--kv-memory", text)
