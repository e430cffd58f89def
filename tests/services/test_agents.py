"""The official clients, against a small MiMo that is overfitted to one dialogue."""

import json
from itertools import count
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.seeded import agent_mimo
from tests.seeded.agent_mimo import (
    ANSWER,
    CALLS,
    FUNCTIONS,
    PREFACE,
    QUESTION,
    RESULTS,
    SYSTEM,
    THOUGHTS,
    TOOLS,
)
from tests.services.server import cached

pytestmark = pytest.mark.xdist_group("agent_server")
PAGE, SALTS = 8, count()
OPENING = agent_mimo.DIALOGUE[:2]
ANTHROPIC_TOOLS = [{"name": f["name"], "input_schema": f["parameters"]} for f in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    sure: bool


@pytest.fixture(scope="module")
def server(agent_server):
    return agent_server


@pytest.fixture
def extra():
    return {"temperature": 0, "cache_salt": str(next(SALTS))}


def chat(server, extra, stream=False, **fields):
    fields = {
        "model": server.model,
        "messages": OPENING,
        "tools": TOOLS,
        "max_tokens": 300,
        "extra_body": extra,
    } | fields
    if not stream:
        return server.client.chat.completions.create(**fields)
    with server.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
        return events.get_final_completion()


def message(server, extra, stream=False, **fields):
    usual = {"system": SYSTEM, "messages": OPENING[1:], "tools": ANTHROPIC_TOOLS, "max_tokens": 20_000}
    fields = usual | {"model": server.model, "extra_body": extra} | fields
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def respond(server, extra, stream=False, **fields):
    usual = {"instructions": SYSTEM, "input": QUESTION, "tools": RESPONSES_TOOLS, "max_output_tokens": 300}
    fields = usual | {"model": server.model, "extra_body": extra} | fields
    if not stream:
        return server.client.responses.create(**fields)
    with server.client.responses.stream(**fields) as events:
        return events.get_final_response()


def last_page(tokens):
    """The last token that a turn generates has no KV."""
    return (tokens - 1) // PAGE * PAGE


def made(choice):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()
    ]


@both_ways
def test_a_tool_loop_in_chat_completions_hits_the_cache(server, extra, stream):
    first = chat(server, extra, stream)
    turn = first.choices[0].message
    assert (turn.reasoning_content, turn.content, made(first.choices[0])) == (THOUGHTS[0], PREFACE, CALLS)
    assert first.choices[0].finish_reason == "tool_calls"
    assert first.usage.completion_tokens_details.reasoning_tokens == len(THOUGHTS[0]) + 2
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": result}
        for call, result in zip(turn.tool_calls, RESULTS, strict=True)
    ]
    server.wait_until_idle()
    second = chat(server, extra, stream, messages=[*OPENING, turn.model_dump(), *reversed(results)])
    [last] = second.choices
    assert (last.message.reasoning_content, last.message.content, last.finish_reason) == (
        THOUGHTS[1],
        ANSWER,
        "stop",
    )
    assert cached(second) == last_page(first.usage.total_tokens)


@both_ways
def test_a_tool_loop_in_anthropics_messages_hits_the_cache(server, extra, stream):
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    first = message(server, extra, stream, **thinking)
    thought, preface, *calls = first.content
    assert (thought.thinking, preface.text, [(c.name, c.input) for c in calls]) == (
        THOUGHTS[0],
        PREFACE,
        CALLS,
    )
    assert first.stop_reason == "tool_use" and thought.signature
    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": r}
        for c, r in zip(calls, RESULTS, strict=True)
    ]
    history = [
        OPENING[1],
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", SYSTEM)]
    server.wait_until_idle()
    second = message(server, extra, stream, messages=history, system=system, **thinking)
    assert (second.content[1].text, second.stop_reason) == (ANSWER, "end_turn")
    assert second.usage.cache_read_input_tokens == last_page(
        first.usage.input_tokens + first.usage.output_tokens
    )
    counted = server.anthropic.messages.count_tokens(
        model=server.model, system=SYSTEM, messages=history, tools=ANTHROPIC_TOOLS, **thinking
    )
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


@both_ways
def test_a_tool_loop_in_responses_hits_the_cache(server, extra, stream):
    first = respond(server, extra, stream, include=["reasoning.encrypted_content"])
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == (THOUGHTS[0], PREFACE, "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": result}
        for call, result in zip(calls, RESULTS, strict=True)
    ]
    thought.content = None if stream else thought.content  # as clients that keep only the opaque form send it
    server.wait_until_idle()
    second = respond(server, extra, stream, input=[OPENING[1], *first.output, *results])
    assert second.output_text == ANSWER
    assert second.usage.input_tokens_details.cached_tokens == last_page(first.usage.total_tokens)


def test_every_event_has_the_fields_that_the_clients_declare(server, extra):
    def events(path, body):
        lines = server.http.post(path, json=body | extra | {"stream": True}).text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]

    asked = {"instructions": SYSTEM, "input": QUESTION, "tools": RESPONSES_TOOLS}
    seen = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events("/v1/responses", asked))
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    cut = server.http.post("/v1/responses", json=asked | extra | {"max_output_tokens": 4}).json()
    assert Response.model_validate(cut).incomplete_details.reason == "max_output_tokens"
    asked = {
        "system": SYSTEM,
        "messages": OPENING[1:],
        "tools": ANTHROPIC_TOOLS,
        "thinking": {"type": "adaptive"},
    }
    kinds = pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent])
    seen = kinds.validate_python(events("/anthropic/v1/messages?beta=true", asked))
    assert [event.index for event in seen if event.type == "content_block_stop"] == [0, 1, 2, 3]


