"""An XML call's values get their types from the schema, however that is put together."""

import json
from itertools import permutations

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.router.formats.test_parser import calls_of, parse, xml
from transom_router.errors import ApiError
from transom_router.formats.json_schema import SchemaReader

INTEGER, ARRAY, STRING = {"type": "integer"}, {"type": "array"}, {"type": "string"}
ROWS, SEEDS = {"properties": {"rows": INTEGER}}, {"properties": {"seeds": ARRAY}}
BOTH = {"properties": {"rows": INTEGER, "seeds": ARRAY}}
PLANTED = {"rows": 3, "seeds": ["pea"]}


def read_back(schema, arguments):
    shown = {key: json.dumps(value) if isinstance(value, list) else value for key, value in arguments.items()}
    output, tools = xml("f", shown), {"f": SchemaReader().signature(schema)}
    pieces, is_cut = parse(output, tools=tools)
    assert (pieces, False) == parse(output, range(len(output)), tools=tools) and not is_cut
    return calls_of(pieces)[0][1]


def rows(schema, **rest):
    return {"properties": {"rows": schema, "seeds": ARRAY}, **rest}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "allOf": [ROWS | {"title": "A"}, SEEDS | {"title": "B"}]},
        ROWS | {"oneOf": [SEEDS, {"properties": {"other": STRING}}]},
        {"anyOf": [ROWS], "oneOf": [SEEDS]},
        {"allOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": ROWS, "b": SEEDS}},
        SEEDS | {"$ref": "#/definitions/a~1b", "definitions": {"a/b": ROWS}},
        ROWS | {"if": {"required": ["rows"]}, "then": SEEDS},
        ROWS | {"dependentSchemas": {"rows": SEEDS}},
        SEEDS | {"additionalProperties": INTEGER},
        {"patternProperties": {"^r": INTEGER, "^se{2}": ARRAY, "^x": STRING}},
        {"patternProperties": {"^(?=r)": INTEGER, r"(\w{999}){999}": ARRAY}},
        {"allOf": [BOTH, {"properties": {"rows": {"description": "How many"}}}]},
        {
            "allOf": [
                *({"oneOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(12)),
                BOTH,
            ]
        },
        rows({"allOf": [{"type": "number", "minimum": 1}, INTEGER | {"minimum": 2}]}),
        rows({"allOf": [{"enum": ["3", 3]}, INTEGER]}),
        rows({"minimum": 0}),
        rows({"$ref": "#count"}, **{"$defs": {"a": INTEGER | {"$anchor": "count"}}}),
        rows({"$ref": "count.json"}, **{"$defs": {"a": INTEGER | {"$id": "https://a.example/count.json"}}}),
        rows({"anyOf": [{"$ref": "#/properties/rows"}, INTEGER]}),
        rows({"$id": "inner", "$ref": "#/$defs/a", "$defs": {"a": INTEGER}}, **{"$defs": {"a": STRING}}),
        rows({"$ref": "#count"}, definitions={"a": INTEGER | {"$id": "#count"}}),
        rows({"description": "How many"}, patternProperties={"^r": INTEGER}),
        {"allOf": [rows({"description": "How many"}), SEEDS | {"additionalProperties": INTEGER}]},
        {"allOf": [{"patternProperties": {"^s": ARRAY}}, {"patternProperties": {"^r": INTEGER}}]},
        {"allOf": [BOTH | {"additionalProperties": True}, BOTH | {"additionalProperties": STRING}]},
        BOTH | {"patternProperties": {"^(?=x)": STRING}},
        {
            "properties": BOTH["properties"] | {"zone": {"enum": list(range(2000))}},
            "dependentSchemas": {f"a{i}": {"required": ["zone"]} for i in range(8)},
        },
    ],
)
def test_types_come_through_any_combination_and_reference(schema):
    assert read_back(schema, PLANTED) == PLANTED


def tagged(kind, value):
    return {"properties": {"kind": {"const": kind}, "value": value}}


def when(kind, value):
    return {"if": {"properties": {"kind": {"const": kind}}}, "then": {"properties": {"value": value}}}


