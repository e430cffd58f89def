"""A chat and a plain completion, with OpenAI's field names. The other APIs are translated into the chat."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, model_validator

from transom_router.errors import ApiError
from transom_router.request.answer_format import Formatted
from transom_router.request.base import Body, Json
from transom_router.request.messages import Message, forget_reasoning
from transom_router.request.options import Options, Stops
from transom_router.request.parts import MediaPart, on_new_lines
from transom_router.request.refused import WholeBody
from transom_router.request.thinking import ThinkingOptions
from transom_router.request.toolbox import Toolbox, left_out_note
from transom_router.request.tools import Choosing, Function, HostedTool, ToolChoice, Tools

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


class ChatPrompt(WholeBody, Formatted, ThinkingOptions):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: Tools = []
    tool_choice: Choosing = ToolChoice()
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    _toolbox: Toolbox = PrivateAttr()

    @model_validator(mode="after")
    def _tidy_messages(self) -> Self:
        """Media are named by their places before anything moves them."""
        for number, message in enumerate(self.messages):
            for index, part in enumerate(
                parts := [] if isinstance(message.content, str) else message.content
            ):
                if isinstance(part, MediaPart) and not part.origin:
                    parts[index] = replace(part, origin=f"messages.{number}.content.{index}")
        if self.messages[1:] and self.add_generation_prompt and not self.continue_final_message:
            last = self.messages[-1]
            if last.role == "assistant" and not (last.content or last.reasoning_content or last.tool_calls):
                self.messages.pop()  # some agents send the empty turn that they are about to fill
        if self.reasoning.context == "current_turn":
            forget_reasoning(self.messages, kept_turns=0)
        return self

    @model_validator(mode="after")
    def _settle_tools(self, info: ValidationInfo) -> Self:
        """Another API's body brings its toolbox as the context."""
        self._toolbox = toolbox = info.context or Toolbox()
        # Chat completions have no search for tools, so only one that a gateway refers to can wait.
        referred = {part.name for part in self.media() if part.kind == "tool"}
        for tool in self.tools:
            if isinstance(tool, HostedTool):
                toolbox.offer(tool)
            else:
                function = tool.as_function()
                toolbox.offer(function, is_deferred=tool.defer_loading and function.name in referred)
        if referred:
            self.replace_parts(lambda part: toolbox.load(part.name) if part.kind == "tool" else "")
        if toolbox.left_out and self.messages:
            first, note = self.messages[0], left_out_note(toolbox.left_out)
            first.content = on_new_lines(
                *((first.content, note) if first.is_system else (note, first.content))
            )
        for name in self.tool_choice.names or ():
            if name in toolbox.deferred:
                self._tell(toolbox.load(name))
            elif name not in toolbox.callable and name not in toolbox.left_out:
                raise ApiError(400, f"tool_choice: {name[:300]!r} is not in tools", param="tool_choice")
        if self.tool_choice.mode == "required" and not self.callable:
            hosted = f" but {toolbox.left_out[0]!r}, which this server cannot run" if toolbox.left_out else ""
            message = f"tool_choice: a call is required, and there are no tools{hosted}"
            raise ApiError(400, message, param="tool_choice")
        return self

    @model_validator(mode="after")
    def _describe_format(self) -> Self:
        """A grammar enforces the schema, but only the model can heed its description."""
        if (answer := self.answer_format) and answer.description:
            self._tell(answer.description)
        return self

    def _tell(self, text: str) -> None:
        if self.messages:
            last = next((m for m in reversed(self.messages) if m.role == "user"), self.messages[0])
            last.content = on_new_lines(last.content, text)

    @property
    def toolbox(self) -> Toolbox:
        return self._toolbox

    @property
    def callable(self) -> list[Function]:
        mode, names, _ = self.tool_choice
        functions = self.toolbox.callable if mode != "none" else {}
        return [functions[name] for name in dict.fromkeys(names or functions) if name in functions]

    @property
    def calls_once(self) -> bool:
        return self.tool_choice.is_single or not self.parallel_tool_calls

    @property
    def never_thinks(self) -> bool:
        """In any turn. A template's own variable does not count, so it renders as in transformers."""
        return self.thinks(after_tool=True) is False and not self.chat_template_kwargs.get("enable_thinking")

    @property
    def is_follow_up(self) -> bool:
        return any(message.role == "assistant" for message in self.messages)

    @property
    def opening_texts(self) -> list[str]:
        """The first user message's, by which a conversation is known again."""
        first = next((message.content for message in self.messages if message.role == "user"), "")
        return [part for part in ([first] if isinstance(first, str) else first) if isinstance(part, str)]

    def template_variables(self, for_effort: Json | None = None) -> Json:
        roles = (message.role for message in reversed(self.messages) if not message.is_system)
        usual = {
            "reasoning_effort": self.effort,
            "enable_thinking": self.thinks(after_tool=next(roles, "") == "tool"),
        }
        return {
            name: value
            for given in (usual, for_effort or {}, self.chat_template_kwargs)
            for name, value in given.items()
            if value is not None
        }

    def media(self) -> list[MediaPart]:
        return [part for message in self.messages for part in _media_of(message)]

    def newest_media(self) -> list[MediaPart]:
        """What its sender can still mend. Some agents send a tool's media as the user's."""
        last = [message for message in self.messages if not message.is_system][-2:]
        roles = [message.role for message in last]
        newest = last[-1:] if roles[-1:] == ["user"] and "tool" not in roles else []
        opening = [message for message in self.messages[:1] if message.is_system]
        return [part for message in (*opening, *newest) for part in _media_of(message)]

    def replace_parts(self, note_for: Callable[[MediaPart], str]) -> None:
        """Each part that has a note gives its place to it."""
        for message in filter(_media_of, self.messages):
            runs: list[list[str | MediaPart]] = [[]]
            for part in message.content:
                if isinstance(part, MediaPart) and (note := note_for(part)):
                    runs += [[note], []]
                else:
                    runs[-1].append(part)
            message.content = on_new_lines(*runs)


def _media_of(message: Message) -> list[MediaPart]:
    return (
        [] if isinstance(message.content, str) else [p for p in message.content if isinstance(p, MediaPart)]
    )


class ChatBody(GenerationBody, ChatPrompt):
    may_only_read: ClassVar[bool] = False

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
