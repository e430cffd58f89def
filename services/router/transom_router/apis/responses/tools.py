"""The tools of OpenAI's responses."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from transom_router.request.base import Body, Json, Unsupported, by_type
from transom_router.request.toolbox import Toolbox
from transom_router.request.tools import (
    Callers,
    Custom,
    Function,
    HostedTool,
    Schema,
    ToolName,
    WithinToolLimits,
    full_name,
    with_note,
)

TOOL_SEARCH = "tool_search"


class _ClientTool(Body):
    unsupported: ClassVar[Unsupported] = {"async": (False,)}

    allowed_callers: Callers = ["direct"]
    defer_loading: bool = False


class FunctionTool(_ClientTool, Function):
    type: Literal["function"]
    output_schema: Schema | None = None

    def as_function(self) -> Function:
        fields = self.model_dump(include=set(Function.model_fields), exclude_unset=True)
        if self.output_schema:
            fields["description"] = with_note(self.description, "The result's schema", self.output_schema)
        return Function(**fields)


class CustomTool(_ClientTool, Custom):
    type: Literal["custom"]


class ToolSearch(Body):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str = "Finds more tools, which can then be called."
    parameters: Schema = {}


_Member = Annotated[FunctionTool | CustomTool, by_type(FunctionTool | CustomTool)]


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[_Member], WithinToolLimits]


_Tool = FunctionTool | CustomTool | ToolSearch | Namespace | HostedTool
Tool = Annotated[_Tool, by_type(_Tool)]
Tools = Annotated[list[Tool], WithinToolLimits]


class Catalogue:
    """Fills a toolbox, and remembers the item by which the client expects each function's calls."""

    def __init__(self) -> None:
        self.toolbox, self.items = Toolbox(), dict[str, Json]()
        self.members = defaultdict[str, dict[str, None]](dict)  # of each namespace, in their order

    def offer(self, tools: list[Tool]) -> None:
        """Only the client can search for tools. If it does not, deferring one would lose it."""
        is_searched = any(isinstance(tool, ToolSearch) and tool.execution == "client" for tool in tools)
        for function, is_deferred in self._translate(tools, defers=is_searched):
            self.toolbox.offer(function, is_deferred=is_deferred)

    def add(self, tools: list[Tool]) -> str:
        return "\n".join(self.toolbox.add(function) for function, _ in self._translate(tools, defers=False))

    def _translate(self, tools: list[Tool], *, defers: bool) -> Iterator[tuple[Function | HostedTool, bool]]:
        for tool in tools:
            if isinstance(tool, HostedTool):
                yield tool, False
            elif isinstance(tool, Namespace):
                yield from self._translate_members(tool.tools, tool.name, tool.description, defers=defers)
            elif not isinstance(tool, ToolSearch):
                yield from self._translate_members([tool], "", "", defers=defers)
            elif tool.execution == "client":
                self.items[TOOL_SEARCH] = {"type": "tool_search_call", "execution": "client"}
                yield (
                    Function(name=TOOL_SEARCH, description=tool.description, parameters=tool.parameters),
                    False,
                )

    def _translate_members(
        self, tools: list[_Member], namespace: str, about: str, *, defers: bool
    ) -> Iterator[tuple[Function, bool]]:
        """Templates know no namespaces, so one function carries its description, whatever their order."""
        bearer = min((tool.name for tool in tools if not (defers and tool.defer_loading)), default="")
        for tool in tools:
            function, is_deferred = tool.as_function(), defers and tool.defer_loading
            function.name = full_name(namespace, tool.name)
            if about and tool.name == bearer:
                function.description = f"{namespace}: {about}\n{function.description}".rstrip("\n")
            item = {
                "type": "custom_tool_call" if tool.type == "custom" else "function_call",
                "name": tool.name,
            }
            self.items[function.name] = item | ({"namespace": namespace} if namespace else {})
            self.members[namespace][function.name] = None
            yield function, is_deferred
