"""A chat's messages."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, ConfigDict, Field, PlainValidator, TypeAdapter, model_validator
from pydantic_core import from_json

from transom_router.request.base import Body, Json, Unsupported
from transom_router.request.parts import MediaPart, read_part

Content = str | list[str | MediaPart]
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
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "thinking", "reasoning")
    )
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str = ""
    refusal: str = ""

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        self.content = self.content or self.refusal
        return self


def forget_reasoning(messages: list[Message], kept_turns: int) -> None:
    """A turn is all that the assistant does between two user messages. The one under way is left whole."""
    turn, turns_with_reasoning = 0, set[int]()
    for message in reversed(messages):
        turn += message.role == "user"
        if message.reasoning_content:
            turns_with_reasoning.add(turn)
            if turn and len(turns_with_reasoning) > kept_turns:
                message.reasoning_content = ""
