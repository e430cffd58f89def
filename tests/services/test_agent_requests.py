"""What coding agents send beyond plain messages and functions, through real services."""

import json
import re
from itertools import count
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.encoder.samples import image_file, picture
from tests.encoder.web import part
from tests.seeded import agent_mimo
from tests.seeded.agent_mimo import QUESTION, SYSTEM, THOUGHTS, TOOLS
from tests.services.server import ids
from tests.services.test_agents import (
    ANTHROPIC_TOOLS,
    OPENING,
    PAGE,
    RESPONSES_TOOLS,
    both_ways,
    chat,
    message,
    respond,
)

pytestmark = pytest.mark.xdist_group("agent_server")
CONTEXT, SALTS = 4096, count()
HI = [{"role": "user", "content": "Hi"}]
PICTURE = part("image", image_file(picture(32, 32)))["image_url"]["url"]
PATCH = {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /[a-c]{3}/ "\\n"'}
NO_THINKING = {"reasoning": {"effort": "none"}}


@pytest.fixture(scope="module")
def server(agent_server):
    return agent_server


@pytest.fixture
def extra():
    return {"temperature": 0, "cache_salt": f"requests {next(SALTS)}"}


@pytest.fixture(scope="module")
def token(server):
    return lambda text: server.http.post("/tokenize", json={"prompt": text}).json()["tokens"][0]


@pytest.fixture
def ponders(extra, token):
    """The model can neither close its reasoning nor end."""
    banned = ("</think>", "<tool_call>", "<|im_end|>")
    return extra | {"logit_bias": {token(text): -100 for text in banned}, "ignore_eos": True}


def events_of(server, body):
    answer = server.http.post("/v1/responses", json=body | {"stream": True})
    events = [json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: ")]
    assert answer.status_code == 200, answer.text
    return events


def typed_events_of(server, body):
    return pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events_of(server, body))


def streamed(events, name):
    return "".join(event.delta for event in events if event.type == f"response.{name}.delta")


def test_the_server_answers_to_its_aliases_and_no_other_name(server, extra):
    assert chat(server, extra, model="gpt-4o-mini", max_tokens=1).model == server.model
    assert message(server, extra, model="claude-haiku-9", max_tokens=1).usage.output_tokens == 1
    card = server.client.models.retrieve("claude-opus-9")
    assert (card.id, card.input_modalities, card.supports_reasoning) == (server.model, ["text"], True)
    with pytest.raises(openai.NotFoundError, match="--model-alias"):
        chat(server, extra, model="gpt-4o")


def test_only_the_allowed_origin_may_call_from_a_browser(server):
    def preflight(origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
        return server.http.options("/v1/chat/completions", headers={"Origin": origin} | asked)

    allowed = preflight(origin := "http://localhost:5173")
    assert allowed.is_success and allowed.headers["access-control-allow-origin"] == origin
    assert "access-control-allow-origin" not in preflight("http://localhost:5174").headers
    for body, status in (({"messages": HI, "max_tokens": 1, "stream": True}, 200), ({}, 400)):
        answer = server.http.post("/v1/chat/completions", json=body, headers={"Origin": origin})
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (status, origin)


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/v1/audio/speech", "speech is not served"),
        ("/v1/messages/batches", "batches are not served"),
        ("/v1/responses/resp_1/cancel", "send the whole history"),
        ("/v1/v1/messages", "without /v1"),
        ("/chat/completions", "ends in one /v1"),
        ("/v1/other", "/openapi.json"),
    ],
)
def test_a_route_that_is_not_served_says_why(server, path, reason):
    answer = server.http.post(path, json={})
    assert answer.status_code == 404 and re.search(f"{path}: .*{reason}", answer.json()["error"]["message"])


def test_an_output_cap_is_cut_to_the_context_and_a_full_context_is_named(server, extra):
    extra |= {"ignore_eos": True}
    long = [{"role": "user", "content": "x" * (CONTEXT - 100)}]
    assert chat(server, extra, messages=long, tools=[], max_tokens=CONTEXT).usage.total_tokens == CONTEXT
    fields = {"input": long, "tools": [], "max_output_tokens": 10**6}
    assert respond(server, extra, **fields).usage.total_tokens == CONTEXT
    reasons = [message(server, extra, messages=long, tools=[], max_tokens=n).stop_reason for n in (999, 2, 0)]
    assert reasons == ["model_context_window_exceeded", "max_tokens", "max_tokens"]


@pytest.mark.parametrize("length", [CONTEXT, 20 * CONTEXT, 10**6])
def test_an_overflow_has_the_words_on_which_clients_compact(server, extra, length):
    long, words = [{"role": "user", "content": "x" * length}], f"maximum context length is {CONTEXT} tokens"
    for ask, fields in ((chat, {"messages": long, "stream": True}), (respond, {"input": long})):
        with pytest.raises(openai.BadRequestError, match=f"This model's {words}") as refusal:
            ask(server, extra, **fields)
        assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError) as refusal:
        message(server, extra, True, messages=long)
    counted = rf"\d+ tokens > {CONTEXT} maximum" if length == CONTEXT else ".+"
    assert re.fullmatch(f"prompt is too long: {counted}", refusal.value.body["error"]["message"])
    *_, failed, _ = events_of(server, {"input": long})
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "context_length_exceeded",
    )


