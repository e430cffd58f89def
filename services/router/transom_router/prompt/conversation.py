"""Turns a chat into the variables of a chat template."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from transom_router.request.base import Json
from transom_router.request.messages import Message

Content = str | list[Json]

_TOOL_INSTRUCTIONS = """You can call these functions:
{}
To call one, write this, once for each call. Each result comes back between <tool_response> tags.
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def in_call_order(messages: Sequence[Message]) -> Iterator[Message]:
    """Templates show no ids, so a model pairs results with its calls by their order."""
    places: dict[str, int] = {}
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        turns = list(run)
        if not is_result:
            places = {call.id: place for place, call in enumerate(turns[-1].tool_calls)}
        elif all(result.tool_call_id in places for result in turns):
            turns.sort(key=lambda result: places[result.tool_call_id])
        yield from turns


def to_fields(message: Message, content: Content) -> Json:
    fields: Json = {"role": "system" if message.is_system else message.role, "content": content}
    text = "".join(part.get("text", "") for part in as_parts(content))
    # Without the field, templates take all before any closing think tag for reasoning.
    if message.reasoning_content or ("</think>" in text and not text.lstrip().startswith("<think>")):
        fields["reasoning_content"] = message.reasoning_content
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": dict(call.function)}
            for call in message.tool_calls
        ]
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    return fields | (message.model_extra or {})


def describe_tools(messages: Sequence[Json], tools: Sequence[Json], has_system: bool) -> list[Json]:
    """For a template that knows no tools: they, the calls and the results become text in the JSON form."""
    described: list[Json] = []
    after_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := message.get("tool_calls"):
            written = (f"<tool_call>\n{_dump(call['function'])}\n</tool_call>" for call in calls)
            content = join(content, "\n".join(written))
        if role == "tool":
            content = join("<tool_response>\n", content, "\n</tool_response>")
        if after_result and role in ("tool", "user"):  # many templates want roles to alternate
            described[-1]["content"] = join(described[-1]["content"], "\n", content)
        else:
            rest = {name: value for name, value in message.items() if name != "tool_calls"}
            described.append(rest | {"role": "user" if role == "tool" else role, "content": content})
        after_result = role == "tool"
    if tools:
        instructions = _TOOL_INSTRUCTIONS.format("\n".join(_dump(tool["function"]) for tool in tools))
        if described[0]["role"] == "system":
            described[0]["content"] = join(described[0]["content"], "\n\n", instructions)
        else:
            described.insert(0, {"role": "system" if has_system else "user", "content": instructions})
    return described


def as_parts(content: Content) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def join(*contents: Content) -> Content:
    """Texts that meet become one part, since a template may trim parts or put something between them."""
    if all(isinstance(content, str) for content in contents):
        return "".join(map(str, contents))
    runs: list[list[Json]] = []
    for parts in map(as_parts, contents):
        for index, part in enumerate(parts):
            if not index and runs and "text" in runs[-1][0] and "text" in part:
                runs[-1].append(part)
            else:
                runs.append([part])
    return [run[0] | ({"text": "".join(part["text"] for part in run)} if run[1:] else {}) for run in runs]


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
