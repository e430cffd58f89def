"""The tools of Anthropic's messages, and the choice among them."""

from typing import Annotated, Literal

from pydantic import Field

from transom_router.request.base import Body, Json, by_type
from transom_router.request.tools import (
    Callers,
    Function,
    HostedTool,
    Schema,
    ToolChoice,
    ToolName,
    with_note,
)


class SchemaTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Schema
    strict: bool | None = None
    input_examples: list[Json] = Field([], fail_fast=True)
    allowed_callers: Callers = ["direct"]
    defer_loading: bool = False

    def translate(self) -> Function:
        named = self.model_dump(include={"name", "description", "strict"})
        if self.input_examples:
            named["description"] = with_note(self.description or "", "Example inputs", self.input_examples)
        return Function(**named, parameters=self.input_schema)


Tool = Annotated[SchemaTool | HostedTool, by_type(SchemaTool | HostedTool, default="custom")]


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
