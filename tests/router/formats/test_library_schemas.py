"""Whatever a grammar allows for a schema of Pydantic's or Zod's must be valid."""

import json
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from ipaddress import IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, WithJsonSchema

from transom.checkpoint.grammar import GrammarError
from transom_router.errors import ApiError


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    age: int


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    age: str


class Tree(BaseModel):
    tags: set[Literal["a", "b"]]
    branches: list["Tree"] = Field([], max_length=1)


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
# As Pydantic 2.12 describes it, for five digits of which two are decimals.
DIGITS = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
Price = Annotated[
    Decimal, Field(max_digits=5, decimal_places=2), WithJsonSchema({"type": "string", "pattern": DIGITS})
]
TYPES = [
    *(
        set[str],
        tuple[int, str],
        tuple[Cat, ...],
        dict[UUID, bool],
        dict[Literal["a", "b"], Cat],
        dict[str, Any],
    ),
    dict[Annotated[str, Field(pattern=r"^k\d$")], bool],
    *(Price, list[Price], Path, bytes, pydantic.SecretStr, pydantic.HttpUrl, pydantic.AnyUrl, pydantic.UUID4),
    *(date, datetime, time, IPv6Address, Pet, Tree, int | None),
    Annotated[int, Field(ge=-(2**63), le=2**64, multiple_of=5)],
]


def outputs(model, schema, seeds=2):
    """As a call's arguments and as an answer, strict and not."""
    for strict in (True, False):
        function = {"name": "f", "parameters": schema, "strict": strict}
        ways = [{"tools": [{"function": function}], "tool_choice": "required", "parallel_tool_calls": False}]
        ways += [{"response_format": {"type": "json_schema", "schema": schema, "strict": strict}}]
        for seed, fields in enumerate(ways[: 1 + model.writes_xml] * seeds):
            pieces = model.wander(seed + 9 * strict, **fields).pieces
            yield "".join(text for kind, text in pieces if kind in ("text", "arguments"))


@pytest.mark.parametrize("kind", TYPES, ids=range(len(TYPES)))
def test_pydantic_takes_what_its_schema_allows(model, kind):
    holder = pydantic.create_model("Holder", a=(kind, ...))
    for text in outputs(model, holder.model_json_schema()):
        holder.model_validate_json(text)


def test_a_tool_may_take_a_discriminated_union(model):
    pets = pydantic.TypeAdapter(Pet)
    assert {type(pets.validate_json(text)) for text in outputs(model, pets.json_schema(), 4)} == {Cat, Dog}


STRING, BOOLEAN = {"type": "string"}, {"type": "boolean"}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
# The shapes of Zod 4 and of zod-to-json-schema.
ZOD = [
    STRING | {"format": "email", "pattern": EMAIL},
    STRING | {"format": "duration", "pattern": DURATION},
    STRING | {"format": "nanoid", "pattern": "^[a-zA-Z0-9_-]{21}$"},
    STRING | {"format": "starts_with", "allOf": [{"pattern": r"^a\-b"}, {"pattern": "@"}]},
    {"type": "object", "propertyNames": STRING, "additionalProperties": BOOLEAN},
    {"type": "object", "propertyNames": {"pattern": r"^k\d$"}, "additionalProperties": BOOLEAN},
    {
        "type": "object",
        "propertyNames": {"enum": ["a", "b"]},
        "additionalProperties": BOOLEAN,
        "required": ["b"],
    },
    {"type": "array", "items": [STRING], "additionalItems": BOOLEAN, "minItems": 1},
    {"type": "array", "items": [{"properties": {"b": BOOLEAN}}, BOOLEAN], "minItems": 2, "maxItems": 2},
    {"type": "array", "items": {"enum": ["a", "b", 3]}, "uniqueItems": True, "minItems": 2},
    {"type": "array", "items": {"anyOf": [{"not": {}}, BOOLEAN]}},
    {"anyOf": [{"not": {}}, {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}]},
    {"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308, "multipleOf": 0.25},
    {"type": "object", "properties": {"never": {"not": {}}, "next": {"$ref": "#/properties/a"}}},
]


@pytest.mark.parametrize("value", ZOD, ids=range(len(ZOD)))
def test_zods_schemas_are_enforced(model, value):
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {"a": value},
        "required": ["a"],
        "additionalProperties": False,
    }
    for text in outputs(model, schema):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (ZOD[0], "a.b+c@a-b.example"),
        (STRING | {"pattern": r"^[\w-\.]+$"}, "a-b.c"),
        (STRING | {"nullable": True}, None),
        (pydantic.TypeAdapter(Price).json_schema(), "-123.45"),
        (pydantic.TypeAdapter(pydantic.HttpUrl).json_schema(), "https://u@a.example:8443/b/c?d=%20#e"),
        ({"type": "integer", "minimum": 0, "maximum": 2**64}, 2**62),
        ({"properties": {"format": STRING, "pattern": STRING, "not": {}}}, {"format": "a", "not": [1]}),
    ],
)
def test_ordinary_values_are_allowed(xml, schema, value):
    assert xml.allows(json.dumps(value), response_format={"type": "json_schema", "schema": schema})


KEYWORDS = """type enum const properties required allOf anyOf $ref not nullable pattern format items
prefixItems minItems maxItems uniqueItems propertyNames additionalProperties maxProperties maximum
discriminator a"""
NONSENSE = st.recursive(
    st.sampled_from([None, True, False, 0, 2, 1e30, "#", "a", "(?=a)", "object", "array", "string"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner),
)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.dictionaries(st.sampled_from(KEYWORDS.split()), NONSENSE, max_size=4), st.booleans())
def test_a_malformed_schema_is_at_worst_refused(model, inner, strict):
    for schema in (inner, {"properties": {"a": inner}}):
        tools = [{"function": {"name": "f", "parameters": schema, "strict": strict}}]
        for fields in ({"tools": tools, "tool_choice": "required"}, {"json_schema": schema}):
            with suppress(ApiError, GrammarError):
                model.begin(**fields)
