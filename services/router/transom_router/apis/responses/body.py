"""The body of OpenAI's responses. Nothing is stored, so each request brings its whole conversation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PrivateAttr

from transom_router.apis.responses.codex import is_codex_turn
from transom_router.apis.responses.history import History
from transom_router.apis.responses.items import Item, TextOptions, UpdateItem
from transom_router.apis.responses.tools import Catalogue, Tools
from transom_router.errors import ApiError
from transom_router.request.base import Body, Json, Unsupported, validate
from transom_router.request.chat import ChatBody
from transom_router.request.options import Options
from transom_router.request.thinking import ThinkingOptions
from transom_router.request.tools import Choosing, ToolChoice


def _list_items(items: Any) -> Any:
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


class ImageOptions(Body):
    context_compression: Literal["auto", "disabled"] = "auto"


class CacheOptions(Body):
    unsupported: ClassVar[Unsupported] = {"prewarm": (False,)}


class ResponsesBody(Options, ThinkingOptions):
    refused: ClassVar[Unsupported] = Options.refused | {"context_management": ([],)}

    input: Annotated[
        list[Item], Field(min_length=1, fail_fast=True), BeforeValidator(_list_items, str | list[Item])
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools = []
    tool_choice: Choosing = ToolChoice()
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: list[str] = Field([], max_length=64)
    metadata: Json = {}
    image: ImageOptions = ImageOptions()
    prompt_cache_options: CacheOptions = CacheOptions()
    client_metadata: Any = None
    _can_compact: bool = PrivateAttr(default=False)
    _call_items: dict[str, Json] = PrivateAttr(default_factory=dict)

    @property
    def can_compact(self) -> bool:
        """Compacting leaves no turn of the assistant's, so Codex is never told to do it twice in a row."""
        return self._can_compact

    def call_item(self, called: str) -> Json:
        """The type and the names of the item for a call, by the name that the model sees."""
        return self._call_items.get(called, {"type": "function_call", "name": called})

    def translate(self) -> ChatBody:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "include: logprobs are not supported here", param="include")
        catalogue = Catalogue()
        catalogue.offer(self.tools)
        history, self._call_items = History(self.instructions, catalogue), catalogue.items
        fields = {name: getattr(self, name) for name in ThinkingOptions.model_fields} | {
            "max_tokens": self.max_output_tokens,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format,
        }
        for number, item in enumerate(self.input):
            history.add(item, f"input.{number}")
            if isinstance(item, UpdateItem):
                updates = {"reasoning_effort": item.reasoning.effort, "response_format": item.text.format}
                fields |= {name: value for name, value in updates.items() if value}
        messages = history.messages()
        has_answers = any(message["role"] == "assistant" for message in messages)
        self._can_compact = has_answers and is_codex_turn(self.client_metadata)
        return validate(ChatBody, self.options() | fields | {"messages": messages}, catalogue.toolbox)
