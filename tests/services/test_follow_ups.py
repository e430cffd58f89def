"""A follow-up to a short question and a long answer, with two decoders, default routing and no store."""

import json
import shutil
from string import ascii_lowercase

import pytest
from transformers import AutoTokenizer

from tests.seeded.oracle import assert_greedy, random_tokens
from tests.services.server import Server, cached, ids

pytestmark = pytest.mark.long
PAGE, ANSWER_TOKENS = 16, 470
FLAGS = (f"--page-size={PAGE}", "--dtype=float32", "--kv-memory=32MiB", "--decode=2")


def with_a_merge(source, folder):
    """The token for "qz" takes the place of a byte that UTF-8 never uses."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["qz"] = vocabulary.pop("ÿ")
    tokenizer["model"]["merges"] = [["q", "z"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def converse(server, api, new_tokens, seed):
    """Return the follow-up's response and prompt, and how many of its tokens the first turn had too."""
    tokenizer = AutoTokenizer.from_pretrained(server.model)
    question, more = f"Question {seed}?", "." * new_tokens
    letters = dict.fromkeys(map(str, tokenizer.convert_tokens_to_ids(list(ascii_lowercase[10:]))), 100)

    def spell(ask):
        """An answer of single letters, which the tokenizer would not write from its first "qz" on."""
        for attempt in range(20):
            response = ask(
                question, ANSWER_TOKENS, temperature=2, seed=20 * seed + attempt, logit_bias=letters
            )
            if 6 * PAGE < tokenizer.decode(ids(response)).find("qz") < 20 * PAGE:
                return response
        raise AssertionError("no answer is tokenised differently part-way")

    if api == "ids":
        first = server.complete(before := random_tokens(20, seed), ANSWER_TOKENS)
        second = server.complete(prompt := before + ids(first) + random_tokens(new_tokens, seed + 100), 8)
    elif api == "text":
        first = spell(server.complete)
        second = server.complete(text := question + first.choices[0].text + more, 8)
        before, prompt = tokenizer.encode(question), tokenizer.encode(text)
    else:
        first = spell(server.chat)
        turns = [("user", question), ("assistant", first.choices[0].message.content), ("user", more)]
        messages = [{"role": role, "content": text} for role, text in turns]
        second = server.chat("", extra={"messages": messages})
        before, prompt = (
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            for chat in (messages[:1], messages)
        )
    assert len(prompt) == second.usage.prompt_tokens
    earlier = before + ids(first)
    return second, prompt, next((at for at, token in enumerate(earlier) if token != prompt[at]), len(earlier))


@pytest.fixture(scope="module")
def server(mimo_folder, tmp_path_factory):
    folder = with_a_merge(mimo_folder, tmp_path_factory.mktemp("merging"))
    with Server(folder, *FLAGS, TRANSOM_LOCAL_PREFILL_TOKENS="256") as running:
        yield running
        running.wait_until_idle()
        assert "Traceback" not in running.log()


@pytest.mark.parametrize(
    ("api", "new_tokens", "seed"), [("ids", 10, 1), ("ids", 600, 2), ("text", 10, 3), ("chat", 600, 4)]
)
def test_all_but_two_pages_of_what_the_turns_share_are_hit(server, mimo, api, new_tokens, seed):
    response, prompt, shared = converse(server, api, new_tokens, seed)
    assert shared == 490 if api == "ids" else 6 * PAGE < shared < ANSWER_TOKENS - 2 * PAGE
    assert shared - 2 * PAGE <= cached(response) <= shared
    assert response.kv_report["predicted_tokens"] == response.kv_report["device_tokens"] == cached(response)
    assert_greedy(mimo, prompt, ids(response), length=8)
