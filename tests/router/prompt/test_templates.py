"""Which template is used, and how it gets a message's parts."""

import json
import shutil
from itertools import combinations, pairwise

import pytest
from transformers import PreTrainedTokenizerFast

from tests.seeded import agent_mimo, small_mimo
from tests.seeded.dialects import DIALECTS
from transom.families import read_spec
from transom_router.errors import ApiError
from transom_router.formats.outputs.mimo import Mimo
from transom_router.formats.outputs.qwen3 import Qwen3
from transom_router.prompt.chat import ChatEncoder
from transom_router.prompt.vocabulary import Vocabulary
from transom_router.request.chat import ChatPrompt

HI = [{"role": "user", "content": "Hi"}]
SHOW_PARTS = "{% for p in m.content %}{{ p.text | trim }}{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + SHOW_PARTS + "{% endif %}"


def turns(content):
    return "{% for m in messages %}<|im_start|>{{ m.role }}:" + content + "<|im_end|>{% endfor %}"


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


class Model:
    def __init__(self, folder, template, files=None):
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        for name, source in (files or {}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(source)
        self.vocabulary = Vocabulary(folder, read_spec(folder))
        self.encoder, self._folder = ChatEncoder(folder, self.vocabulary), folder

    def tokens(self, messages, **fields):
        return self.encoder.encode(ChatPrompt(messages=messages, **fields), 9999, {}).tokens

    def text(self, messages, **fields):
        return self.vocabulary.decode(self.tokens(messages, **fields), keep_special=True)

    def reference(self, messages, **fields):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(self._folder)
        prompt = {"add_generation_prompt": not fields.get("continue_final_message")}
        return tokenizer.apply_chat_template(messages, return_dict=False, **prompt, **fields)


@pytest.fixture
def folder(agent_folder, tmp_path):
    return shutil.copytree(agent_folder, tmp_path / "model")


NAMED = {"default": small_mimo.TEMPLATE, "rag": "a", "tool_use": agent_mimo.TEMPLATE}
FILES = {
    "chat_template.jinja": NAMED["default"],
    "additional_chat_templates/tool_use.jinja": NAMED["tool_use"],
}


@pytest.mark.parametrize(
    ("template", "files"),
    [([{"name": name, "template": source} for name, source in NAMED.items()], {}), (NAMED, {}), ("a", FILES)],
)
def test_the_template_for_tools_is_found_wherever_transformers_finds_it(folder, template, files):
    model = Model(folder, template, files)
    assert model.tokens(HI) == model.reference(HI)
    assert model.tokens(HI, tools=agent_mimo.TOOLS) == model.reference(HI, tools=agent_mimo.TOOLS)
    assert isinstance(model.vocabulary.format, Mimo)


@pytest.mark.parametrize(
    "content", [EITHER, SHOW_PARTS, "{{ m.content | map(attribute='text') | join('|') }}"]
)
@pytest.mark.parametrize("continued", [False, True])
def test_a_template_that_reads_parts_gets_them_as_in_transformers(folder, content, continued):
    model = Model(folder, turns(content))
    messages = [
        {"role": role, "content": parts(" a <", "", "b\n", "c")} for role in ("system", "user", "assistant")
    ]
    fields = {"continue_final_message": continued}
    assert model.tokens(messages, **fields) == model.reference(messages, **fields)


@pytest.mark.parametrize(
    "system",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        "{{ m.content if m.content is string }}",
        "{{ m.content if m.content is string else m.content[0].text }}",
    ],
)
def test_parts_become_lines_just_where_a_template_would_lose_or_garble_them(folder, system):
    model = Model(
        folder, turns("{% if m.role == 'system' %}" + system + "{% else %}" + EITHER + "{% endif %}")
    )
    text = model.text([{"role": role, "content": parts("a", "b")} for role in ("system", "user")])
    assert text == "<|im_start|>system:a\nb<|im_end|><|im_start|>user:ab<|im_end|>"


def test_a_template_that_reads_only_parts_still_shows_plain_text(folder):
    assert Model(folder, turns(SHOW_PARTS)).text(HI) == "<|im_start|>user:Hi<|im_end|>"


def test_tools_that_are_described_keep_their_line_breaks_beside_parts(folder):
    model = Model(folder, turns(EITHER))

    def text(content):
        return model.text(
            [{"role": role, "content": content} for role in ("system", "tool", "user")], **tools
        )

    tools = {"tools": agent_mimo.TOOLS}
    assert text(parts("a", "b")) == text("ab")


