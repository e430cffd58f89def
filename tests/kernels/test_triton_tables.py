import pytest

from tests.kernels.test_triton import HALF, TINY, WatchedKernels
from transom.errors import SetupError
from transom.kernels.check import Span, assert_matches_reference, make_case
from transom.kernels.triton.tables import MAX_FILE_BYTES, Tiling, load_tables, tables_in_force

HOPPER = load_tables(90).as_toml(90)
ATTENTION_ALONE = HOPPER[: HOPPER.index("[[fp8_kv]]")]
OTHER = Tiling(rows=64, keys=16, warps=4, stages=2, resident=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiles.toml"


def test_written_tables_load_with_what_each_entry_was_timed_on(path):
    gpu = 'NVIDIA "H100" ü'
    path.write_text(load_tables(90).with_entry("fp8_kv.prefill", OTHER, gpu).as_toml(90), "utf-8")
    tables = load_tables(90, path)
    assert (tables.fp8_kv.prefill, tables.timed_on) == (OTHER, {"fp8_kv.prefill": gpu})
    assert tables.attention == load_tables(90).attention
    assert not tables.with_entry("fp8_kv.prefill", OTHER._replace(stages=3)).timed_on


def test_a_file_replaces_only_the_tables_that_it_has(path):
    path.write_text(ATTENTION_ALONE.replace("sm_90", "other"))
    tables, shipped = load_tables(100, path), load_tables(100)
    assert tables.attention == load_tables(90).attention != shipped.attention
    assert tables.products == shipped.products != load_tables(90).products


def test_a_card_that_is_not_listed_gets_the_tables_for_others():
    assert load_tables(121).products == load_tables(86).products != load_tables(90).products


def test_the_variable_decides_what_is_launched(path, monkeypatch, request, device):
    kernels = WatchedKernels()
    capability = kernels.card.capability
    path.write_text(load_tables(capability).with_entry("attention.prefill", OTHER).as_toml(capability))
    monkeypatch.setenv("TRANSOM_TILES", str(path))
    tables_in_force.cache_clear()
    request.addfinalizer(tables_in_force.cache_clear)
    kernels = WatchedKernels(multiprocessors=3)
    kernels.card = kernels.card._replace(
        own_tables=kernels.card.tables
    )  # or other tests would meet its variants
    assert_matches_reference(kernels, make_case(TINY, [Span(50, 50)], 64, HALF, device))
    assert dict(kernels.launches)["prefill_kernel"][0] == 50 * 3 // OTHER.rows + 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (HOPPER, "", "there are none"),
        (HOPPER, "attention = [3]", r"\[\[attention\]\] lacks cards"),
        (HOPPER, "#" * (MAX_FILE_BYTES + 1), "is over"),
        (HOPPER, HOPPER + ATTENTION_ALONE, r"two \[\[attention\]\] tables for sm_90"),
        ("[[attention]]", "[[attention", "line 2"),
        ("[[attention]]", "[attention]", r"must start with \[\[attention\]\]"),
        ("[[attention]]", "[[atention]]", "'atention' is not one of"),
        ('["sm_90"]', "[90]", "attention.cards must be"),
        ("sm_90", "sm_100", "for other cards, and this one is sm_90"),
        ("wide_decode", "verify", "lacks wide_decode, has the unknown field 'verify'"),
        ("rows = 128", "rows = 96", "attention.prefill for sm_90: rows must be one of .*, not 96"),
        ("rows = 128", "rows = 128.0", "not 128.0"),
        ("resident = 1", "resident = true", "not True"),
        ("resident = 1", "resident = 8", "warps times resident"),
        (", timed_on = false", "", "lacks timed_on"),
        ("timed_on = false", "timed_on = true", "timed_on must name a GPU"),
        ("requests = 3", "requests = 1", "sharing.least for sm_90: requests must be .*, not 1"),
        ("few = { tokens = 16", "few = { tokens = 32", "few must have 16 tokens"),
        ("some = { tokens = 64", "some = { tokens = 128", "differ in tokens"),
        ("tokens = 64, outputs = 128", "tokens = 64, outputs = 64", "some_gated must have 128 outputs"),
        ("tokens = 128, outputs = 128", "tokens = 128, outputs = 256", "products.many .* not 256"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused_with_its_name_and_fault(path, old, new, message):
    path.write_text(HOPPER.replace(old, new))
    with pytest.raises(SetupError, match=f"tiles.toml.*{message}"):
        load_tables(90, path)


def test_a_file_that_is_missing_or_not_text_is_refused(path):
    with pytest.raises(SetupError, match="No such file"):
        load_tables(90, path)
    path.write_bytes(b"\xff")
    with pytest.raises(SetupError, match="utf-8"):
        load_tables(90, path)
