"""What a tool's JSON schema says of each parameter, for calls whose values are written without quotes."""

import json
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from pydantic_core import from_json

from transom_router.bodies.base import Json

# Templates show values in Python's spelling.
WORDS: dict[str, bool | None] = {
    "True": True,
    "true": True,
    "False": False,
    "false": False,
    "None": None,
    "null": None,
}
_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    dict: "object",
    list: "array",
    type(None): "null",
}
_MOST_VISITS = 512  # references can form cycles


class Parameter:
    def __init__(self, branches: Sequence[Json]) -> None:
        self.branches = branches
        self._types = {_type_of(branch) for branch in branches} or {"string"}
        self.is_mostly_text = "string" in self._types and self._types <= {"string", "null", "boolean"}

    def must_be_text(self, beginning: str) -> bool:
        return self._types == {"string"} or not any(word.startswith(beginning.strip()) for word in WORDS)

    def to_json(self, text: str) -> str:
        """Text that cannot be read as a type which the schema allows stays a string."""
        bare = json.dumps(WORDS[text.strip()]) if text.strip() in WORDS else text.strip()
        if not any(branch.get("const") == text for branch in self.branches):
            with suppress(ValueError):
                kind = _TYPES[type(from_json(bare, allow_inf_nan=False))]
                fits = kind in self._types or (kind == "integer" and "number" in self._types)
                if (fits and kind != "string") or "string" not in self._types:
                    return bare
        return json.dumps(text, ensure_ascii=False)


def parameters_of(schema: Json) -> dict[str, Parameter]:
    properties = (branch.get("properties") for branch in branches_of(schema, schema))
    return {
        name: Parameter(branches_of(value, schema))
        for listed in properties
        if isinstance(listed, dict)
        for name, value in listed.items()
    }


def branches_of(schema: Any, root: Json) -> list[Json]:
    """The alternatives that a schema allows, each a `const` or with one `type`."""
    branches, waiting = list[Json](), deque([schema])
    for _ in range(_MOST_VISITS):
        if not waiting:
            break
        node = waiting.popleft()
        match node:
            case {"$ref": str(reference), **rest}:
                waiting.append(_resolve(reference, root) | rest)
            case {"anyOf": [*parts], **rest} | {"oneOf": [*parts], **rest}:
                waiting += [rest | part for part in parts if isinstance(part, dict)]
            case {"allOf": [dict(part)], **rest}:
                waiting.append(rest | part)
            case {"enum": [*values]} if "const" not in node:
                branches += [{"const": value} for value in values]
            case {"type": [*kinds]}:
                waiting += [node | {"type": kind} for kind in kinds]
            case {"nullable": True, **rest}:
                waiting += [rest, {"type": "null"}]
            case dict():
                branches.append(node if "const" in node else node | {"type": _type_of(node)})
    return branches


def _type_of(branch: Json) -> str:
    if "const" in branch:
        return _TYPES[type(branch["const"])]
    if isinstance(kind := branch.get("type"), str):
        return kind
    return "object" if branch.keys() & {"properties", "allOf"} else "array" if "items" in branch else "string"


def _resolve(reference: str, root: Json) -> Json:
    node: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return {}
    return node if isinstance(node, dict) else {}
