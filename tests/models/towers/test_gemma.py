"""Gemma's towers against transformers, in each layout that its checkpoints have."""

import json
import random
import re
import shutil
from functools import cache

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from tests.encoder.samples import picture
from tests.models.towers.seeded import Sound, Video, batch, frames
from tests.seeded import seeing_gemma
from tests.seeded.seeing_gemma import BEGIN, END, KINDS, PAD, PATCH, POOLING
from transom.errors import MediaError, SetupError
from transom.families import parse_spec, read_spec
from transom.models.towers.load import expected_tensors, load_towers
from transom.models.towers.plan import Slice
from transom.models.towers.settings import TowerSettings
from transom.wire.media import MediaOptions

CELL = PATCH * POOLING
FULL = (14 * CELL, 20 * CELL)  # Gemma 4 leaves this size alone
TOWERS = re.compile(r"vision_tower|multi_modal_projector|vision_embedder|embed_vision")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda kind: seeing_gemma.write(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def copy(written, tmp_path):
    return lambda kind: shutil.copytree(written(kind), tmp_path / kind)


def load(folder, dtype=torch.float32):
    return load_towers(folder, read_spec(folder), TowerSettings(), dtype, torch.device("cpu"))


def rows(towers, pictures, **options):
    plans = [towers.plan_image(*each.shape[:2], MediaOptions(**options)) for each in pictures]
    return towers.embed([batch(plan, each[None])[0] for plan, each in zip(plans, pictures, strict=True)])


@torch.inference_mode()
def expected(kind, pictures, **settings):
    seen = seeing_gemma.image_processor(kind, **settings)(
        list(map(Image.fromarray, pictures)), return_tensors="pt"
    )
    given = {key: seen[key] for key in ("pixel_values", "image_position_ids") if key in seen}
    return list(seeing_gemma.model(kind).model.get_image_features(**given).pooler_output)


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0, check_dtype=False)


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "other")
    (folder / "other").replace(folder / "model.safetensors")


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_batch_of_any_shapes_gives_the_rows_of_transformers(written, kind):
    pictures = [frames(1, *size)[0] for size in [(48, 64), (333, 217), (300, 300), (4, 1500), (900, 4), FULL]]
    assert_close(rows(load(written(kind)), pictures), expected(kind, pictures))


def test_the_12b_gives_the_rows_of_transformers(written):
    """The stand-in for its processor resizes with Pillow, so it is given the pixels of torchvision's call."""
    kind, pictures, resized = (
        "gemma4-unified",
        [frames(1, *size)[0] for size in [FULL, (300, 210), (7, 10)]],
        [],
    )
    for each, size in zip(pictures, [FULL, FULL[::-1], FULL], strict=True):
        pixels = torch.from_numpy(each).permute(2, 0, 1)[None]
        pixels = torch.nn.functional.interpolate(pixels, size, mode="bicubic", antialias=True)
        resized.append(pixels[0].permute(1, 2, 0).numpy())
    assert_close(rows(load(written(kind)), pictures), expected(kind, resized))


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_stays_near(written, kind):
    [ours], [theirs] = (
        rows(load(written(kind), torch.bfloat16), [seen := picture(*FULL)]),
        expected(kind, [seen]),
    )
    assert ours.dtype == torch.bfloat16 and (ours - theirs).norm() < 0.05 * theirs.norm()


def test_gemma4_sizes_equal_those_of_transformers(copy):
    folder, draw = copy("gemma4-unified"), random.Random(0)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["mm_posemb_size"] = 1120
    (folder / "config.json").write_text(json.dumps(config))
    rewrite(
        folder, lambda tensors: tensors | {"model.vision_embedder.pos_embedding": torch.zeros(1120, 2, 40)}
    )
    for budget in (70, 140, 280, 560, 1120):
        (folder / "preprocessor_config.json").write_text(json.dumps({"max_soft_tokens": budget}))
        towers = load(folder)
        for _ in range(1000):
            size = [int(65_535 ** draw.random()) for _ in range(2)]
            [unit] = (plan := towers.plan_image(*size, MediaOptions())).units
            assert unit.size == get_aspect_ratio_preserving_size(*size, PATCH, budget * POOLING**2, POOLING)
            assert plan.layout == [BEGIN, Slice(PAD, 0, 0, unit.rows), END] and 0 < unit.rows <= budget


def test_low_detail_takes_gemma4s_smallest_budget(written):
    ours = rows(load(written("gemma4")), pictures := [picture(200, 300)], low_detail=True)
    assert_close(ours, expected("gemma4", pictures, max_soft_tokens=70))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma3", {"resample": 3}),
        ("gemma3", {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}),
        ("gemma3", {"do_normalize": False, "rescale_factor": 0.002}),
        ("gemma4", {"max_soft_tokens": 140}),
        ("gemma4", {"do_normalize": True, "image_mean": 0.1, "image_std": 0.8, "resample": 1}),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_processors_settings_are_followed_and_are_part_of_the_keys(copy, kind, settings, is_nested):
    default = load(folder := copy(kind))
    processor = seeing_gemma.image_processor(kind, **settings)
    if is_nested:
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": processor.to_dict()}))
        (folder / "preprocessor_config.json").write_text("{}")
    else:
        processor.save_pretrained(folder)
    towers, pictures = load(folder), [frames(1, 100, 130)[0]]
    assert_close(rows(towers, pictures), expected(kind, pictures, **settings))
    assert towers.identity != default.identity


