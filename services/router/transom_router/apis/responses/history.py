"""Turns a response's input into a chat's messages."""

from collections.abc import Iterable
from itertools import chain

from transom_router.apis.common.hosted import readable, without_opaque
from transom_router.apis.responses.items import (
    AgentMessageItem,
    CallItem,
    CustomCallItem,
    Item,
    MessageItem,
    OtherItem,
    OutputItem,
    PartList,
    ReasoningItem,
    SearchCallItem,
    ToolReference,
    ToolsItem,
    ToolUpdate,
    UpdateItem,
)
from transom_router.apis.responses.tools import TOOL_SEARCH, Catalogue
from transom_router.request.base import Json
from transom_router.request.parts import Content, MediaPart, on_new_lines, unknown_part
from transom_router.request.tools import CUSTOM_INPUT, full_name

_RESULT_FIELDS = ("output", "outputs", "results", "error")


class History:
    """One turn of the assistant's is several items: its reasoning, its text and its calls."""

    def __init__(self, instructions: str | None, catalogue: Catalogue) -> None:
        self._catalogue, self._messages = catalogue, list[Json]()
        self._opening: list[Content] = [instructions] if instructions else []  # most templates take one

    def messages(self) -> list[Json]:
        opening = [{"role": "system", "content": on_new_lines(*self._opening)}] if self._opening else []
        for message in self._messages:
            if message["role"] == "assistant":
                message["reasoning"] = "".join(message["reasoning"])
        return opening + self._messages

    def add(self, item: Item, place: str) -> None:
        match item:
            case MessageItem(role="assistant"):
                self._turn()["content"] += _translate(item.content, f"{place}.content")
            case MessageItem():
                self._say(item.role, _translate(item.content, f"{place}.content"))
            case AgentMessageItem():
                self._say("user", _translate(item.content, f"{place}.content"))
            case ReasoningItem() if text := item.text:
                self._turn(is_new=True)["reasoning"].append(text)
            case CallItem():
                self._call(item.call_id, full_name(item.namespace, item.name), item.arguments)
            case CustomCallItem():
                self._call(item.call_id, full_name(item.namespace, item.name), {CUSTOM_INPUT: item.input})
            case SearchCallItem():
                self._call(item.call_id, TOOL_SEARCH, item.arguments)
            case OutputItem():
                self._result(item.call_id, _translate(item.output, f"{place}.output"))
            case ToolsItem(type="tool_search_output"):
                self._result(item.call_id, self._catalogue.add(item.tools) or "No tool was found.")
            case ToolsItem() if not self._messages:
                self._catalogue.offer(item.tools)
            case ToolsItem():
                self._say("system", self._catalogue.add(item.tools))
            case UpdateItem():
                self._say("system", self._update(item.tools))
            case OtherItem():
                self._add_other(item, place)

    def _add_other(self, item: OtherItem, place: str) -> None:
        details = item.details
        if item.type.endswith("_call"):
            results = {name: details.pop(name) for name in _RESULT_FIELDS if name in details}
            self._call(item.call_id or str(item.id), item.type.removesuffix("_call"), without_opaque(details))
            if not item.call_id:  # no item with its output follows
                self._result(str(item.id), readable(results or "[The result is not available.]"))
        elif item.type.endswith("_output"):
            self._result(item.call_id or str(item.id), readable(details.get("output", details)))
        else:
            self._say("user", [unknown_part(item.type, place)])

    def _update(self, update: ToolUpdate) -> str:
        catalogue, toolbox = self._catalogue, self._catalogue.toolbox

        def names(reference: ToolReference) -> Iterable[str]:
            if reference.type == "namespace":
                return catalogue.members[reference.name]
            return [full_name(reference.namespace, reference.name or reference.type)]

        gone = list(toolbox.callable) if update.replace is not None else []
        told = [toolbox.remove(name) for name in chain(gone, *map(names, update.remove))]
        for entry in (update.replace or []) + update.add:
            told += [catalogue.add([entry.definition])] if entry.definition else []
            told += map(toolbox.load, names(entry.reference) if entry.reference else ())
        return "\n".join(told)

    def _say(self, role: str, content: Content) -> None:
        if role == "user":
            self._messages.append({"role": role, "content": content})
        elif not self._messages:
            self._opening.append(content)
        elif content:
            self._messages.append({"role": "system", "content": content})

    def _turn(self, *, is_new: bool = False) -> Json:
        last = self._messages[-1] if self._messages else {}
        if last.get("role") != "assistant" or (is_new and (last["content"] or last["tool_calls"])):
            self._messages.append({"role": "assistant", "content": [], "tool_calls": [], "reasoning": []})
        return self._messages[-1]

    def _call(self, call_id: str, name: str, arguments: Json) -> None:
        self._turn()["tool_calls"].append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def _result(self, call_id: str, content: Content) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": content})


def _translate(parts: PartList, place: str) -> list[str | MediaPart]:
    return [part.translate(f"{place}.{index}") for index, part in enumerate(parts)]
