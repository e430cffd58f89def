"""Whatever a grammar allows must parse to valid answers and calls, and it must allow what models write."""

import asyncio
import json

import jsonschema
import pytest

from tests.encoder.web import site
from tests.router.formats.test_parser import calls_of
from tests.seeded import agent_mimo
from transom_router.errors import ApiError
from transom_router.formats.grammar_check import GrammarCheck
from transom_router.formats.grammars import Grammar
from transom_router.formats.pieces import Markers
from transom_router.request.answer_format import AnswerFormat

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": r"^[A-Z]{2}/\d$"},
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "count": {"type": "integer", "minimum": 1, "maximum": 30},
        "mode": {"enum": ['a "b"', "한", 7, None]},
        "either": {
            "anyOf": [{"type": "string", "maxLength": 1}, {"type": "integer", "minimum": 5, "maximum": 9}]
        },
        "price": {"allOf": [{"type": "string"}, {"pattern": r"^\d\$$"}]},
        "flag": {"type": ["boolean", "null"]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        "origin": {"$ref": "#/properties/points/items"},
    },
    "required": ["code", "count", "origin"],
    "additionalProperties": False,
    "$defs": {
        "point": {"type": "object", "properties": {"x": {"type": "boolean"}}, "additionalProperties": False}
    },
}
TOOLS = [{"function": {"name": "f", "parameters": SCHEMA, "strict": True}}, {"function": {"name": "g"}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "f"}}])
def test_forced_calls_are_valid(model, choice):
    deltas = [model.wander(seed, tools=TOOLS, tool_choice=choice) for seed in range(40)]
    calls = [calls_of(delta.pieces) for delta in deltas]
    assert {delta.finish for delta in deltas} == {"tool_calls"}
    assert {name for made in calls for name, _ in made} == ({"f", "g"} if choice == "required" else {"f"})
    assert (max(map(len, calls)) > 1) == (choice == "required")
    for name, arguments in (call for made in calls for call in made):
        jsonschema.validate(arguments, SCHEMA if name == "f" else {"const": {}})


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date", "2024-02-29 2000-02-29 2023-12-31", "2023-02-29 1900-02-29 2023-04-31 today"),
        ("time", "23:59:59Z 08:00:00.5+01:00", "24:00:00Z 08:00:00"),
        ("date-time", "2024-01-31T08:00:00Z", "2024-01-31"),
        ("duration", "P1Y2M3DT4H5M6S PT5M P2W", "P PT 5m"),
        ("email", "a.b+c@a.example", "a a..b@a.example"),
        ("hostname", "a-b.example", "-a.example a/b"),
        ("ipv4", "192.0.2.255", "192.0.2.256 192.0.2"),
        ("ipv6", ":: ::1 2001:db8::8:1 1:2:3:4:5:6:7:8", "1::2::3 1:2:3:4:5:6:7 1:2:3:4::5:6:7:8"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://a.example/b?c=%20#d urn:a:b http://[::1]:80/", "a.example a:%zz"),
        ("unknown", "anything", ""),
    ],
)
def test_a_strict_xml_call_is_held_to_a_format(xml, name, valid, invalid):
    schema = {"properties": {"a": {"type": "string", "format": name}}}
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    for value in f"{valid} {invalid}".split():
        call = f"<tool_call>\n<function=f>\n<parameter=a>{value}</parameter>\n</function>\n</tool_call>"
        assert xml.allows(call, tools=tools, tool_choice="required") == (value in valid.split()), value


def test_an_answer_is_valid_or_else_a_call(model):
    deltas = [model.wander(seed, tools=TOOLS, response_format=FORMAT) for seed in range(40)]
    assert {delta.finish for delta in deltas} == {"stop", "tool_calls"}
    for delta in (delta for delta in deltas if delta.finish == "stop"):
        jsonschema.validate(
            json.loads("".join(text for kind, text in delta.pieces if kind == "text")), SCHEMA
        )


