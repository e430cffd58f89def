"""Each newer family's engine against transformers, in every layout that it is published or saved in."""

import copy
import gc
import json
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.local import LocalEngine
from tests.seeded import hybrids, packing
from tests.seeded.oracle import assert_greedy, random_tokens
from transom.errors import SetupError
from transom.families import FAMILIES, read_spec
from transom.models.load import weight_bytes
from transom.settings.engine import EngineConfig
from transom.wire.messages import Sampling
from transom_cli.plan.cost import ParameterCounts

PROMPT = random_tokens(60, seed=0)
TOLERANCE = 1e-3
QUANTISED = ["qwen3 fp8", "qwen3-moe fp8", "gpt-oss mxfp4", "gemma4-dense int4", "gemma4-small int4"]
ROOM = {"kv_memory": "24MiB", "max_running": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: hybrids.publish(name, tmp_path_factory.mktemp("model")))


@pytest.fixture
def copied(saved, tmp_path):
    return lambda name: (shutil.copytree(saved(name)[0], tmp_path / "model"), saved(name)[1])


@torch.inference_mode()
def reference_logits(model):
    return model(torch.tensor([PROMPT]), use_cache=False).logits[0]


def own_logits(folder):
    return LocalEngine(folder, graphs="off", **ROOM).logits(PROMPT)  # a replayed step shows none


def assert_matches(folder, model):
    assert (own_logits(folder) - reference_logits(model)).abs().max() < TOLERANCE


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config.get("text_config", config))
    (folder / "config.json").write_text(json.dumps(config))


def change_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("name", [*hybrids.MODELS, *QUANTISED])
def test_logits_and_greedy_output_are_transformers(saved, name):
    folder, model = saved(name)
    assert_matches(folder, model)
    prompts = [PROMPT[: hybrids.WINDOW - 3], PROMPT]
    for prompt, output in zip(
        prompts, LocalEngine(folder, **ROOM).generate(prompts, [Sampling(30)] * 2), strict=True
    ):
        assert_greedy(model, prompt, output, 30)
        assert len(set(output)) > 4


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt-oss mxfp4", "gemma4-small int4"])
def test_the_triton_kernels_give_transformers_logits(saved, name):
    (folder, model), length = saved(name), hybrids.WINDOW + 3
    logits = LocalEngine(folder, graphs="off", kernels="triton", **ROOM).logits(PROMPT[:length]).cpu()
    assert (logits - reference_logits(model)[:length]).abs().max() < TOLERANCE


@pytest.mark.parametrize(
    "name", ["qwen3 fp8", "gpt-oss mxfp4", "gemma4-small int4", "gemma4-moe", "muse-glimmer"]
)
def test_bfloat16_stays_close(saved, name):
    """By the median, since rounding can send a token to another expert."""
    folder, model = saved(name)
    logits = LocalEngine(folder, graphs="off", dtype="bfloat16", **ROOM).logits(PROMPT)
    assert (logits - reference_logits(model)).abs().median() < 0.05


@pytest.mark.parametrize("name", [*hybrids.MODELS, "gpt-oss mxfp4"])
def test_int8_weights_stay_close(saved, name):
    folder, model = saved(name)
    logits = LocalEngine(folder, graphs="off", weight_dtype="int8", **ROOM).logits(PROMPT)
    assert TOLERANCE < (logits - reference_logits(model)).abs().median() < 0.1


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_int8_weights_take_what_the_doctor_says(name, tmp_path):
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 192)
    folder = hybrids.publish(name, tmp_path, **sizes)[0]
    spec, model = read_spec(folder), LocalEngine(folder, weight_dtype="int8", **ROOM).runner.model
    expected = weight_bytes(spec, torch.float32, 1, 1, EngineConfig(weight_dtype="int8").matrix_bytes)
    assert held_bytes(model) == pytest.approx(expected, rel=0.06)
    assert expected < 0.4 * weight_bytes(spec, torch.float32, 1, 1)


