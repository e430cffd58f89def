"""vLLM's and SGLang's ways to ask for a format."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transom.checkpoint.grammar import GrammarError
from transom_router.errors import ApiError
from transom_router.formats.patterns import terminal
from transom_router.request.base import validate
from transom_router.request.chat import CompletionBody

SCHEMA = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
GBNF = '# An answer\nroot ::= word ("," word)?\nword ::= "yes" | [0-9]+'
# The names of a format, its value, what it allows and what it does not.
FORMATS = [
    ("json guided_json json_schema", SCHEMA, '{ "a":1}', "{}"),
    ("json guided_json json_schema", json.dumps(SCHEMA), '{"a": 1}', "{}"),
    ("json_object", True, '{"b": []}', "[]"),
    ("regex guided_regex", "[0-9]{3}", "123", "1234"),
    ("regex", r"(?i)^a/\w+$", "A/한", "a/"),
    ("regex", r'{"a": \d{,2}}', '{"a": 12}', '{"a": 123}'),
    ("choice guided_choice", ["no", "not", 'a "b"\n'], "not", "n"),
    ("grammar guided_grammar ebnf", GBNF, "yes,12", "yes,"),
    ("grammar", '?start: "a" | "(" start ")"', "((a))", "((a)"),
]


@pytest.mark.parametrize(("names", "value", "good", "bad"), FORMATS)
def test_each_spelling_holds_chats_and_completions(xml, names, value, good, bad):
    first, *_ = names = names.split()
    beside = [{name: value} for name in names if name in CompletionBody.model_fields]
    for fields in ({"structured_outputs": {first: value}}, *beside):
        assert xml.allows(f"<think>a</think>{good}", **fields) and not xml.allows(bad, **fields)
        [choice] = xml.preparer.completion(validate(CompletionBody, {"prompt": "a"} | fields), "", 99)
        assert [xml.matches(choice.grammar, text) for text in (good, bad)] == [True, False]


def test_nothing_is_added_to_a_choice(model):
    deltas = [model.wander(seed, guided_choice=["yes", "no"]) for seed in range(20)]
    assert {"".join(text for kind, text in delta.pieces if kind == "text") for delta in deltas} == {
        "yes",
        "no",
    }


@pytest.mark.parametrize("items", [{}, {"enum": [1, 2]}], ids=["compiled", "written"])
@pytest.mark.parametrize(
    ("options", "allowed"),
    [({}, 3), ({"whitespace_pattern": " ?"}, 2), ({"disable_any_whitespace": True}, 1)],
)
def test_white_space_is_as_asked(xml, items, options, allowed):
    schema = {"properties": {"a": {"items": items, "uniqueItems": bool(items)}, "b": {"type": "object"}}}
    value, fields = {"a": [2, 1], "b": {"c": 1}}, {"structured_outputs": {"json": schema} | options}
    texts = [json.dumps(value, separators=",:"), json.dumps(value), json.dumps(value, indent=2)]
    assert [xml.allows(text, **fields) for text in texts] == [index < allowed for index in range(3)]
    assert not xml.allows(texts[0].replace(",", "," + " " * 100), **fields)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"regex": "a", "response_format": {"type": "json_object"}}, "regex", "with response_format"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice", "one format"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag", "not supported"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "at least 1"),
        ({"json_schema": "{"}, "json_schema", "EOF"),
        ({"regex": "(a"}, "regex", "parentheses"),
        ({"regex": r"(a)\1"}, "regex", r"\1 cannot be enforced"),
        ({"regex": "a" * 2001}, "regex", "2000 characters"),
        ({"regex": "(a|b(?=c))" * 40}, "regex", "too many"),
        ({"ebnf": "root ::= other"}, "ebnf", "other"),
        ({"ebnf": "a" * 70_000}, "ebnf", "65536"),
    ],
)
def test_a_bad_format_is_refused_by_name(xml, fields, param, cause):
    with pytest.raises(ApiError, match=re.escape(cause)) as refusal:
        xml.begin(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


def test_a_grammar_that_drafts_could_not_be_taken_back_from_is_refused(xml):
    with pytest.raises(GrammarError, match="max_tokens"):
        xml.begin(grammar='start: "a" word\nword[max_tokens=3]: /.*/')


PATTERNS = st.recursive(
    st.sampled_from(["a", "b+", "[ab]?", ".*", "c{2}"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["{}{}", "({}|{})", "(?={}){}", "{}(?!{})", "(?:{}$|{})", "({})?{}"]),
        inner,
        inner,
    ),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(["{}", "^{}", "^{}$", "^a|{}$"]), PATTERNS, st.lists(st.text("abc", max_size=4)))
def test_a_pattern_allows_what_pythons_finds(xml, frame, pattern, texts):
    grammar = f'start: FOUND\nFOUND: ({terminal(pattern := frame.format(pattern))} & /[a-c]*/) "!" | "?"'
    for text in texts:
        assert xml.matches(grammar, f"{text}!") == bool(re.search(pattern, text))
