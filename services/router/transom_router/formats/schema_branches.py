"""Flattens a JSON schema's references and combinations into the alternatives that it allows."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from transom_router.errors import ApiError
from transom_router.request.base import Json

TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    dict: "object",
    list: "array",
    type(None): "null",
}
_MOST_DEPTH, _MOST_COMBINED = 128, 256
_REFERENCES, _ANCHORS = ("$ref", "$dynamicRef"), ("$anchor", "$dynamicAnchor")
_COMBINING = {*_REFERENCES, "allOf", "anyOf", "oneOf", "nullable"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "discriminator", "definitions"}
_TIGHTER = dict.fromkeys(("minimum", "minLength", "minItems"), max)
_TIGHTER |= dict.fromkeys(("maximum", "maxLength", "maxItems"), min)
_OF_OBJECTS = ("properties", "patternProperties", "additionalProperties")
_READ_TOGETHER = (_OF_OBJECTS, ("prefixItems", "items"))
_HINTS = {
    "object": {*_OF_OBJECTS, "required"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"pattern", "minLength", "maxLength"},
}


def keyword(schema: Json, name: str, kind: type) -> Any:
    """Empty if it is missing or malformed."""
    return value if isinstance(value := schema.get(name), kind) else kind()


def type_of(branch: Json) -> str:
    if "const" in branch:
        return TYPES[type(branch["const"])]
    if isinstance(kind := branch.get("type"), str):
        return kind
    return next(iter(_hinted(branch)), "string")


def _hinted(flat: Json) -> list[str]:
    return [kind for kind, hints in _HINTS.items() if not hints.isdisjoint(flat)]


class Flattener:
    def __init__(self, root: Json, count: Callable[[int], None]) -> None:
        """`count` is told of the keywords that are handled, and may refuse more."""
        self._root, self._count = root, count
        self._known: dict[int, tuple[Json, list[Json]]] = {}  # it keeps each node, so that no id is reused

    def branches(self, schema: Any, untyped: Collection[str] = ("string",)) -> list[Json]:
        """Each is a `const` or has one `type`. What could not be merged stays under its `allOf`."""
        branches = list[Json]()
        self._known.clear()  # where a loop of references is cut depends on where it is entered
        for flat in self._flatten(schema, ()):
            kinds = _kinds(flat)
            if (values := _values(flat)) is None:
                self._count(len(kinds) * len(flat))
                branches += [flat | {"type": kind} for kind in kinds or _hinted(flat)[:1] or untyped]
            else:
                self._count(len(values))
                typed = [value for value in values if _common_kinds([TYPES[type(value)]], kinds)]
                branches += [{"const": value} for value in typed or values]
        return branches

    def _flatten(self, node: Any, path: tuple[int, ...]) -> list[Json]:
        self._count(1 + len(node) if isinstance(node, dict) else 1)
        if node is False or id(node) in path or (isinstance(node, dict) and node.get("not") == {}):
            return []
        if not isinstance(node, dict):
            return [{}]
        if id(node) in self._known:
            return self._known[id(node)][1]
        if len(path := (*path, id(node))) > _MOST_DEPTH:
            message = f"tools: references and combinations may nest at most {_MOST_DEPTH} levels"
            raise ApiError(400, message, param="tools")
        flats = [{name: value for name, value in node.items() if name not in _COMBINING}]
        for choices in self._conditions(node):
            others = [flat for choice in choices for flat in self._flatten(choice, path)]
            if min(len(flats), len(others)) > 1 and len(flats) * len(others) > _MOST_COMBINED:
                self._count(sum(map(len, flats + others)))
                flats = [flat | {"allOf": [node]} for flat in flats + others]  # their types still count
            else:
                self._count(len(others) * sum(map(_size, flats)) + len(flats) * sum(map(_size, others)))
                flats = [
                    both for one in flats for other in others if (both := _merge(one, other)) is not None
                ]
        flats += [{"type": "null"}] if node.get("nullable") is True else []
        self._known[id(node)] = node, flats
        return flats

    def _conditions(self, node: Json) -> Iterator[list[Any]]:
        """A value meets one schema of each list."""
        yield from ([self._resolve(node, node[name])] for name in _REFERENCES if keyword(node, name, str))
        yield from ([part] for part in keyword(node, "allOf", list))
        yield from (node[name] for name in ("anyOf", "oneOf") if keyword(node, name, list))
        if "if" in node:
            yield [{"allOf": [node["if"], node.get("then")]}, node.get("else")]
        for name in ("dependentSchemas", "dependencies"):
            for key, schema in keyword(node, name, dict).items():
                if isinstance(schema, dict):
                    yield [{"required": [key], "allOf": [schema]}, {}]

    def _resolve(self, owner: Json, reference: str) -> Any:
        """Nothing is fetched, so what is not in the schema itself allows anything."""
        address, _, fragment = unquote(reference).partition("#")
        named, homes = self._index
        if fragment and not fragment.startswith("/"):
            return named.get(f"#{fragment}")
        starts: list[Any] = (
            [named.get(address.rpartition("/")[2])] if address else [homes.get(id(owner)), self._root]
        )
        for node in filter(None, starts):
            with suppress(LookupError, TypeError, ValueError):
                for step in fragment.split("/")[1:]:
                    node = node[
                        int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")
                    ]
                return node
        return None

    @cached_property
    def _index(self) -> tuple[dict[str, Any], dict[int, Any]]:
        """Schemas by an anchor, or by the last step of an id, which absolute and relative references share.
        And for each reference, the nearest schema around it that has an id."""
        named, homes, waiting = dict[str, Any](), dict[int, Any](), list[Any]([(self._root, None)])
        while waiting:
            node, home = waiting.pop()
            if isinstance(node, dict):
                if address := keyword(node, "$id", str).partition("#")[0]:
                    home = named[address.rpartition("/")[2]] = node
                named |= {f"#{node[name]}": node for name in _ANCHORS if keyword(node, name, str)}
                if keyword(node, "$id", str).startswith("#"):  # an anchor, up to draft 7
                    named[node["$id"]] = node
                if home and not node.keys().isdisjoint(_REFERENCES):
                    homes[id(node)] = home
            inner = node.values() if isinstance(node, dict) else node
            waiting += ((each, home) for each in inner if isinstance(each, dict | list))
        return named, homes


def _size(flat: Json) -> int:
    lists = (keyword(flat, name, list) for name in ("type", "enum", "required", "allOf"))
    return 1 + len(flat) + len(keyword(flat, "properties", dict)) + sum(map(len, lists))


def _kinds(flat: Json) -> list[str]:
    kinds = keyword(flat, "type", list) or [flat.get("type")]
    return [kind for kind in kinds if isinstance(kind, str)]


def _common_kinds(ours: list[str], theirs: list[str]) -> list[str]:
    def allowed(kinds: list[str]) -> set[str]:
        return {*kinds, "integer"} if "number" in kinds else set(kinds)

    common = allowed(ours) & allowed(theirs)
    return [kind for kind in dict.fromkeys(ours + theirs) if kind in common]


def _values(flat: Json) -> list[Any] | None:
    return [flat["const"]] if "const" in flat else keyword(flat, "enum", list) or None


def _merge(one: Json, other: Json) -> Json | None:
    """What meets both, or None if nothing can."""
    if not (one and other):
        return one or other
    merged, rest = other | one, [*keyword(one, "allOf", list), *keyword(other, "allOf", list)]
    for name in (name for name in one if name in other and name not in ("allOf", "type", "enum", "const")):
        ours, theirs = one[name], other[name]
        if name == "properties" and type(ours) is type(theirs) is dict:
            shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
            merged[name] = ours | theirs | shared
        elif name == "required" and type(ours) is type(theirs) is list:
            merged[name] = ours + theirs
        elif name in _TIGHTER and {type(ours), type(theirs)} <= {int, float}:
            merged[name] = _TIGHTER[name](ours, theirs)
        elif ours != theirs and name not in _NOTES and not name.startswith(("$", "x-")):
            together = next((names for names in _READ_TOGETHER if name in names), [name])
            rest.append({each: other[each] for each in together if each in other})
    for closed, beside in ((one, other), (other, one)):  # it sees only its own properties as listed
        unlisted = keyword(beside, "properties", dict).keys() - keyword(closed, "properties", dict).keys()
        if unlisted and closed.get("additionalProperties", True) is not True:
            rest.append({name: closed[name] for name in _OF_OBJECTS if name in closed})
    if _kinds(one) and _kinds(other):
        merged["type"] = _common_kinds(_kinds(one), _kinds(other))
    if (our_values := _values(one)) and (their_values := _values(other)):
        spellings = set(map(repr, their_values))
        merged.pop("const", None)
        merged["enum"] = [value for value in our_values if repr(value) in spellings]
    if [] in (merged.get("type"), merged.get("enum")):
        return None
    return merged | ({"allOf": rest} if rest else {})
