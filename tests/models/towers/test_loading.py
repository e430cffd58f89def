"""Which tensors and files the towers need, and what their identity covers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.models.towers import small_towers
from tests.models.towers.seeded import Sound, Video, batch, frames, sound
from tests.models.towers.small_towers import REAL, load
from tests.seeded.published_mimo import REAL_CONFIGS, TOWER_CONFIGS
from tests.services.hub import MODEL, Hub
from transom.errors import SetupError
from transom.families import parse_spec
from transom.models import load as text
from transom.models.towers.load import expected_tensors
from transom.models.towers.plan import Slice
from transom.wire.media import MediaOptions
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.write import write_checkpoint

MAIN, TOKENIZER = "model.safetensors", "audio_tokenizer/model.safetensors"


@pytest.fixture
def folder(tmp_path):
    return small_towers.write(tmp_path / "towers")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("checkpoint"), CheckpointSettings())
    return folder


def change(file, name, tensor):
    tensors = {key: value.clone() for key, value in load_file(file).items()} | {name: tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, file)


def test_the_real_config_implies_the_published_number_of_tensors():
    spec = parse_spec(REAL_CONFIGS["v2.5"] | REAL).with_drafts(3)
    towers = {name: tensor.shape for name, tensor in expected_tensors(spec).items()}
    assert len(text.expected_tensors(spec)) + len(towers) == 73_081
    assert towers["visual.blocks.1.attn.qkv.weight"] == (3072, 1280)
    assert towers["visual.merger.mlp.2.weight"] == (4096, 5120)
    assert towers["speech_embeddings.19.weight"] == (1280, 1024)
    assert towers["audio_encoder.projection.mlp.0.weight"] == (16_384, 4096)


def test_media_needs_a_processor_config():
    assert parse_spec(REAL_CONFIGS["v2.5"] | REAL).media_kinds == {"image", "video", "audio"}
    for config in [
        REAL_CONFIGS["v2.5"] | TOWER_CONFIGS,
        REAL_CONFIGS["pro"],
        {"model_type": "gemma3"} | REAL,
    ]:
        assert not parse_spec(config).media_kinds and not expected_tensors(parse_spec(config))


@pytest.mark.parametrize(
    ("file", "name", "tensor", "message"),
    [
        (MAIN, "visual.blocks.1.attn.sinks", None, "lacks the tensor visual.blocks.1.attn.sinks"),
        (MAIN, "visual.blocks.0.attn.sinks", torch.ones(4), "unexpected tensor visual.blocks.0.attn.sinks"),
        (MAIN, "speech_embeddings.0.weight", torch.ones(3), r"speech_embeddings.0.weight has shape \[3\]"),
        (TOKENIZER, "encoder.conv1.bias", None, "lacks the tensor encoder.conv1.bias"),
    ],
)
def test_a_wrong_tensor_is_named(folder, file, name, tensor, message):
    change(folder / file, name, tensor)
    with pytest.raises(SetupError, match=message):
        load(folder)


def test_a_wrong_config_is_named(tmp_path, folder):
    with pytest.raises(SetupError, match="video_audio_interleave_length = 2 is not supported"):
        load(small_towers.write(tmp_path / "other", video_audio_interleave_length=2))
    (folder / "preprocessor_config.json").write_text("{}")
    with pytest.raises(SetupError, match="lack 'image_mean'"):
        load(folder)


def test_the_identity_covers_what_shapes_an_embedding_and_nothing_else(folder, tmp_path):
    seen = [load(folder).identity]
    change(folder / MAIN, "model.norm.weight", torch.ones(8))
    change(folder / TOKENIZER, "decoder.norm.weight", torch.ones(8))
    change(folder / TOKENIZER, "encoder.quantizer.vq.layers.0._codebook.inited", torch.ones(1))
    assert [load(folder).identity] == seen
    seen += [load(folder, torch.bfloat16).identity, load(folder, vision_sinks="softmax").identity]
    seen.append(load(small_towers.write(tmp_path / "other", fps=2)).identity)
    for file, name, size in [(MAIN, "visual.merger.ln_q.weight", 24), (TOKENIZER, "encoder.conv1.bias", 16)]:
        change(folder / file, name, torch.ones(size))
        seen.append(load(folder).identity)
    (folder / "preprocessor_config.json").write_text(
        json.dumps(small_towers.PIXELS | {"image_std": [1, 1, 1]})
    )
    assert len({*seen, load(folder).identity}) == 7


def test_an_encoder_fetches_only_the_shards_with_towers(checkpoint, tmp_path):
    def names(folder):
        return {str(path.relative_to(folder)) for path in folder.rglob("*.*")}

    def fetch(call):
        return Path(hub.fetch(call).stdout.strip())

    with Hub(tmp_path) as hub:
        hub.push(checkpoint)
        fetched = fetch(f"fetch_towers('{MODEL}')")
        for_encoder, identity = names(fetched), load(fetched).identity
        assert names(fetch(f"fetch_model('{MODEL}', weights=True)")) == names(checkpoint)
    assert {name for name in for_encoder if name.endswith("tensors")} == {
        "model_pp0_ep0_shard0.safetensors",
        TOKENIZER,
    }
    assert identity == load(checkpoint).identity


def test_the_written_checkpoint_takes_a_video_with_sound_in_its_own_tokens(checkpoint):
    towers, tokenizer = load(checkpoint), Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    plan = towers.plan_video(Video.steady(2, 1), Sound(16_000, 32_000), MediaOptions())
    tokens = [part.token if isinstance(part, Slice) else part for part in plan.layout]
    assert "".join(part if isinstance(part, str) else tokenizer.id_to_token(part) for part in tokens) == (
        "<|mimo_video_start|>00:00<|vision_start|><|video_pad|><|vision_end|>"
        "<|mimo_audio_start|><|audio_pad|><|mimo_audio_end|><|mimo_video_end|>"
    )
    rows = towers.embed(batch(plan, frames(2, 64, 96), sound(16_000, 32_000)))
    assert [part.shape for part in rows] == [(12, 256), (13, 256)]
    assert 200 < towers.plan_image(3000, 4000, MediaOptions()).units[0].rows <= 256