@pytest.mark.parametrize("settings", [{"resample": 0}, {"max_soft_tokens": 9000}, {"do_resize": False}])
def test_settings_that_are_not_followed_are_refused(copy, settings):
    ((folder := copy("gemma4")) / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(SetupError, match="the image processor"):
        load(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_the_keys_cover_the_towers_weights_and_no_others(copy, kind):
    before = load(folder := copy(kind)).identity
    rewrite(
        folder,
        lambda tensors: {name: each if TOWERS.search(name) else -each for name, each in tensors.items()},
    )
    assert load(folder).identity == before
    rewrite(
        folder,
        lambda tensors: {name: -each if "projection" in name else each for name, each in tensors.items()},
    )
    assert load(folder).identity != before


@pytest.mark.parametrize(
    ("kind", "tower"),
    [
        ("gemma3", "vision_tower.vision_model."),
        ("gemma3", "vision_tower."),
        ("gemma3", "model.vision_tower.vision_model."),
        ("gemma3", "model.vision_tower."),
        ("gemma4-unified", "model."),  # the names of its modules, and not the published ones
    ],
)
def test_other_prefixes_load(copy, kind, tower):
    tensors = {}
    for name, tensor in seeing_gemma.model(kind).state_dict().items():
        name = name.replace("model.vision_tower.", tower)
        tensors[name if tower.startswith("model.") else name.removeprefix("model.")] = tensor.clone()
    save_file(tensors, (folder := copy(kind)) / "model.safetensors")
    assert_close(rows(load(folder), pictures := [picture(*FULL)]), expected(kind, pictures))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_expected_tensors_are_those_that_transformers_writes(written, kind):
    stored = load_file(written(kind) / "model.safetensors")
    shapes = {name: each.shape for name, each in expected_tensors(read_spec(written(kind))).items()}
    assert shapes == {name: each.shape for name, each in stored.items() if TOWERS.search(name)}


def test_the_towers_of_a_quantised_checkpoint_need_only_their_own_files(tmp_path):
    seeing_gemma.write("gemma4-e", tmp_path, max_shard_size="60KB")
    config = json.loads((tmp_path / "config.json").read_text())
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["re:.*vision.*", "re:.*audio.*", "lm_head"],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    for path in tmp_path.glob("*.safetensors"):
        if all("language_model" in name for name in load_file(path)):
            path.unlink()
    assert_close(rows(load(tmp_path), pictures := [picture(50, 70)]), expected("gemma4-e", pictures))


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_without_its_towers_is_one_for_text(copy, kind):
    folder = copy(kind)
    assert read_spec(folder).media_kinds == {"image"}
    rewrite(
        folder, lambda tensors: {name: each for name, each in tensors.items() if "language_model" in name}
    )
    assert not read_spec(folder).media_kinds
    places = dict.fromkeys(load_file(folder / "model.safetensors"), "model-1.safetensors")
    (folder / "model.safetensors").unlink()
    assert read_spec(folder).media_kinds == {"image"}  # as for a router, which fetches no weights
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert not read_spec(folder).media_kinds


def test_a_checkpoint_with_a_quantised_tower_is_one_for_text(copy):
    def quantise(tensors):
        return tensors | {n: each.to(torch.float8_e4m3fn) for n, each in tensors.items() if "fc1.weight" in n}

    rewrite(folder := copy("gemma3"), quantise)
    assert not read_spec(folder).media_kinds


def test_a_part_of_a_tower_is_an_error(copy):
    rewrite(
        folder := copy("gemma4"), lambda tensors: {n: each for n, each in tensors.items() if "std_" not in n}
    )
    with pytest.raises(SetupError, match=r"lacks the tensor model\.vision_tower\.std_bias"):
        load(folder)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma3", {"boi_token_index": 255_999}),
        ("gemma3", {"mm_tokens_per_image": 1024}),
        ("gemma3", {"mm_tokens_per_image": 80}),
        ("gemma3", {"vision_config": {"hidden_act": "gelu", "image_size": 144}}),
        ("gemma4", {"eoi_token_id": None}),
        ("gemma4", {"vision_config": None}),
        ("gemma4-unified", {"vision_config": {"mm_embed_dim": 40}}),
    ],
)
def test_a_config_whose_images_cannot_work_is_one_for_text(written, kind, changes):
    config = json.loads((written(kind) / "config.json").read_text())
    assert not parse_spec(config | changes).media_kinds


def test_a_pad_beyond_the_vocabulary_is_replaced(copy):
    config = json.loads(((folder := copy("gemma3")) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"image_token_index": 262_144}))
    layout = load(folder).plan_image(9, 9, MediaOptions()).layout
    assert layout == ["\n\n", BEGIN, Slice(0, 0, 0, 81), END, "\n\n"]


@pytest.mark.parametrize("kind", ["gemma3", "gemma4"])
def test_what_the_towers_cannot_take_is_refused(copy, kind):
    ((folder := copy(kind)) / "preprocessor_config.json").write_text('{"max_soft_tokens": 560}')
    towers = load(folder)
    with pytest.raises(MediaError, match="no video"):
        towers.plan_video(Video.steady(4, 1), None, MediaOptions())
    with pytest.raises(MediaError, match="no audio"):
        towers.plan_audio(Sound(16_000, 16_000))
    with pytest.raises(MediaError, match="a side is over the limit"):
        towers.plan_image(65_536, 1, MediaOptions())
    if kind == "gemma4":
        with pytest.raises(MediaError, match="has positions for only 1680"):
            towers.plan_image(1, 600, MediaOptions())