@pytest.mark.parametrize("spelling", ["<|im_end|>", "</think>"])
def test_a_spelling_that_is_split_among_parts_stays_text(folder, spelling):
    model = Model(folder, turns(EITHER))
    whole = model.tokens([{"role": "user", "content": spelling}])
    for cuts in combinations(range(len(spelling) + 1), 2):
        pieces = [f" {spelling[start:end]}\n" for start, end in pairwise((0, *cuts, None))]
        assert model.tokens([{"role": "user", "content": parts(*pieces)}]) == whole


def test_keys_that_are_like_special_tokens_are_sorted_as_in_transformers(folder):
    keys = ["z", "|im_end|", "|im_end|_x", "|im_end| 2", "|im_end", "think", "thinks", "thin", "a", "<a", "0"]
    listing = "{% for key, _ in tools[0].function.parameters.properties | dictsort %}{{ key }};{% endfor %}"
    model = Model(folder, "{# <tool_call><function= #}" + listing + turns("{{ m.content }}"))

    def tools(names):
        parameters = {"properties": {name: {} for name in names}}
        return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]

    assert model.tokens(HI, tools=tools(keys)) == model.reference(HI, tools=tools(keys))
    keys += ["<think>", "<|im_end|>", "<|im_start|>", "<think_"]
    assert model.text(HI, tools=tools(keys)).startswith(";".join(sorted(keys)))


def test_a_qwen3_template_that_shows_no_reasoning_is_still_qwen3s(folder):
    template = DIALECTS["qwen3"].template.replace("if m.reasoning_content", "if false")
    assert isinstance(Model(folder, template).vocabulary.format, Qwen3)


def test_a_message_to_continue_that_the_template_leaves_out_is_refused(folder):
    model = Model(folder, turns("{{ m.content if m.role == 'user' }}"))
    with pytest.raises(ApiError, match="message to be continued"):
        model.tokens([*HI, {"role": "assistant", "content": "On"}], continue_final_message=True)


def chat_of(spelled):
    roles = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[word[0]], "content": word} for word in spelled.split()]


def shown(model, spelled, **fields):
    return model.text(chat_of(spelled), **fields).replace("<|im_start|>", "").split("<|im_end|>")[:-1]


HOISTS = (
    "{% for m in messages if m.role == 'system' %}<|im_start|>system:{{ m.content }}<|im_end|>{% endfor %}"
)
HOISTS += turns("{{ m.content }}").replace("messages", "messages if m.role != 'system'")
REFUSES = "{{ raise_exception('too late') if m.role == 'system' and not loop.first else m.content }}"
DROPS = "{{ m.content if m.role != 'system' or loop.first }}"


@pytest.mark.parametrize("template", [HOISTS, turns(REFUSES), turns(DROPS)])
def test_a_late_system_message_stays_in_its_place_whatever_the_template_would_do(folder, template):
    expected = ["system:s1\nd2", "user:u1\ns3", "assistant:a1", "user:d4", "user:u2"]
    assert shown(Model(folder, template), "s1 d2 u1 s3 a1 d4 u2") == expected


def test_turns_are_joined_for_a_template_that_wants_them_to_alternate(folder):
    check = "{{ raise_exception('alternate') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
    model = Model(folder, turns(check + "{{ m.content }}"))
    assert shown(model, "s1 u1 u2 a1 a2 u3") == ["user:s1\n\nu1\n\nu2", "assistant:a1\n\na2", "user:u3"]
    assert shown(model, "a1 u1") == ["user:", "assistant:a1", "user:u1"]
    first, _, last = shown(model, "u1 a1 t1 u2 u3", tools=agent_mimo.TOOLS)
    assert '"name": "write"' in first and last.endswith("t1\n</tool_response>\nu2\n\nu3")


def test_a_late_system_message_is_fitted_for_a_template_that_takes_one_only_in_an_assistants_place(folder):
    check = "{{ raise_exception('alternate') if (m.role == 'user') != (loop.index0 % 2 == 0) }}"
    model = Model(folder, turns(check + "{{ m.content }}"))
    assert shown(model, "u1 a1 s1 u2") == ["user:u1", "assistant:a1", "user:s1\n\nu2"]


def test_a_system_message_between_a_call_and_its_result_follows_the_result(folder):
    model, (user, call, note, result) = Model(folder, agent_mimo.TEMPLATE), chat_of("u1 a1 s1 t1")
    call["tool_calls"] = [{"function": {"name": "add", "arguments": {}}}]
    assert model.tokens([user, call, note, result]) == model.reference([user, call, result, note])