def test_strict_tools_leave_text_free_and_hold_calls(model):
    calls = {"<function=g>\n</function>": "<function=h>\n</function>"}
    if not model.writes_xml:
        calls = {'{"name": "g", "arguments": {}}': '{"name": "f", "arguments": {}}'}
    [(good, bad)] = calls.items()
    outputs = ["", "a < b", *(f"<think>a</think>b<tool_call>\n{call}\n</tool_call>" for call in (good, bad))]
    assert [model.allows(output, tools=TOOLS) for output in outputs] == [True, True, True, False]


def test_the_templates_own_rendering_of_a_turn_is_allowed(xml, agent_folder):
    turn = agent_mimo.DIALOGUE[2] | {"content": ""}
    text = xml.vocabulary.decode(agent_mimo.reference_tokens(agent_folder, [turn]))
    assert xml.allows(text[text.index("<think>") :], tools=agent_mimo.TOOLS, tool_choice="required")


def test_a_tool_that_is_not_strict_is_not_refused_for_its_keywords(model):
    odd = {
        "a": {"type": "string", "pattern": "^(?!x)", "format": "path"},
        "b": {"type": "array", "uniqueItems": True},
    }
    tools = [{"function": {"name": "f", "parameters": {"type": "object", "properties": odd | {"c": True}}}}]
    assert not model.begin(tools=tools, tool_choice="required")[1].is_error()


def test_schemas_that_would_crash_stall_or_fetch_are_named_and_the_check_goes_on(mimo_folder):
    chain = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(10_000)}
    wide = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(30_000)}}

    async def problems(schemas):
        check = GrammarCheck(mimo_folder)
        wanted = [AnswerFormat("a", "json", schema) for schema in schemas]
        return [await check.problem(Grammar(Markers({})).for_text(answer)) for answer in wanted]

    with site() as web:
        schemas = [
            {"$ref": "#/$defs/0", "$defs": chain},
            wide,
            {"not": {"const": 1}},
            {"$ref": web.add(b"{}")},
            SCHEMA,
        ]
        deep, slow, unknown, remote, fine = asyncio.run(problems(schemas))
    assert "too deeply nested" in deep and ("0.75 s" in slow or "too" in slow) and '"not"' in unknown
    assert remote and not web.seen and not fine


def forcing(properties, strict=True, **keywords):
    function = {"name": "f", "strict": strict, "parameters": {"properties": properties, **keywords}}
    return {"tools": [{"function": function}], "tool_choice": "required"}


def test_xml_values_at_the_edges_of_their_schemas(xml):
    def allows(schema, value):
        call = f"<tool_call>\n<function=f>\n<parameter=a>{value}</parameter>\n</function>\n</tool_call>"
        return xml.allows(call, **forcing({"a": schema}))

    either = {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}
    assert [allows(either, value) for value in ("7", "x3", "3", " 3")] == [True, True, False, False]
    many = {"enum": [f"v{i}" for i in range(5000)]}
    assert [allows(many, value) for value in ("v4", "v4999", "v5000")] == [True, True, False]
    assert allows({"properties": {f"p{i}": {"type": "integer"} for i in range(1200)}}, '{"p3": 1, "p5": 2}')


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (forcing({"a": {"type": "string", "not": {"const": "x"}}}), "not cannot be enforced"),
        (forcing({}, minProperties=1), "minProperties"),
        (forcing({}, required=["a"]), "must be listed"),
        (forcing({"a": {"pattern": "a?" * 1001}}), "2000 characters"),
    ],
)
def test_what_a_strict_xml_call_cannot_be_held_to_is_refused(xml, asked, cause):
    with pytest.raises(ApiError, match=cause):
        xml.begin(**asked)


def test_a_strict_xml_call_is_held_to_every_part_of_its_schema(xml):
    parts = [
        {"properties": {"a": {"type": "integer", "maximum": 9}}, "required": ["a"]},
        {"properties": {"a": {"minimum": 7}, "b": {"enum": [1, "x"]}}, "required": ["b"]},
    ]
    asked = forcing({"b": {"type": "integer"}}, allOf=parts)
    calls = [call for seed in range(20) for _, call in calls_of(xml.wander(seed, **asked).pieces)]
    assert {(call["a"], call["b"]) for call in calls} == {(7, 1), (8, 1), (9, 1)}
    with pytest.raises(ApiError, match="allOf cannot be enforced"):
        xml.begin(**forcing({}, allOf=parts, additionalProperties=False))
