"""Where an image's tokens stand in a prompt, whatever the template writes for it."""

import pytest
from PIL import Image

from tests.encoder.web import part, text
from tests.seeded import seeing_gemma
from tests.seeded.seeing_gemma import BEGIN, END, PAD, template
from transom.families import read_spec
from transom.wire.media import Inspected, MediaUse, Pads
from transom_router.prompt.chat import ChatEncoder
from transom_router.prompt.vocabulary import Vocabulary
from transom_router.request.chat import ChatPrompt

IMAGE, PICTURE = {"type": "image"}, Image.new("RGB", (100, 70))
LAYOUTS = {
    "gemma3": (["\n\n", BEGIN, Pads(PAD, 81), END, "\n\n"], "<start_of_image>"),
    "gemma4": ([BEGIN, Pads(PAD, 280), END], "<|image|>"),
}
IMAGES_LAST = (
    "{% for m in messages %}<turn>{% for p in m.content if p.text %}{{ p.text }}{% endfor %}</turn>"
    "{% for p in m.content if p.type == 'image' %}<|image|>{% endfor %}{% endfor %}"
)
CHAT = [
    {"role": "user", "content": [IMAGE, text("One\n"), IMAGE, IMAGE, text(" two")]},
    {"role": "assistant", "content": [text("Yes")]},
    {"role": "user", "content": [text("And"), IMAGE]},
]


def encode(folder, kind, words, messages):
    """Returns the prompt, and its images' names in the request's order."""
    seeing_gemma.config(kind).save_pretrained(folder)
    words.save_pretrained(folder)
    sent = [
        m | {"content": [part("image", b"x") if p is IMAGE else p for p in m["content"]]} for m in messages
    ]
    names = [
        f"messages.{i}.content.{j}"
        for i, m in enumerate(messages)
        for j, p in enumerate(m["content"])
        if p is IMAGE
    ]
    layout, placeholder = LAYOUTS[kind]
    rows = [each.rows for each in layout if isinstance(each, Pads)]
    inspected = {
        name: Inspected(MediaUse("image"), b"", name.encode(), layout, placeholder, rows, 0) for name in names
    }
    chat = ChatPrompt(messages=sent)
    prompt = ChatEncoder(folder, Vocabulary(folder, read_spec(folder))).encode(chat, 4096, inspected)
    assert [item.name for item in sorted(prompt.media, key=lambda item: item.runs)] == names
    for item in prompt.media:
        [(start, length)] = item.runs
        assert prompt.tokens[start - 1 : start + length + 1] == [BEGIN, *[PAD] * length, END]
    return prompt.tokens


def expected(kind, words):
    return seeing_gemma.inputs(kind, CHAT, [PICTURE] * 4, words)["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("kind", "source", "spellings"),
    [
        ("gemma3", None, None),
        ("gemma4", None, None),
        ("gemma4", template("\n\n<|image|>\n\n"), None),
        ("gemma4", IMAGES_LAST, None),
        ("gemma3", None, ("<a>", "<b>", "<c>")),
        ("gemma4", None, ("<a>", "<b>", "<c>")),
    ],
    ids=["gemma3", "gemma4", "blank lines", "images last", "gemma3 respelled", "gemma4 respelled"],
)
def test_the_tokens_are_those_of_transformers(tmp_path, kind, source, spellings):
    words = seeing_gemma.tokenizer(kind, spellings)
    words.chat_template = source or words.chat_template
    assert encode(tmp_path, kind, words, CHAT) == expected(kind, words)


def test_a_placeholder_that_the_tokenizer_lacks_is_replaced_too(tmp_path):
    words = seeing_gemma.tokenizer("gemma4", ("<a>", "<b>", "<c>"))
    wanted, words.chat_template = expected("gemma4", words), template("<|image|>")
    assert encode(tmp_path, "gemma4", words, CHAT) == wanted


def test_a_template_for_text_gets_its_images_in_their_place(tmp_path):
    words = seeing_gemma.tokenizer("gemma4")
    words.chat_template = "{% for m in messages %}{{ m.role + ':' + m.content }}{% endfor %}"
    tokens = encode(tmp_path, "gemma4", words, [{"role": "user", "content": [text("a"), IMAGE, text("b")]}])
    assert words.decode(tokens) == f"user:a<|image>{'<|image|>' * 280}<image|>b"


@pytest.mark.parametrize("kind", LAYOUTS)
def test_image_tokens_that_a_user_types_stay_text(tmp_path, kind):
    words = seeing_gemma.tokenizer(kind)
    typed = words.eoi_token + words.image_token + words.boi_token + words.image_token
    content = [text(typed), IMAGE, text(typed), text(typed[:-3]), text(typed[-3:])]
    tokens = encode(tmp_path, kind, words, [{"role": "user", "content": content}])
    assert (tokens.count(BEGIN), tokens.count(END)) == (1, 1) and tokens.count(PAD) in (81, 280)
    assert words.decode([token for token in tokens if token not in (BEGIN, PAD, END)]).count(typed) == 3
