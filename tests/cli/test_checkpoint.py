import errno
import json
import math
from functools import cache
from pathlib import Path

import pytest
from safetensors.torch import load_file
from tokenizers import Tokenizer

from tests.engine.local import LocalEngine
from tests.seeded.oracle import random_tokens
from tests.seeded.published_mimo import REAL_CONFIGS
from transom.errors import SetupError
from transom.families import parse_spec
from transom.models.load import expected_tensors
from transom.models.towers import load as towers
from transom.wire.messages import Sampling
from transom_cli.checkpoint.config import model_config
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.write import write_checkpoint
from transom_router.prompt.template import compile_template, template_source

LAYOUTS = ["flash", "v2.5", "pro"]
PROMPT = random_tokens(40, seed=0)
ROOM = {"graphs": "off", "kv_memory": "32MiB", "max_running": 1}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(layout, weights):
        folder = tmp_path_factory.mktemp("checkpoint")
        write_checkpoint(folder, CheckpointSettings(layout=layout, weights=weights))
        return folder

    return write


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_files_hold_exactly_the_expected_tensors_where_the_index_says(written, layout):
    folder = written(layout, "fp8")
    config = json.loads((folder / "config.json").read_text())
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    spec = parse_spec(config).with_drafts(3)
    assert {
        name: (file.name, tuple(tensor.shape), tensor.dtype)
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    } == {
        name: (places[name], tensor.shape, tensor.dtype)
        for name, tensor in (expected_tensors(spec) | towers.expected_tensors(spec)).items()
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_generates_readable_text_and_is_its_bfloat16_twin_but_for_rounding(written, layout):
    folder = written(layout, "fp8")
    engine = LocalEngine(folder, **ROOM)
    [output] = engine.generate([PROMPT], [Sampling(8)])
    text = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(output, skip_special_tokens=False)
    assert len(output) == 8 and text.isascii() and text.isprintable()
    exact = LocalEngine(written(layout, "bfloat16"), **ROOM).logits(PROMPT)
    errors = (engine.logits(PROMPT) - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert 0 < errors.median() < 0.15  # the median, since rounding sends a few tokens to other experts


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_larger_size_has_the_real_layers_and_about_100_million_parameters(layout):
    config = model_config(CheckpointSettings(layout=layout, size="100m"))
    for key in ["hybrid_layer_pattern", "moe_layer_freq", "sliding_window", "head_dim", "v_head_dim"]:
        assert config[key] == REAL_CONFIGS[layout][key]
    tensors = expected_tensors(parse_spec(config).with_drafts(3))
    assert 80e6 < sum(math.prod(tensor.shape) for tensor in tensors.values()) < 125e6


def test_a_chat_is_chatml_in_bytes(written):
    folder = written("v2.5", "fp8")
    chat = {"messages": [{"role": "user", "content": "é\0 ☃"}], "add_generation_prompt": True}
    text = compile_template(template_source(folder), {}).render(chat)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start, end = map(tokenizer.token_to_id, ["<|im_start|>", "<|im_end|>"])
    assert tokenizer.encode(text).ids == [start, *"user\né\0 ☃".encode(), end, start, *b"assistant\n"]
    assert end in json.loads((folder / "generation_config.json").read_text())["eos_token_id"]


def test_the_seed_decides_every_byte(written, tmp_path):
    first = contents(written("v2.5", "fp8"))
    for seed in (0, 1):
        write_checkpoint(tmp_path / str(seed), CheckpointSettings(layout="v2.5", seed=seed))
        changed = {name for name, content in contents(tmp_path / str(seed)).items() if content != first[name]}
        assert changed == {name for name in first if seed and name.endswith(".safetensors")}


@pytest.mark.parametrize("target", [".", "notes.txt"])
def test_nothing_is_written_over(tmp_path, target):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SetupError, match="is not an empty folder"):
        write_checkpoint(tmp_path / target, CheckpointSettings())
    assert contents(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("target", "failure", "raised"),
    [
        ("new/model", OSError(errno.ENOSPC, "No space left on device"), SetupError),
        (".", KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failure_leaves_things_as_they_were(tmp_path, monkeypatch, target, failure, raised):
    write_bytes = Path.write_bytes

    def fail_in_the_index(path, content):
        write_bytes(path, content[:100])
        if "index" in path.name:
            raise failure

    monkeypatch.setattr(Path, "write_bytes", fail_in_the_index)
    with pytest.raises(raised):
        write_checkpoint(tmp_path / target, CheckpointSettings())
    assert list(tmp_path.iterdir()) == []


def test_a_negative_seed_is_refused():
    with pytest.raises(SetupError, match="--seed must be at least 0"):
        CheckpointSettings(seed=-1)
