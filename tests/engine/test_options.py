"""Settings that change what a page holds, and GPUs that cannot serve them."""

import pytest
import torch

from tests.engine.local import LocalEngine
from tests.seeded import published_mimo, small_mimo
from tests.seeded.oracle import assert_greedy, random_tokens
from transom.engine.build import _require_room
from transom.errors import SetupError
from transom.families import parse_spec
from transom.kernels.device import require_fp8
from transom.settings.engine import EngineConfig

PROMPT = random_tokens(90, seed=0)


def test_fp8_kv_holds_more_and_changes_the_logits_a_little(mimo_folder):
    exact, narrow = (LocalEngine(mimo_folder, kv_dtype=name, graphs="off") for name in ("auto", "fp8"))
    assert narrow.cache.full.total > 3.9 * exact.cache.full.total
    assert narrow.scheduler.config.kv_format != exact.scheduler.config.kv_format
    expected = exact.logits(PROMPT)
    errors = (narrow.logits(PROMPT) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert 0 < errors.median() < 0.15
    assert narrow.generate([PROMPT]) == narrow.generate([PROMPT]) and narrow.hits[-1].device_tokens == 88


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_int8_weights_have_their_own_kv_and_give_one_answer_however_it_is_batched(mimo_folder, dtype):
    exact, narrow = (LocalEngine(mimo_folder, dtype=dtype, weight_dtype=name) for name in ("auto", "int8"))
    assert narrow.scheduler.config.kv_format == exact.scheduler.config.kv_format + " weight-dtype=int8"
    expected = exact.logits(PROMPT)
    errors = (narrow.logits(PROMPT) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert 0 < errors.median() < 0.1
    assert (
        narrow.generate([PROMPT], salt="alone")[0] == narrow.generate([PROMPT, PROMPT[:20]], replay=False)[0]
    )


def test_the_window_can_be_one_key_shorter_as_in_other_servers(mimo_folder):
    engine = LocalEngine(mimo_folder, window_keys=small_mimo.WINDOW - 1)
    assert_greedy(small_mimo.build_model(small_mimo.WINDOW - 1), PROMPT, *engine.generate([PROMPT]))
    assert engine.scheduler.config.kv_format != LocalEngine(mimo_folder).scheduler.config.kv_format


def test_weights_that_leave_no_room_are_refused_before_loading():
    spec, h200 = parse_spec(published_mimo.REAL_CONFIGS["pro"]).with_drafts(3), 141 * 10**9
    with pytest.raises(SetupError, match=r"weights take 120\.9 GiB, and it may fill 50% .* use more ranks"):
        _require_room(spec, EngineConfig(tp=8, gpu_share=0.5), torch.bfloat16, h200)
    _require_room(spec, EngineConfig(tp=8), torch.bfloat16, h200)


def test_a_card_without_fp8_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(SetupError, match=r"an FP8 checkpoint needs a GPU of sm_90 .* NVIDIA A100 is sm_80"):
        require_fp8(torch.device("cuda"), "an FP8 checkpoint")
