"""What a request says reaches the model as transformers would give it, or is refused by name."""

import json

import pytest
from transformers import Gemma3ForCausalLM, Gemma3TextConfig, PreTrainedTokenizerFast

from tests.models import test_gemma
from tests.seeded import small_mimo
from tests.services.server import SMALL, Server, ids

TURNS = """
{%- for m in messages %}
    {{- "<|im_start|>" + m.role + "\\n" + ("(" + m.reasoning_content + ")" if m.reasoning_content else "") }}
    {%- if m.content is string %}{{ m.content | trim }}
    {%- else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}
    {{- "<|im_end|>" }}
{%- endfor %}
{{- "<|im_start|>assistant\\n" }}"""
TEMPLATES = {"default": TURNS, "tool_use": "{% for tool in tools %}{{ tool | tojson }}{% endfor %}" + TURNS}
CHAT, MESSAGES, RESPONSES, COMPLETIONS = PATHS = (
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/responses",
    "/v1/completions",
)
HI, RULES = {"role": "user", "content": "Hi"}, "Be kind. Use mode=strict; always."
SMALLEST = {
    CHAT: {"messages": [HI], "max_tokens": 1},
    MESSAGES: {"messages": [HI], "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
}
OBJECT = {"type": "object"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A Gemma with its published config's end tokens, and no generation config."""
    text = test_gemma.SIZES | test_gemma.SPELLINGS["new"] | {"vocab_size": 258, "eos_token_id": 1}
    model = test_gemma.build(Gemma3ForCausalLM, Gemma3TextConfig, text)
    folder = small_mimo.save(model, tmp_path_factory.mktemp("gemma"))
    test_gemma.write_config(folder, {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": text})
    (folder / "generation_config.json").unlink()
    listed = [{"name": name, "template": source} for name, source in TEMPLATES.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    with Server(folder, *SMALL, "--kv-memory=32MiB") as running:
        yield running
        assert "Traceback" not in running.log()


def ask(server, path, fields):
    return server.http.post(path, json=SMALLEST[path] | fields)


@pytest.fixture(scope="module")
def assert_prompt(server):
    """Only a prompt with the reference's tokens finds all of its whole pages in the cache."""
    tokenizer, salts = PreTrainedTokenizerFast.from_pretrained(server.model), iter(range(999))

    def check(path, fields, messages, tools=None):
        expected = tokenizer.apply_chat_template(messages, tools=tools, return_dict=False)
        salt = {"cache_salt": str(next(salts))}
        cold = server.complete(expected, 1, salt)
        server.wait_until_idle()
        answer = ask(server, path, fields | salt)
        assert answer.status_code == 200, answer.text
        usage, hit = answer.json()["usage"], answer.json()["kv_report"]["device_tokens"]
        length = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
        assert (length, hit) == (cold.usage.prompt_tokens, (len(expected) - 1) // 8 * 8)

    return check


def said(role, content, **rest):
    return {"role": role, "content": content, **rest}


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


HEADER = "x-anthropic-billing-header: cc_version=9.9; cch=a1;"


@pytest.mark.parametrize(
    "system",
    [
        *(HEADER + between + RULES for between in ("\n", "\r\n", " ", "")),
        f"{HEADER[:-1]}\n{RULES}",
        parts(HEADER, RULES),
        parts(f"{HEADER}\n{RULES}"),
    ],
)
def test_only_the_billing_header_is_left_out_of_a_system_prompt(assert_prompt, system):
    for path, fields in (
        (MESSAGES, {"system": system}),
        (CHAT, {"messages": [said("system", system), HI]}),
        (RESPONSES, {"input": [said("developer", system), HI]}),
    ):
        assert_prompt(path, fields, [said("system", RULES), HI])


def test_a_request_with_tools_gets_the_template_for_tools(assert_prompt):
    function = {"name": "f", "parameters": OBJECT}
    tools = [{"type": "function", "function": function}]
    assert_prompt(CHAT, {"tools": tools}, [HI], tools)
    assert_prompt(MESSAGES, {"tools": [{"name": "f", "input_schema": OBJECT}]}, [HI], tools)
    assert_prompt(RESPONSES, {"tools": [{"type": "function", **function}]}, [HI], tools)


@pytest.mark.parametrize("end", [1, 106])
def test_an_answer_ends_at_an_end_token_of_either_level_of_the_config(server, end):
    answer = server.chat("Hi", extra={"ignore_eos": False}, logit_bias={end: 100})
    assert (ids(answer), answer.choices[0].finish_reason) == ([end], "stop")


def test_the_template_joins_text_parts(assert_prompt):
    system, user = said("system", parts("Be ", "kind.")), said("user", parts("One", " two", "three"))
    assert_prompt(CHAT, {"messages": [system, user]}, [system, user])
    assert_prompt(MESSAGES, {"system": system["content"], "messages": [user]}, [system, user])
    items = [m | {"content": [p | {"type": "input_text"} for p in m["content"]]} for m in (system, user)]
    assert_prompt(RESPONSES, {"input": items}, [system, user])


def test_texts_that_were_sent_apart_do_not_run_together(assert_prompt):
    fields = {"instructions": "One", "input": [said("developer", "Two"), said("system", "Three"), HI]}
    assert_prompt(RESPONSES, fields, [said("system", "One\nTwo\nThree"), HI])
    tools = [{"type": "function", "function": {"name": "f", "parameters": OBJECT}}]
    for failure in ({"is_error": True}, {"status": "failed"}):
        result = said("user", [{"type": "tool_result", "tool_use_id": "a", "content": "No", **failure}])
        fields = {"messages": [result], "tools": [{"name": "f", "input_schema": OBJECT}]}
        assert_prompt(MESSAGES, fields, [said("tool", "Error:\nNo")], tools)


def test_documents_and_references_to_tools_get_lines_of_their_own(assert_prompt):
    document = {"type": "document", "source": {"type": "text", "data": "Peas"}}
    asked = said("user", [*parts("Read"), document, document, *parts("Sum ", "up")])
    expected = said("user", parts("Read\nPeas\nPeas\nSum ", "up"))
    assert_prompt(MESSAGES, {"messages": [asked]}, [expected])
    found = [{"type": "tool_reference", "tool_name": name} for name in ("Read", "Write")]
    result = said("user", [{"type": "tool_result", "tool_use_id": "a", "content": found}])
    tools = [{"type": "function", "function": {"name": "f", "parameters": OBJECT}}]
    fields = {"messages": [result], "tools": [{"name": "f", "input_schema": OBJECT}]}
    assert_prompt(MESSAGES, fields, [said("tool", "Read\nWrite")], tools)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize(
    "fields",
    [
        {"thread": {"type": "continue", "previous_message_id": "m"}},
        {"compaction": {"type": "summarize"}},
        {"previous_response_id": "r"},
        {"conversation": "c"},
        {"session_params": {"id": "s"}},
    ],
)
def test_a_request_that_relies_on_a_kept_history_is_told_to_send_it(server, path, fields):
    answer = ask(server, path, fields)
    assert answer.status_code == 400 and f"{next(iter(fields))} is not supported" in answer.text
    assert "send the whole history" in answer.text


def test_a_system_turn_is_shown_until_it_is_cleared(assert_prompt):
    note, reply = said("system", "Note"), said("assistant", "Yes")
    sent = note | {"clear_at": "next_user_message"}
    assert_prompt(MESSAGES, {"messages": [HI, sent]}, [HI, note])
    assert_prompt(MESSAGES, {"messages": [HI, sent, reply, HI, note]}, [HI, reply, HI, note])
    assert_prompt(MESSAGES, {"messages": [HI, {"role": "system", "output_config": {"effort": "low"}}]}, [HI])


def history(*thoughts):
    turns = (said("assistant", "Yes", reasoning_content=thought) for thought in thoughts)
    return [HI, *(message for turn in turns for message in (turn, HI))]


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "abc"), ({"type": "thinking_turns", "value": 2}, "bc"), (None, "c")]
)
def test_old_thinking_is_cleared_as_asked(assert_prompt, keep, kept):
    messages = [
        said("assistant", [{"type": "thinking", "thinking": m["reasoning_content"]}, *parts("Yes")])
        if m["role"] == "assistant"
        else m
        for m in history(*"abc")
    ]
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    expected = history(*(thought if thought in kept else "" for thought in "abc"))
    assert_prompt(MESSAGES, {"messages": messages, "context_management": edits}, expected)


@pytest.mark.parametrize(("context", "shown"), [("all_turns", "a"), ("current_turn", "")])
def test_the_reasoning_context_says_which_reasoning_is_shown(assert_prompt, context, shown):
    items = [
        HI,
        {"type": "reasoning", "content": parts("a", kind="reasoning_text")},
        said("assistant", "Yes"),
        HI,
    ]
    assert_prompt(RESPONSES, {"input": items, "reasoning": {"context": context}}, history(shown))


def test_what_is_written_for_the_model_reaches_it(server, assert_prompt):
    def described(name, description):
        return [
            {"type": "function", "function": {"name": name, "description": description, "parameters": {}}}
        ]

    tool = {"name": "f", "description": "Finds.", "input_schema": {}, "input_examples": [{"a": 1}]}
    assert_prompt(MESSAGES, {"tools": [tool]}, [HI], described("f", 'Finds.\nExample inputs: [{"a": 1}]'))
    function = {"type": "function", "name": "f", "parameters": {}, "output_schema": OBJECT}
    space = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [function]}
    expected = described("files.f", 'files: On disk.\nThe result\'s schema: {"type": "object"}')
    assert_prompt(RESPONSES, {"tools": [space]}, [HI], expected)
    answer = {"type": "json_schema", "json_schema": {"schema": OBJECT, "description": "In French."}}
    assert_prompt(CHAT, {"response_format": answer}, [said("user", "Hi\nIn French.")])
    counted = server.http.post("/tokenize", json={"messages": [HI], "response_format": answer}).json()
    assert (
        len(counted["tokens"])
        == ask(server, CHAT, {"response_format": answer}).json()["usage"]["prompt_tokens"]
    )
    refusal = said("assistant", None, refusal="No")
    assert_prompt(CHAT, {"messages": [HI, refusal, HI]}, [HI, said("assistant", "No"), HI])


def block(**fields):
    return {"messages": [said("user", [fields])]}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        *((path, {"stop_regex": "a"}) for path in PATHS),
        *((path, {"lora_path": "a"}) for path in PATHS),
        *((path, {"extra_key": "a"}) for path in PATHS),
        *((path, {"stop": ["a"]}) for path in (MESSAGES, RESPONSES)),
        *((path, {"response_format": {"type": "json_object"}}) for path in (MESSAGES, RESPONSES)),
        *((CHAT, fields) for fields in ({"system": "a"}, {"add_special_tokens": True})),
        (COMPLETIONS, {"messages": [HI]}),
        (MESSAGES, {"resumption": {"type": "enabled"}}),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
        (RESPONSES, {"max_tokens": 1}),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused_by_name(server, path, fields):
    answer = ask(server, path, fields)
    assert answer.status_code == 400 and next(iter(fields)) in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"messages": [HI | {"tools": [{}]}]}, "tools"),
        (CHAT, block(type="video_url", video_url={"url": "data:,a", "max_frames": 2}), "max_frames"),
        (MESSAGES, {"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "task_budget"),
        (MESSAGES, block(type="tool_result", tool_use_id="a", status="running"), "status"),
        (
            MESSAGES,
            block(type="image", source={"type": "base64"}, transformations={"oversized_image": "error"}),
            "transformations",
        ),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": {}, "allowed_callers": []}]}, "allowed_callers"),
        (RESPONSES, {"tools": [{"type": "function", "name": "f", "async": True}]}, "async"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "mode"),
        (RESPONSES, {"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        (RESPONSES, {"image": {"context_compression": "enabled"}}, "context_compression"),
    ],
)
def test_a_nested_field_is_refused_by_name_too(server, path, fields, name):
    answer = ask(server, path, fields)
    assert answer.status_code == 400 and name in answer.json()["error"]["message"]


def test_tokenising_refuses_what_would_change_the_prompt_and_ignores_the_rest(server):
    for fields, status in (({"chat_template": "a"}, 400), ({"prompt": "a"}, 400), ({"max_tokens": 9}, 200)):
        assert server.http.post("/tokenize", json={"messages": [HI]} | fields).status_code == status


# The shapes that Claude Code 2.1, Codex 0.177 and opencode 1.19 send.
CACHED = {"cache_control": {"type": "ephemeral"}}
AGENTS = {
    MESSAGES: {
        "messages": [HI, said("system", [parts("Today")[0] | CACHED], output_config={"effort": "medium"})],
        "system": parts(HEADER, RULES),
        "tools": [{"name": "f", "input_schema": OBJECT, "defer_loading": True}],
        "metadata": {"user_id": "a"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    },
    RESPONSES: {
        "tools": [{"type": "function", "name": "f", "strict": False, "parameters": OBJECT}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "client_metadata": {"thread_id": "a"},
    },
    CHAT: {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": OBJECT}}],
        "tool_choice": "auto",
        "stream_options": {"include_usage": True},
    },
}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        *((path, fields | {"stream": True}) for path, fields in AGENTS.items()),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}, "thread": {"type": "create"}}),
        (
            CHAT,
            {"reasoning_effort": "low", "thinking_token_budget": 9, "verbosity": "medium", "lora_path": None},
        ),
        (RESPONSES, {"truncation": "auto", "n": 1, "stop": []}),
    ],
)
def test_agents_defaults_and_values_that_ask_for_nothing_are_accepted(server, path, fields):
    assert ask(server, path, fields).status_code == 200
