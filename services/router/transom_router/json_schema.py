"""What a tool's JSON schema says of each parameter, for calls whose values are written without quotes."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from pydantic_core import from_json

from transom_router.bodies.base import Json
from transom_router.errors import ApiError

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
_MOST_VISITS = 512  # for one value, since references can form cycles
_MOST_KEYWORDS = 500_000  # for a request, since they also multiply


class Parameter:
    def __init__(self, branches: Sequence[Json]) -> None:
        self.branches = branches
        self.types = {_type_of(branch) for branch in branches} or {"string"}
        self.is_mostly_text = "string" in self.types and self.types <= {"string", "null", "boolean"}
        self._texts = {branch["const"] for branch in branches if isinstance(branch.get("const"), str)}

    def must_be_text(self, beginning: str) -> bool:
        return self.types == {"string"} or not any(word.startswith(beginning.strip()) for word in WORDS)

    def to_json(self, text: str) -> str:
        """Text that cannot be read as a type which the schema allows stays a string."""
        bare = json.dumps(WORDS[text.strip()]) if text.strip() in WORDS else text.strip()
        if text not in self._texts:
            with suppress(ValueError):
                kind = _TYPES[type(from_json(bare, allow_inf_nan=False))]
                fits = kind in self.types or (kind == "integer" and "number" in self.types)
                if (fits and kind != "string") or "string" not in self.types:
                    return bare
        return json.dumps(text, ensure_ascii=False)


class Signature(NamedTuple):
    branches: Sequence[Json]  # of the whole schema
    parameters: Mapping[str, Parameter]


class SchemaReader:
    """One for each request."""

    def __init__(self) -> None:
        self._keywords = 0

    def signature(self, schema: Json) -> Signature:
        branches = self._branches(schema, schema)
        parameters = {
            name: Parameter(self._branches(value, schema))
            for branch in branches
            if isinstance(branch.get("properties"), dict)
            for name, value in branch["properties"].items()
        }
        return Signature(branches, parameters)

    def _branches(self, schema: Any, root: Json) -> list[Json]:
        """The alternatives that a schema allows, each a `const` or with one `type`."""
        branches, waiting = list[Json](), deque([schema])
        for _ in range(_MOST_VISITS):
            if not waiting:
                break
            node = waiting.popleft()
            self._count(1, node)
            match node:
                case {"$ref": str(reference), **rest}:
                    waiting.append(_resolve(reference, root) | rest)
                case {"anyOf": [*parts], **rest} | {"oneOf": [*parts], **rest}:
                    self._count(len(parts), rest)
                    waiting += [rest | part for part in parts if isinstance(part, dict)]
                case {"allOf": [*parts], **rest} if merged := self._merge(parts, rest):
                    waiting.append(merged)
                case {"enum": [*values]} if "const" not in node:
                    self._count(len(values), {})
                    branches += [{"const": value} for value in values]
                case {"type": [*kinds]}:
                    self._count(len(kinds), node)
                    waiting += [node | {"type": kind} for kind in kinds]
                case {"nullable": True, **rest}:
                    waiting += [rest, {"type": "null"}]
                case dict():
                    branches.append(node if "const" in node else node | {"type": _type_of(node)})
        return branches

    def _merge(self, parts: Sequence[Any], merged: dict[Any, Any]) -> Json | None:
        """None if they disagree on a keyword."""
        for part in parts:
            self._count(1, part)
            if not isinstance(part, dict) or any(merged.setdefault(k, v) != v for k, v in part.items()):
                return None
        return merged

    def _count(self, copies: int, node: Any) -> None:
        self._keywords += copies * (1 + (len(node) if isinstance(node, dict) else 0))
        if self._keywords > _MOST_KEYWORDS:
            message = f"tools: with references resolved, the parameters have over {_MOST_KEYWORDS} keywords"
            raise ApiError(400, message, param="tools")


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
