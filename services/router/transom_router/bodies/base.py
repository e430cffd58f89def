"""Reads a body. Unknown fields and nulls are ignored, unless ignoring them would change the result."""

import re
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from transom_router.errors import ApiError

MAX_MESSAGES = 32_768
_HIGH, _LOW = rb"\\u[dD][89abAB]..", rb"\\u[dD][c-fC-F].."
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))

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
        given = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise ApiError(400, f"{name} is not supported", param=name, code="unsupported_parameter")
        return given


BodyType = TypeVar("BodyType", bound=Body)


def parse_body(kind: type[BodyType], raw: bytes) -> BodyType:
    fields = _read_json(raw.removeprefix(b"\xef\xbb\xbf"))
    if not isinstance(fields, dict):
        raise ApiError(400, "the request body must be a JSON object", code="invalid_json")
    for name in ("messages", "input"):
        if isinstance(messages := fields.get(name), list) and len(messages) > MAX_MESSAGES:
            raise ApiError(400, f"{name}: at most {MAX_MESSAGES} are allowed", param=name)
    return validate(kind, fields)


def validate(kind: type[BodyType], fields: Json) -> BodyType:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        param, reason = first_problem(error)
        raise ApiError(400, f"{param}: {reason}", param=param, code="invalid_value") from error


def first_problem(error: ValidationError) -> tuple[str, str]:
    first = error.errors(include_input=False)[0]
    return ".".join(map(str, first["loc"]))[:300], first["msg"].removeprefix("Value error, ")[:600]


def _read_json(raw: bytes) -> Any:
    try:
        return from_json(raw)
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "it nests deeper than 200 levels")
    if "surrogate" in reason or "hex escape" in reason:  # JavaScript clients cut text inside an emoji
        with suppress(ValueError):
            return from_json(_LONE_SURROGATE.sub(rb"\\ufffd", raw.replace(b"\\\\", b"\\u005c")))
    raise ApiError(400, f"the request body is not valid JSON: {reason}", code="invalid_json")
