"""SmolVLM2 against Pillow and transformers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from num2words import num2words
from PIL import Image
from safetensors import safe_open
from transformers import SmolVLMConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer
from transformers.video_utils import VideoMetadata

from tests.engine.local import LocalEngine
from tests.models.towers import small_smolvlm
from tests.models.towers.seeded import Sound, Video, batch, frames
from transom.errors import MediaError
from transom.families import read_spec
from transom.models.towers.load import load_towers
from transom.models.towers.resize import FILTERS, resize
from transom.models.towers.settings import TowerSettings
from transom.models.towers.smolvlm import spell
from transom.wire.media import MediaOptions


def load(folder, dtype=torch.float32):
    return load_towers(folder, read_spec(folder), TowerSettings(), dtype, torch.device("cpu"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    model = small_smolvlm.build(folder)
    return SimpleNamespace(
        folder=folder, model=model, towers=load(folder), reference=small_smolvlm.Reference(folder)
    )


def text(plan):
    return "".join(
        part if isinstance(part, str) else "<image>" * (part.stop - part.start) for part in plan.layout
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((37, 53), (64, 64)),
        ((301, 403), (77, 130)),
        ((90, 200), (90, 33)),
        ((1, 1), (40, 3)),
        ((1500, 9), (256, 2)),
        ((1500, 20), (256, 40)),
        ((9, 1500), (2, 256)),
        ((9, 1500), (64, 64)),
        ((300, 40), (20, 39)),
    ],
)
@pytest.mark.parametrize("resample", FILTERS)
def test_resizing_equals_pillows_bit_for_bit(old, new, resample):
    [picture] = frames(1, *old)
    expected = Image.fromarray(picture).resize(new[::-1], resample)
    assert np.array_equal(
        resize(torch.from_numpy(picture).permute(2, 0, 1), *new, resample).permute(1, 2, 0), expected
    )


@pytest.mark.parametrize("low_detail", [False, True])
@pytest.mark.parametrize("size", [(48, 64), (333, 217), (300, 300), (30, 700), (1000, 3), (1, 1)])
def test_a_picture_has_the_text_pixels_and_rows_of_transformers(small, size, low_detail):
    picture, towers = frames(1, *size), small.towers
    prompt, pixels = small.reference.image(Image.fromarray(picture[0]), do_image_splitting=not low_detail)
    plan = towers.plan_image(*size, MediaOptions(low_detail=low_detail))
    assert (text(plan), plan.placeholder) == (prompt, "<image>")
    assert torch.equal(towers.normalise(towers.tiles(plan.units[0], torch.from_numpy(picture))), pixels[0])
    with torch.no_grad():
        [expected] = small.model.model.get_image_features(pixels).pooler_output
    torch.testing.assert_close(towers.embed(batch(plan, picture))[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("count", "rate", "fps", "indices"),
    [
        (1, 25, None, [0]),
        (100, 25, None, [0, 33, 66, 99]),
        (50, 25, 3, [0, 9, 19, 29, 39, 49]),
        (3, 0.5, None, [0, 1, 2]),
        (108_000, 30, None, np.linspace(30, 107_970, 64, dtype=int).tolist()),  # less a second at each end
    ],
)
def test_a_video_has_the_text_of_transformers(small, count, rate, fps, indices):
    video = Video.steady(count, rate)
    plan = small.towers.plan_video(video, Sound(16_000, 16_000), MediaOptions(fps=fps))
    assert [frame for unit in plan.units for frame in unit.frames] == indices
    metadata = VideoMetadata(count, fps=rate, duration=video.duration, frames_indices=indices)
    assert (text(plan), plan.placeholder) == (small.reference.video(metadata), "")


def test_frames_and_pictures_share_a_batch(small):
    towers, clip, picture = small.towers, frames(5, 64, 96), frames(1, 50, 120)
    units = batch(towers.plan_video(Video.steady(5, 1), None, MediaOptions()), clip)
    units += batch(towers.plan_image(50, 120, MediaOptions()), picture)
    video_rows, picture_rows = towers.embed(units)
    torch.testing.assert_close(picture_rows, towers.embed(units[1:])[0], atol=1e-4, rtol=0)
    stills = [
        small.reference.image(Image.fromarray(f), do_resize=False, do_image_splitting=False)[1] for f in clip
    ]
    with torch.no_grad():
        [expected] = small.model.model.get_image_features(torch.cat(stills, dim=1)).pooler_output
    torch.testing.assert_close(video_rows, expected, atol=1e-4, rtol=0)


def test_counts_are_spelled_as_num2words_spells_them():
    assert [spell(number) for number in range(1000)] == [num2words(number) for number in range(1000)]


def test_audio_is_refused(small):
    assert small.towers.kinds == {"image", "video"}
    with pytest.raises(MediaError, match="takes no audio"):
        small.towers.plan_audio(Sound(16_000, 16_000))


def test_the_text_model_has_the_logits_of_transformers(small):
    prompt = list(range(100, 120))
    with torch.no_grad():
        expected = small.model(torch.tensor([prompt])).logits[0]
    logits = LocalEngine(small.folder, kv_memory="32MiB", max_running=1).logits(prompt)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.long
def test_the_real_weights_give_the_rows_of_transformers():
    folder, picture = small_smolvlm.real_folder(), frames(1, 120, 160)
    towers = load(folder)
    [rows] = towers.embed(batch(towers.plan_image(120, 160, MediaOptions(low_detail=True)), picture))
    _, pixels = small_smolvlm.Reference(folder).image(Image.fromarray(picture[0]), do_image_splitting=False)
    config, file = SmolVLMConfig.from_pretrained(folder), safe_open(folder / "model.safetensors", "pt")
    config.vision_config._attn_implementation = "sdpa"
    with torch.device("meta"):
        parts = torch.nn.ModuleDict(
            {
                "vision_model": SmolVLMVisionTransformer(config.vision_config),
                "connector": SmolVLMConnector(config),
            }
        ).eval()
    parts.load_state_dict(
        {name: file.get_tensor(f"model.{name}") for name in parts.state_dict()}, assign=True
    )
    with torch.no_grad():
        expected = parts.connector(parts.vision_model(pixels[0]).last_hidden_state)[0]
    assert rows.shape == (64, 576) and (rows - expected).norm() < 1e-4 * expected.norm()
