"""The body of Anthropic's messages."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from transom_router.apis.anthropic.blocks import (
    Blocks,
    HostedResultBlock,
    Shown,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    show_all,
)
from transom_router.apis.anthropic.tools import SchemaTool, Tool, ToolMode
from transom_router.errors import ApiError
from transom_router.request.answer_format import ResponseFormat
from transom_router.request.base import Body, Json, Unsupported, validate
from transom_router.request.chat import ChatBody
from transom_router.request.messages import forget_reasoning
from transom_router.request.options import Options, Stops
from transom_router.request.parts import text_as_list
from transom_router.request.thinking import Thinking
from transom_router.request.toolbox import Toolbox
from transom_router.request.tools import WithinToolLimits

_Texts = Annotated[list[TextBlock], Field(fail_fast=True)]


class OutputConfig(Body):
    unsupported: ClassVar[Unsupported] = {"task_budget": ()}

    format: ResponseFormat | None = None
    effort: str | None = Field(default=None, max_length=32)


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Blocks, text_as_list("text", Blocks)] = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        """A system turn may hold nothing but an effort."""
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "system" and self.clear_at != "never":
            raise ValueError("only a system message can have clear_at")
        return self

    def translate(self, name: str, toolbox: Toolbox) -> Iterator[Json]:
        """Results become messages: before the rest of a user's turn, and within an assistant's."""
        shown, thoughts, calls = dict[str, Shown](), list[str](), list[Json]()

        def rest() -> Json:
            parts = show_all(shown, toolbox)
            if self.role != "assistant":
                return {"role": self.role, "content": parts}
            is_text = isinstance(parts, list) and all(isinstance(part, str) for part in parts)
            said = "".join(map(str, parts)) if is_text else parts
            return {"role": self.role, "content": said, "reasoning": "".join(thoughts), "tool_calls": calls}

        for index, block in enumerate(self.content):
            place = f"{name}.content.{index}"
            if isinstance(block, Shown):
                shown[place] = block
            elif self.role != ("user" if block.type == "tool_result" else "assistant"):
                raise ApiError(400, f"{place}: the {self.role} cannot send a {block.type} block", param=place)
            elif isinstance(block, ToolResultBlock | HostedResultBlock):
                if calls:
                    yield rest()
                    shown, thoughts, calls = {}, [], []
                yield {
                    "role": "tool",
                    "tool_call_id": block.tool_use_id,
                    "content": block.result(place, toolbox),
                }
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)
            elif isinstance(block, ToolUseBlock):
                calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
        if shown or thoughts or calls or (self.role != "system" and not self.content):
            yield rest()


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


class McpServer(Body):
    name: str


class _Translated(ChatBody):
    may_only_read: ClassVar[bool] = True  # a max_tokens of 0 fills the cache


class MessagesBody(Options):
    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: Annotated[_Texts, text_as_list("text", _Texts)] = []
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stops = []
    tools: Annotated[list[Tool], WithinToolLimits] = []
    mcp_servers: Annotated[list[McpServer], WithinToolLimits] = []
    tool_choice: ToolMode = ToolMode()
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None
    context_management: ContextManagement = ContextManagement()

    def translate(self) -> ChatBody:
        toolbox = self._toolbox()
        messages = self._messages(toolbox)
        efforts = [self.output_config.effort, *(turn.output_config.effort for turn in self.messages)]
        last = messages[-1]
        is_begun = last["role"] == "assistant" and bool(last["content"] or last["reasoning"])
        fields = {
            "messages": messages,
            "continue_final_message": is_begun and not last["tool_calls"],
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tool_choice": self.tool_choice.translate(),
            "thinking": self.thinking,
            "reasoning_effort": next(filter(None, reversed(efforts)), None),
            "response_format": self.output_config.format or self.output_format,
        }
        chat = validate(_Translated, self.options() | fields, toolbox)
        for edit in self.context_management.edits:
            if edit.keep != "all" and edit.keep.type != "all":
                forget_reasoning(chat.messages, edit.keep.value)
        return chat

    def _toolbox(self) -> Toolbox:
        """No search for tools runs here. If one is asked for, the model is shown all that it could find."""
        toolbox, defers = Toolbox(), not any(tool.type.startswith("tool_search") for tool in self.tools)
        for tool in self.tools:
            if isinstance(tool, SchemaTool):
                toolbox.offer(tool.translate(), is_deferred=defers and tool.defer_loading)
            elif not tool.type.startswith("tool_search"):
                toolbox.offer(tool)
        toolbox.left_out += (server.name[:256] for server in self.mcp_servers)
        return toolbox

    def _messages(self, toolbox: Toolbox) -> list[Json]:
        system = [block.text for block in self.system if block.text]
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        last_asked = max(
            (number for number, turn in enumerate(self.messages) if turn.role == "user"), default=0
        )
        for number, turn in enumerate(self.messages):
            if turn.clear_at == "never" or number >= last_asked:
                messages += turn.translate(f"messages.{number}", toolbox)
        if not messages:
            raise ApiError(400, "messages: none has any content", param="messages")
        return messages
