import copy
import json
import math
import re
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.local import LocalEngine
from tests.seeded import drafting_mimo, published_mimo
from tests.seeded.oracle import assert_greedy, random_tokens
from tests.seeded.published_mimo import FP8, LAYOUTS, REAL_CONFIGS
from transom.errors import SetupError
from transom.families import parse_spec
from transom.models.load import expected_tensors
from transom.wire.messages import Sampling

PROMPT = random_tokens(70, seed=0)
TOLERANCE = 1e-3
ROOM = {"kv_memory": "24MiB", "max_running": 2}
WATCHED = ROOM | {"graphs": "off"}  # a replayed step runs no Python, so its logits cannot be seen
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return cache(lambda layout: published_mimo.build(layout, tmp_path_factory.mktemp(layout)))


@pytest.fixture(scope="module")
def engine(published):
    return cache(lambda layout: LocalEngine(published(layout).folder, **WATCHED))


@pytest.fixture(scope="module")
def logits(engine):
    return cache(lambda layout: engine(layout).logits(PROMPT).cpu())


@torch.inference_mode()
def distance(logits, model):
    return (logits - model(torch.tensor([PROMPT]), use_cache=False).logits[0]).abs().max()


def stored_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def by_the_ordinary_rule(weight, scale):
    return weight.float() * torch.kron(scale, torch.ones(128, 128))[: len(weight)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_are_the_dequantised_originals(published, logits, layout):
    assert distance(logits(layout), published(layout).model) < TOLERANCE


@pytest.mark.parametrize("layout", LAYOUTS)
def test_draft_logits_are_the_plain_implementations(published, engine, layout):
    expected = drafting_mimo.next_draft_logits(published(layout).model, PROMPT)
    torch.testing.assert_close(engine(layout).draft_logits(PROMPT).cpu(), expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_greedy_output_is_the_originals(published, layout):
    prompt = random_tokens(30, seed=1)
    [output] = LocalEngine(published(layout).folder, **ROOM).generate([prompt], [Sampling(20)])
    assert_greedy(published(layout).model, prompt, output, length=20)


@pytest.mark.parametrize("layout", ["v2.5", "pro"])
def test_a_flat_qkv_split_fails_the_comparison(published, logits, layout):
    folder, model = published(layout)
    stored, misread, heads = stored_tensors(folder), copy.deepcopy(model), published_mimo.SMALL_HEADS[layout]
    for number, layer in enumerate(misread.model.layers):
        name, attention = f"model.layers.{number}.self_attn.qkv_proj.weight", layer.self_attn
        # The scales are read rightly, so the order of the rows is the only mistake.
        chunks = (stored[part].chunk(heads["num_key_value_heads"]) for part in (name, f"{name}_scale_inv"))
        rows = torch.cat(list(map(by_the_ordinary_rule, *chunks)))
        kv_heads = heads["swa_num_key_value_heads" if attention.sliding_window else "num_key_value_heads"]
        q, k, v = rows.split([heads["num_attention_heads"] * 192, kv_heads * 192, kv_heads * 128])
        attention.q_proj.weight.data.copy_(q)
        for projection, part in [(attention.k_proj, k), (attention.v_proj, v)]:
            projection.weight.data.view(kv_heads, -1, part.numel() // kv_heads)[:] = part.view(
                kv_heads, 1, -1
            )
    assert distance(logits(layout), misread) > 100 * TOLERANCE


def test_the_ordinary_scale_rule_for_flashs_full_layer_v_fails_the_comparison(published, logits):
    folder, model = published("flash")
    stored, misread = stored_tensors(folder), copy.deepcopy(model)

    def read_ordinarily(layer):
        name = f"model.layers.{layer}.self_attn.v_proj.weight"
        misread.state_dict()[name].copy_(by_the_ordinary_rule(stored[name], stored[f"{name}_scale_inv"]))
        return distance(logits("flash"), misread)

    assert read_ordinarily(layer=1) < TOLERANCE  # a window layer does follow it
    assert read_ordinarily(layer=2) > 100 * TOLERANCE


# A projection's weight and scale shapes, as published.
REAL_ATTENTION = {
    "flash": {
        "full": {
            "q": [(12288, 4096), (96, 32)],
            "k": [(768, 4096), (8, 32)],
            "v": [(512, 4096), (4, 32)],
        },
        "window": {
            "q": [(12288, 4096), (96, 32)],
            "k": [(1536, 4096), (12, 32)],
            "v": [(1024, 4096), (8, 32)],
        },
    },
    "v2.5": {"full": {"qkv": [(13568, 4096), (108, 32)]}, "window": {"qkv": [(14848, 4096), (116, 32)]}},
    "pro": {"full": {"qkv": [(27136, 6144), (216, 48)]}, "window": {"qkv": [(27136, 6144), (216, 48)]}},
}
REAL_ATTENTION["v2.6"] = REAL_ATTENTION["v2.5"]


def real_tensors(layout):
    if layout == "pro":
        size, blocks, o_proj, sinks, experts = 6144, 48, (6144, 16384), (128,), 384
        layers, full = 70, [0, 7, 15, 23, 31, 39, 47, 55, 62, 69]
    else:
        size, blocks, o_proj, sinks, experts = 4096, 32, (4096, 8192), (64,), 256
        layers, full = 48, [0, 5, 11, 17, 23, 29, 35, 41, 47]
    table = {}

    def fp8(stem, weight, scale):
        table.update({f"{stem}.weight": (weight, FP8), f"{stem}.weight_scale_inv": (scale, torch.float32)})

    def bf16(shape, *names):
        table.update(dict.fromkeys(names, (shape, torch.bfloat16)))

    def attention(stem, kind):
        for part, shapes in REAL_ATTENTION[layout][kind].items():
            fp8(f"{stem}.self_attn.{part}_proj", *shapes)
        bf16(o_proj, f"{stem}.self_attn.o_proj.weight")
        if kind == "window":
            bf16(sinks, f"{stem}.self_attn.attention_sink_bias")

    def fp4(stem, outputs, inputs):
        table[f"{stem}.weight"] = ((outputs, inputs // 2), torch.uint8)
        table[f"{stem}.weight_scale"] = ((outputs, inputs // 32), torch.uint8)

    def mlp(stem, width, width_blocks):
        if layout == "v2.6" and ".experts." in stem:
            for part, shape in {"gate": (width, size), "up": (width, size), "down": (size, width)}.items():
                fp4(f"{stem}.{part}_proj", *shape)
            return
        fp8(f"{stem}.gate_proj", (width, size), (width_blocks, blocks))
        fp8(f"{stem}.up_proj", (width, size), (width_blocks, blocks))
        fp8(f"{stem}.down_proj", (size, width), (blocks, width_blocks))

    bf16((152576, size), "model.embed_tokens.weight", "lm_head.weight")
    bf16((size,), "model.norm.weight")
    mlp("model.layers.0.mlp", 16384, 128)
    for layer in range(layers):
        stem = f"model.layers.{layer}"
        bf16((size,), f"{stem}.input_layernorm.weight", f"{stem}.post_attention_layernorm.weight")
        attention(stem, "full" if layer in full else "window")
        if layer > 0:
            table[f"{stem}.mlp.gate.weight"] = ((experts, size), torch.float32)
            table[f"{stem}.mlp.gate.e_score_correction_bias"] = ((experts,), torch.float32)
            for expert in range(experts):
                mlp(f"{stem}.mlp.experts.{expert}", 2048, 16)
    for stem in ["model.mtp.layers.0", "model.mtp.layers.1", "model.mtp.layers.2"]:
        for norm in ["enorm", "hnorm", "input_layernorm", "pre_mlp_layernorm", "final_layernorm"]:
            bf16((size,), f"{stem}.{norm}.weight")
        bf16((size, 2 * size), f"{stem}.eh_proj.weight")
        attention(stem, "window")
        mlp(f"{stem}.mlp", 16384, 128)
    return table


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_real_config_implies_exactly_the_published_tensors(layout):
    expected = expected_tensors(parse_spec(REAL_CONFIGS[layout]).with_drafts(3))
    table = {name: (tensor.shape, tensor.dtype) for name, tensor in expected.items()}
    assert sorted(table.items() ^ real_tensors(layout).items(), key=str)[:6] == []
    if layout == "pro":  # it has no towers, so these are the totals of the real files
        assert len(table) == 159_581
        assert sum(math.prod(shape) for shape, _ in table.values()) == 1_023_244_718_976


def replace_tensor(folder, name, change):
    """change takes the stored tensor, or None for a new name, and returns None to remove it."""
    index = json.loads((folder / INDEX).read_text())
    file = folder / index["weight_map"].setdefault(name, max(index["weight_map"].values()))
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    tensors[name] = change(tensors.get(name))
    if tensors[name] is None:
        del tensors[name], index["weight_map"][name]
    save_file(tensors, file)
    (folder / INDEX).write_text(json.dumps(index))


def removed(_):
    return None


def added(_):
    return torch.ones(256, dtype=torch.bfloat16)


def one_row_short(tensor):
    return tensor[:-1]


@pytest.mark.parametrize(
    ("layout", "name", "change", "details"),
    [
        ("v2.5", "model.layers.2.mlp.experts.7.up_proj.weight", removed, []),
        ("v2.5", "model.layers.1.self_attn.attention_sink_bias", removed, []),
        ("v2.5", "model.mtp.layers.1.hnorm.weight", removed, []),
        ("v2.5", "model.layers.0.self_attn.qkv_proj.weight_scale_inv", removed, []),
        ("flash", "model.layers.1.mlp.experts.3.down_proj.weight_scale_inv", removed, []),
        ("v2.5", "model.layers.1.self_attn.q_norm.weight", added, []),
        ("pro", "model.layers.3.input_layernorm.weight", added, []),
        ("pro", "model.layers.1.mlp.gate.weight", one_row_short, ["7, 256", "8, 256"]),
        ("flash", "model.layers.0.self_attn.v_proj.weight_scale_inv", one_row_short, ["1, 2", "2, 2"]),
        # As many scale rows as if the tensor were quantised whole, not chunk by chunk.
        ("v2.5", "model.layers.0.self_attn.qkv_proj.weight_scale_inv", one_row_short, ["17, 2", "18, 2"]),
    ],
)
def test_a_missing_extra_or_misshapen_tensor_is_named(published, tmp_path, layout, name, change, details):
    folder = shutil.copytree(published(layout).folder, tmp_path / "model")
    replace_tensor(folder, name, change)
    with pytest.raises(SetupError, match=".*".join(map(re.escape, [name, *details]))):
        LocalEngine(folder, **ROOM)


def test_flash_with_an_ordinary_count_of_k_scales_follows_the_ordinary_rule(published, tmp_path):
    folder = shutil.copytree(published("flash").folder, tmp_path / "model")
    model = copy.deepcopy(published("flash").model)
    stems = [f"model.layers.{layer}.self_attn" for layer in (0, 2)]
    for stem in stems:
        replace_tensor(folder, f"{stem}.k_proj.weight_scale_inv", one_row_short)
    stored = stored_tensors(folder)
    for name in [f"{stem}.{part}_proj.weight" for stem in stems for part in "kv"]:
        model.state_dict()[name].copy_(by_the_ordinary_rule(stored[name], stored[f"{name}_scale_inv"]))
    assert distance(LocalEngine(folder, **WATCHED).logits(PROMPT).cpu(), model) < TOLERANCE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"store_dtype": "nvfp4"}, "nvfp4"),
        ({"quant_method": "awq"}, "awq"),
        ({"weight_block_size": [64, 64]}, r"weight_block_size.*\[64, 64\]"),
    ],
)
def test_an_unsupported_quantisation_is_named(published, tmp_path, changes, message):
    folder = shutil.copytree(published("v2.5").folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=message):
        LocalEngine(folder, **ROOM)
