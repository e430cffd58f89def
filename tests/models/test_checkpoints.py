import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GPTNeoConfig, GPTNeoForCausalLM, LlamaConfig, LlamaForCausalLM

from tests.engine.local import LocalEngine
from tests.seeded import small_mimo
from tests.seeded.oracle import assert_greedy, random_tokens
from transom.checkpoint.files import weights_digest
from transom.errors import SetupError
from transom.hub import fetch_model

PROMPT = random_tokens(70, seed=0)


@pytest.fixture
def folder(mimo_folder, tmp_path):
    return shutil.copytree(mimo_folder, tmp_path / "model")


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def assert_serves(folder, model):
    assert_greedy(model, PROMPT, LocalEngine(folder).generate([PROMPT])[0])


def test_mimo_loads_from_xiaomis_config_keys(mimo, folder):
    (folder / "config.json").write_text(json.dumps(small_mimo.PUBLISHED_CONFIG))
    assert_serves(folder, mimo)


def test_mimo_loads_from_transformers_own_tensor_layout(mimo, folder):
    save_file(mimo.state_dict(), folder / "model.safetensors")
    assert_serves(folder, mimo)


def test_mimo_loads_qkv_fused_in_one_chunk_per_full_kv_head(mimo, folder):
    def fuse(tensors):
        for layer in range(len(small_mimo.PATTERN)):
            name = f"model.layers.{layer}.self_attn"
            q, k, v = (tensors.pop(f"{name}.{part}_proj.weight").chunk(2) for part in "qkv")
            tensors[f"{name}.qkv_proj.weight"] = torch.cat([q[0], k[0], v[0], q[1], k[1], v[1]])

    change_tensors(folder, fuse)
    assert_serves(folder, mimo)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_llama_loads_from_shards_with_biases_and_rope_scaling(tmp_path, rope):
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
    rope = rope | {"rope_theta": 500.0}
    config = LlamaConfig(
        **sizes, vocab_size=256, num_hidden_layers=2, attention_bias=True, rope_parameters=rope
    )
    model = small_mimo.randomise(LlamaForCausalLM(config))
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_serves(tmp_path, model)
    change_config(tmp_path, rope_scaling=rope, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    assert_serves(tmp_path, model)


def test_a_stored_head_wins_over_the_tied_flag_and_one_file_over_a_stale_index(mimo, folder):
    change_config(folder, tie_word_embeddings=True)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    assert_serves(folder, mimo)


def test_pickled_weights_are_refused_with_a_remedy(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match=r"only pickled weights.*save_pretrained"):
        fetch_model(str(folder), weights=True)


def test_gpt_neo_matches_over_several_windows(tmp_path):
    layers = {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 12}
    torch.manual_seed(0)
    model = GPTNeoForCausalLM(
        GPTNeoConfig(**layers, vocab_size=256, hidden_size=64, num_heads=4, initializer_range=0.2)
    )
    model.eval().save_pretrained(tmp_path)
    assert_serves(tmp_path, model)
    change_config(tmp_path, attention_layers=None)
    change_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t.pop("transformer.wte.weight")}))
    assert_serves(tmp_path, model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba' is not supported; these are: .*llama"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with quant_method = 'awq'"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu' is not supported"),
        ({"num_hidden_layers": 6}, "layer_types lists 5 layers, but the model has 6"),
        ({"hidden_size": "64"}, "hidden_size must be a positive integer"),
        (
            {"intermediate_size": 97},
            r"gate_proj.weight has shape \[96, 64\], but config.json implies \[97, 64\]",
        ),
    ],
)
def test_an_unusable_config_is_named(folder, changes, message):
    change_config(folder, **changes)
    with pytest.raises(SetupError, match=message):
        LocalEngine(folder)


def test_a_missing_tensor_and_a_truncated_file_are_named(folder):
    change_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(SetupError, match=r"lacks the tensor model\.norm\.weight"):
        LocalEngine(folder)
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SetupError, match=r"cannot read the safetensors file .*model\.safetensors"):
        LocalEngine(folder)


def test_the_weights_identity_follows_content_not_place(mimo_folder, folder):
    assert weights_digest(folder) == weights_digest(mimo_folder)
    change_tensors(folder, lambda tensors: tensors["lm_head.weight"][200, 30].add_(1e-3))
    assert weights_digest(folder) != weights_digest(mimo_folder)
