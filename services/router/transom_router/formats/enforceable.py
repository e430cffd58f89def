"""Rewrites what schema libraries emit into the keywords that a grammar can enforce."""

from collections.abc import Callable
from typing import Any

from transom_router.errors import ApiError
from transom_router.formats.patterns import PatternError, in_rust_syntax, looks_ahead, terminal
from transom_router.formats.schema_branches import keyword
from transom_router.formats.text_formats import FORMATS, WEB_ADDRESS
from transom_router.request.base import Json

NOTHING: Json = {"allOf": [False]}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
_DATA = {"const", "enum", "required", "dependentRequired"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "discriminator", "format"}
_NOTES |= {"$schema", "nullable", "contentEncoding", "contentSchema"}
# The second is how zod-to-json-schema says it to OpenAI.
_EVERYTHING: tuple[object, ...] = ({}, True, {"$ref": "#/definitions/OpenAiAnyType"})
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LARGEST = 9 * 10**18  # llguidance counts in 64 bits
_URL_LENGTH, _DECIMAL = 2083, "^(?!^[-+.]*$)"  # by these, Pydantic's HttpUrl and Decimal are known


def enforceable(schema: Json, *, strict: bool) -> Json:
    """One that is not strict loses the patterns that cannot be enforced."""

    def rewrite(node: Json) -> Json:
        if node.get("not", False) in _EVERYTHING:
            return NOTHING
        kept = {name: value for name, value in node.items() if name not in _NOTES} | _limits(node)
        kept.pop("pattern", None)
        if patterns := _patterns(node, strict=strict):
            kept["pattern"] = patterns[0]
        if patterns[1:]:
            kept["allOf"] = [*keyword(node, "allOf", list), *({"pattern": each} for each in patterns[1:])]
        if node.get("nullable") is True and isinstance(node.get("type"), str):
            kept["type"] = [node["type"], "null"]
        if tag := keyword(keyword(node, "discriminator", dict), "propertyName", str):
            kept["required"] = [*keyword(node, "required", list), tag]  # even if it has a default
        if node.get("type") == "object" and node.keys() & _BY_NAME == {"patternProperties"}:
            kept.setdefault("additionalProperties", False)  # Pydantic takes no other keys
        return {name: value for name, value in kept.items() if not _says_nothing(name, value)}

    rewritten: Json = _each_schema(schema, rewrite)
    return rewritten


def for_llguidance(schema: Json, *, strict: bool) -> Json:
    """For the parts that its own compiler gets."""

    def rewrite(node: Json) -> Json:
        is_dropped = not strict and looks_ahead(keyword(node, "pattern", str))
        dropped = {"uniqueItems", *(["pattern"] if is_dropped else [])}
        return {name: value for name, value in node.items() if name not in dropped}

    rewritten: Json = _each_schema(schema, rewrite)
    return rewritten


def _each_schema(node: Any, rewrite: Callable[[Json], Json]) -> Any:
    if isinstance(node, list):
        return [_each_schema(item, rewrite) for item in node]
    if not isinstance(node, dict):
        return node

    def inside(name: str, value: Any) -> Any:
        if name in _BY_NAME and isinstance(value, dict):
            return {key: _each_schema(each, rewrite) for key, each in value.items()}
        return value if name in _DATA or name in _NOTES else _each_schema(value, rewrite)

    return rewrite({name: inside(name, value) for name, value in node.items()})


def _says_nothing(name: str, value: Any) -> bool:
    if name == "propertyNames":
        return value in ({}, True, {"type": "string"})
    return (name in _BOUNDS and value is None) or (name == "uniqueItems" and not value)


def _limits(node: Json) -> Json:
    """An integer's bound that is too far out is drawn in, and another number's is dropped."""
    far = (
        name
        for name, sign in _BOUNDS.items()
        if isinstance(n := node.get(name), int | float) and n * sign > _LARGEST
    )
    return {name: _BOUNDS[name] * _LARGEST if node.get("type") == "integer" else None for name in far}


def _patterns(node: Json, *, strict: bool) -> list[str]:
    """llguidance's formats are looser than the libraries' checks, and apply only to strings in quotes."""
    name = keyword(node, "format", str) or keyword(node, "contentEncoding", str)
    known = WEB_ADDRESS if (name, node.get("maxLength")) == ("uri", _URL_LENGTH) else FORMATS.get(name)
    is_spelled_out = (
        name == "base64url" and "pattern" in node
    )  # Zod's has no padding, and Pydantic's needs it
    patterns = [f"^(?:{known})$"] if known and not is_spelled_out else []
    if pattern := keyword(node, "pattern", str):
        try:
            terminal(pattern)
        except PatternError as error:
            if strict:
                raise ApiError(400, f"{error}. With strict set to false, it is ignored") from None
        else:
            patterns.append(in_rust_syntax(pattern) + "$" * pattern.startswith(_DECIMAL))
    return patterns
