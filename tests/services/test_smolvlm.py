"""SmolVLM2 through all four services, against transformers."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import SmolVLMForConditionalGeneration

from tests.encoder.samples import image_file, picture, video_file
from tests.encoder.web import part, text
from tests.models.towers import small_smolvlm
from tests.seeded.oracle import TIE, shortfalls
from tests.services.server import SMALL, Server, ids


@torch.inference_mode()
def assert_equals_transformers(server, model, reference, content, detail="auto", **options):
    """`content` holds text and Pillow images."""
    pictures = [item for item in content if not isinstance(item, str)]
    ours = [
        text(item) if isinstance(item, str) else part("image", image_file(item), detail=detail)
        for item in content
    ]
    theirs = [text(item) if isinstance(item, str) else {"type": "image"} for item in content]
    inputs = reference.inputs(
        [{"role": "user", "content": theirs}], pictures, do_image_splitting=detail != "low"
    )
    prompt = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": ours}]}).json()
    assert prompt["tokens"] == inputs["input_ids"][0].tolist()
    output = ids(response := server.chat(ours, 24, **options))
    inputs["input_ids"] = torch.tensor([prompt["tokens"] + output[:-1]])
    assert shortfalls(model(**inputs).logits[0, -len(output) :], output).max() <= TIE
    assert response.kv_report["prefill_worker"]
    return response


@pytest.mark.long
def test_a_small_one_gives_the_tokens_of_transformers(tmp_path):
    model, reference = small_smolvlm.build(tmp_path), small_smolvlm.Reference(tmp_path)
    wide, tall, other = (Image.fromarray(picture(*size)) for size in [(90, 200), (301, 77), (90, 200, 1)])
    with Server(tmp_path, *SMALL, "--kv-memory=64MiB") as server:
        outputs = [
            tuple(ids(assert_equals_transformers(server, model, reference, content)))
            for content in ([wide, "What?"], [other, "What?"], ["One\n", wide, tall, "\nand", wide])
        ]
        assert len(set(outputs)) == 3


def drawing(colour, left, size):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((left, size[1] / 2), size[1] / 3, colour)
    return image


@pytest.mark.long
def test_the_real_one_describes_a_picture_and_a_clip():
    """Each tile takes seconds, so only the small one splits its pictures."""
    folder = small_smolvlm.real_folder()
    model = SmolVLMForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    until_the_end = {"extra": {"ignore_eos": False}, "timeout": 600}
    with Server(small_smolvlm.REAL) as server:
        content = [drawing("red", 200, (400, 300)), "What colour and shape is this?"]
        seen = assert_equals_transformers(
            server, model, small_smolvlm.Reference(folder), content, "low", **until_the_end
        )
        frames = [np.array(drawing("blue", 60 + 5 * step, (320, 160))) for step in range(20)]
        watched = server.chat(
            [part("video", video_file(frames, 10)), text("Describe this video.")], 40, **until_the_end
        )
    picture_words, clip_words = (answer.choices[0].message.content.lower() for answer in (seen, watched))
    print(picture_words, clip_words, sep="\n")
    assert "red" in picture_words and "blue" in clip_words
    assert all(
        any(shape in words for shape in ("circle", "ball", "dot")) for words in (picture_words, clip_words)
    )
