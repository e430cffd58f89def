"""Fits the turns that agents send to a template that allows fewer orders of them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from transom_router.prompt.conversation import join
from transom_router.prompt.template_traits import ChatTemplate
from transom_router.request.base import Json
from transom_router.request.messages import Message
from transom_router.request.parts import on_new_lines


def place_system_messages(
    messages: Sequence[Message], template: ChatTemplate, has_tools: bool
) -> list[Message]:
    """One that a template would refuse, drop or move stays in its place, as the user's or a tool's text.

    Moved to the start, it would spoil the cache. As a turn of its own, it would make some templates drop the
    reasoning before it.
    """
    in_place = template.shows_system("system", has_tools)
    turns: list[list[Message]] = []
    for message in _after_results(messages):
        if message.is_system and not in_place and turns and turns[-1][0].role != "assistant":
            turns[-1].append(message)
        else:
            turns.append([message])
    placed = [
        first.model_copy(update={"content": on_new_lines(*(m.content for m in (first, *rest)))})
        if rest
        else first
        for first, *rest in turns
    ]
    return [
        message.model_copy(update={"role": "user"})
        if message.is_system and not template.shows_system("system" if index else "first system", has_tools)
        else message
        for index, message in enumerate(placed)
    ]


def _after_results(messages: Iterable[Message]) -> Iterator[Message]:
    """Templates expect results just after their calls."""
    held, has_called = list[Message](), False
    for message in messages:
        if message.role == "tool":
            yield message
        elif message.is_system and has_called:
            held.append(message)
        else:
            yield from (*held, message)
            held, has_called = [], bool(message.tool_calls)
    yield from held


def alternate(messages: Iterable[Json]) -> list[Json]:
    """The user begins, and neither speaks twice in a row."""
    turns: list[Json] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        same = list(run)
        if role == "assistant" and all(turn["role"] == "system" for turn in turns):
            turns.append({"role": "user", "content": ""})
        if role in ("user", "assistant") and not any("tool_calls" in message for message in same[:-1]):
            contents = [each for message in same for each in ("\n\n", message["content"])]
            same = [same[-1] | {"content": join(*contents[1:])}]
        turns += same
    return turns
