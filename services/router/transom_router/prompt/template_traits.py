"""What a chat template can show. It is found by trial, since one may take parts in some messages only."""

from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Literal

from transom.checkpoint.tokenizer import read_named_tokens
from transom_router.formats.format import Format, Sample
from transom_router.formats.outputs import format_of
from transom_router.prompt.conversation import Content, as_parts
from transom_router.prompt.template import compile_template, template_source
from transom_router.request.base import Json

Place = Literal["first system", "system", "user", "assistant", "calling", "tool"]

_EARLIER, _FIRST, _SECOND = "Earlier7f3a", "First7f3a", "Second7f3a"
_TRIAL_TIME = datetime(2000, 1, 1)
_USER: Json = {"role": "user", "content": "a"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
_CALLING: Json = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Json = {"role": "tool", "tool_call_id": _CALL["id"], "content": "a"}
_TOOL = {"name": "f", "description": "a", "parameters": {"type": "object", "properties": {}}}
# A conversation for each place, and which of its messages is on trial.
_TRIALS: dict[Place, tuple[list[Json], int]] = {
    "first system": ([{"role": "system"}, _USER], 0),
    "system": ([{"role": "user", "content": _EARLIER}, {"role": "system"}], 1),
    "user": ([_USER], 0),
    "assistant": ([_USER, {"role": "assistant"}, _USER], 1),
    "calling": ([_USER, _CALLING, _RESULT], 1),
    "tool": ([_USER, _CALLING, _RESULT], 2),
}


def read_format(folder: Path) -> type[Format]:
    """It follows from the template, whatever the family of the weights."""
    for_tools = template_source(folder, "tool_use")
    source, shown = for_tools or template_source(folder) or "", ""
    template = compile_template(source, read_named_tokens(folder))
    call = _CALL | {"function": {"name": "f", "arguments": {"KEY": "VALUE"}}}
    turn = {"reasoning_content": "THOUGHT", "content": "TEXT", "tool_calls": [call]}
    messages = [_USER, _CALLING | turn, _RESULT]
    with suppress(Exception):  # a template is a program, and refuses in any way
        tools = [{"type": "function", "function": _TOOL}]
        shown = template.render(messages=messages, tools=tools, strftime_now=_TRIAL_TIME.strftime)
    return format_of(Sample(source, shown, is_for_tools=bool(for_tools)))


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: dict[str, str], form: Format, *, is_for_tools: bool = False
    ) -> None:
        self._template = compile_template(source, special_tokens)
        self.knows_tools = is_for_tools or form.knows_tools(source)
        self.reasons, self.reads_effort = form.reasons(source), form.reads_effort(source)
        self.reads_date = "strftime_now" in source
        self.reads_parts, self.shows_system = cache(self._reads_parts), cache(self._shows_system)
        self._needs_parts = False  # for the trials that decide it
        self._needs_parts = self._drops("user", False) and self._reads_parts("user", False)
        self.needs_alternation = self._render_or_none([_USER, _USER], False) is None

    def render(self, messages: list[Json], variables: Json, now: datetime) -> str:
        if self._needs_parts:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        usual = {"tools": None, "documents": None, "strftime_now": now.strftime}
        return self._template.render(usual | variables, messages=messages)

    def place_of(self, role: str, *, is_first: bool, has_calls: bool) -> Place:
        """To a template that knows no tools, calls are an assistant's text, and results a user's."""
        if role in ("system", "developer"):
            return "first system" if is_first else "system"
        if role == "assistant":
            return "calling" if has_calls and self.knows_tools else "assistant"
        return "tool" if role == "tool" and self.knows_tools else "user"

    def _reads_parts(self, place: Place, has_tools: bool) -> bool:
        """Others fail on a list, show only its first part, or print it whole."""
        parts = [{"type": "text", "text": text, "unread7f3a": ""} for text in (_FIRST, _SECOND)]
        shown = self._try(place, parts, has_tools) or ""
        return _FIRST in shown and _SECOND in shown and "unread7f3a" not in shown

    def _shows_system(self, place: Place, has_tools: bool) -> bool:
        """In its place. Others refuse it, leave it out, move it to the start, or change the start."""
        shown = self._try(place, _FIRST, has_tools) or ""
        if place == "system":
            alone = self._render_or_none(_TRIALS[place][0][:1], has_tools) or shown
            later = [_USER, *(_USER | {"role": role} for role in ("assistant", "system", "user"))]
            is_refused_later = self._render_or_none(later, has_tools) is None
            if is_refused_later or not shown.startswith(alone.partition(_EARLIER)[0]):
                return False
        return shown.find(_FIRST) > shown.find(_EARLIER)

    def _drops(self, place: Place, has_tools: bool) -> bool:
        shown = self._try(place, _FIRST, has_tools)
        return shown is not None and _FIRST not in shown

    def _try(self, place: Place, content: Content, has_tools: bool) -> str | None:
        conversation, tried = _TRIALS[place]
        messages = [m | {"content": content} if i == tried else m for i, m in enumerate(conversation)]
        return self._render_or_none(messages, has_tools)

    def _render_or_none(self, messages: list[Json], has_tools: bool) -> str | None:
        tools = [{"type": "function", "function": _TOOL}] if has_tools and self.knows_tools else None
        with suppress(Exception):  # a template is a program, and refuses in any way
            return self.render(messages, {"tools": tools, "add_generation_prompt": True}, _TRIAL_TIME)
        return None