def test_codex_is_interrupted_by_a_full_context_only_while_it_has_turns_to_compact(server, extra):
    def ending(length, *, earlier=({"role": "assistant", "content": "Yes"},), kind="turn"):
        codex = {"client_metadata": {"x-codex-turn-metadata": json.dumps({"request_kind": kind})}}
        asked = {"input": [*HI, *earlier, {"role": "user", "content": "x" * length}], "ignore_eos": True}
        response = [e for e in events_of(server, asked | codex | extra) if "response" in e][-1]["response"]
        return response["error"]["code"] if response["error"] else response["incomplete_details"]["reason"]

    assert ending(CONTEXT) == ending(CONTEXT - 120) == "interrupted"
    assert ending(CONTEXT, earlier=()) == ending(CONTEXT, kind="compaction") == "context_length_exceeded"
    assert ending(CONTEXT - 120, earlier=()) == "max_output_tokens"


@both_ways
def test_a_thinking_budget_closes_the_reasoning_and_an_answer_follows(server, ponders, stream):
    thinking = {"type": "enabled", "budget_tokens": 64}
    answer = message(server, ponders, stream, max_tokens=80, thinking=thinking)
    assert [block.type for block in answer.content] == ["thinking", "text"]
    assert (answer.usage.output_tokens, answer.stop_reason) == (80, "max_tokens")


def test_the_answer_after_a_budget_is_what_the_model_says_after_its_closed_reasoning(server, ponders, token):
    def computed():
        return sum(server.metric("computed_tokens_total", worker["url"]) for worker in server.workers())

    before, asked = computed(), ponders | {"thinking_token_budget": 50, "return_token_ids": True}
    answer = chat(server, asked, max_tokens=70, logprobs=True)
    thought = answer.usage.completion_tokens_details.reasoning_tokens
    assert 47 <= thought <= 50 and ids(answer).index(token("</think>")) == thought - 1
    assert len(answer.choices[0].logprobs.content) == 70 and answer.kv_report["migrations"] == 0
    assert answer.kv_report["prefill_worker"]
    server.wait_until_idle()
    assert computed() - before <= answer.usage.total_tokens + 4 * PAGE  # what it ran ahead, and a page again
    prompt = server.http.post("/tokenize", json={"messages": OPENING, "tools": TOOLS}).json()["tokens"]
    rest = server.complete(prompt + ids(answer)[:thought], 70 - thought, ponders | {"cache_salt": "apart"})
    assert ids(rest) == ids(answer)[thought:]


def test_a_budget_hands_over_to_a_grammar_and_leaves_shorter_reasoning_alone(server, extra, token):
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    [cut] = chat(server, extra | {"thinking_token_budget": 8}, **forced).choices
    assert THOUGHTS[0][:-3].startswith(cut.message.reasoning_content) and cut.message.tool_calls
    [whole] = chat(server, extra | {"thinking_token_budget": 20}).choices
    assert (whole.message.reasoning_content, whole.finish_reason) == (THOUGHTS[0], "tool_calls")


