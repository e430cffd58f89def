"""Each output format through the services, with the official clients of the three APIs."""

import json

import pytest

from tests.seeded.dialects import DIALECTS
from tests.seeded.reciter import Reciter
from tests.services.server import ONE_WORKER, SMALL, cached
from tests.services.shared import running

PAGE = 8
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
ARGUMENTS, ANSWER = {"n": 1, "s": ' "42"\n한'}, '{"n": 2}'
HI = {"role": "user", "content": "Hi"}
# Harmony stops after a call. Qwen puts a line break between two, which the reciter takes for a prompt's end.
PARALLEL = ("mimo", "muse", "gemma4")
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Stage:
    def __init__(self, folder, name):
        self.dialect = dialect = DIALECTS[name]
        self.thought = "" if name == "qwen3_coder" else "Hm."
        self.calls = [("f", ARGUMENTS), ("g", {})][: 2 if name in PARALLEL else 1]
        self.scripts = {
            "calls": dialect.write(self.thought, "", self.calls) + dialect.stops[1],
            "answer": dialect.write(self.thought, ANSWER, []) + dialect.stops[0],
            "at once": dialect.write("", ANSWER, []) + dialect.stops[0],
        }
        self.reciter = Reciter(folder, dialect, self.scripts.values())

    def common(self, script, **extra):
        return {"model": self.server.model, "extra_body": self.reciter.fields(self.scripts[script]) | extra}

    def chat(self, script, messages, stream=False, **fields):
        tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
        tools.append({"type": "function", "function": {"name": "g"}})
        fields = {"messages": messages, "tools": tools, "max_tokens": 99, "reasoning_effort": "high"} | fields
        completions = self.server.client.chat.completions
        if not stream:
            return completions.create(**self.common(script) | fields)
        with completions.stream(
            **self.common(script) | fields, stream_options={"include_usage": True}
        ) as events:
            return events.get_final_completion()

    def message(self, script, messages, stream, **fields):
        tools = [{"name": "f", "input_schema": SCHEMA}, {"name": "g", "input_schema": {"type": "object"}}]
        fields |= self.common(script) | {"messages": messages, "tools": tools, "max_tokens": 99}
        if not stream:
            return self.server.anthropic.messages.create(**fields)
        with self.server.anthropic.messages.stream(**fields) as events:
            return events.get_final_message()

    def respond(self, script, items, stream):
        tools = [{"type": "function", "name": "f", "parameters": SCHEMA}, {"type": "function", "name": "g"}]
        fields = {"input": items, "tools": tools, "max_output_tokens": 99, "reasoning": {"effort": "high"}}
        if not stream:
            return self.server.client.responses.create(**self.common(script), **fields)
        with self.server.client.responses.stream(**self.common(script), **fields) as events:
            return events.get_final_response()


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name == "harmony" else pytest.mark.long) for name in DIALECTS],
)
def stage(request, tmp_path_factory):
    stage = Stage(tmp_path_factory.mktemp(request.param), request.param)
    with running(stage.reciter.folder, *SMALL, *ONE_WORKER, "--kv-memory=32MiB") as stage.server:
        yield stage


def made(turn):
    return [(call.function.name, json.loads(call.function.arguments)) for call in turn.tool_calls or ()]


@both_ways
def test_a_tool_loop_in_chat_completions(stage, stream):
    opening = [HI | {"content": str(stream)}]
    first = stage.chat("calls", opening, stream)
    turn = first.choices[0].message
    assert (made(turn), first.choices[0].finish_reason) == (stage.calls, "tool_calls")
    assert (getattr(turn, "reasoning_content", None) or "", turn.content or "") == (stage.thought, "")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in turn.tool_calls]
    second = stage.chat("answer", [*opening, turn.model_dump(), *results], stream)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (ANSWER, "stop")
    assert cached(second) >= first.usage.prompt_tokens // PAGE * PAGE


@both_ways
def test_a_tool_loop_in_messages(stage, stream):
    first = stage.message("calls", [HI], stream, thinking={"type": "adaptive"})
    uses = [block for block in first.content if block.type == "tool_use"]
    assert ([(use.name, use.input) for use in uses], first.stop_reason) == (stage.calls, "tool_use")
    assert "".join(block.thinking for block in first.content if block not in uses) == stage.thought
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "ok"} for use in uses]
    history = [HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = stage.message("answer", history, stream, thinking={"type": "adaptive"})
    assert (second.content[-1].text, second.stop_reason) == (ANSWER, "end_turn")
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= prompt // PAGE * PAGE
    assert [block.text for block in stage.message("at once", [HI], stream).content] == [ANSWER]


@both_ways
def test_a_tool_loop_in_responses(stage, stream):
    first = stage.respond("calls", [HI], stream)
    calls = [item for item in first.output if item.type == "function_call"]
    assert [(call.name, json.loads(call.arguments)) for call in calls] == stage.calls
    assert "".join(item.content[0].text for item in first.output if item not in calls) == stage.thought
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls]
    second = stage.respond("answer", [HI, *(item.model_dump() for item in first.output), *results], stream)
    assert second.output_text == ANSWER
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens // PAGE * PAGE


@both_ways
def test_a_model_that_would_answer_makes_the_call_that_is_named(stage, stream):
    schema = {
        "properties": {key: {"const": value} for key, value in ARGUMENTS.items()},
        "required": [*ARGUMENTS],
    }
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    named = {"type": "function", "function": {"name": "f"}}
    [choice] = stage.chat("answer", [HI], stream, tools=[tool], tool_choice=named, max_tokens=999).choices
    assert (made(choice.message), choice.finish_reason) == ([("f", ARGUMENTS)], "tool_calls")


def test_a_schema_holds_the_answer_after_its_reasoning(stage):
    def answer(value):
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": {"n": value}}}}
        return stage.chat("answer", [HI], tools=[], response_format=form, max_tokens=999).choices[0].message

    assert (getattr(answer(2), "reasoning_content", None) or "", answer(2).content) == (stage.thought, ANSWER)
    assert json.loads(answer(3).content) == {"n": 3}


def test_a_model_that_would_call_cannot_when_no_call_is_wanted(stage):
    """Without tools, no call would be read anyway. So it is the tokens that show it."""
    script = stage.reciter.scripts[stage.scripts["calls"]]
    common = stage.common("calls", return_token_ids=True)
    for mode in ("auto", "none"):
        [choice] = stage.chat("calls", [HI], tool_choice=mode, max_tokens=len(script), **common).choices
        assert (choice.token_ids == script, bool(choice.message.tool_calls)) == (mode == "auto",) * 2
