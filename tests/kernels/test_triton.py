"""The Triton kernels against the reference: on a GPU if there is one, else in the interpreter."""

import random
from dataclasses import fields, replace

import pytest
import torch

from tests.kernels.copying import assert_copies_pages
from tests.kernels.interpreting import skip_discarded_overflow_checks  # noqa: F401
from transom.checkpoint.spec import AttentionShape
from transom.kernels.check import TOLERANCES, Span, assert_matches_reference, make_case
from transom.kernels.paged import LayerKV
from transom.kernels.reference import Kernels
from transom.kernels.triton.backend import TritonKernels
from transom.kernels.triton.geometry import SHORT_WINDOW
from transom.kernels.triton.plan import MAX_REQUESTS
from transom.kernels.triton.tuning import Card

ON_GPU = torch.cuda.is_available()
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter gets bfloat16 products wrong
PADDING = Span(0, 0)
MIMO_FULL = AttentionShape(2, 64, 4, 192, 128)
MIMO_WINDOW = AttentionShape(2, 64, 8, 192, 128, 129)
TINY = AttentionShape(2, 3, 1, 24, 16)

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
needs_fp8 = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (9, 0), reason="needs sm_90")
both_dtypes = pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=["16-bit", "float32"])


class WatchedKernels(TritonKernels):
    """Records each launch, and the split counts that the kernels chose on the device."""

    def __init__(self, multiprocessors=None, run=True):
        super().__init__()
        if multiprocessors:
            self.card = Card(self.card.capability, multiprocessors)
        self.run, self.launches, self.splits = run, [], []

    def launch(self, kernel, grid, *arguments, **options):
        self.launches.append((kernel.__name__, grid))
        if self.run:
            super().launch(kernel, grid, *arguments, **options)
            if kernel.__name__ == "merge_kernel":
                self.splits += arguments[0].runs[:, 3].tolist()


@pytest.fixture
def check(device):
    def run(shape, spans, dtype=HALF, *, page_size=64, multiprocessors=None, **options):
        kernels = WatchedKernels(multiprocessors)
        assert_matches_reference(kernels, make_case(shape, spans, page_size, dtype, device, **options))
        return kernels

    return run


def attend(kernels, case, scale=0.2):
    queries = Kernels().rope_and_write(case.qkv, case.rotation, case.kv, case.batch)
    return kernels.attention(queries, case.kv, case.batch, scale, case.shape.window, case.sinks)


def assert_close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def poisoned_empty(tensor, size, **options):
    return tensor.new_full(size or (0,), torch.nan if tensor.is_floating_point() else -1, **options)


def random_spans(rng, requests, query_counts, longest_past):
    spans = [PADDING]
    for _ in range(requests):
        queries, past = rng.choice(query_counts), rng.randint(0, longest_past)
        spans.append(Span(queries, past + queries, rng.choice([0, rng.randint(0, past)])))
    rng.shuffle(spans)
    return spans


@both_dtypes
@pytest.mark.parametrize(
    ("shape", "rotary_dim", "sinks"),
    [
        pytest.param(AttentionShape(2, 16, 1, 192, 128), 64, False, id="mimo-full"),
        pytest.param(AttentionShape(2, 16, 2, 192, 128, 129), 64, True, id="mimo-window"),
        pytest.param(AttentionShape(2, 6, 2, 64, 64), 64, False, id="smollm2"),
        pytest.param(AttentionShape(2, 4, 1, 256, 256, 512), 256, False, id="gemma"),
        pytest.param(AttentionShape(2, 1, 1, 64, 64, 256), 0, False, id="gpt-neo"),
        pytest.param(AttentionShape(2, 2, 1, 48, 32, 9), 16, True, id="tiny"),
        pytest.param(AttentionShape(2, 5, 1, 10, 6), 6, True, id="narrower-than-a-tile"),
    ],
)
def test_a_mixed_batch_matches_for_each_head_shape(check, shape, rotary_dim, sinks, dtype):
    check(shape, [Span(1, 66), Span(9, 13)], dtype, rotary_dim=rotary_dim, sinks=sinks)


def test_requests_end_on_and_around_page_and_tile_edges(check):
    decoding = [Span(1, 1), Span(1, 64), Span(1, 65), Span(8, 8), Span(8, 66)]
    check(TINY, [*decoding, Span(9, 71), Span(9, 72), Span(9, 73)])


def test_a_token_s_heads_may_straddle_two_blocks(check):
    # 43 tokens of 3 heads are 129 rows, one more than a block. 128 tokens fill three exactly.
    check(TINY, [Span(42, 42), Span(43, 43), Span(128, 128)])


@pytest.mark.parametrize("page_size", [4, 32, 256])
def test_pages_may_be_smaller_or_larger_than_tiles(check, page_size):
    check(TINY, [Span(2, 258, 130), Span(9, 260, 125)], page_size=page_size, multiprocessors=1)