def test_a_structured_answer_in_every_api(server, extra):
    common = {
        "model": server.model,
        "extra_body": extra | {"chat_template_kwargs": {"enable_thinking": False}},
    }
    answers = [server.client.chat.completions.parse(**common, messages=OPENING, response_format=Verdict)]
    with server.client.chat.completions.stream(**common, messages=OPENING, response_format=Verdict) as stream:
        answers.append(stream.get_final_completion())
    verdicts = [answer.choices[0].message.parsed for answer in answers]
    with server.client.responses.stream(**common, input=OPENING, text_format=Verdict) as stream:
        verdicts.append(stream.get_final_response().output_parsed)
    asked = {"system": SYSTEM, "messages": OPENING[1:], "max_tokens": 300, "output_format": Verdict}
    verdicts.append(server.anthropic.messages.parse(**common, **asked).parsed_output)
    with server.anthropic.messages.stream(**common, **asked) as stream:
        verdicts.append(stream.get_final_message().parsed_output)
    assert isinstance(verdicts[0], Verdict) and verdicts == verdicts[:1] * 5


def test_tool_choice_and_parallel_calls(server, extra):
    assert made(chat(server, extra, parallel_tool_calls=False).choices[0]) == CALLS[:1]
    [refused] = chat(server, extra, tool_choice="none").choices
    assert refused.message.content.startswith(PREFACE) and "<tool_call>" not in refused.message.content
    assert not refused.message.tool_calls
    [named] = chat(server, extra, tool_choice={"type": "function", "function": {"name": "add"}}).choices
    assert named.message.reasoning_content == THOUGHTS[0] and not named.message.content
    assert [call.function.name for call in named.message.tool_calls] == ["add"]
    assert [made(choice) for choice in chat(server, extra, True, n=2).choices] == [CALLS] * 2


@pytest.mark.parametrize("combination", ["allOf", "anyOf", "oneOf"])
def test_arguments_get_the_types_that_a_combination_of_schemas_gives(server, extra, combination):
    """The template shows only the names, so the model is asked just what it has learnt."""

    def untyped(function):
        names = {name: {} for name in function["parameters"]["properties"]}
        parts = [{"$ref": "#/$defs/typed"}, {"required": ["other"] if combination != "allOf" else []}]
        schema = {"properties": names, combination: parts, "$defs": {"typed": function["parameters"]}}
        return {"type": "function", "function": function | {"parameters": schema}}

    assert made(chat(server, extra, tools=list(map(untyped, FUNCTIONS))).choices[0]) == CALLS


def test_the_stream_helper_takes_choices_that_begin_at_different_times(server, extra):
    for seed in range(6):
        sampled = extra | {"temperature": 2, "seed": seed, "ignore_eos": True}
        with pytest.raises(openai.LengthFinishReasonError) as ended:
            chat(server, sampled, True, n=4, max_tokens=6, stop="zzzz")
        assert [choice.index for choice in ended.value.completion.choices] == [0, 1, 2, 3]


def test_a_call_comes_back_with_its_namespace(server, extra):
    function = {"type": "function", "name": "add", "parameters": {"type": "object", "properties": {}}}
    space = {"type": "namespace", "name": "maths", "description": "", "tools": [function]}
    fields = {"tools": [space], "tool_choice": "required", "parallel_tool_calls": False}
    [call] = respond(server, extra, reasoning={"effort": "none"}, **fields).output
    assert (call.namespace, call.name, call.arguments) == ("maths", "add", "{}")


@pytest.mark.parametrize(
    "switch",
    [
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"enable_thinking": False},
        {"reasoning_effort": "none"},
    ],
)
def test_each_switch_turns_thinking_off(server, switch):
    tokens = server.http.post("/tokenize", json={"messages": OPENING, "tools": TOOLS} | switch).json()[
        "tokens"
    ]
    assert tokens == agent_mimo.reference_tokens(
        Path(server.model), OPENING, add_generation_prompt=True, enable_thinking=False
    )


def test_a_last_assistant_message_is_continued_and_a_stop_sequence_is_named(server, extra):
    blocks = [{"type": "thinking", "thinking": THOUGHTS[0], "signature": ""}, {"type": "text", "text": "On"}]
    history = [OPENING[1], {"role": "assistant", "content": blocks}]
    answer = message(server, extra, messages=history, stop_sequences=["."])
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (" it", "stop_sequence", ".")


def test_a_call_that_is_cut_short_ends_with_length_and_can_be_sent_back(server, extra):
    [cut] = chat(server, extra, max_tokens=58).choices
    [call] = cut.message.tool_calls
    assert cut.finish_reason == "length" and call.function.arguments.startswith('{"text": "\\n')
    result = {"role": "tool", "tool_call_id": call.id, "content": "bad JSON"}
    assert (
        chat(server, extra, messages=[*OPENING, cut.message, result], max_tokens=1).usage.completion_tokens
        == 1
    )


def test_what_is_not_supported_is_named_in_each_apis_own_shape(server, extra):
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
        respond(server, extra, previous_response_id="resp_1")
    with pytest.raises(openai.BadRequestError, match="'web_search', which this server cannot run"):
        respond(
            server,
            extra,
            tools=[*RESPONSES_TOOLS, {"type": "web_search"}],
            tool_choice={"type": "web_search"},
        )
    with pytest.raises(openai.BadRequestError, match="'other' is not in tools"):
        chat(server, extra, tool_choice={"type": "function", "function": {"name": "other"}})
    with pytest.raises(anthropic.BadRequestError, match=r"tools\.0: 'costum' is not the type") as refusal:
        message(server, extra, tools=[ANTHROPIC_TOOLS[0] | {"type": "costum"}])
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
