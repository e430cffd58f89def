"""Which tools a conversation has at each point.

The template lists those that it has from the start. One that comes later is described where it comes, so that
the prompt up to there stays as it was.
"""

import json

from transom.checkpoint.tokenizer import MARKERS
from transom_router.errors import ApiError
from transom_router.request.tools import MOST_TOOLS, Function, HostedTool


class Toolbox:
    def __init__(self) -> None:
        self.listed: list[Function] = []
        self.callable: dict[str, Function] = {}
        self.deferred: dict[str, Function] = {}
        self.left_out: list[str] = []
        self.has_late_tools = False

    def offer(self, tool: Function | HostedTool, *, is_deferred: bool = False) -> None:
        if isinstance(tool, HostedTool):
            self.left_out.append(tool.label)
        elif is_deferred:
            self.deferred[tool.name] = tool
        else:
            self.listed.append(tool)
            self.callable[tool.name] = tool

    def add(self, tool: Function | HostedTool) -> str:
        """This and the next two return what the model is told."""
        if isinstance(tool, HostedTool):
            return left_out_note([tool.label])
        if self.callable.get(tool.name) == tool:
            return tool.name
        self.callable[tool.name], self.has_late_tools = tool, True
        if len(self.callable) > MOST_TOOLS:
            raise ApiError(
                400, f"tools: at most {MOST_TOOLS} are allowed, with those added later", param="tools"
            )
        described = json.dumps(tool.model_dump(exclude_unset=True), ensure_ascii=False)
        for marker in MARKERS:  # in a system message it would become a token
            described = described.replace(marker, marker.replace("<", r"\u003c"))
        return f"You can now call this function: {described}"

    def load(self, name: str) -> str:
        return self.add(self.deferred.pop(name)) if name in self.deferred else name

    def remove(self, name: str) -> str:
        if name in self.callable:
            self.deferred[name] = self.callable.pop(name)
        return f"You can no longer call {json.dumps(name, ensure_ascii=False)}."


def left_out_note(labels: list[str]) -> str:
    return f"[These tools were left out, since this server cannot run them: {', '.join(labels)}.]"
