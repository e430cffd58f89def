"""The blocks of Anthropic's messages, and what the model is shown for each."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from transom_router.apis.anthropic.tools import SchemaTool, Tool
from transom_router.apis.common.hosted import readable
from transom_router.request.base import Body, Json, Unsupported, by_type
from transom_router.request.parts import (
    Content,
    file_part,
    media_part,
    on_new_lines,
    text_as_list,
    unknown_part,
)
from transom_router.request.toolbox import Toolbox


class Shown(Body):
    def show(self, place: str, toolbox: Toolbox) -> Content:
        raise NotImplementedError


class TextBlock(Shown):
    type: Literal["text"]
    text: str

    def show(self, place: str, toolbox: Toolbox) -> Content:
        return self.text


class ImageSource(Body):
    type: Literal["base64", "url", "file"]
    data: str = ""
    url: str = ""


class ImageBlock(Shown):
    unsupported: ClassVar[Unsupported] = {"transformations": ({}, {"oversized_image": "downsize"})}

    type: Literal["image"]
    source: ImageSource

    def show(self, place: str, toolbox: Toolbox) -> Content:
        if self.source.type == "file":
            return [file_part("", origin=place)]
        url = self.source.url if self.source.type == "url" else f"data:;base64,{self.source.data}"
        return [media_part("image_url", url, place)]


class UnknownBlock(Shown):
    type: str
    text: Any = None

    def show(self, place: str, toolbox: Toolbox) -> Content:
        return self.text if isinstance(self.text, str) else [unknown_part(self.type, place)]


_Plain = TextBlock | ImageBlock | UnknownBlock
_PlainBlocks = Annotated[list[Annotated[_Plain, by_type(_Plain)]], Field(fail_fast=True)]


class DocumentSource(Body):
    type: Literal["text", "content", "base64", "url", "file"]
    media_type: str = "application/pdf"
    data: str = ""
    content: Annotated[_PlainBlocks, text_as_list("text", _PlainBlocks)] = []


class DocumentBlock(Shown):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""

    def show(self, place: str, toolbox: Toolbox) -> Content:
        source, contents = self.source, list[Content](filter(None, (self.title, self.context)))
        if source.type == "text":
            contents.append(source.data)
        elif source.type == "content":
            contents += [b.show(f"{place}.source.content.{i}", toolbox) for i, b in enumerate(source.content)]
        else:
            contents.append([file_part(f"data:{source.media_type};base64,{source.data}", origin=place)])
        return on_new_lines(*contents)


class SearchResultBlock(Shown):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: list[TextBlock] = Field([], fail_fast=True)

    def show(self, place: str, toolbox: Toolbox) -> Content:
        return "\n".join(filter(None, (self.title, self.source, *(block.text for block in self.content))))


class CompactionBlock(Shown):
    """A summary that another server wrote."""

    type: Literal["compaction"]
    content: str = ""

    def show(self, place: str, toolbox: Toolbox) -> Content:
        return self.content


class ToolReferenceBlock(Shown):
    type: Literal["tool_reference"]
    tool_name: str

    def show(self, place: str, toolbox: Toolbox) -> Content:
        return toolbox.load(self.tool_name)


class ChangedTool(Body):
    name: str = Field("", validation_alias=AliasChoices("name", "server_name"))
    definition: Tool | None = None


class ToolChangeBlock(Shown):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    def show(self, place: str, toolbox: Toolbox) -> Content:
        if self.type == "tool_removal":
            return toolbox.remove(self.tool.name)
        if tool := self.tool.definition:
            return toolbox.add(tool.translate() if isinstance(tool, SchemaTool) else tool)
        return toolbox.load(self.tool.name)


def show_all(blocks: dict[str, Shown], toolbox: Toolbox) -> Content:
    """By their places. Templates know only texts and images, so the others get lines of their own."""
    runs: list[list[Any]] = [[]]
    for place, block in blocks.items():
        parts = [shown] if isinstance(shown := block.show(place, toolbox), str) else shown
        if isinstance(block, TextBlock | ImageBlock):
            runs[-1] += parts
        else:
            runs += [parts, []]
    return on_new_lines(*runs)


_Shown = _Plain | DocumentBlock | SearchResultBlock | CompactionBlock | ToolReferenceBlock | ToolChangeBlock
_ShownBlocks = Annotated[list[Annotated[_Shown, by_type(_Shown)]], Field(fail_fast=True)]


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Body):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: Json = {}


class ToolResultBlock(Body):
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str
    content: Annotated[_ShownBlocks, text_as_list("text", _ShownBlocks)] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def result(self, place: str, toolbox: Toolbox) -> Content:
        content = show_all({f"{place}.content.{i}": block for i, block in enumerate(self.content)}, toolbox)
        return on_new_lines("Error:" if self.is_error or self.status == "failed" else [], content)


class HostedResultBlock(Body):
    """From a conversation that began on a server with such tools."""

    type: Literal[
        "web_search_tool_result",
        "web_fetch_tool_result",
        "advisor_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
    ]
    tool_use_id: str
    content: Any = None

    def result(self, place: str, toolbox: Toolbox) -> Content:
        return readable(self.content)


class RecordBlock(Body):
    """A server's own record, which says nothing to the model."""

    type: Literal["fallback", "mcp_tool_listing"]


_Block = _Shown | ThinkingBlock | ToolUseBlock | ToolResultBlock | HostedResultBlock | RecordBlock
Blocks = Annotated[list[Annotated[_Block, by_type(_Block)]], Field(fail_fast=True)]