@pytest.mark.parametrize(("effort", "most"), [("minimal", 10), ("low", 20), ("medium", 40), ("high", 80)])
def test_effort_bounds_the_reasoning_in_every_api(server, ponders, effort, most):
    by_chat = chat(server, ponders, max_tokens=80, reasoning_effort=effort)
    assert most - 3 <= (thought := by_chat.usage.completion_tokens_details.reasoning_tokens) <= most
    by_responses = respond(server, ponders, max_output_tokens=80, reasoning={"effort": effort})
    assert by_responses.usage.output_tokens_details.reasoning_tokens == thought
    fields = {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
    by_messages = message(server, ponders, max_tokens=80, **fields)
    assert by_messages.content[0].thinking == by_chat.choices[0].message.reasoning_content


def test_reasoning_comes_as_a_summary_too_if_one_is_asked_for(server, extra):
    asked = {"instructions": SYSTEM, "input": QUESTION, "tools": RESPONSES_TOOLS} | extra
    events = typed_events_of(server, asked | {"reasoning": {"summary": "auto"}})
    thought = events[-1].response.output[0]
    texts = {streamed(events, "reasoning_summary_text"), thought.summary[0].text, thought.content[0].text}
    assert texts == {THOUGHTS[0]}
    assert (
        respond(server, extra, True, reasoning={"summary": "auto"}).output[0].summary[0].text == THOUGHTS[0]
    )
    assert not respond(server, extra).output[0].summary


def test_a_function_can_be_called_beside_hosted_and_custom_tools(server, extra):
    tools = [{"type": "web_search"}, {"type": "custom", "name": "patch"}, RESPONSES_TOOLS[1]]
    choice = {"type": "function", "name": "add"}
    answer = respond(server, extra, tools=tools, tool_choice=choice, max_output_tokens=40, **NO_THINKING)
    assert [(item.type, item.name) for item in answer.output] == [("function_call", "add")]
    space = {"type": "namespace", "name": "maths", "description": "Sums", "tools": tools[2:]}
    items = [{"type": "additional_tools", "role": "developer", "tools": [space]}, *HI]
    fields = {"input": items, "tools": [], "tool_choice": "required", "max_output_tokens": 40}
    call = respond(server, extra, **fields, **NO_THINKING).output[0]
    assert (call.namespace, call.name) == ("maths", "add")


def test_a_custom_tool_gets_bare_text_that_follows_its_grammar(server, extra):
    patch = {"type": "custom", "name": "patch", "format": PATCH}
    asked = {"input": "Hi", "tools": [patch], "tool_choice": {"type": "custom", "name": "patch"}}
    events = typed_events_of(server, asked | extra | NO_THINKING)
    [call] = events[-1].response.output
    assert call.type == "custom_tool_call" and re.fullmatch(r"\+[a-c]{3}\n", call.input)
    assert streamed(events, "custom_tool_call_input") == call.input
    nested = {"name": "patch", "format": {"type": "grammar", "grammar": PATCH}}
    fields = {"tools": [{"type": "custom", "custom": nested}], "reasoning_effort": "none", "messages": HI}
    [choice] = chat(
        server, extra, tool_choice={"type": "custom", "custom": {"name": "patch"}}, **fields
    ).choices
    assert [each.custom.input for each in choice.message.tool_calls] == [call.input]


def test_a_search_for_tools_comes_as_its_own_item_and_what_it_finds_can_be_called(server, extra):
    query = {"type": "object", "properties": {"query": {"const": "sums"}}, "required": ["query"]}
    tools = [{"type": "tool_search", "execution": "client", "description": "Finds", "parameters": query}]
    asked = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False} | NO_THINKING
    first = Response.model_validate(
        server.http.post("/v1/responses", json=asked | extra | {"input": HI}).json()
    )
    [call] = first.output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "sums"})
    one = {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]}
    add = {"type": "function", "name": "add", "parameters": one, "defer_loading": True}
    found = [{"type": "namespace", "name": "maths", "description": "", "tools": [add]}]
    history = [*HI, call, {"type": "tool_search_output", "call_id": call.call_id, "tools": found}]
    asked["tool_choice"] = {"type": "function", "namespace": "maths", "name": "add"}
    second = respond(server, extra, input=history, instructions=None, **asked)
    assert [(c.namespace, c.name, c.arguments) for c in second.output] == [("maths", "add", '{"n": 1}')]
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens // PAGE * PAGE


CALLED = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "write", "input": {}}]}


def result(*blocks):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": blocks}]}


@pytest.mark.parametrize(
    "later",
    [
        [CALLED, result({"type": "tool_reference", "tool_name": "count"})],
        [
            {"role": "assistant", "content": "Yes"},
            *HI,
            {
                "role": "system",
                "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "count"}}],
            },
        ],
    ],
    ids=["found", "announced"],
)
def test_a_tool_that_is_loaded_late_keeps_the_prefix_and_can_be_called(server, extra, later):
    first = message(server, extra, max_tokens=1)
    one = {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]}
    tools = [
        ANTHROPIC_TOOLS[0],
        {"name": "count", "input_schema": one, "defer_loading": True},
        ANTHROPIC_TOOLS[1],
    ]
    choice = {"type": "tool", "name": "count"}
    second = message(server, extra, messages=[OPENING[1], *later], tools=tools, tool_choice=choice)
    assert [(call.name, call.input) for call in second.content] == [("count", {"n": 1})]
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens // PAGE * PAGE


def test_a_follow_up_whose_tools_are_shuffled_still_hits(server, extra):
    first = chat(server, extra, max_tokens=1)
    history = [*OPENING, {"role": "assistant", "content": "Yes"}, *HI]
    second = chat(server, extra, messages=history, tools=TOOLS[::-1], max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens // PAGE * PAGE


def test_a_conversation_goes_on_after_screenshots_and_a_pdf_that_the_model_cannot_read(server, extra):
    def block(kind, media_type, data):
        return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}

    files = [block("image", "image/png", "A" * (5 << 20))] * 2 + [
        block("document", "application/pdf", "JVBE")
    ]
    assert message(
        server, extra, messages=[*HI, CALLED, result(*files), *HI], max_tokens=1
    ).usage.output_tokens
    call = {"type": "function_call", "call_id": "1", "name": "write", "arguments": "{}"}
    output = {
        "type": "function_call_output",
        "call_id": "1",
        "output": [{"type": "input_image", "image_url": PICTURE}],
    }
    answer = respond(server, extra, input=[*HI, call, output], instructions=None, max_output_tokens=1)
    note = {"role": "tool", "content": "[An image was left out: this model cannot read it.]"}
    called = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "write", "arguments": {}}}],
    }
    expected = agent_mimo.reference_tokens(
        Path(server.model), [*HI, called, note], add_generation_prompt=True
    )
    counted = server.client.responses.input_tokens.count(input=[*HI, call, output], tools=RESPONSES_TOOLS)
    assert answer.usage.input_tokens == counted.input_tokens == len(expected)