@pytest.mark.parametrize("name", ["qwen3-moe fp8", "gpt-oss mxfp4", "gemma4-dense int4"])
def test_a_loaded_model_takes_what_its_file_does_and_what_the_doctor_and_the_plan_say(name, tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 512}
    changes = {
        "qwen3-moe fp8": {"hidden_size": 256, "moe_intermediate_size": 256, "mlp_only_layers": []},
        "gpt-oss mxfp4": wide,
        "gemma4-dense int4": {"text_config": hybrids.GEMMA4_DENSE | wide},
    }[name]
    folder = hybrids.publish(name, tmp_path, **changes)[0]
    spec, stored = read_spec(folder), (folder / "model.safetensors").stat().st_size
    head = spec.vocab_size * spec.hidden_size * 4 * ("gemma" in name)  # a CPU packs a tied head anew
    model = LocalEngine(folder, **ROOM).runner.model
    assert held_bytes(model) - head == pytest.approx(stored, rel=0.06)
    gc.collect()
    assert str(folder) not in Path("/proc/self/maps").read_text()
    assert weight_bytes(spec, torch.float32, 1, 1) == pytest.approx(stored, rel=0.02)
    assert ParameterCounts.of(spec, 4).size == pytest.approx(stored, rel=0.06)


def held_bytes(model):
    """Of every tensor that the model refers to, however indirectly."""
    sizes, seen, waiting = {}, set(), [model]
    while waiting:
        if id(item := waiting.pop()) in seen or isinstance(item, type | ModuleType):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            sizes[item.data_ptr()] = item.nbytes
        else:
            waiting += item.__closure__ or () if isinstance(item, FunctionType) else gc.get_referents(item)
    return sum(sizes.values())


@pytest.mark.parametrize("name", hybrids.MODELS)
def test_leaving_out_any_norm_bias_sink_or_scale_would_show(saved, name):
    model = copy.deepcopy(saved(name)[1])
    right, checked = reference_logits(model), 0
    for tensor_name, tensor in model.state_dict().items():
        is_small = tensor.dim() == 1 or tensor_name.endswith("_bias")
        # The first layers stand for all, and no text sees a tower.
        if is_small and not re.search(r"layers\.[3-9]|vision", tensor_name):
            kept = tensor.clone()
            tensor.fill_(-30 if "sinks" in tensor_name else 0 if "bias" in tensor_name else 1)
            assert (reference_logits(model) - right).abs().max() > 10 * TOLERANCE, tensor_name
            tensor.copy_(kept)
            checked += 1
    assert checked > 8


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-small"])
@pytest.mark.parametrize("change", [-1, 1])
def test_a_window_off_by_one_would_show(copied, name, change):
    folder, model = copied(name)
    change_config(folder, lambda config: config.update(sliding_window=hybrids.WINDOW + change))
    assert (own_logits(folder) - reference_logits(model)).abs().max() > 100 * TOLERANCE


def to_older_rope_keys(config):
    scaling = config.pop("rope_parameters")
    config.update(rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling if len(scaling) > 1 else None)


def to_qwens_keys(config):
    to_older_rope_keys(config)
    config.pop("layer_types", None)
    if "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")


def to_googles_keys(config):
    del config["per_layer_config"]
    config.update(global_head_dim=64, num_global_key_value_heads=1)  # the latter counts only where K is V


@pytest.mark.parametrize(
    ("name", "respell"),
    [
        ("qwen3-yarn", to_qwens_keys),
        ("qwen3-sliding", to_qwens_keys),
        ("qwen3-moe", to_qwens_keys),
        ("gpt-oss mxfp4", to_older_rope_keys),
        ("gemma4-dense", to_googles_keys),
        ("gemma4-small", to_googles_keys),
        ("muse-glimmer", lambda config: config.update(layer_types=None, layer_rope_theta=None)),
    ],
)
def test_the_hubs_spelling_of_a_config_gives_the_same_model(copied, name, respell):
    folder, model = copied(name)
    change_config(folder, respell)
    assert_matches(folder, model)


def test_yarn_gives_qwen3_the_context_that_it_stretches_to(copied):
    folder, _ = copied("qwen3-yarn")
    change_config(folder, lambda config: config.update(max_position_embeddings=320))
    assert read_spec(folder).max_positions == 16 * 256


def test_sharing_layers_hold_no_kv_and_their_spare_tensors_are_passed_over(copied):
    folder, model = copied("gemma4-small")
    spec = read_spec(folder)
    assert (spec.full.layers, spec.windowed.layers) == (2, 3)
    spare = {
        f"model.language_model.layers.7.self_attn.{part}.weight": torch.ones(3)
        for part in ("k_proj", "k_norm")
    }
    change_tensors(folder, lambda tensors: tensors.update(spare, **{"model.audio_tower.x": torch.ones(1)}))
    assert_matches(folder, model)


