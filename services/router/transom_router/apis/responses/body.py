"""The body of OpenAI's responses. Nothing is stored, so each request brings its whole conversation."""

from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from transom_router.errors import ApiError
from transom_router.request.answer_format import ResponseFormat
from transom_router.request.base import Body, Json, Unsupported, validate
from transom_router.request.chat import ChatBody
from transom_router.request.messages import Arguments
from transom_router.request.options import Options, Reasoning, Thinking
from transom_router.request.parts import MediaPart, image_part, on_new_lines, text_as_list
from transom_router.request.tools import (
    Callers,
    Choosing,
    Function,
    Schema,
    ToolChoice,
    ToolName,
    WithinToolLimits,
    full_name,
    with_note,
)

_PACKED = "transom:"


def pack_reasoning(text: str) -> str:
    """Some clients send back only `encrypted_content`. It hides nothing, as they get the text too."""
    return _PACKED + b64encode(text.encode()).decode()


class TextPart(Body):
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text", "refusal"]
    text: str = ""
    refusal: str = ""


class ImagePart(Body):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"


_PartList = Annotated[
    list[Annotated[TextPart | ImagePart, Field(discriminator="type")]], Field(fail_fast=True)
]
_Parts = Annotated[_PartList, text_as_list("input_text", _PartList)]


def _translate(parts: _PartList, place: str) -> list[str | MediaPart]:
    return [
        part.text or part.refusal
        if isinstance(part, TextPart)
        else image_part(part.image_url, f"{place}.{index}", part.detail)
        for index, part in enumerate(parts)
    ]


class MessageItem(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: list[TextPart] = Field([], fail_fast=True)
    summary: list[TextPart] = Field([], fail_fast=True)
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        if not self.content and self.encrypted_content.startswith(_PACKED):
            with suppress(ValueError):
                return b64decode(self.encrypted_content.removeprefix(_PACKED)).decode()
        return "".join(part.text for part in self.content or self.summary)


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: Arguments = {}


class OutputItem(Body):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: _Parts


def _list_items(items: Any) -> Any:
    """A message need not name its type."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list):
        return items
    if any(isinstance(item, dict) and item.get("type") == "item_reference" for item in items):
        raise ValueError(
            "nothing is stored, so item_reference is not supported; set store to false in the client"
        )
    return [
        item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items
    ]


_Item = Annotated[MessageItem | ReasoningItem | CallItem | OutputItem, Field(discriminator="type")]


class FunctionTool(Function):
    unsupported: ClassVar[Unsupported] = {"async": (False,)}

    type: Literal["function"]
    output_schema: Schema | None = None
    allowed_callers: Callers = ["direct"]

    def translate(self, namespace: str, preface: str) -> Json:
        function = self.model_dump(include=set(Function.model_fields), exclude_unset=True)
        description = "\n".join(filter(None, (preface, self.description)))
        if self.output_schema:
            description = with_note(description, "The result's schema", self.output_schema)
        function |= {"name": full_name(namespace, self.name)} | (
            {"description": description} if description else {}
        )
        return {"type": "function", "function": function}


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[FunctionTool], WithinToolLimits]


class ImageOptions(Body):
    context_compression: Literal["auto", "disabled"] = "auto"


class CacheOptions(Body):
    unsupported: ClassVar[Unsupported] = {"prewarm": (False,)}


class TextOptions(Body):
    format: ResponseFormat | None = None


class ResponsesBody(Options):
    refused: ClassVar[Unsupported] = Options.refused | {"context_management": ([],)}

    input: Annotated[
        list[_Item], Field(min_length=1, fail_fast=True), BeforeValidator(_list_items, str | list[_Item])
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Annotated[
        list[Annotated[FunctionTool | Namespace, Field(discriminator="type")]], WithinToolLimits
    ] = []
    tool_choice: Choosing = ToolChoice()
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    text: TextOptions = TextOptions()
    include: list[str] = Field([], max_length=64)
    metadata: Json = {}
    image: ImageOptions = ImageOptions()
    prompt_cache_options: CacheOptions = CacheOptions()

    def functions(self) -> dict[str, tuple[str, FunctionTool]]:
        """Each with its namespace, by the name that the model sees."""
        groups = ((t.name, t.tools) if isinstance(t, Namespace) else ("", [t]) for t in self.tools)
        return {full_name(space, tool.name): (space, tool) for space, tools in groups for tool in tools}

    def translate(self) -> ChatBody:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "include: logprobs are not supported here", param="include")
        # Templates know no namespaces, so the first function of each carries its description.
        prefaces = {
            t.name: f"{t.name}: {t.description}"
            for t in self.tools
            if isinstance(t, Namespace) and t.description
        }
        tools = [tool.translate(space, prefaces.pop(space, "")) for space, tool in self.functions().values()]
        fields = {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": self.reasoning,
            "reasoning_effort": self.reasoning_effort,
            "thinking": self.thinking,
            "enable_thinking": self.enable_thinking,
            "response_format": self.text.format,
        }
        return validate(ChatBody, self.options() | fields)

    def _messages(self) -> list[Json]:
        """One turn of the assistant's is several items: its reasoning, its text and its calls."""
        messages: list[Json] = (
            [{"role": "system", "content": [self.instructions]}] if self.instructions else []
        )
        joining: list[list[str | MediaPart]] = []

        def turn(*, is_new: bool = False) -> Json:
            if is_new or not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            return messages[-1]

        for number, item in enumerate(self.input):
            if isinstance(item, ReasoningItem):
                turn(is_new=True)["reasoning"] = item.text
            elif isinstance(item, CallItem):
                function = {"name": full_name(item.namespace, item.name), "arguments": item.arguments}
                turn()["tool_calls"].append({"id": item.call_id, "function": function})
            elif isinstance(item, OutputItem):
                content = _translate(item.output, f"input.{number}.output")
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            else:
                content = _translate(item.content, f"input.{number}.content")
                role = "system" if item.role == "developer" else item.role
                if role == "assistant":
                    turn()["content"] += content
                elif role == "system" and [message["role"] for message in messages[-2:]] == [role]:
                    joining.append(content)  # most templates take one, at the start
                else:
                    messages.append({"role": role, "content": content})
        for index, message in enumerate(messages):
            message["content"] = on_new_lines(message["content"], *(() if index else joining))
        return messages