LABEL_OR_COUNT = when("label", STRING) | {"else": {"properties": {"value": INTEGER}}}
MANY = [*(when(f"k{i}", ARRAY) for i in range(9)), when("label", STRING), when("count", INTEGER)]
KINDS = {"properties": {"kind": {"enum": ["label", "count", "k0"]}, "unit": {"enum": ["m"]}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [tagged("count", INTEGER), tagged("label", STRING)]},
        LABEL_OR_COUNT,
        KINDS | LABEL_OR_COUNT,
        KINDS | {"allOf": MANY},
    ],
)
@pytest.mark.parametrize(("kind", "value"), [("count", 3), ("label", "3")])
def test_the_other_arguments_say_which_variant_gives_the_type_and_keep_their_order(schema, kind, value):
    for pairs in permutations({"kind": kind, "value": value, "unit": "m"}.items()):
        assert tuple(read_back(schema, dict(pairs)).items()) == pairs


@pytest.mark.parametrize("arguments", [{"raw": "yes", "value": "3"}, {"value": 3}])
def test_an_argument_can_give_the_type_by_being_there(arguments):
    assert read_back(LABEL_OR_COUNT | {"if": {"required": ["raw"]}}, arguments) == arguments


@pytest.mark.parametrize(
    ("parts", "value"),
    [
        ([ROWS | {"additionalProperties": True}, ROWS | {"additionalProperties": False}], {"rows": 3}),
        ([ARRAY | {"items": True}, {"prefixItems": [STRING], "items": INTEGER}], ["pea", 3]),
    ],
)
def test_the_branches_that_a_grammar_gets_allow_what_the_schema_does(parts, value):
    [variant] = SchemaReader().signature({"properties": {"a": {"allOf": parts}}}).variants
    jsonschema.validate(value, {"anyOf": variant.parameters["a"].branches})


VALUES = {"integer": 3, "number": 0.5, "boolean": True, "string": "3", "array": ["pea"], "object": {"a": 1}}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_a_valid_call_keeps_its_values_in_a_schema_that_is_put_together_at_random(kinds, random):
    definitions = {}

    def disguise(schema):
        match random.randrange(7):
            case 6:
                definitions[name := str(len(definitions))] = schema
                return disguise({"$ref": f"#/$defs/{name}", "title": name})
            case 1:
                return disguise({"allOf": [{"description": "a"}, schema], "description": "b"})
            case 2:
                return disguise({random.choice(["anyOf", "oneOf"]): [schema, {"type": "null"}]})
        return schema

    schema = {"type": "object"}
    for index, kind in enumerate(kinds):
        own = {"properties": {f"p{index}": disguise({"type": kind})}}
        beside = own | {random.choice(["allOf", "anyOf", "oneOf"]): [disguise(schema)]}
        schema = random.choice([beside, {"allOf": [disguise(schema), disguise(own)]}])
    schema, arguments = schema | {"$defs": definitions}, {f"p{i}": VALUES[k] for i, k in enumerate(kinds)}
    jsonschema.validate(arguments, schema)
    assert json.dumps(read_back(schema, arguments)) == json.dumps(arguments)


KEYWORDS = st.sampled_from(
    [
        *("type", "enum", "const", "properties", "required", "allOf", "anyOf", "oneOf", "$ref", "if", "then"),
        *("nullable", "minimum", "patternProperties", "additionalProperties", "dependencies", "$id", "rows"),
    ]
)
NONSENSE = st.recursive(
    st.sampled_from([None, True, False, 1, "#", "#/allOf/0", "#a", "a", "(", "object", "integer"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.dictionaries(KEYWORDS, NONSENSE, max_size=4))
def test_a_malformed_schema_still_gives_the_call(schema):
    assert read_back(schema, PLANTED).keys() == PLANTED.keys()


@pytest.mark.parametrize(("copies", "levels", "cause"), [(1, 200, "128 levels"), (2, 40, "keywords")])
def test_references_that_go_too_deep_or_multiply_are_refused(copies, levels, cause):
    chain = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * copies} for i in range(levels)}
    with pytest.raises(ApiError, match=cause):
        SchemaReader().signature({"$ref": "#/$defs/0", "$defs": chain})


def test_a_definition_is_read_once_however_many_ways_lead_to_it():
    chain = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"} for _ in range(2)]} for i in range(40)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {"40": {"type": "object"}}}
    assert len(SchemaReader().signature(schema).variants) == 1
