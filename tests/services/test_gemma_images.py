"""Gemma's images through all four services, against transformers."""

from base64 import b64encode

import pytest
from PIL import Image

from tests.encoder.samples import image_file, picture
from tests.encoder.web import part, text
from tests.seeded import seeing_gemma
from tests.seeded.oracle import TIE, shortfalls
from tests.services.server import ONE_WORKER, SMALL, cached, ids
from tests.services.shared import running

pytestmark = pytest.mark.long
# Each takes more tokens than a chunk has, and than several windows.
WIDE, OTHER, TALL = (Image.fromarray(picture(*size)) for size in [(90, 200), (90, 200, 1), (301, 77)])
LEAD = "Here is a picture, after more than a window of text."


@pytest.fixture(scope="module", params=["gemma3", "gemma4", "gemma4-e"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def server(kind, tmp_path_factory):
    folder = seeing_gemma.write(kind, tmp_path_factory.mktemp(kind))
    with running(folder, *SMALL, "--kv-memory=64MiB", *(ONE_WORKER if kind == "gemma4-e" else ())) as server:
        yield server


def sent(content):
    return [text(item) if isinstance(item, str) else part("image", image_file(item)) for item in content]


def ask(server, kind, *content):
    """Checks the prompt and the answer. Returns the response, and where the prompt's last image lies."""
    theirs = [text(item) if isinstance(item, str) else {"type": "image"} for item in content]
    pictures = [item for item in content if not isinstance(item, str)]
    given = seeing_gemma.inputs(kind, [{"role": "user", "content": theirs}], pictures)
    prompt = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": sent(content)}]})
    tokens = prompt.json()["tokens"]
    assert tokens == given["input_ids"][0].tolist()
    output = ids(response := server.chat(sent(content), 16))
    assert (
        len(output) == 16 and shortfalls(seeing_gemma.output_logits(kind, given, output), output).max() <= TIE
    )
    assert response.usage.prompt_tokens_details.image_tokens == tokens.count(seeing_gemma.PAD)
    begin, end = (len(tokens) - tokens[::-1].index(token) for token in (seeing_gemma.BEGIN, seeing_gemma.END))
    return response, range(begin, end - 1)


def test_an_image_is_hit_only_by_itself(server, kind):
    question = "What do you see in it?"
    cold, image = ask(server, kind, LEAD, WIDE, question)
    assert (
        cached(cold) == 0
        and len(image) > 64
        and bool(cold.kv_report["prefill_worker"]) == (kind != "gemma4-e")
    )
    warm, _ = ask(server, kind, LEAD, WIDE, question)
    assert cached(warm) >= image.stop
    second, _ = ask(server, kind, LEAD, WIDE, question, "And why is it there?")
    assert cached(second) >= image.stop
    other, _ = ask(server, kind, LEAD, OTHER, question)
    assert cached(other) <= image.start and ids(other) != ids(cold)


def test_a_branch_at_an_images_end(server, kind):
    """The last page that the prompts share ends inside the image, for all but one length of the lead."""
    hits = []
    for lead in ("A", "Abcd"):
        for question in ("Who?", "Is it?", "Look."):
            response, image = ask(server, kind, lead, TALL, question)
            hits.append(cached(response))
            assert kind == "gemma4-e" or hits[-1] not in image[1:]
    assert any(hits)


def test_several_images(server, kind):
    for _ in range(2):
        ask(server, kind, WIDE, TALL, "and\n", OTHER)


def test_the_other_apis_give_the_same_answer(server, kind):
    words, _ = ask(server, kind, TALL, "Describe it.")
    expected = server.chat(sent([TALL, "Describe it."]), 16, {"ignore_eos": False})
    assert ids(expected) == ids(words)[: len(ids(expected))]
    data = b64encode(image_file(TALL)).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    common = {"model": server.model, "temperature": 0}
    messages = [{"role": "user", "content": [image, text("Describe it.")]}]
    message = server.http.post("/v1/messages", json=common | {"max_tokens": 16, "messages": messages}).json()
    content = [
        {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
        {"type": "input_text", "text": "Describe it."},
    ]
    response = server.client.responses.create(
        input=[{"role": "user", "content": content}], max_output_tokens=16, **common
    )
    assert message["content"][0]["text"] == response.output_text == expected.choices[0].message.content
    assert response.usage.input_tokens == expected.usage.prompt_tokens


def test_a_sound_and_a_video_are_left_out_with_a_note(server):
    content = [part("audio", b"sound"), part("video", b"clip")]
    tokens = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": content}]}).json()
    prompt = seeing_gemma.tokenizer("gemma4").decode(tokens["tokens"])
    assert prompt.count("was left out: this model cannot read it") == 2
