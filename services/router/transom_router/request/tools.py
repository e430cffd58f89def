"""Tools, and the choice among them."""

import json
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator
from pydantic_core import to_json

from transom_router.errors import ApiError
from transom_router.request.base import Body, Json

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
    for index, tool in enumerate(tools[:_MOST_TOOLS] if isinstance(tools, list) else ()):
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind not in (None, "function", "namespace") and not (kind == "custom" and "input_schema" in tool):
            param = f"tools.{index}.type"
            message = f"{param}: {kind!r:.100} is not supported; only tools with a JSON schema are"
            raise ApiError(400, message, param=param, code="unsupported_parameter")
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


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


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
        case {"type": "allowed_tools"}:
            match choice.get("allowed_tools", choice):
                case {"mode": "auto" | "required" as mode, "tools": [*tools]} if (
                    0 < len(tools) <= _MOST_TOOLS
                ):
                    return ToolChoice(mode, tuple(map(_name_of, tools)))
    return ToolChoice("required", (_name_of(choice),), is_single=True)


def _name_of(tool: Any) -> str:
    match tool:
        case {"type": "function", "namespace": str(namespace), "name": str(name)}:
            return full_name(namespace, name)
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return name
    raise ValueError("it must be auto, none, required, a named function, or allowed_tools with functions")


Choosing = Annotated[ToolChoice, PlainValidator(_read_choice, Literal["auto", "none", "required"] | Json)]
