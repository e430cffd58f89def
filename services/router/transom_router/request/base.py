"""Reads a body. Unknown fields and nulls are ignored, unless ignoring them would change the result."""

from itertools import chain
from typing import Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError, model_validator
from pydantic_core import from_json

from transom_router.errors import ApiError

_MOST_MESSAGES, _MOST_PARTS, _MOST_FIELDS = 32_768, 65_536, 1024

Json = dict[str, Any]
Unsupported = dict[str, tuple[object, ...]]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[Unsupported] = {}  # fields, with the values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MOST_FIELDS:  # those that are kept would be validated in one hold of the GIL
            raise ApiError(400, f"a request or a part of it may have at most {_MOST_FIELDS} fields")
        given = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise ApiError(400, f"{name} is not supported", param=name, code="unsupported_parameter")
        return given


BodyType = TypeVar("BodyType", bound=Body)


def by_type(union: Any, default: str | None = None) -> PlainValidator:
    """Reads an object as the member that has its `type`. One whose type is any text takes the rest."""
    tags = {kind: get_args(kind.model_fields["type"].annotation) or (None,) for kind in get_args(union)}
    kinds = {tag: kind for kind in tags for tag in tags[kind]}

    def read(fields: Any) -> Any:
        tag = (fields.get("type") or default) if isinstance(fields, dict) else None
        if not (isinstance(tag, str) and (kind := kinds.get(tag, kinds.get(None)))):
            raise ValueError(f"it must be an object with a type, such as {', '.join(filter(None, kinds))}")
        return kind.model_validate(fields)

    return PlainValidator(read, union)


def parse_body(kind: type[BodyType], raw: bytes) -> BodyType:
    fields = _read_json(raw.removeprefix(b"\xef\xbb\xbf"))
    if not isinstance(fields, dict):
        raise ApiError(400, "the request body must be a JSON object", code="invalid_json")
    _check_counts(fields)
    return validate(kind, fields)


def validate(kind: type[BodyType], fields: Json, context: object = None) -> BodyType:
    try:
        return kind.model_validate(fields, context=context)
    except ValidationError as error:
        param, reason = first_problem(error)
        raise ApiError(400, f"{param}: {reason}", param=param, code="invalid_value") from error


def first_problem(error: ValidationError) -> tuple[str, str]:
    first = error.errors(include_input=False)[0]
    return ".".join(map(str, first["loc"]))[:300], first["msg"].removeprefix("Value error, ")[:600]


def _check_counts(fields: Json) -> None:
    """Before validation, which takes far longer."""

    def lists(owners: list[Any], *names: str) -> list[list[Any]]:
        values = (owner.get(name) for owner in owners if isinstance(owner, dict) for name in names)
        return [value for value in values if isinstance(value, list)]

    name = "input" if "input" in fields else "messages"
    if sum(map(len, level := lists([fields], "messages", "input", "system"))) > _MOST_MESSAGES:
        raise ApiError(400, f"{name}: at most {_MOST_MESSAGES} are allowed", param=name)
    parts = 0
    while level := lists([*chain.from_iterable(level)], "content", "tool_calls", "output", "summary"):
        if (parts := parts + sum(map(len, level))) > _MOST_PARTS:
            raise ApiError(400, f"{name}: at most {_MOST_PARTS} parts and calls are allowed", param=name)


def _read_json(raw: bytes) -> Any:
    try:
        return from_json(raw)
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "it nests deeper than 200 levels")
    raise ApiError(400, f"the request body is not valid JSON: {reason}", code="invalid_json")