@pytest.mark.parametrize("window", [1, 33])
def test_windows_start_on_and_around_tile_edges(check, window):
    decoding = [Span(1, 63 + window), Span(1, 64 + window), Span(3, 65 + window)]
    check(replace(TINY, window=window), [*decoding, Span(50, 50), Span(9, 83, 73)], sinks=True)


def test_a_long_window_has_masked_edges_on_both_sides_of_its_interior(check):
    shape = replace(TINY, window=SHORT_WINDOW + 1)
    kernels = check(shape, [Span(2, 900), Span(40, 720)], sinks=True, multiprocessors=1)
    assert kernels.splits[0] > 1


@both_dtypes
def test_decoding_shares_programs_out_by_length_and_counts_sinks_once(check, dtype):
    spans = [Span(1, 127), Span(4, 513), PADDING, Span(2, 256)]
    assert check(TINY, spans, dtype, sinks=True, multiprocessors=8).splits == [1, 4, 1, 2]


def test_splits_may_be_empty_and_more_than_one_pass_of_the_merge(check):
    # Two splits hold keys: one in the merge's first pass, and a heavier one in its second.
    kernels = check(TINY, [Span(3, 33 * 128 + 60, 33 * 128 - 4)], multiprocessors=17)
    assert kernels.splits == [33]


def test_split_requests_may_have_more_rows_than_a_block(check):
    shape = AttentionShape(2, 40, 2, 24, 16)
    kernels = check(shape, [Span(1, 3), Span(4, 514, 460)], sinks=True, multiprocessors=4)
    assert kernels.splits == [1, 2]


def test_room_for_drafts_takes_no_splits_from_requests_that_have_none(device):
    case = make_case(AttentionShape(2, 16, 1, 24, 16), [Span(1, 1024, 1000), Span(1, 9)], 64, HALF, device)
    kernels = WatchedKernels(multiprocessors=2)
    assert_matches_reference(kernels, replace(case, batch=replace(case.batch, decode_query_len=8)))
    assert kernels.splits == [4, 1]
    assert dict(kernels.launches)["decode_kernel"] == (4 + 2,)


def test_a_short_prefill_after_a_long_prefix_is_split(check):
    kernels = check(TINY, [Span(9, 9), Span(45, 1030, 800)], sinks=True, multiprocessors=6)
    assert kernels.splits == [1, 2, 2]


@both_dtypes
@pytest.mark.parametrize("seed", range(6))
def test_random_ragged_batches(check, dtype, seed):
    rng = random.Random(seed)
    shape, page_size = replace(TINY, window=[None, 33, 1][seed % 3]), [4, 64, 64][seed % 3]
    spans = random_spans(rng, 4, [1, 2, 8, 9, 23], 130)
    check(shape, spans, dtype, page_size=page_size, rotary_dim=8, sinks=True, seed=seed)


@pytest.mark.parametrize("spans", [[Span(1, 5), PADDING], [Span(1, 5), Span(9, 9), PADDING], [PADDING]])
def test_tokens_that_no_request_owns_come_out_as_zeros(device, spans, monkeypatch):
    case = make_case(TINY, spans, 64, HALF, device)
    slots = torch.cat([case.batch.write_slots, case.batch.write_slots.new_full([13], -1)])
    qkv = torch.cat([case.qkv, case.qkv.new_ones(13, case.qkv.shape[1])])
    case = replace(case, qkv=qkv, batch=replace(case.batch, write_slots=slots))
    case.batch.lengths[-1] = 100_000  # left over from an earlier step
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned_empty)
    assert_matches_reference(TritonKernels(), case)


def test_a_slot_of_minus_one_writes_nothing(device):
    case = make_case(TINY, [Span(5, 5)], 4, HALF, device, rotary_dim=8)
    case.batch.write_slots[:4] = -1
    queries = TritonKernels().rope_and_write(case.qkv, case.rotation, case.kv, case.batch)
    assert case.pool.isfinite().sum() == TINY.key_dim + TINY.value_dim
    assert_close(queries, Kernels().rope_and_write(case.qkv, case.rotation, case.kv, case.batch))


def test_rope_covers_more_heads_than_one_program_takes(device):
    case = make_case(AttentionShape(2, 12, 12, 24, 16), [Span(2, 5)], 4, HALF, device, rotary_dim=8)
    before = case.pool.clone()
    actual = TritonKernels().rope_and_write(case.qkv, case.rotation, case.kv, case.batch)
    written = case.pool.clone()
    case.pool.copy_(before)
    assert_close(actual, Kernels().rope_and_write(case.qkv, case.rotation, case.kv, case.batch))
    assert_close(written, case.pool)


