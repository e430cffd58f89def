"""The body of Anthropic's messages."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from transom_router.errors import ApiError
from transom_router.request.answer_format import ResponseFormat
from transom_router.request.base import Body, Json, Unsupported, validate
from transom_router.request.chat import ChatBody
from transom_router.request.messages import forget_reasoning
from transom_router.request.options import Options, Stops, Thinking
from transom_router.request.parts import MediaPart, image_part, on_new_lines, simplest, text_as_list
from transom_router.request.tools import (
    Callers,
    Schema,
    ToolChoice,
    ToolName,
    WithinToolLimits,
    with_note,
)

# Claude Code's first system block. It changes with each request, and would defeat the cache.
# Gateways join it to the blocks that follow.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\s]*(?:;|(?=\s|\Z)))+ *(?:\r?\n)?")


class TextBlock(Body):
    type: Literal["text"]
    text: str


class ImageSource(Body):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ImageBlock(Body):
    unsupported: ClassVar[Unsupported] = {"transformations": ({}, {"oversized_image": "downsize"})}

    type: Literal["image"]
    source: ImageSource


class TextSource(Body):
    type: Literal["text"]
    data: str


def _require_text(source: Any) -> Any:
    if isinstance(source, dict) and source.get("type") != "text":
        raise ValueError("only documents of plain text are supported, and not PDFs")
    return source


class DocumentBlock(Body):
    unsupported: ClassVar[Unsupported] = {"citations": ({}, {"enabled": False})}

    type: Literal["document"]
    source: Annotated[TextSource, BeforeValidator(_require_text)]
    title: str = ""
    context: str = ""


class ToolReferenceBlock(Body):
    type: Literal["tool_reference"]
    tool_name: str


_Shown = TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock
_ShownBlocks = Annotated[list[Annotated[_Shown, Field(discriminator="type")]], Field(fail_fast=True)]


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Body):
    unsupported: ClassVar[Unsupported] = {"toolset_name": ()}

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ToolResultBlock(Body):
    unsupported: ClassVar[Unsupported] = {"toolset_name": ()}

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_ShownBlocks, text_as_list("text", _ShownBlocks)] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


_Block = Annotated[_Shown | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]
_Blocks = Annotated[list[_Block], Field(fail_fast=True)]
_Texts = Annotated[list[TextBlock], Field(fail_fast=True)]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, text_as_list("text", _Blocks)] = []
    clear_at: Literal["never", "next_user_message"] = "never"

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        """A system turn may hold nothing but an effort."""
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "system" and self.clear_at != "never":
            raise ValueError("only a system message can have clear_at")
        return self

    def translate(self, name: str) -> Iterator[Json]:
        """Tool results become messages of their own, before whatever else the turn holds."""
        shown, thoughts, calls = dict[str, _Shown](), list[str](), list[Json]()
        for index, block in enumerate(self.content):
            place = f"{name}.content.{index}"
            if isinstance(block, _Shown):
                shown[place] = block
            elif self.role != ("user" if isinstance(block, ToolResultBlock) else "assistant"):
                raise ApiError(400, f"{place}: the {self.role} cannot send a {block.type} block", param=place)
            elif isinstance(block, ToolResultBlock):
                content = _content({f"{place}.content.{i}": part for i, part in enumerate(block.content)})
                result = on_new_lines("Error:" if block.is_error or block.status == "failed" else [], content)
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)
            else:
                calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
        parts = _content(shown)
        if self.role == "assistant":
            is_text = isinstance(parts, list) and all(isinstance(part, str) for part in parts)
            said = "".join(map(str, parts)) if is_text else parts
            yield {"role": self.role, "content": said, "reasoning": "".join(thoughts), "tool_calls": calls}
        elif shown or (self.role == "user" and not self.content):
            yield {"role": self.role, "content": parts}


def _content(blocks: dict[str, _Shown]) -> str | list[str | MediaPart]:
    """By their places. Templates know no documents or references, so these get lines of their own."""
    runs: list[list[str | MediaPart]] = [[]]
    for place, block in blocks.items():
        if isinstance(block, TextBlock | ImageBlock):
            runs[-1].append(_part(block, place))
        else:
            runs += [[_part(block, place)], []]
    return on_new_lines(*runs)


def _part(block: _Shown, place: str) -> str | MediaPart:
    match block:
        case ImageBlock(source=source):
            return image_part(source.url if source.type == "url" else f"data:;base64,{source.data}", place)
        case DocumentBlock():
            return "\n".join(filter(None, (block.title, block.context, block.source.data)))
        case ToolReferenceBlock():
            return block.tool_name
    return block.text


class CustomTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Schema
    strict: bool | None = None
    input_examples: list[Json] = Field([], fail_fast=True)
    allowed_callers: Callers = ["direct"]

    def translate(self) -> Json:
        named = self.model_dump(include={"name", "description", "strict"})
        if self.input_examples:
            named["description"] = with_note(self.description or "", "Example inputs", self.input_examples)
        return {"type": "function", "function": named | {"parameters": self.input_schema}}


class ToolMode(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translate(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,), is_single=True)
        return ToolChoice(
            "required" if self.type == "any" else self.type, None, self.disable_parallel_tool_use
        )


class OutputConfig(Body):
    unsupported: ClassVar[Unsupported] = {"task_budget": ()}

    format: ResponseFormat | None = None


class KeptThinking(Body):
    type: Literal["thinking_turns", "all"] = "thinking_turns"
    value: int = Field(default=1, ge=1)


def _require_clear_thinking(edit: Any) -> Any:
    if isinstance(edit, dict) and (kind := edit.get("type")) != "clear_thinking_20251015":
        # On these words, Claude Code stops sending the edit.
        message = f"Transom does not support the {kind!r:.100} context management strategy"
        message += "; leave it out of context_management, and send the history as the model should see it"
        raise ApiError(400, message, param="context_management", code="unsupported_parameter")
    return edit


class ClearThinking(Body):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptThinking = KeptThinking()


class ContextManagement(Body):
    edits: list[Annotated[ClearThinking, BeforeValidator(_require_clear_thinking)]] = Field(
        default=[], max_length=16
    )


class _Translated(ChatBody):
    fits_answer_to_context: ClassVar[bool] = True  # clients must name a max_tokens, and name a huge one


class MessagesBody(Options):
    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: Annotated[_Texts, text_as_list("text", _Texts)] = []
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops = []
    tools: Annotated[list[CustomTool], WithinToolLimits] = []
    tool_choice: ToolMode = ToolMode()
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None
    context_management: ContextManagement = ContextManagement()

    def translate(self) -> ChatBody:
        messages = self._messages()
        last = messages[-1]
        fields = {
            "messages": messages,
            "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.translate() for tool in self.tools],
            "tool_choice": self.tool_choice.translate(),
            "thinking": self.thinking,
            "response_format": self.output_config.format or self.output_format,
        }
        chat = validate(_Translated, self.options() | fields)
        for edit in self.context_management.edits:
            if edit.keep != "all" and edit.keep.type != "all":
                forget_reasoning(chat.messages, edit.keep.value)
        return chat

    def _messages(self) -> list[Json]:
        texts = (_BILLING_HEADER.sub("", block.text) for block in self.system)
        system = list[str | MediaPart](filter(None, texts))
        messages: list[Json] = [{"role": "system", "content": simplest(system)}] if system else []
        last_asked = max(
            (number for number, turn in enumerate(self.messages) if turn.role == "user"), default=0
        )
        for number, turn in enumerate(self.messages):
            if turn.clear_at == "never" or number >= last_asked:
                messages += turn.translate(f"messages.{number}")
        if not messages:
            raise ApiError(400, "messages: none has any content", param="messages")
        return messages
