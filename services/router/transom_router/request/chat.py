"""A chat and a plain completion, with OpenAI's field names. The other APIs are translated into the chat."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from transom_router.errors import ApiError
from transom_router.request.answer_format import Formatted
from transom_router.request.base import Body, Json
from transom_router.request.messages import Message, forget_reasoning
from transom_router.request.options import Options, Reasoning, Stops, Thinking
from transom_router.request.parts import MediaPart, on_new_lines
from transom_router.request.refused import WholeBody
from transom_router.request.tools import (
    Choosing,
    Function,
    Tool,
    ToolChoice,
    WithinToolLimits,
)

MAX_CHOICES = 128
_Top = Annotated[int, Field(ge=0, le=20)]


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Options, Formatted):
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Stops = []
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


class ChatPrompt(WholeBody, Formatted):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: Annotated[list[Tool], WithinToolLimits] = []
    tool_choice: Choosing = ToolChoice()
    parallel_tool_calls: bool = True
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = Field(None, max_length=32)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        known = {tool.function.name for tool in self.tools}
        if unknown := [name for name in self.tool_choice.names or () if name not in known]:
            raise ApiError(400, f"tool_choice: {unknown[0][:300]!r} is not in tools", param="tool_choice")
        if self.tool_choice.mode == "required" and not known:
            raise ApiError(
                400, "tool_choice: a call is required, and there are no tools", param="tool_choice"
            )
        return self

    @model_validator(mode="after")
    def _apply_reasoning_context(self) -> Self:
        if self.reasoning.context == "current_turn":
            forget_reasoning(self.messages, kept_turns=0)
        return self

    @model_validator(mode="after")
    def _describe_format(self) -> Self:
        """A grammar enforces the schema, but only the model can heed its description."""
        if (answer := self.answer_format) and answer.description and self.messages:
            last = next((m for m in reversed(self.messages) if m.role == "user"), self.messages[0])
            last.content = on_new_lines(last.content, answer.description)
        return self

    @property
    def callable(self) -> list[Function]:
        mode, names, _ = self.tool_choice
        functions = {tool.function.name: tool.function for tool in self.tools if mode != "none"}
        return [functions[name] for name in dict.fromkeys(names or functions)]

    @property
    def calls_once(self) -> bool:
        return self.tool_choice.is_single or not self.parallel_tool_calls

    def template_variables(self) -> Json:
        """With no switch set, thinking is as the template has it."""
        effort, variables = self.reasoning_effort or self.reasoning.effort, self.chat_template_kwargs
        switches = (
            variables.get("enable_thinking"),
            self.thinking and self.thinking.type != "disabled",
            self.enable_thinking,
            self.reasoning.enabled,
            effort and effort != "none",
        )
        thinks = next((switch for switch in switches if switch is not None), None)
        given = {"reasoning_effort": effort} | variables | {"enable_thinking": thinks}
        return {name: value for name, value in given.items() if value is not None}

    def media(self) -> list[tuple[str, MediaPart]]:
        """Each is named by its place in the request."""
        return [
            (part.origin or f"messages.{number}.content.{index}", part)
            for number, message in enumerate(self.messages)
            if isinstance(message.content, list)
            for index, part in enumerate(message.content)
            if isinstance(part, MediaPart)
        ]


class ChatBody(GenerationBody, ChatPrompt):
    fits_answer_to_context: ClassVar[bool] = False

    logprobs: bool = False
    top_logprobs: _Top = 0

    @property
    def output_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


def _list_prompts(prompt: Any) -> Any:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and {int}.issuperset(map(type, value)))

    if is_prompt(prompt):
        return [prompt]
    if isinstance(prompt, list) and (len(prompt) > MAX_CHOICES or all(map(is_prompt, prompt))):
        return prompt
    raise ValueError("it must be text, a list of token ids, or a list of either")


class CompletionBody(GenerationBody):
    prompt: Annotated[
        list[str | list[int]],
        Field(max_length=MAX_CHOICES),
        BeforeValidator(_list_prompts, str | list[str] | list[int] | list[list[int]]),
    ]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Annotated[_Top | None, BeforeValidator(lambda top: None if top is False else top)] = None
    prompt_logprobs: _Top | None = None

    @property
    def output_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def input_logprobs(self) -> int | None:
        asked = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((top for top in asked if top is not None), default=None)
