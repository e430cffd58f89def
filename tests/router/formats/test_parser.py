"""Reasoning, text and tool calls, however the output is cut."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transom.families import read_spec
from transom.wire.messages import Sampling, Ticket, Tokens
from transom_router.formats.calls import Syntax
from transom_router.formats.json_schema import SchemaReader
from transom_router.formats.pieces import Markers, merged
from transom_router.formats.tag_parser import TagParser
from transom_router.generation.choice import Choice
from transom_router.generation.text import Detokenizer, StopScanner
from transom_router.prompt.vocabulary import Vocabulary

seeded = settings(derandomize=True, max_examples=300, deadline=None)
PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "number"},
    "b": {"type": "boolean"},
    "o": {"$ref": "#/$defs/thing"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["integer", "string"]},
    "level": {"enum": ["1", 2]},
}
SCHEMAS = {"f": {"properties": PROPERTIES, "$defs": {"thing": {"type": "object"}}}, "g": {}}
TOOLS = {name: SchemaReader().signature(schema) for name, schema in SCHEMAS.items()}
SCRIPTS = st.text(st.characters(exclude_categories=["Cs"]), max_size=6) | st.sampled_from(
    [
        "한국어",
        "中文",
        "العربية",
        "हिन्दी",
        "ไทย",
        "👩‍👩‍👧",
        "é",
        "\n",
        " ",
        '"',
        "\\",
        "&amp;",
        "null",
        "<",
        "}",
    ]
)
TEXT = st.lists(SCRIPTS, max_size=4).map("".join)
TAGS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>", "</parameter>"),
    *("<parameter=s>", "<parameter=maybe>", "<parameter=n>", "<tool_", "{", "1", "None", '"arguments": {'),
    *('<tool_call>{"name": "f", "arguments": {', "<tool_call>\n<function=f>\n<parameter=s>"),
]
ANY_OUTPUT = st.lists(st.sampled_from(TAGS) | SCRIPTS, max_size=14).map("".join)
OPENINGS = st.sampled_from(["answer", "reasoning", "undecided"])
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "s": TEXT | st.just("a</parameter> b"),
        "n": st.integers() | st.floats(allow_nan=False, allow_infinity=False),
        "b": st.booleans(),
        "o": st.dictionaries(
            TEXT, st.lists(TEXT | st.none() | st.just("</parameter></function>"), max_size=2), max_size=2
        ),
        "maybe": st.none() | TEXT.filter(lambda text: text.strip() not in ("null", "None")),
        "unlisted": TEXT,
    },
)


def parse(text, cuts=(), opening="undecided", is_cut=False, **syntax):
    parser = TagParser(Syntax(Markers({}), opening, **{"tools": TOOLS} | syntax))
    ends = sorted({0, len(text), *(cut for cut in cuts if cut < len(text))})
    pieces = [piece for start, stop in pairwise(ends) for piece in parser.push(text[start:stop])]
    return merged(pieces + parser.push("", last=True, is_cut=is_cut)), parser.in_call


def calls_of(pieces):
    return [(name.text, json.loads(given.text)) for name, given in pairwise(pieces) if name.kind == "call"]


def xml(name, arguments, gap="\n"):
    shown = {k: json.dumps(v, ensure_ascii=False) if isinstance(v, dict) else v for k, v in arguments.items()}
    values = "".join(f"<parameter={key}>{value}</parameter>{gap}" for key, value in shown.items())
    return f"<tool_call>{gap}<function={name}>{gap}{values}</function>{gap}</tool_call>"


FORMS = [
    xml,
    lambda name, arguments: xml(name, arguments, ""),
    lambda name, arguments: (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>\n"
    ),
    lambda name, arguments: f"<tool_call>{json.dumps({'arguments': arguments, 'name': name})}</tool_call>",
]


@seeded
@given(TEXT, TEXT, st.lists(ARGUMENTS, max_size=3), st.sampled_from(FORMS), st.sets(st.integers(0, 300)))
def test_a_well_formed_turn_gives_back_what_it_was_made_from(thought, text, calls, form, cuts):
    output = f"<think>{thought}</think>{text}" + "".join(form("f", arguments) for arguments in calls)
    for pieces, is_cut in (parse(output), parse(output, cuts), parse(output, range(len(output)))):
        said = {kind: "".join(p.text for p in pieces if p.kind == kind) for kind in ("reasoning", "text")}
        assert said == {"reasoning": thought, "text": text} and not is_cut
        assert json.dumps(calls_of(pieces)) == json.dumps([("f", arguments) for arguments in calls])


@settings(seeded, max_examples=1000)
@given(ANY_OUTPUT, st.sets(st.integers(0, 150)), OPENINGS, st.booleans())
def test_any_chunking_of_any_output_parses_as_the_whole(output, cuts, opening, once):
    whole = parse(output, (), opening, calls_once=once)
    assert parse(output, cuts, opening, calls_once=once) == whole
    assert parse(output, range(len(output)), opening, calls_once=once) == whole
    if opening == "answer" and not any(piece.kind == "call" for piece in whole[0]):
        assert "".join(piece.text for piece in whole[0]) == output


@pytest.fixture(scope="module", params=["agent_folder", "smollm_folder"])
def vocabulary(request):
    return Vocabulary(folder := request.getfixturevalue(request.param), read_spec(folder))


def generate(vocabulary, tokens, cuts=(), stops=(), opening="undecided"):
    parser = TagParser(Syntax(vocabulary.markers, opening, TOOLS))
    choice = Choice(
        [0],
        Sampling(999),
        index=0,
        detokenizer=Detokenizer(vocabulary.decode),
        stops=StopScanner(stops),
        parser=parser,
    )
    choice.markers, pieces = vocabulary.markers, []
    for start, stop in pairwise(sorted({0, len(tokens), *(cut for cut in cuts if cut < len(tokens))})):
        if not choice.finish:
            update = Tokens(Ticket("", 0), tokens[start:stop], "stop" if stop == len(tokens) else None)
            pieces += choice.extend(update).pieces
    return merged(pieces), choice.finish, choice.stops.matched, choice.output, choice.reasoning_tokens


@seeded
@given(ANY_OUTPUT, st.sets(st.integers(0, 200)), st.lists(SCRIPTS, max_size=2), OPENINGS)
def test_any_batching_of_tokens_gives_the_same_text_reasoning_calls_and_stop(
    vocabulary, output, cuts, stops, opening
):
    tokens = vocabulary.encode(output, 9999, add_special_tokens=False)
    whole = generate(vocabulary, tokens, (), stops, opening)
    assert generate(vocabulary, tokens, cuts, stops, opening) == whole
    if not whole[2] and vocabulary.decode(tokens) == output:
        assert whole[0] == parse(output, (), opening)[0]


def test_a_marker_in_pieces_is_text_where_the_model_has_a_token_for_it(agent_folder):
    vocabulary = Vocabulary(agent_folder, read_spec(agent_folder))
    [quoted], ids = vocabulary.encode_literally(["</think>"], 99), vocabulary.markers.ids
    pieces, *_, reasoning_tokens = generate(vocabulary, [ids["<think>"], *quoted, ids["</think>"], *quoted])
    assert pieces == [("reasoning", "</think>"), ("text", "</think>")] and reasoning_tokens == 10


def test_a_stop_string_cuts_neither_reasoning_nor_arguments(vocabulary):
    output = f"<think>a END</think>{xml('f', {'s': 'END'})}b END c"
    pieces, finish, *_ = generate(
        vocabulary, vocabulary.encode(output, 999, add_special_tokens=False), (), ["END"]
    )
    assert ([piece.text for piece in pieces], finish) == (["a END", "f", '{"s": "END"}', "b "], "stop")


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *[("s", "null", "null"), ("s", "007", "007"), ("s", '{"a": 1}', '{"a": 1}'), ("n", " 1.50\n", 1.5)],
        *[("n", "many", "many"), ("n", "NaN", "NaN"), ("b", "false", False), ("maybe", "null", None)],
        *[("maybe", "True", "True"), ("either", "5", 5), ("either", "5.5", "5.5"), ("level", "1", "1")],
        *[("level", "2", 2), ("o", "None", None), ("unlisted", "1", "1")],
    ],
)
def test_types_come_from_the_schema(key, text, value):
    [(_, arguments)] = calls_of(parse(xml("f", {key: text}))[0])
    assert json.dumps(arguments) == json.dumps({key: value})


def test_a_long_string_is_streamed_before_it_ends():
    for beginning in ("<function=f><parameter=maybe>a line", '{"name": "f", "arguments": {"maybe": "a line'):
        pieces = TagParser(Syntax(Markers({}), "answer", TOOLS)).push(f"<tool_call>{beginning}")
        assert merged(pieces) == [("call", "f"), ("arguments", '{"maybe": "a line')]


def test_a_call_may_stand_in_unclosed_reasoning_and_one_that_is_cut_stays_open():
    expected = [("reasoning", "hm"), ("call", "g"), ("arguments", "{}")]
    assert parse(f"<think>hm{xml('g', {})}") == parse(f"<think>hm{xml('g', {})}</think>") == (expected, False)
    assert parse("<tool_call><function=f><parameter=s>half", is_cut=True) == (
        [("call", "f"), ("arguments", '{"s": "half')],
        True,
    )
    assert parse(xml("g", {}), tools={})[0] == [("text", xml("g", {}))]


@pytest.mark.parametrize("mention", [xml("g", {}), "<tool_call><function=g>", "<tool_call>"])
def test_a_call_that_is_only_considered_stays_reasoning(mention):
    thought = f"I could write {mention} but no."
    assert parse(f"<think>{thought}</think>Done.") == ([("reasoning", thought), ("text", "Done.")], False)


def test_a_bare_line_break_in_the_json_form_is_escaped():
    assert calls_of(parse('<tool_call>{"name": "f", "arguments": {"s": "a\nb"}}')[0]) == [
        ("f", {"s": "a\nb"})
    ]
