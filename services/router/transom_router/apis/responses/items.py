"""The items of a response's input."""

from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, ConfigDict, Field, field_validator

from transom_router.apis.responses.tools import Tool, Tools
from transom_router.request.answer_format import ResponseFormat
from transom_router.request.base import Body, Json, by_type
from transom_router.request.messages import Arguments
from transom_router.request.parts import MediaPart, file_part, media_part, text_as_list, unknown_part
from transom_router.request.thinking import Reasoning
from transom_router.request.tools import WithinToolLimits

_PACKED = "transom:"


def pack_reasoning(text: str) -> str:
    """Some clients send back only `encrypted_content`. It hides nothing, as they get the text too."""
    return _PACKED + b64encode(text.encode()).decode()


class TextPart(Body):
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text", "refusal"]
    text: str = ""
    refusal: str = ""

    def translate(self, place: str) -> str | MediaPart:
        return self.text or self.refusal


class ImagePart(Body):
    type: Literal["input_image"]
    image_url: str = ""
    file_id: str = ""
    detail: str = "auto"

    def translate(self, place: str) -> str | MediaPart:
        if self.file_id and not self.image_url:
            return file_part("", origin=place)
        return media_part("image_url", self.image_url, place, self.detail)


class AudioPart(Body):
    type: Literal["input_audio"]
    audio_url: str = Field("", validation_alias=AliasChoices("audio_url", AliasPath("input_audio", "data")))

    def translate(self, place: str) -> str | MediaPart:
        return (
            media_part("audio_url", self.audio_url, place) if self.audio_url else file_part("", origin=place)
        )


class FilePart(Body):
    type: Literal["input_file"]
    filename: str = ""
    file_data: str = ""

    def translate(self, place: str) -> str | MediaPart:
        return file_part(self.file_data, self.filename, place)


class SealedPart(Body):
    type: Literal["encrypted_content"]
    encrypted_content: str = ""

    def translate(self, place: str) -> str | MediaPart:
        """Only OpenAI's own servers encrypt it."""
        is_sealed = self.encrypted_content.startswith("gAAAA")
        return unknown_part(self.type, place) if is_sealed else self.encrypted_content


class UnknownPart(Body):
    type: str
    text: Any = None

    def translate(self, place: str) -> str | MediaPart:
        return self.text if isinstance(self.text, str) else unknown_part(self.type, place)


_Part = TextPart | ImagePart | AudioPart | FilePart | SealedPart | UnknownPart
PartList = Annotated[list[Annotated[_Part, by_type(_Part)]], Field(fail_fast=True)]
_Parts = Annotated[PartList, text_as_list("input_text", PartList)]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class AgentMessageItem(Body):
    """From one of Codex's agents to another."""

    type: Literal["agent_message"]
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


class CustomCallItem(Body):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str = ""


class OutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: _Parts


class SearchCallItem(Body):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: Arguments = {}


class ToolsItem(Body):
    type: Literal["tool_search_output", "additional_tools"]
    call_id: str = ""
    tools: Tools = []


class ToolReference(Body):
    type: str
    name: str = ""
    namespace: str = ""


class ToolEntry(Body):
    definition: Tool | None = None
    reference: ToolReference | None = None


class ToolUpdate(Body):
    replace: Annotated[list[ToolEntry], WithinToolLimits] | None = None
    add: Annotated[list[ToolEntry], WithinToolLimits] = []
    remove: Annotated[list[ToolReference], WithinToolLimits] = []


class TextOptions(Body):
    format: ResponseFormat | None = None


class UpdateItem(Body):
    type: Literal["configuration_update"]
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    tools: ToolUpdate = ToolUpdate()


class OtherItem(Body):
    """Mostly the call of a tool that another server ran, or its output."""

    model_config = ConfigDict(extra="allow")

    type: str
    id: Any = ""
    call_id: str = ""
    status: Any = None

    @field_validator("type")
    @classmethod
    def _refuse_state(cls, kind: str) -> str:
        if kind == "item_reference":
            raise ValueError(
                "nothing is stored, so item_reference is not supported; set store to false in the client"
            )
        if kind == "compaction_trigger":
            raise ValueError(
                f"{kind} is not supported: nothing is summarised here, so send the whole history"
            )
        return kind

    @property
    def details(self) -> Json:
        is_picture = self.type == "image_generation_call"
        return {
            name: value
            for name, value in (self.model_extra or {}).items()
            if not (is_picture and name == "result")
        }


_Item = (
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | OutputItem
    | SearchCallItem
    | ToolsItem
    | UpdateItem
    | OtherItem
)
Item = Annotated[_Item, by_type(_Item, default="message")]
