"""Tools, and the choice among them."""

import json
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)
from pydantic_core import to_json

from transom_router.request.base import Body, Json, by_type

CUSTOM_INPUT = "input"
_MOST_TOOLS, _MOST_TOOL_BYTES = 2048, 4 << 20
_MOST_SCHEMA_BYTES, _MOST_SCHEMA_DEPTH = 1 << 20, 64


def _check_schema(schema: Json) -> Json:
    if len(to_json(schema)) > _MOST_SCHEMA_BYTES:
        raise ValueError(f"a schema may have at most {_MOST_SCHEMA_BYTES >> 20} MiB")
    level: list[Any] = [schema]
    for _ in range(_MOST_SCHEMA_DEPTH):
        items = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return schema
    raise ValueError(f"a schema may nest at most {_MOST_SCHEMA_DEPTH} levels of JSON")


def _check_tools(tools: Any) -> Any:
    if isinstance(tools, list) and (len(tools) > _MOST_TOOLS or len(to_json(tools)) > _MOST_TOOL_BYTES):
        raise ValueError(f"at most {_MOST_TOOLS} tools with {_MOST_TOOL_BYTES >> 20} MiB in all are allowed")
    return tools


Schema = Annotated[Json, AfterValidator(_check_schema)]
ToolName = Annotated[str, Field(max_length=256, pattern=r"^[^<>\x00-\x1f]+$")]
WithinToolLimits = BeforeValidator(_check_tools)


class InputGrammar(Body):
    syntax: Literal["lark", "regex"]
    definition: str


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: Schema = {}
    strict: bool = False
    # A custom tool takes one text. It is shown as a function whose only parameter is `CUSTOM_INPUT`.
    input_grammar: InputGrammar | None = Field(default=None, exclude=True)


class CustomFunction(Function):
    """It stands for a custom tool, whose client wants that one text and no JSON."""


class InputFormat(Body):
    """Chat completions put a grammar under `grammar`, and responses beside the type."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = Field(
        default="lark", validation_alias=AliasChoices("syntax", AliasPath("grammar", "syntax"))
    )
    definition: str = Field(
        default="", validation_alias=AliasChoices("definition", AliasPath("grammar", "definition"))
    )


class Custom(Body):
    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat()

    def as_function(self) -> Function:
        syntax, definition, text = self.format.syntax, self.format.definition, {"type": "string"}
        if definition:
            text["description"] = f"Plain text that matches this {syntax} grammar:\n{definition}"
        return CustomFunction(
            **self.model_dump(include={"name", "description"}, exclude_unset=True),
            parameters={"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]},
            input_grammar=InputGrammar(syntax=syntax, definition=definition) if definition else None,
        )


class HostedTool(Body):
    """One that a vendor runs, or that only its own models know."""

    model_config = ConfigDict(extra="allow")

    type: str = Field(max_length=256)

    @model_validator(mode="after")
    def _refuse_misspelling(self) -> Self:
        if {"function", "parameters", "input_schema"} & (self.model_extra or {}).keys():
            raise ValueError(f"{self.type!r} is not the type of a tool with a schema")
        return self

    @property
    def label(self) -> str:
        names = ((self.model_extra or {}).get(key) for key in ("name", "server_label", "mcp_server_name"))
        return next((name[:256] for name in names if name and isinstance(name, str)), self.type)


def full_name(namespace: str, name: str) -> str:
    return name if namespace in ("", "functions") else f"{namespace}.{name}"  # the second is OpenAI's default


def _require_direct(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise ValueError("it must include direct, as no code runs here to call the tool")
    return callers


Callers = Annotated[list[str], Field(fail_fast=True), AfterValidator(_require_direct)]


def with_note(description: str, label: str, value: object) -> str:
    """Templates know only a tool's name, description and parameters."""
    return f"{description}\n{label}: {json.dumps(value, ensure_ascii=False)}".lstrip()


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function
    defer_loading: bool = Field(
        default=False, validation_alias=AliasChoices("defer_loading", AliasPath("function", "defer_loading"))
    )

    def as_function(self) -> Function:
        return self.function


class CustomTool(Body):
    type: Literal["custom"]
    custom: Custom
    defer_loading: bool = False

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, fields: Any) -> Any:
        """Some editors send it flat, as in responses."""
        return {"custom": fields} | fields

    def as_function(self) -> Function:
        return self.custom.as_function()


_Tool = Tool | CustomTool | HostedTool
Tools = Annotated[list[Annotated[_Tool, by_type(_Tool, default="function")]], WithinToolLimits]


class ToolChoice(NamedTuple):
    mode: str = "auto"  # or none, or required
    names: tuple[str, ...] | None = None  # the only tools that may be called
    is_single: bool = False


def _read_choice(choice: Any) -> ToolChoice:
    """In the spellings of both chat completions and responses."""
    match choice:
        case ToolChoice():
            return choice
        case "auto" | "none" | "required":
            return ToolChoice(choice)
        case {"type": "auto" | "none" | "required" as mode}:
            return ToolChoice(mode)
        case {"type": "allowed_tools"}:
            match choice.get("allowed_tools", choice):
                case {"mode": "auto" | "required" as mode, "tools": [*tools]} if (
                    0 < len(tools) <= _MOST_TOOLS
                ):
                    return ToolChoice(mode, tuple(map(_name_of, tools)))
    return ToolChoice("required", (_name_of(choice),), is_single=True)


def _name_of(tool: Any) -> str:
    match tool:
        case {"type": "function" | "custom", "namespace": str(namespace), "name": str(name)}:
            return full_name(namespace, name)
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
        case {"type": "function" | "custom", "name": str(name)} | {"server_label": str(name)}:
            return name
        case {"type": str(name)} if name not in ("function", "custom", "allowed_tools"):
            return name  # a hosted tool, or the search for tools
    raise ValueError("it must be auto, none, required, a named function, or allowed_tools with functions")


Choosing = Annotated[ToolChoice, PlainValidator(_read_choice, Literal["auto", "none", "required"] | Json)]
