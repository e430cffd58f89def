"""The body of Anthropic's messages."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from transom_router.bodies.base import Body, Json, Unsupported, validate
from transom_router.bodies.openai import ChatBody
from transom_router.bodies.options import Options, Stops, Thinking
from transom_router.bodies.parts import MediaPart, image_part, text_as_list
from transom_router.bodies.tools import ResponseFormat, Schema, ToolChoice, ToolName, WithinToolLimits
from transom_router.errors import ApiError

# Claude Code's first system block. It changes with each request, and would defeat the cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"


class TextBlock(Body):
    type: Literal["text"]
    text: str


class ImageSource(Body):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ImageBlock(Body):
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
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_ShownBlocks, text_as_list("text", _ShownBlocks)] = []
    is_error: bool = False


_Block = Annotated[_Shown | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]
_Blocks = Annotated[list[_Block], Field(fail_fast=True)]
_Texts = Annotated[list[TextBlock], Field(fail_fast=True)]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, text_as_list("text", _Blocks)]

    def translate(self, name: str) -> Iterator[Json]:
        """Tool results become messages of their own, before whatever else the turn holds."""
        parts, thoughts, calls = list[str | MediaPart](), list[str](), list[Json]()
        for index, block in enumerate(self.content):
            place = f"{name}.content.{index}"
            if isinstance(block, _Shown):
                parts.append(_part(block, place))
            elif self.role != ("user" if isinstance(block, ToolResultBlock) else "assistant"):
                raise ApiError(400, f"{place}: the {self.role} cannot send a {block.type} block", param=place)
            elif isinstance(block, ToolResultBlock):
                content = [_part(part, f"{place}.content.{i}") for i, part in enumerate(block.content)]
                content[:0] = ["Error:"] if block.is_error else []
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)
            else:
                calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
        if self.role == "assistant":
            texts = [part for part in parts if isinstance(part, str)]
            said = "".join(texts) if len(texts) == len(parts) else parts
            yield {"role": self.role, "content": said, "reasoning": "".join(thoughts), "tool_calls": calls}
        elif parts or not self.content:
            yield {"role": self.role, "content": parts}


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

    def translate(self) -> Json:
        named = self.model_dump(include={"name", "description", "strict"})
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
    format: ResponseFormat | None = None


class _Translated(ChatBody):
    fits_answer_to_context: ClassVar[bool] = True  # clients must name a max_tokens, and name a huge one


class MessagesBody(Options):
    unsupported: ClassVar[Unsupported] = Options.unsupported | {"mcp_servers": ([],), "container": ()}

    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: Annotated[_Texts, text_as_list("text", _Texts)] = []
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops = []
    tools: Annotated[list[CustomTool], WithinToolLimits] = []
    tool_choice: ToolMode = ToolMode()
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None

    def translate(self) -> ChatBody:
        system = [
            block.text for block in self.system if block.text and not block.text.startswith(_BILLING_BLOCK)
        ]
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for number, turn in enumerate(self.messages):
            messages += turn.translate(f"messages.{number}")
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
        return validate(_Translated, self.options() | fields)
