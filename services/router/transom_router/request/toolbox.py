"""Which tools a conversation has at each point.

The template lists those that it has from the start. One that comes later is described where it comes, so that
the prompt up to there stays as it was.
"""

import json
import re
import secrets

from transom_router.errors import ApiError
from transom_router.request.tools import Function, HostedTool

_MOST_OFFERED, _MOST_CHANGES, _MOST_CHARACTERS = 8192, 8192, 4 << 20
# The markers that become tokens in the system's and the assistant's text, where the model has them.
OWN_TAGS = re.compile(r"<(?=/?(?:think|tool_call|tool_response)>)")
# A request is read apart from any model, so the prompt's encoder puts its format's words in place of this.
HOW_TO_CALL_MARK = secrets.token_hex(12)


class Toolbox:
    def __init__(self) -> None:
        self.listed: list[Function] = []
        self.callable: dict[str, Function] = {}
        self.deferred: dict[str, Function] = {}
        self.left_out: list[str] = []
        self._changes = self._characters = 0

    def offer(self, tool: Function | HostedTool, *, is_deferred: bool = False) -> None:
        if len(self.listed) + len(self.deferred) >= _MOST_OFFERED:
            raise ApiError(400, f"tools: at most {_MOST_OFFERED} are allowed in all", param="tools")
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
            return self._tell(left_out_note([tool.label]))
        if self.callable.get(tool.name) == tool:
            return self._tell(tool.name)
        how = "" if self.listed or self.callable else f"\n{HOW_TO_CALL_MARK}"
        self.callable[tool.name] = tool
        described = _as_text(json.dumps(tool.model_dump(exclude_unset=True), ensure_ascii=False))
        return self._tell(f"You can now call this function: {described}{how}")

    def load(self, name: str) -> str:
        return self.add(self.deferred.pop(name)) if name in self.deferred else self._tell(_as_text(name))

    def remove(self, name: str) -> str:
        if name in self.callable:
            self.deferred[name] = self.callable.pop(name)
        return self._tell(f"You can no longer call {_as_text(json.dumps(name, ensure_ascii=False))}.")

    def _tell(self, text: str) -> str:
        """A short request can load and remove a large tool many times."""
        self._changes, self._characters = self._changes + 1, self._characters + len(text)
        if self._changes > _MOST_CHANGES or self._characters > _MOST_CHARACTERS:
            limit = f"{_MOST_CHANGES} times, with {_MOST_CHARACTERS} characters in all"
            raise ApiError(400, f"tools: they may be loaded or removed at most {limit}", param="tools")
        return text


def _as_text(words: str) -> str:
    """In a system message, a marker would become its token."""
    return OWN_TAGS.sub(r"\\u003c", words)


def left_out_note(labels: list[str]) -> str:
    names = _as_text(", ".join(sorted(set(labels))))
    return f"[These tools were left out, since this server cannot run them: {names}.]"