@pytest.mark.parametrize("page_size", [4, 64])
def test_stale_table_entries_are_never_followed(device, page_size):
    case = make_case(replace(TINY, window=33), [Span(2, 190), Span(9, 190)], page_size, HALF, device)
    wild = 2**31 - 1  # following this would fault
    case.batch.page_table[:, : 149 // page_size] = wild
    case.batch.page_table[:, 192 // page_size :] = wild
    assert_matches_reference(TritonKernels(), case)


def test_page_offsets_may_exceed_32_bits(device):
    case = make_case(TINY, [Span(1, 70), Span(9, 9)], 64, HALF, device)
    pages, page_stride = len(case.pool), 3 * 2**28  # the last of the four pages starts beyond 2**31
    # Only the touched parts of this take memory on a CPU.
    storage = torch.empty((pages - 1) * page_stride + case.pool.stride(0), dtype=HALF, device=device)
    views = (
        storage.as_strided(view.shape, (page_stride, *view.stride()[1:]), view.storage_offset()).copy_(view)
        for view in (case.kv.keys, case.kv.values)
    )
    far, kernels = LayerKV(*views), TritonKernels()
    queries = kernels.rope_and_write(case.qkv, None, far, case.batch)
    assert_close(kernels.attention(queries, far, case.batch, 0.2, None, None), attend(Kernels(), case))


def test_extreme_logits_stay_finite(device):
    case = make_case(TINY, [Span(1, 70), Span(9, 70)], 64, torch.float32, device, sinks=True)
    case.sinks.copy_(torch.tensor([-torch.inf, 500.0, -500.0]))
    actual, expected = attend(TritonKernels(), case, scale=10), attend(Kernels(), case, scale=10)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_decode_launches_depend_on_no_tensor_s_contents():
    def launches(spans):
        case = make_case(replace(MIMO_FULL, key_dim=16, value_dim=16), spans, 64, HALF, torch.device("cpu"))
        tensors = {field.name: getattr(case.batch, field.name) for field in fields(case.batch)}
        # Meta tensors have no contents, so reading one raises.
        batch = replace(
            case.batch, **{name: t.to("meta") for name, t in tensors.items() if torch.is_tensor(t)}
        )
        kv = LayerKV(case.kv.keys.to("meta"), case.kv.values.to("meta"))
        kernels = WatchedKernels(multiprocessors=132, run=False)
        queries = kernels.rope_and_write(case.qkv.to("meta"), None, kv, batch)
        kernels.attention(queries, kv, batch, 1.0, None, None)
        return kernels.launches

    short = launches([Span(1, 1), Span(1, 2)])
    assert [name for name, _ in short] == ["rope_kernel", "decode_kernel", "merge_kernel"]
    assert launches([Span(1, 5000), Span(1, 70)]) == short


@pytest.mark.parametrize("capability", [80, 86, 100])
def test_the_other_cards_tables_give_the_same_results(device, capability):
    if ON_GPU and capability != 86:
        pytest.skip("only the compact table fits every card")
    kernels = TritonKernels(Card(capability, multiprocessors=2))
    shape = AttentionShape(2, 8, 1, 24, 16, 33)
    assert_matches_reference(kernels, make_case(shape, [Span(4, 70), Span(17, 60)], 64, HALF, device))


@needs_gpu
@both_dtypes
@pytest.mark.parametrize("shape", [MIMO_FULL, MIMO_WINDOW], ids=["full", "window"])
@pytest.mark.parametrize(
    "spans",
    [
        pytest.param([Span(1, 100_000), *[Span(1, 300)] * 40], id="skewed-decode"),
        pytest.param([Span(8, 9000), Span(3, 4097), PADDING, Span(1, 64)], id="drafts"),
        pytest.param([Span(1, 300)] * MAX_REQUESTS.value, id="largest-split-batch"),
        pytest.param([Span(1, 300)] * (MAX_REQUESTS.value + 1), id="unsplit-batch"),
        pytest.param([Span(2048, 2048), Span(1000, 5000)], id="prefill"),
        pytest.param([Span(20, 50_000)], id="short-turn"),
        pytest.param(random_spans(random.Random(0), 40, [1, 2, 8, 17, 300], 3000), id="ragged"),
    ],
)
def test_mimo_at_full_size(check, shape, spans, dtype):
    check(shape, spans, dtype, rotary_dim=64, sinks=shape.window is not None)


@needs_gpu
@pytest.mark.parametrize("shape", [MIMO_FULL, MIMO_WINDOW], ids=["full", "window"])
def test_a_captured_decode_step_replays_with_other_lengths(device, shape):
    case = make_case(replace(shape, window=None), [Span(1, 9000)] * 2, 64, HALF, device)
    queries = Kernels().rope_and_write(case.qkv, None, case.kv, case.batch)
    arguments = (queries, case.kv, case.batch, 0.07, shape.window, None)
    kernels, graph = TritonKernels(), torch.cuda.CUDAGraph()
    kernels.attention(*arguments)  # compiles, which cannot happen during capture
    with torch.cuda.graph(graph):
        out = kernels.attention(*arguments)
    for lengths in ([9000, 3], [200, 4000]):
        case.batch.lengths.copy_(torch.tensor(lengths))
        graph.replay()
        assert_close(out, Kernels().attention(*arguments))


@both_dtypes
def test_a_layer_of_scattered_pages_is_gathered_from_host_memory(device, dtype):
    assert_copies_pages(TritonKernels(), dtype, device)
