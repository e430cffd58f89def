import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Gemma3Config, Gemma3ForCausalLM, Gemma3ForConditionalGeneration, Gemma3TextConfig

from tests.engine.local import LocalEngine
from tests.seeded import small_mimo
from tests.seeded.oracle import assert_greedy, random_tokens
from transom.wire.messages import Sampling

PROMPT = random_tokens(60, seed=0)
WINDOW = 12
TOLERANCE = 1e-3
# No value is transformers' default, so none can be right by accident.
SIZES = {
    "model_type": "gemma3_text",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "query_pre_attn_scalar": 56,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-2,
    "sliding_window": WINDOW,
}
SPELLINGS = {
    "old": {
        "sliding_window_pattern": 3,
        "rope_theta": 50_000.0,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "new": {
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50_000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
}
# The multimodal checkpoints leave out whatever equals a default: heads, vocabulary, pattern, RoPE bases.
MULTIMODAL_CONFIG = {
    "model_type": "gemma3",
    "architectures": ["Gemma3ForConditionalGeneration"],
    "mm_tokens_per_image": 4,
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 16,
        "intermediate_size": 48,
        "num_hidden_layers": 7,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window": WINDOW,
    },
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "patch_size": 14,
        "vision_use_head": False,
    },
}


def build(model_class, config_class, config):
    # from_dict keeps and edits the nested dictionaries, so it gets a copy.
    model = model_class(config_class.from_dict(json.loads(json.dumps(config)), attn_implementation="eager"))
    embedding = small_mimo.randomise(model).get_input_embeddings().weight.data
    # It is also the head: at full size, each token would predict only itself.
    embedding.normal_(std=embedding.shape[1] ** -0.5, generator=torch.Generator().manual_seed(0))
    return model


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


def distance(folder, model, tokens=PROMPT, **settings):
    logits = LocalEngine(folder, graphs="off", **settings).logits(tokens)  # a replayed step shows none
    with torch.inference_mode():
        return (logits - model(torch.tensor([tokens]), use_cache=False).logits[0]).abs().max()


def assert_generates(engine, model, length):
    prompt = random_tokens(WINDOW - 3, seed=1)
    [output] = engine.generate([prompt], [Sampling(length)])
    assert_greedy(model, prompt, output, length)
    assert len(set(output)) > 4


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    model, folder = (
        build(Gemma3ForCausalLM, Gemma3TextConfig, SIZES | SPELLINGS["new"]),
        tmp_path_factory.mktemp("gemma"),
    )
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("spelling", ["saved", *SPELLINGS])
def test_gemma_matches_in_each_spelling_of_its_config(text_model, tmp_path, spelling):
    model, folder = text_model[0], shutil.copytree(text_model[1], tmp_path / "model")
    if spelling in SPELLINGS:
        write_config(folder, SIZES | SPELLINGS[spelling])
        model = Gemma3ForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert distance(folder, model) < TOLERANCE
    assert_generates(LocalEngine(folder), model, length=5 * WINDOW)


@pytest.mark.parametrize("window", [WINDOW - 1, WINDOW + 1])
def test_a_window_off_by_one_fails_the_comparison(text_model, window):
    model = build(Gemma3ForCausalLM, Gemma3TextConfig, SIZES | SPELLINGS["new"] | {"sliding_window": window})
    assert distance(text_model[1], model) > 100 * TOLERANCE


def test_the_text_model_of_a_multimodal_checkpoint_matches(tmp_path):
    model = build(Gemma3ForConditionalGeneration, Gemma3Config, MULTIMODAL_CONFIG)
    model.save_pretrained(tmp_path)
    write_config(tmp_path, MULTIMODAL_CONFIG)
    stems = {name.split(".")[0] for name in load_file(tmp_path / "model.safetensors")}
    assert stems == {"language_model", "vision_tower", "multi_modal_projector"}
    room, tokens = {"kv_memory": "24MiB", "max_running": 1}, PROMPT[: 2 * WINDOW]
    assert distance(tmp_path, model, tokens, **room) < TOLERANCE
    assert_generates(LocalEngine(tmp_path, **room), model, length=2 * WINDOW)

    # Fine-tunes saved straight from transformers' modules have model.language_model instead.
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    assert distance(tmp_path, model, tokens, **room) < TOLERANCE
