"""Calls as models really write them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.router.formats.test_parser import (
    ANY_OUTPUT,
    ARGUMENTS,
    FORMS,
    TEXT,
    TOOLS,
    calls_of,
    parse,
    seeded,
    xml,
)
from transom_router.formats.calls import Syntax
from transom_router.formats.json_schema import SchemaReader
from transom_router.formats.pieces import Markers
from transom_router.formats.tag_parser import TagParser

OPEN, CLOSE = "<tool_call>\n<function=f>\n", "\n</function>\n</tool_call>"
S, N, END = "<parameter=s>a", "<parameter=n>1", "</parameter>"
BOTH = {"s": "a", "n": 1}


def read(output, **options):
    """The calls and the text, which must not depend on the chunks."""
    pieces, is_open = parse(output, **options)
    assert parse(output, range(len(output)), **options) == (pieces, is_open) and not is_open
    return [arguments for _, arguments in calls_of(pieces)], "".join(
        t for kind, t in pieces if kind == "text"
    )


@pytest.mark.parametrize(
    "output",
    [
        f"{OPEN}{S}{END}\n{N}{CLOSE}",
        f"{OPEN}{N}{END}\n{S}{CLOSE}",
        f"{OPEN}{S}\n{N}{END}{CLOSE}",
        f"{OPEN}{S}\n{N}{CLOSE}",
        f"<tool_call><function=f>{S}{N}</function></tool_call>",
        f"{OPEN}{N}{END}\n{S}{END}\n</tool_call>",
        f"{OPEN}{N}{END}\n{S}\n</tool_call>",
        f"{OPEN}{N}{END}\n{S}{END}\n</function>\n",
        f"{OPEN}{N}{END}\n{S}\n</function>",
        f"{OPEN}{N}{END}\n{S}{END}",
        f"{OPEN}{N}{END}\n{S}",
        f"<function=f>\n{S}{END}\n{N}{END}{CLOSE}",
        f"<function=f>\n{S}{END}\n{N}{END}\n</function>",
        f"<tool_call>\n{OPEN}{S}{END}\n{N}{END}{CLOSE}",
        f"{OPEN}{S}{END}\n<parameter=s>b{END}\n{N}{END}{CLOSE}",
        f"<tool_call>\n<function=\"f\">\n<parameter='s'>a{END}\n{N}{END}{CLOSE}",
        f'<tool_call>\n<function name="f">\n<parameter name="s">a{END}\n{N}{END}{CLOSE}',
        f"<tool_call>\n<function=f\n<parameter=s\na{END}\n{N}{END}{CLOSE}",
        f"{OPEN}{json.dumps(BOTH)}{CLOSE}",
        f"<think>Hm.{OPEN}{S}\n{N}{CLOSE}",
        '<tool_call>{"name": "f", "arguments": {"s": "a", "n": 1}\n</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"s": "a", "n": 1</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"n": 1, "s": "a</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"s": "a", "n": 1}}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"s": "a", "n": 1',
        '<tool_call>{"name": "f", "arguments": {"s": "a", "s": "b" "n": 1,},}</tool_call>',
        "<tool_call>{'name': 'f', 'parameters': {s: 'a', n: 1}}</tool_call>",
        '<tool_call>{"name": "f", "s": "a", "n": 1}</tool_call>',
        f"<tool_call>{json.dumps({'name': 'f', 'arguments': json.dumps(BOTH)})}</tool_call>",
        f"<tool_call>{json.dumps({'type': 'function', 'function': {'arguments': BOTH, 'name': 'f'}})}",
        json.dumps({"name": "f", "arguments": BOTH}) + "\n</tool_call>",
    ],
)
def test_a_call_survives_a_slip(output):
    assert read(output) == ([BOTH], "")


@pytest.mark.parametrize("ending", [f"{END}\n</function>\n", "\n</function>\n", f"{CLOSE}\n"])
@pytest.mark.parametrize("opener", ["", "<tool_call>\n"])
def test_a_slip_does_not_swallow_what_follows(ending, opener):
    assert read(f"{OPEN}{S}{ending}{opener}<function=f>\n{N}{END}{CLOSE}") == ([{"s": "a"}, {"n": 1}], "")
    assert read(f"{OPEN}{S}{END}\n</function> Done.") == ([{"s": "a"}], " Done.")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("{'a': [True, None, (1, 2)], 'b': 'it\\'s',}", {"a": [True, None, [1, 2]], "b": "it's"}),
        ('{"a": [1, {"b": 2]}', {"a": [1, {"b": 2}]}),
        ('{"a": [1, 2', {"a": [1, 2]}),
        ('{"a": 1}}', {"a": 1}),
        (
            '{"a": "C:\\dir \\d+ \\u12 \\u00e9 \\ud83d\\ude42 \\ud83d"}',
            {"a": "C:\\dir \\d+ \\u12 é 🙂 \ufffd"},
        ),
        ('{"a": "say "hi" now", "b": "x\ny"}', {"a": 'say "hi" now', "b": "x\ny"}),
        *(
            (f'{{"a": "{code}", "b": 1}}', {"a": code, "b": 1})
            for code in ('x = d["k"] + 1', 'print("a", "b"); go()', '{"k": "v", "b": "w"} on', '", ".join(x)')
        ),
        ('["a"], ["b"]', '["a"], ["b"]'),
        ("{a: NaN, b: 007, c: }", {"a": "NaN", "b": "007", "c": None}),
    ],
)
@pytest.mark.parametrize("ending", [END + CLOSE, CLOSE])
def test_a_list_or_an_object_is_mended(text, value, ending):
    assert read(f"{OPEN}<parameter=o>{text}{ending}") == ([{"o": value}], "")


@pytest.mark.parametrize(
    "value",
    [
        f"Write:\n{xml('f', BOTH)}\nor\n{xml('g', {})}{xml('f', BOTH, '')}\n",
        xml("f", BOTH),
        f"Such as\n{N}{END}\nand so on",
        "It opens with <parameter=n> or <function=f>.",
        "\n<parameter=KEY>",
        "It ends with </parameter></function> and </tool_call>, in that order.",
        '<r>\n<parameter name="n"><d/></parameter>\n<parameter name="b"/>\n</r>\n',
        "a\n</function>\n</tool_call>\nb",
        'CALL_END, PARAMETER = "</tool_call>", "<parameter="',
        "<function>\n<name>f</name>\n</function>\n",
    ],
)
def test_a_value_that_quotes_the_format_stays_whole(value):
    for arguments in ({"s": value}, {"s": value, "n": 2}, {"maybe": value, "s": value}):
        assert read(xml("f", arguments) * 2) == ([arguments] * 2, "")


@pytest.mark.parametrize(
    "calls",
    [
        [{"s": 'START = "<function="', "maybe": f'END = "{END}"'}],
        [{"s": "<parameter=a/>"}, {"s": f'END = "{END}"'}],
        [{"s": "Docs:\n<parameter=n> is the tag", "n": 1}],
    ],
)
def test_tags_in_one_value_do_not_pair_with_those_of_another(calls):
    assert read("".join(xml("f", arguments) for arguments in calls)) == (calls, "")


def test_no_slip_is_looked_for_where_a_grammar_allows_none():
    arguments = {"s": f"a\n{N}"}
    assert read(xml("f", arguments), held={"f"}) == ([arguments], "")
    bare = f"<function=f>{S}{END}</function>"
    assert read(bare, held={"f"}) == read(bare, is_forced=True) == ([], bare)


@pytest.mark.parametrize(
    "text",
    [
        f"```\n<function=f>\n{S}{END}\n</function>\n```",
        f"<function=other>{S}{END}</function>",
        f"~~~\n<function=f>\n{S}{END}\n</function>\n~~~",
        'It logged\n{"name": "f", "arguments": {}}\nwhich is wrong.',
        "Write <function=f> first.",
        f"The page says <function=f>{S}{END}</function>",
        'It logged {"name": "f", "arguments": {}}',
        '{"name": "f", "age": 3}',
        '`{"name": "f", "arguments": {}}`',
    ],
)
def test_text_that_only_looks_like_a_call_stays_text(text):
    assert read(text) == ([], text)


def test_a_call_in_which_the_reasoning_ends_is_not_made():
    assert read(f"<think>{OPEN}{S}</think>So:{xml('f', BOTH)}") == ([BOTH], "So:")


@settings(seeded, max_examples=30)
@given(ARGUMENTS, st.sampled_from(FORMS))
def test_a_call_that_a_limit_cuts_is_never_completed_with_less(arguments, form):
    output = form("f", arguments)
    for length in range(len(output)):
        pieces, is_open = parse(output[:length], is_cut=True)
        assert is_open or calls_of(pieces) in ([], [("f", arguments)])


JUNK = st.lists(st.sampled_from([*"{}[]()\"'\\,:= \nu1a", "\\ud83d", "None", END, CLOSE]), max_size=12)
STARTS = [f"{OPEN}<parameter=o>{{", OPEN, '<tool_call>{"name": "f", "arguments": ', '<tool_call>{"name": "f"']


@settings(seeded, max_examples=600)
@given(st.sampled_from(STARTS), JUNK.map("".join), ANY_OUTPUT)
def test_whatever_the_model_finished_is_a_valid_object(start, junk, rest):
    calls, _ = read(start + junk + rest)
    assert all(isinstance(arguments, dict) for arguments in calls)


VALUES = st.recursive(
    TEXT | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@settings(seeded, max_examples=150)
@given(VALUES, st.booleans(), st.sampled_from([None, 1]))
def test_valid_json_keeps_its_meaning(value, is_ascii, indent):
    call = {"name": "f", "arguments": {"o": value}}
    assert read(f"<tool_call>{json.dumps(call, ensure_ascii=is_ascii, indent=indent)}")[0] == [{"o": value}]


ROWS = json.dumps([{"id": number, "name": "a row"} for number in range(40)])
TAGGED = [{"properties": {"kind": {"const": kind}, "a": {"type": kind}}} for kind in ("array", "string")]


@pytest.mark.parametrize(
    ("schema", "beginning"),
    [
        *(
            ({"properties": {"a": schema}}, f"<function=f><parameter=a>{value}")
            for schema, value in [
                ({"type": "array"}, ROWS),
                ({"type": ["object", "null"]}, f'{{"rows": {ROWS}'),
                ({"type": ["array", "string"]}, ROWS),
                ({"type": ["array", "string"]}, f"[draft] {ROWS}"),
                ({"type": ["integer", "string"]}, f"12 {ROWS}"),
                ({}, ROWS),
            ]
        ),
        ({"oneOf": TAGGED}, f"<function=f><parameter=kind>array{END}<parameter=a>{ROWS}"),
        ({}, f'{{"id": "a", "name": "f", "type": "function", "arguments": {{"a": {ROWS}'),
        ({}, json.dumps({"name": "f", "arguments": f'{{"a": {ROWS}'})[:-2]),
    ],
    ids=lambda given: str(given)[:40],
)
def test_every_kind_of_argument_streams(schema, beginning):
    parser = TagParser(Syntax(Markers({}), "answer", {"f": SchemaReader().signature(schema)}))
    sent = "".join(piece.text for piece in parser.push(f"<tool_call>{beginning}"))
    assert sent.count("a row") == 40


@pytest.mark.parametrize("value", [[1], "[1] a", "[", ["a</parameter>"], json.loads(ROWS)])
def test_a_union_is_a_list_only_if_it_reads_as_one(value):
    tools = {"f": SchemaReader().signature({"properties": {"a": {"type": ["array", "string"]}}})}
    shown = value if isinstance(value, str) else json.dumps(value)
    assert read(xml("f", {"a": shown}), tools=tools) == ([{"a": value}], "")


def test_a_text_that_only_begins_as_json_is_not_lost():
    tools = {"f": SchemaReader().signature({"properties": {"a": {"type": ["array", "string"]}}})}
    lines = f"{ROWS}\n{ROWS}"
    pieces = TagParser(Syntax(Markers({}), "answer", tools)).push(xml("f", {"a": lines}), last=True)
    assert json.loads("".join(text for kind, text in pieces if kind == "arguments")) == {"a": lines}


def test_a_call_within_reasoning_is_known_to_be_under_way():
    parser = TagParser(Syntax(Markers({}), "reasoning", TOOLS))
    seen = [(parser.push(text), parser.is_weighing)[1] for text in ("Hm", OPEN + S, f"{END}{CLOSE} No.")]
    assert seen == [False, True, False]
