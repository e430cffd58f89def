"""`transom plan` on made-up chats, and the shortcuts that make it quick."""

import json
import random

import pytest

from transom.errors import SetupError
from transom.kv.keys import page_keys
from transom.settings.engine import SchedulingConfig
from transom_cli.bench.settings import ConversationSettings, LoadSettings, OutputSettings
from transom_cli.plan.coasting import CoastingDecoder
from transom_cli.plan.planner import run_plan
from transom_cli.plan.settings import FleetSettings
from transom_cli.plan.shortcuts import RememberedKeys

# A token takes 1 KiB in the full layer, and 5 KiB in the window layers.
CONFIG = {
    "model_type": "gpt_neo",
    "attention_layers": ["global"] + ["local"] * 5,
    "attention_types": [[["global"] + ["local"] * 5, 1]],
    "num_layers": 6,
    "num_heads": 4,
    "hidden_size": 256,
    "window_size": 129,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
}


@pytest.fixture
def plan(tmp_path):
    def run(made_up, fleet=None, config=CONFIG, **engine):
        (tmp_path / "config.json").write_text(json.dumps(config))
        output = OutputSettings(json=tmp_path / "figures.json")
        fleet, engine = fleet or FleetSettings(), SchedulingConfig(**{"kv_memory": "64MiB"} | engine)
        assert run_plan(str(tmp_path), [], fleet, engine, LoadSettings(), made_up, output) == 0
        return json.loads(output.json.read_text())

    return run


def test_a_made_up_chat_goes_on_from_its_answers(plan):
    chat = ConversationSettings(
        conversations=1, turns=3, system_tokens=0, message_tokens=65, answer_tokens=256
    )
    figures = plan(chat, FleetSettings(prefill=0))
    prompts, hits = 65 + 386 + 707, 320 + 640
    assert figures["input_tokens_per_second"] * figures["seconds"] == pytest.approx(prompts)
    assert figures["hit_rate"] == pytest.approx(hits / prompts)


def test_earlier_answers_count_towards_the_context(plan):
    with pytest.raises(SetupError, match="needs 4512 tokens and the context is 4096"):
        plan(ConversationSettings(answer_tokens=1000))


def test_weights_that_a_worker_would_refuse_are_never_planned_in_silence(plan, capsys):
    def run(gpu, **quantisation):
        config = CONFIG | {"quantization_config": quantisation}
        return plan(ConversationSettings(conversations=1, turns=1), FleetSettings(gpu=gpu), config)

    with pytest.raises(SetupError, match="FP8 checkpoint needs a GPU of sm_90 or newer, which --gpu a100"):
        run("a100", quant_method="fp8")
    with pytest.raises(SetupError, match=r"'modelopt', which is not supported.* without quantization_config"):
        run("b200", quant_method="modelopt")
    assert "would refuse this model: the checkpoint is quantised with weight_block" in capsys.readouterr().err
    for gpu, method in [("h100", "fp8"), ("cpu", "fp8"), ("a100", "mxfp4")]:
        assert run(gpu, quant_method=method, weight_block_size=[128, 128])["requests"] == 1
    assert "refuse" not in capsys.readouterr().err


def test_the_decoders_peak_counts_window_pages_too(plan):
    """Each request ends with 256 KiB of full pages, and has 640 to 960 KiB of window pages."""
    chats = ConversationSettings(
        conversations=32, turns=1, system_tokens=0, message_tokens=129, answer_tokens=127
    )
    peak = plan(chats, FleetSettings(gpu="cpu"), dtype="bfloat16")["decode_peak_share"]
    assert 0.4 < peak["kv_memory"] < 0.7


def test_more_ranks_than_kv_heads_hold_copies(plan):
    def max_running(tp):
        fleet = FleetSettings(tp=tp, decode_kv_memory="3008MiB")
        return plan(ConversationSettings(conversations=1, turns=1), fleet)["fleet"]["max_running"]["decode"]

    assert [max_running(tp) for tp in (1, 4, 8)] == [1024, 1024, 512]


@pytest.mark.parametrize("memory", ["64MiB", "8MiB"])
def test_taking_runs_of_steps_as_one_changes_no_figure(plan, monkeypatch, memory):
    chats, coasted = ConversationSettings(conversations=12, answer_tokens=150, think_time=0.3), []
    commit = CoastingDecoder.commit_coasted
    monkeypatch.setattr(
        CoastingDecoder, "commit_coasted", lambda *call: coasted.append(call[1]) or commit(*call)
    )
    quick = plan(chats, FleetSettings(decode_kv_memory=memory), local_prefill_tokens=0)
    assert sum(coasted) > 500
    monkeypatch.setattr(CoastingDecoder, "take_pages_to_coast", lambda _: 0)
    exact = plan(chats, FleetSettings(decode_kv_memory=memory), local_prefill_tokens=0)
    assert quick["failed"] == exact["failed"] == 0
    for name in ("seconds", "hit_rate", "output_tokens_per_second"):
        assert quick[name] == pytest.approx(exact[name], rel=0.05)
    assert quick["itl_seconds"]["p50"] == pytest.approx(exact["itl_seconds"]["p50"], rel=0.05)
    assert quick["ttft_seconds"]["p50"] == pytest.approx(exact["ttft_seconds"]["p50"], rel=0.25)


def test_remembered_keys_are_the_real_ones():
    rng, remembered, text = random.Random(0), RememberedKeys(), b""
    for _ in range(200):
        text = text[: 4 * rng.randrange(1 + len(text) // 2)] + rng.randbytes(4 * rng.randrange(300))
        parent = rng.choice([b"one", b"other"])
        assert remembered(parent, text, 2, {}) == page_keys(parent, text, 2)


def test_a_decoders_default_max_running_follows_its_memory(plan):
    def max_running(memory):
        fleet = FleetSettings(decode_kv_memory=memory)
        return plan(ConversationSettings(conversations=1, turns=1), fleet)["fleet"]["max_running"]

    assert max_running("64MiB") == {"prefill": 256, "decode": 256}
    assert max_running("3008MiB")["decode"] == 1024  # 2K tokens and three window pages take 3008 KiB
