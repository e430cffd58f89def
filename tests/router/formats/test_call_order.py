"""A grammar holds a call to its schema, and leaves its layout to the model."""

import json
from itertools import pairwise, permutations

import jsonschema
import pytest

from tests.router.formats.test_grammars import forcing

INTEGER = {"type": "integer"}
VIEW = {"file": {"type": "string"}, "start": INTEGER, "count": INTEGER}
GIVEN = {"file": "a", "start": 1, "count": 2}
PATCH = """start: "*** Begin" LF file+ "*** End" LF?
file: "*** Add: " /(.+)/ LF line+
line: "+" /(.*)/ LF -> added

%import common.LF
"""


def written(model, pairs, gap="\n", name="f"):
    if model.writes_xml:
        shown = ((key, value if isinstance(value, str) else json.dumps(value)) for key, value in pairs)
        values = "".join(f"<parameter={key}>{value}</parameter>{gap}" for key, value in shown)
        return f"<tool_call>{gap}<function={name}>{gap}{values}</function>{gap}</tool_call>"
    values = ", ".join(f'"{key}": {json.dumps(value)}' for key, value in pairs)
    return f'<tool_call>{gap}{{"name": "{name}", "arguments": {{{values}}}}}{gap}</tool_call>'


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("gap", ["\n", ""])
def test_parameters_come_in_any_order_with_or_without_line_breaks(model, strict, gap):
    asked = forcing(VIEW, strict, required=["file"])
    for pairs in (pairs for count in range(4) for pairs in permutations(GIVEN.items(), count)):
        assert model.allows(written(model, pairs, gap), **asked) == ("file" in dict(pairs))
    assert not model.allows(written(model, [("file", "a"), ("count", 1), ("count", 1)], gap), **asked)


def test_so_do_the_properties_of_an_argument(model):
    rows = {"type": "array", "items": {"$ref": "#/$defs/view"}}
    asked = forcing({"rows": rows}, **{"$defs": {"view": {"properties": VIEW, "required": ["file"]}}})
    every_order = [dict(pairs) for pairs in permutations(GIVEN.items())]
    assert model.allows(written(model, [("rows", every_order)]), **asked)
    assert not model.allows(written(model, [("rows", [{"count": 1}])]), **asked)


@pytest.mark.parametrize("required", [2, 64, 70])
def test_more_parameters_than_a_rule_has_bits(model, required):
    names = [f"p{number}" for number in range(70)]
    asked = forcing(dict.fromkeys(names, INTEGER), required=names[:required])
    pairs = [(name, 1) for name in (names if required > 64 else reversed(names))]
    assert model.allows(written(model, pairs), **asked)
    assert not model.allows(written(model, [pair for pair in pairs if pair[0] != "p1"]), **asked)


def test_unlisted_properties_do_not_get_around_the_listed(model):
    schema = {"properties": {"n": INTEGER}, "additionalProperties": {"type": "boolean"}}
    for value in ({"x": True, "n": 1, "y": False}, {"n": True}, {"x": 1}):
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(value)
        assert model.allows(written(model, [("a", value)]), **forcing({"a": schema})) == is_valid


def custom(syntax, definition):
    form = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    others = {"function": {"name": "g", "parameters": {"properties": VIEW}}}
    return {"tools": [{"type": "custom", "custom": {"name": "f", "format": form}}, others]}


def test_a_custom_tool_is_held_to_its_pattern_and_the_others_stay_free(model):
    asked = custom("regex", r'\d+ "[a-c]"|no')
    for text, is_valid in {'12 "a"': True, "no": True, "12": False, "no ": False}.items():
        assert model.allows("Sure." + written(model, [("input", text)]), **asked) == is_valid
    assert model.allows(written(model, [("start", "first")], name="g"), **asked)


def test_a_custom_tool_is_held_to_its_lark_grammar_in_xml(xml):
    patch = "*** Begin\n*** Add: a.txt\n+one </parameter>\n+\n*** End"
    for text, is_valid in {patch: True, patch + "\n": True, patch.replace("+", ""): False, "": False}.items():
        assert xml.allows(written(xml, [("input", text)]), **custom("lark", PATCH)) == is_valid
    assert xml.allows(written(xml, [("input", "a\nb")]), **custom("lark", r"start: /(.|\n)+/"))
    sums = custom("lark", 'start: "1" | "(" start "+" start ")"') | {"tool_choice": "required"}
    pieces = [piece for seed in range(9) for piece in xml.wander(seed, **sums).pieces]
    texts = [given.text for name, given in pairwise(pieces) if name == ("call", "f")]
    assert texts and all(set(text) <= set("(1+)") for text in texts)


def test_a_loose_grammar_drops_a_custom_tools_own(xml):
    [choice] = xml.preparer.chat(xml.body(**custom("lark", "start: (")), "", 9999, {}, is_loose=True)
    assert not choice.grammar


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_reasoning_can_be_ended_anywhere(xml, choice):
    asked = forcing(VIEW) | {"tool_choice": choice}
    assert not xml.allows(f"<think>a{written(xml, [])}", **asked)
    for thought in ("", "a <", "a <function=f"):
        assert xml.allows(f"<think>{thought}</think>{written(xml, [])}", **asked)


def test_one_strict_tool_holds_the_others_too(model):
    tools = [forcing(VIEW, strict)["tools"][0] for strict in (True, False)]
    tools[1]["function"]["name"] = "g"
    assert model.allows(written(model, [("count", 1)], name="g"), tools=tools)
    assert not model.allows(written(model, [("count", "many")], name="g"), tools=tools)
