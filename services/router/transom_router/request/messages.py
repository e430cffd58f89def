"""A chat's messages."""

import re
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, ConfigDict, Field, PlainValidator, TypeAdapter, model_validator
from pydantic_core import from_json

from transom_router.request.base import Body, Json, Unsupported
from transom_router.request.parts import Content, MediaPart, read_part, simplest
from transom_router.request.tools import CUSTOM_INPUT

# Claude Code's first system block changes with each request. Gateways join it to others, on any route.
_BILLING_HEADER = re.compile(
    r"^x-anthropic-billing-header:(?: *[\w-]+=[^;\s]*(?:;|(?=\s|\Z)))+ *(?:\r?\n)*", re.MULTILINE
)
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "reasoning_text")
_PARTS: TypeAdapter[list[str | MediaPart]] = TypeAdapter(
    Annotated[list[Annotated[Any, PlainValidator(read_part)]], Field(fail_fast=True)]
)


def _read_content(content: Any) -> Content:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("it must be text or a list of parts")
    return _PARTS.validate_python(content)


def read_arguments(arguments: Any) -> Json:
    """A history may hold a call that was cut short or malformed, and its agent must be able to go on."""
    if isinstance(arguments, dict):
        return arguments
    if not isinstance(arguments, str):
        raise ValueError("it must be a JSON object, or the text of one")
    try:
        value = from_json(arguments.strip() or "{}", allow_partial="trailing-strings", allow_inf_nan=False)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


Arguments = Annotated[Json, PlainValidator(read_arguments, str | Json)]


class CalledFunction(Body):
    name: str
    arguments: Arguments = {}


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _read_custom(cls, fields: Any) -> Any:
        match fields:
            case {"type": "custom", "custom": {"name": name, **rest}}:
                function = {"name": name, "arguments": {CUSTOM_INPUT: rest.get("input") or ""}}
                return fields | {"type": "function", "function": function}
        return fields


class Message(Body):
    model_config = ConfigDict(extra="allow")  # templates read fields such as `name`
    unsupported: ClassVar[Unsupported] = {
        "function_call": (),
        "audio": (),
        "tools": ([],),
        "prefix": (False,),
        "partial": (False,),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Content, PlainValidator(_read_content, str | list[Json])] = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices(*_REASONING_FIELDS))
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str = ""
    refusal: str = ""

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")

    @model_validator(mode="before")
    @classmethod
    def _gather_reasoning(cls, fields: Any) -> Any:
        """Gateways and other vendors' clients send it back in parts."""
        if not isinstance(fields, dict) or fields.get("role") != "assistant":
            return fields
        lists = [fields.get(name) for name in ("content", "thinking_blocks", "reasoning_details")]
        thoughts = (
            "".join(map(_thought, filter(_is_thought, each))) for each in lists if isinstance(each, list)
        )
        if isinstance(parts := fields.get("content"), list):
            fields = fields | {"content": [part for part in parts if not _is_thought(part)]}
        reasoning = next(filter(None, chain(map(fields.get, _REASONING_FIELDS), thoughts)), None)
        return fields | {"reasoning_content": reasoning} if reasoning else fields

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        parts: list[str | MediaPart] = [self.content] if isinstance(self.content, str) else self.content
        if self.is_system:
            parts = [kept for part in parts if (kept := _without_billing(part)) or not part]
        self.content = simplest(parts) or self.refusal
        return self


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and str(part.get("type")).startswith(("thinking", "reasoning", "redacted_"))


def _thought(part: Json) -> str:
    return next(
        (text for text in map(part.get, ("thinking", "reasoning", "text")) if isinstance(text, str)), ""
    )


def _without_billing(part: str | MediaPart) -> str | MediaPart:
    return _BILLING_HEADER.sub("", part) if isinstance(part, str) else part


def forget_reasoning(messages: list[Message], kept_turns: int) -> None:
    """A turn is all that the assistant does between two user messages. The one under way is left whole."""
    turn, turns_with_reasoning = 0, set[int]()
    for message in reversed(messages):
        turn += message.role == "user"
        if message.reasoning_content:
            turns_with_reasoning.add(turn)
            if turn and len(turns_with_reasoning) > kept_turns:
                message.reasoning_content = ""