def test_a_stored_copy_of_a_tied_head_takes_no_memory(copied, monkeypatch):
    folder, model = copied("gemma4-dense int4")
    table = model.get_input_embeddings().weight.data
    change_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": table.clone()}))
    prepared = []
    monkeypatch.setattr(
        "transom.kernels.cpu.backend.CpuKernels.linear", lambda _, weight, *__: prepared.append(weight)
    )
    monkeypatch.setattr("transom.engine.build._start_runner", lambda model, *_: prepared.append(model))
    LocalEngine(folder, **ROOM)
    assert prepared[-2] is prepared[-1].embedding.table


@pytest.mark.parametrize("packed", ["q_proj|up_proj", r"router\.proj"])
def test_any_matrices_may_be_the_quantised_ones(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_PROJECTION", rf".*({packed})\.weight")
    folder, model = hybrids.publish(
        "gemma4-moe int4", tmp_path, attention_bias=True, moe_intermediate_size=32
    )
    assert_matches(folder, model)
    held = held_bytes(LocalEngine(folder, **ROOM).runner.model) - model.lm_head.weight.nbytes
    assert held == pytest.approx((folder / "model.safetensors").stat().st_size, rel=0.1)


def test_the_outer_config_may_tie_the_head(tmp_path):
    assert_matches(*hybrids.publish("muse-glimmer", tmp_path, tie_word_embeddings=True))


def test_yarn_needs_no_count_of_trained_positions(tmp_path):
    folder, model = hybrids.publish("qwen3-yarn", tmp_path, max_position_embeddings=256)
    change_config(folder, lambda config: config["rope_parameters"].pop("original_max_position_embeddings"))
    assert_matches(folder, model)


def test_int4_groups_may_be_larger(tmp_path):
    assert_matches(*hybrids.publish("qwen3 int4-wide", tmp_path, intermediate_size=128))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gemma4-small", {"num_kv_shared_layers": 6}, "leaves some layers no KV"),
        ("gemma4-dense", {"per_layer_config": {"2": {"head_dim": 64}}}, "alike in all layers of a kind"),
        ("gemma4-dense", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        ("gemma4-small", {"num_kv_shared_layers": "2"}, "num_kv_shared_layers must be"),
        ("gemma4-moe", {"num_experts": None}, "lacks num_experts"),
        ("gpt-oss", {"swiglu_limit": None}, "swiglu_limit must be a number"),
        ("qwen3-moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be"),
        ("qwen3", {"quantization_config": {"quant_algo": "NVFP4"}}, "quant_algo = 'NVFP4'"),
        ("gemma4-moe", {"top_k_experts": 7}, "cannot choose 7 of 6 experts"),
        (
            "qwen3",
            {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1}},
            "'longrope' is not supported",
        ),
        (
            "qwen3",
            {"model_type": "qwen3_5", "hidden_size": None},
            "'qwen3_5' is not supported; these are: .*qwen3_moe",
        ),
        ("qwen3", {"quantization_config": {"quant_method": "modelopt"}}, "'modelopt'.*MXFP4.*FP8.*int4"),
        ("qwen3", {"quantization_config": packing.int4_settings(symmetric=False)}, "symmetric = False"),
        ("qwen3", {"quantization_config": packing.int4_settings(num_bits=8)}, "num_bits = 8"),
        ("qwen3", {"quantization_config": packing.int4_settings(16)}, "group_size = 16"),
        ("qwen3", {"quantization_config": packing.int4_settings(actorder="group")}, "actorder = 'group'"),
        ("qwen3", {"quantization_config": packing.int4_settings() | {"config_groups": [1]}}, "malformed"),
        ("gpt-oss mxfp4", {"quantization_config": None}, r"lacks the tensor .*experts\.gate_up_proj,"),
        ("gpt-oss mxfp4", {"intermediate_size": 64}, r"_blocks has shape \[6, 192, 2, 16\]"),
    ],
)
def test_what_cannot_be_served_is_named_at_start(copied, name, change, message):
    folder, _ = copied(name)
    change_config(folder, lambda config: config.update(change))
    with pytest.raises(SetupError, match=message):
        LocalEngine(folder)


def test_on_a_cpu_the_default_memory_holds_a_request_however_large_its_window_is(saved, monkeypatch):
    monkeypatch.setattr("transom.engine.build._CPU_KV_BYTES", 1)
    engine = LocalEngine(saved("gemma4-dense")[0], kv_memory=None)
    assert engine.scheduler.config.max_context == 4096


def test_no_family_imports_pytorch():
    program = f"""
import sys
from transom.families import load_family
for name in {list(FAMILIES)}:
    load_family(name)
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
