"""What every output format owes, from a request's prompt to its answer and on to the next prompt."""

import json
import random
import shutil
from datetime import datetime, timedelta
from itertools import pairwise

import jsonschema
import pytest
from transformers import PreTrainedTokenizerFast

from tests.router.formats.conftest import Model
from tests.router.formats.test_call_order import PATCH, custom
from tests.seeded.dialects import DIALECTS, dress
from transom.wire.messages import Ticket, Tokens
from transom_router.formats.call_grammar import JsonCallGrammar
from transom_router.formats.pieces import merged
from transom_router.prompt.dates import Dates

ROW = {"type": "object", "properties": {"k": {"enum": ["a", 1]}, "v": {"type": "array"}}, "required": ["k"]}
PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "number"},
    "b": {"type": "boolean"},
    "code": {"type": "string", "pattern": "^[a-c]{0,3}$"},
    "level": {"enum": [1, 2], "default": 1},
    "rows": {"type": "array", "items": ROW},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["s"], "additionalProperties": False}
TOOLS = [{"function": {"name": "f", "parameters": SCHEMA}}, {"function": {"name": "my.f-2"}}]
STRICT = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]
GIVEN = {"b": True, "code": "", "n": -1.5, "rows": [{"k": "a", "v": [None, "x"]}], "s": '\n "42" \\ 한\n'}
CALLS = [("f", GIVEN), ("my.f-2", {})]
HI = {"role": "user", "content": "Hi"}
THINKS = {"enable_thinking": True}
WORDS = ["a", " ", "\n", "\n\n", "한🙂", '"', "\\", "{", "}", ",", ":", "<", "1", "null", "to=f", "final"]
FRAGMENTS = [
    *(
        "assistant",
        " to=",
        "functions.",
        "f",
        "self",
        "user",
        "analysis",
        "commentary",
        " json",
        "??",
        "thought\n",
    ),
    *(
        "call:",
        "call:f{s:",
        '{"s": "',
        "<function=f>",
        "<parameter=s>",
        "</parameter>",
        "</function>",
        "model\n",
    ),
    *('<atem:invoke name="f">', '<atem:parameter name="s">', "</atem:parameter>", "</atem:invoke>"),
]


class Speaker(Model):
    def __init__(self, folder, name, has_tokens=True):
        self.name, self.dialect, self.folder = name, DIALECTS[name], folder
        super().__init__(dress(folder, self.dialect, has_tokens=has_tokens))

    def ids(self, text):
        return self.vocabulary.encode(text, 99_999, add_special_tokens=False)

    def choice(self, **fields):
        return self.preparer.chat(self.body(**THINKS | fields), "", 99_999, {})[0]

    def prompt(self, *messages, **fields):
        return self.vocabulary.decode(
            self.choice(messages=list(messages), **fields).prompt, keep_special=True
        )

    def read(self, output, finish="stop", **fields):
        """Its thought, its text, its calls and why it ended."""
        choice = self.choice(**{"tools": TOOLS} | fields)
        return (*said(choice.extend(Tokens(Ticket("", 0), self.ids(output), finish)).pieces), choice.finish)

    def parse(self, tokens, cuts, is_cut, **fields):
        """Past the detokenizer, which would hand the parser one token at a time."""
        parser, markers = self.choice(tools=TOOLS, **fields).parser, self.vocabulary.markers
        text = self.vocabulary.decode(tokens)
        for marker in markers.ids:
            text = text.replace(marker, *markers.seen(marker))
        ends = sorted({0, len(text), *(cut for cut in cuts if cut < len(text))})
        pieces = [piece for start, stop in pairwise(ends) for piece in parser.push(text[start:stop])]
        return merged(pieces + parser.push("", last=True, is_cut=is_cut)), parser.in_call


def said(pieces):
    thought, text = ("".join(p.text for p in pieces if p.kind == kind) for kind in ("reasoning", "text"))
    return thought, text, [(a.text, json.loads(b.text)) for a, b in pairwise(pieces) if a.kind == "call"]


def turn(thought, text, calls, ids="ab"):
    made = [{"id": n, "function": {"name": f, "arguments": a}} for n, (f, a) in zip(ids, calls, strict=False)]
    return [
        {"role": "assistant", "reasoning_content": thought, "content": text, "tool_calls": made},
        *({"role": "tool", "tool_call_id": call["id"], "content": f"Got{n}"} for n, call in enumerate(made)),
    ]


@pytest.fixture(scope="module")
def speakers(mimo_folder, tmp_path_factory):
    def make(name, has_tokens):
        folder = shutil.copytree(mimo_folder, tmp_path_factory.mktemp(name), dirs_exist_ok=True)
        return Speaker(folder, name, has_tokens)

    return {(name, has_tokens): make(name, has_tokens) for name in DIALECTS for has_tokens in (True, False)}


@pytest.fixture(params=DIALECTS)
def speaker(request, speakers):
    return speakers[request.param, True]


@pytest.fixture(params=[True, False], ids=["tokens", "spelled"])
def any_speaker(request, speaker, speakers):
    return speakers[speaker.name, request.param]


def test_the_template_decides_the_format_and_its_stops(speaker):
    vocabulary = speaker.vocabulary
    assert type(vocabulary.format).__module__.endswith(f".{speaker.name}")
    assert {vocabulary.decode([end], keep_special=True) for end in vocabulary.end_ids} == {
        "<|im_end|>",
        *speaker.dialect.stops,
    }


@pytest.mark.parametrize(("name", "separator"), [("harmony", "<|end|>"), ("muse", "<|eom|>")])
def test_the_end_of_a_message_is_no_stop_even_if_a_config_says_so(
    speakers, mimo_folder, tmp_path, name, separator
):
    [token], folder = speakers[name, True].ids(separator), shutil.copytree(mimo_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [token]}))
    assert token not in Speaker(folder, name).vocabulary.end_ids


@pytest.mark.parametrize("thinks", [True, False])
def test_a_prompt_has_the_tokens_that_transformers_gives(speaker, thinks):
    reference = PreTrainedTokenizerFast.from_pretrained(speaker.folder)
    functions = [{"name": "f", "description": "Does.", "parameters": {"properties": ROW["properties"]}}]
    tools = [{"type": "function", "function": function} for function in functions]
    messages = [{"role": "system", "content": "Be good."}, HI, {"role": "assistant", "content": "Yes?"}, HI]
    for thought, text, ids in (("Hm.", "", "a"), ("", "So.", "b")):
        calling, result = turn(thought, text, CALLS[:1], ids)
        messages += [calling | {"thinking": thought}, result | {"name": "f"}]
    given = {"enable_thinking": thinks}
    for length in (2, 4, 6, 8):
        expected = reference.apply_chat_template(
            messages[:length], tools, add_generation_prompt=True, return_dict=False, **given
        )
        choice = speaker.choice(messages=messages[:length], tools=tools, chat_template_kwargs=given)
        assert list(choice.prompt) == expected


def test_a_turn_gives_back_what_it_was_made_from(any_speaker):
    rng = random.Random(0)

    def words():
        return "".join(rng.choices(WORDS, k=rng.randrange(5)))

    for _ in range(25):
        thought, text = (f"A{words()}." * rng.randrange(2) for _ in range(2))
        calls = [("f", GIVEN | {"s": words(), "rows": [{"v": [words()]}]}), CALLS[1]][: rng.randrange(3)]
        read = any_speaker.read(any_speaker.dialect.write(thought, text, calls) + "<|im_end|>")
        assert read == (thought, text, calls, "tool_calls" if calls else "stop")


@pytest.mark.parametrize("seed", range(2))
def test_any_output_parses_alike_under_any_chunking_and_its_calls_are_sound(any_speaker, seed):
    rng, dialect = random.Random(seed), any_speaker.dialect
    parts, whole = [*WORDS, *FRAGMENTS, *dialect.tokens * 4], dialect.write("Hm.", "So.", CALLS)
    for _ in range(40):
        start, stop = sorted(rng.choices(range(len(whole) + 1), k=2))
        noise = "".join(rng.choices(parts, k=rng.randrange(12)))
        output = rng.choice([noise, whole[:start] + noise, whole[:start] + noise + whole[stop:]])
        tokens, is_cut, fields = (
            any_speaker.ids(output),
            rng.random() < 0.3,
            {"parallel_tool_calls": not seed},
        )
        pieces, in_call = expected = any_speaker.parse(tokens, (), is_cut, **fields)
        for cuts in (range(999), rng.sample(range(400), 40)):
            assert any_speaker.parse(tokens, cuts, is_cut, **fields) == expected, output
        assert is_cut or (not in_call and all(type(given) is dict for _, given in said(pieces)[2])), output
        names = [piece.text for piece in pieces if piece.kind == "call"]
        assert not any(token in name for name in names for token in dialect.tokens), output


def test_a_long_argument_streams_and_a_call_that_is_cut_stays_open(speaker):
    output = speaker.dialect.write("", "", [("f", {"s": "a line. END"})]).partition(" END")[0]
    choice = speaker.choice(tools=TOOLS)
    pieces = choice.extend(Tokens(Ticket("", 0), speaker.ids(output), None)).pieces
    assert pieces == [("call", "f"), ("arguments", '{"s": "a line.')]
    assert choice.extend(Tokens(Ticket("", 0), [], "length")).finish == "length"


def test_an_answer_ends_with_its_first_call_if_calls_are_not_parallel(speaker):
    output = speaker.dialect.write("Hm.", "", CALLS)
    assert speaker.read(output, parallel_tool_calls=False) == ("Hm.", "", CALLS[:1], "tool_calls")


CALL, FINAL = "<|channel|>commentary to=functions.f", "<|start|>assistant<|channel|>final<|message|>"
ARGUMENTS, ONE = '<|message|>{"s": "x"}', ("", "", [("f", {"s": "x"})])
INVOKE = '<atem:invoke name="f">\n<atem:parameter name="s">x</atem:parameter>\n</atem:invoke>'
SLIPS = {
    "harmony": {
        f" to=functions.f<|channel|>commentary json{ARGUMENTS}": ONE,
        f"{CALL}<|channel|>commentary{ARGUMENTS}": ONE,
        f"{CALL}<|constrain|>json{ARGUMENTS}<|end|>": ONE,
        f"{CALL}json{ARGUMENTS}": ONE,
        f"{CALL}?? to=assistant{ARGUMENTS}": ONE,
        f"<|channel|>analysis to=f code{ARGUMENTS}": ONE,
        f"<|channel|>commentary <|constrain|>functions.f{ARGUMENTS}": ONE,
        f'{CALL} json {{"s": "x"}}': ONE,
        f'{CALL}<|message|>```json\n{{"s": "x"\n<|end|>': ONE,
        f"{CALL}<|message|>": ("", "", [("f", {})]),
        f"{CALL}2<|channel|>commentary{ARGUMENTS}": ("", "", [("f2", {"s": "x"})]),
        "<|channel|>analysis to=python<|message|>1 + 1": ("1 + 1", "", []),
        f"<|channel|>??<|end|>{FINAL}Hi": ("??", "Hi", []),
        "<|channel|>commentary to=assistant<|channel|>analysis?<|message|>Hm": ("Hm", "", []),
        "<|channel|>analysis<|message|>Hm<|channel|>final<|message|>Hi": ("Hm", "Hi", []),
        "<|channel|>analysis<|message|>Hm<|end|>assistant<|channel|>final Hi": ("Hm", "Hi", []),
        "<|channel|>final <|constrain|>json<|message|>{}": ("", "{}", []),
        f"<|channel|>commentary<|message|>So.<|end|>{FINAL}Hi": ("", "So.\nHi", []),
        "<|channel|>final " + "Long. " * 99: ("", "Long. " * 99, []),
        f"<|channel|>We need the final answer<|end|>{FINAL}Hi": ("We need the final answer", "Hi", []),
        f"<|channel|>finalize it<|end|>{FINAL}Hi": ("finalize it", "Hi", []),
        f"<|channel|>{'Long. ' * 99}<|end|>{FINAL}Hi": ("Long. " * 99, "Hi", []),
        "<|channel|>finalThe answer": ("", "The answer", []),
        "<|channel|>final__HANDOFF__": ("", "__HANDOFF__", []),
        f"<|channel|>commentary to=functions.functions.f{ARGUMENTS}": ONE,
        f"<|start|>functions.f<|channel|>commentary{ARGUMENTS}": ONE,
        "No header": ("", "No header", []),
    },
    "muse": {
        f" to=f<|message|>{INVOKE}": ONE,
        f" to=user<|message|><atem:function_calls>{INVOKE}</atem:function_calls>": ONE,
        " to=f.f<|message|>" + INVOKE.replace('"f"', '"f.f"'): ONE,
        f" to=f<|message|><atem:function_calls>{INVOKE}\n{INVOKE}": ("", "", ONE[2] * 2),
        f" to=f<|message|>{INVOKE.partition('</')[0]}<|eom|>": ONE,
        f" to=f{ARGUMENTS}": ONE,
        f" to=self<|message|>{INVOKE}": (INVOKE, "", []),
        " to=self<|message|>Hm<|start|>assistant<|message|>Hi": ("Hm", "Hi", []),
        f" to=f<|message|>So.\n<atem:function_calls>{INVOKE}</atem:function_calls>": ("", "So.", ONE[2]),
        " to=f<|message|>Hi": ("", "Hi", []),
    },
    "gemma4": {
        '<|tool_call>:f{s:<|"|>x<|"|>}<tool_call|>': ONE,
        '<|tool_call>call:f{<|"|>s<|"|>: "x"}': ONE,
        '<|tool_call>call:f{s<|"|>:x<|"|>}<tool_call|>': ONE,
        '<|tool_call>call:f(s="x")<tool_call|>': ONE,
        '<|tool_call>call:f{s:<|"|>x}<tool_call|>': ONE,
        '<|tool_call>call:<|"|>f<|"|>{s:x}}<tool_call|><channel|>': ONE,
        '<|channel>thought\nHm<channel|>call:f{s:<|"|>x<|"|>}': ("Hm", *ONE[1:]),
        '<|channel>thought\nHm<|tool_call>call:f{s:<|"|>x<|"|>}<tool_call|>': ("Hm", *ONE[1:]),
        "<|tool_call>call:f{n:None}<tool_call|>": ("", "", [("f", {"n": None})]),
        '<|tool_call>call:f{{"s": "x"}}<tool_call|>': ONE,
        '<|tool_call>call:default_api:f{s:<|"|>x<|"|>}<tool_call|>': ONE,
        "thought\nHm<channel|>Hi": ("Hm", "Hi", []),
        "Para.\n\n<|channel>thought\nHm<channel|>Next": ("Hm", "Para.\n\nNext", []),
        "thought\n<channel|>Hi": ("", "Hi", []),
        "<|turn>model\n<|channel>thought\n<channel|>Hi<|channel>thought\nHm<channel|>": ("Hm", "Hi", []),
        "Write call:f{s:1} so": ("", "Write call:f{s:1} so", []),
    },
    "qwen3_coder": {
        "<tool_call><function=f><parameter=s>x</parameter></function></tool_call>": ONE,
        "<tool_call>\n<function=f>\n<parameter=s>\nx\n</function>\n</tool_call>": ONE,
    },
}


@pytest.mark.parametrize(("name", "output"), [(name, output) for name in SLIPS for output in SLIPS[name]])
def test_a_slip_is_read_as_it_was_meant(speakers, name, output):
    assert speakers[name, True].read(output)[:3] == SLIPS[name][output]


@pytest.mark.parametrize("name", ["harmony", "muse"])
@pytest.mark.parametrize("author", ["functions.f to=assistant", "user", "system", "developer", "tool f"])
def test_an_answer_ends_where_the_model_goes_on_as_another_author(speakers, name, author):
    speaker, end = speakers[name, True], "<|end|>" if name == "harmony" else "<|eom|>"
    more = f"{end}<|start|>{author}{ARGUMENTS}{end}<|start|>assistant{speaker.dialect.write('', 'No', CALLS)}"
    for text, calls, finish in (("Hi", [], "stop"), ("", CALLS[:1], "tool_calls")):
        assert speaker.read(speaker.dialect.write("", text, calls) + more, None) == ("", text, calls, finish)


@pytest.mark.parametrize(
    ("header", "thought", "text"),
    [("final The answer is", "", "The answer is"), ("We need", "We need", ""), ("fin", "", "")],
)
def test_a_header_that_is_cut_keeps_its_free_text(speakers, header, thought, text):
    assert speakers["harmony", True].read(f"<|channel|>{header}", "length") == (thought, text, [], "length")


@pytest.mark.parametrize("namespace", ["functions.", "default_api:", "a/b."])
def test_an_invented_namespace_is_left_off_but_a_tools_own_is_not(speaker, namespace):
    tools = [*TOOLS, {"function": {"name": "f-2"}}]
    output = speaker.dialect.write("", "", [(namespace + name, given) for name, given in CALLS])
    assert speaker.read(output, tools=tools)[2] == CALLS


def test_harmony_tells_a_bare_text_from_json_for_a_tool_with_one_parameter(speakers):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"s": {}}}}}]
    texts = {text: text for text in ("{ ls; } > x", '{ "$a"; }', '```json\n{"a": 1}\n```', "ls")}
    for body, value in (texts | {'```json\n{"s": "x"}\n```': "x", " {s: 'x'}": "x"}).items():
        assert speakers["harmony", True].read(f"{CALL}<|message|>{body}", tools=tools)[2] == [
            ("f", {"s": value})
        ]


def test_harmonys_grammar_allows_its_other_headers(speakers):
    allows, call = speakers["harmony", True].allows, f"<|channel|>analysis to=functions.f code{ARGUMENTS}"
    assert allows("<|channel|>final <|constrain|>json<|message|>{}", response_format={"type": "json_object"})
    assert allows(call, tools=STRICT) and not allows(call, tools=STRICT, enable_thinking=False)


@pytest.mark.parametrize("key", ["ids[]", "filter[name]", "First Name", "f(x)", "dc:title", "a,b=c"])
def test_gemma_reads_the_keys_that_its_template_writes_bare(speakers, key):
    speaker, is_plain = speakers["gemma4", True], not {":", ","} & set(key)
    given = {key: 1, "map": {key.replace(",b=", ""): "x"}}
    schema = {"properties": {key: {"type": "integer"}, "map": {"type": "object"}}}
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    output = speaker.dialect.write("", "", [("f", given)])
    quoted = f'<|tool_call>call:f{{map:{{<|"|>{key}<|"|>:1}}}}<tool_call|>'
    assert speaker.read(output, tools=tools)[2] == [("f", given)]
    assert speaker.allows(output if is_plain else quoted, tools=tools)


@pytest.mark.parametrize("text", ["", "So."])
@pytest.mark.parametrize(
    "more", [{"tools": TOOLS}, {"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}]
)
def test_gemma_has_only_an_empty_thought_after_a_result_if_thinking_is_off(speakers, text, more):
    speaker = speakers["gemma4", True]
    fields = {"messages": [HI, *turn("", text, CALLS)], "enable_thinking": False, "thinking_budget": 0} | more
    calls = speaker.dialect.write("", "", CALLS)
    for opener in ("<|channel>", ""):
        assert not speaker.allows(f"{opener}thought\nHm<channel|>{calls}", **fields)
        for output in (calls, f"{opener}thought\n<channel|>{calls}"):
            assert speaker.allows(output, **fields)
            assert speaker.read(output, **fields) == ("", "", CALLS, "tool_calls")
    assert speaker.allows(f"thought\nHm<channel|>{calls}", tools=STRICT, **THINKS)


@pytest.mark.parametrize("name", ["harmony", "muse", "gemma4"])
def test_a_stop_that_is_no_token_still_ends_the_answer(speakers, name):
    speaker = speakers[name, False]
    output = speaker.dialect.write("Hm.", "Hi", []) + speaker.dialect.stops[0] + "more"
    assert speaker.read(output, None) == ("Hm.", "Hi", [], "stop")


def test_a_grammar_holds_calls_to_their_schemas_and_to_the_choice(any_speaker):
    def allows(text, calls, **fields):
        return any_speaker.allows(any_speaker.dialect.write("Hm.", text, calls), **THINKS | fields)

    for fields in ({"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}):
        assert allows("", CALLS, **fields)
        assert allows("So.", CALLS, **fields) == allows("Hi", [], **fields) == ("tool_choice" not in fields)
        for wrong in ({"n": "x"}, {"code": "abcd"}, {"level": 3}, {"rows": [{"k": "b"}]}, {"rows": [{}]}):
            assert not allows("", [("f", GIVEN | wrong)], **fields)
    named = {"tools": TOOLS, "tool_choice": {"function": {"name": "f"}}}
    assert [allows("", calls, **named) for calls in (CALLS[:1], CALLS[1:], CALLS)] == [True, False, False]
    form = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": ROW}}}
    assert allows('{"k": 1}', [], **form) and not allows('{"k": 2}', [], **form)
    assert allows("", CALLS, tools=TOOLS, **form)


def test_a_grammar_allows_any_keys_and_values_where_a_schema_does(speaker):
    schema = {"properties": {"map": {"type": "object"}}, "additionalProperties": False}
    calls = [("f", {"map": {"a": [{"b": "c"}, 1.5], "한": None}})]
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    output = speaker.dialect.write("Hm.", "", calls)
    assert speaker.allows(output, tools=tools, **THINKS) and speaker.read(output, tools=tools)[2] == calls


def test_a_custom_tool_is_held_to_its_grammar_where_its_text_is_not_escaped(speaker):
    def allows(text, syntax, definition):
        output = speaker.dialect.write("Hm.", "", [("f", {"input": text})])
        return speaker.allows(output, **custom(syntax, definition), **THINKS)

    assert allows("12", "regex", r"\d+") and not allows("1a", "regex", r"\d+")
    if speaker.name not in ("qwen3", "harmony"):
        patch = "*** Begin\n*** Add: a.txt\n+one\n*** End"
        assert allows(patch, "lark", PATCH) and allows(patch + "\n", "lark", PATCH)
        assert not allows(patch.replace("+", ""), "lark", PATCH)


def test_whatever_a_grammar_allows_is_read_as_valid_calls(speaker):
    schema = SCHEMA | {"properties": PROPERTIES | {"rows": {"items": {"enum": ["a", "b"]}, "type": "array"}}}
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    for seed in range(4):
        calls = said(speaker.wander(seed, tools=tools, tool_choice="required", **THINKS).pieces)[2]
        assert calls
        for _, arguments in calls:
            jsonschema.validate(arguments, schema)


def test_no_call_can_begin_when_none_is_wanted_and_the_prompt_stays(speaker):
    choice, output = speaker.choice(tools=TOOLS, tool_choice="none"), speaker.dialect.write("Hm.", "", CALLS)
    assert choice.prompt == speaker.choice(tools=TOOLS).prompt
    if choice.grammar:
        assert not speaker.matches(choice.grammar, output)
        assert speaker.matches(choice.grammar, speaker.dialect.write("Hm.", "Hi", []))
    else:
        assert dict(choice.sampling.logit_bias).keys() & set(speaker.ids(output))


@pytest.mark.parametrize("name", ["harmony", "muse"])
def test_reasoning_is_turned_off_by_a_grammar_and_an_effort_goes_to_the_template(speakers, name):
    speaker, off = speakers[name, True], {"enable_thinking": False, "tools": TOOLS}
    for text, calls in (("Hi", []), ("", CALLS), ("So.", CALLS)):
        assert speaker.allows(speaker.dialect.write("", text, calls), **off)
        assert not speaker.allows(speaker.dialect.write("Hm.", text, calls), **off)
    assert not speaker.choice(ignore_eos=True, **off).grammar and not speaker.choice(tools=TOOLS).grammar
    assert speaker.prompt(HI, enable_thinking=False) == speaker.prompt(HI, reasoning_effort="low")
    assert speaker.prompt(HI, thinking={"type": "between_tools"}) == speaker.prompt(HI)
    assert speaker.prompt(HI, reasoning_effort="minimal") == speaker.prompt(HI, reasoning_effort="low")
    assert (
        " low" in speaker.prompt(HI, reasoning_effort="low")
        and not speaker.choice(reasoning_effort="low").budget
    )


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}])
def test_a_spent_budget_leads_on_to_the_answer(speaker, fields):
    text, calls = ("", CALLS) if fields else ("Hi", [])
    choice, output = (
        speaker.choice(thinking_budget=40, **fields),
        speaker.dialect.write("a" * 99, text, calls),
    )
    pieces = choice.extend(Tokens(Ticket("", 0), speaker.ids(output), None)).pieces
    assert choice.was_steered and 10 < choice.reasoning_tokens <= 40
    closing = speaker.vocabulary.format.closing(may_call=bool(calls))
    rest = output.partition(closing)[2]
    pieces += choice.extend(Tokens(Ticket("", 0), speaker.ids(rest), "stop")).pieces
    thought, *answer = said(merged(pieces))
    assert set(thought) == {"a"} and answer == [text, calls]
    assert not choice.grammar or speaker.matches(choice.grammar, speaker.vocabulary.decode(choice.output))


def test_a_continued_message_is_text_from_its_first_token(speaker):
    messages = [HI, {"role": "assistant", "content": "One"}]
    assert speaker.prompt(*messages, continue_final_message=True).endswith("One")
    assert speaker.read("\ntwo\n", messages=messages, continue_final_message=True)[:2] == ("", "\ntwo\n")


def test_control_tokens_stay_text_in_what_users_and_tools_write(speaker):
    def controls(text):
        tools = [{"function": {"name": "f", "description": text, "parameters": {"properties": {text: {}}}}}]
        calling, result = turn(text, "", [("f", {text: [text]})])
        messages = [HI | {"content": text}, calling, result | {"content": text}]
        return [token for token in speaker.choice(messages=messages, tools=tools).prompt if token > 255]

    assert controls("".join(speaker.dialect.tokens)) == controls("harmless")


@pytest.mark.parametrize("ids", ["ab", "aa", ["", ""]])
def test_every_call_and_result_of_a_history_is_shown(speaker, ids):
    calling, *results = turn("Hm.", "So.", [("first", {"s": "Arg0"}), ("second", {"s": "Arg1"})], ids)
    prompt = speaker.prompt(HI, results[0] | {"content": "Cut"}, HI, calling, *results, tools=TOOLS)
    assert all(prompt.count(word) == 1 for word in ("Cut", "Arg0", "Arg1", "Got0", "Got1"))
    if speaker.name in ("harmony", "muse", "gemma4"):
        for name, result in (("first", "Got0"), ("second", "Got1")):
            assert name in prompt.partition(result)[0][-70:]
    if speaker.name == "harmony":
        assert speaker.dialect.write("Hm.", "So.", CALLS).partition("<|channel|>commentary to=")[0] in prompt


def test_a_turn_after_a_call_begins_with_the_turn_before(speaker):
    thought = "" if speaker.name == "qwen3_coder" else "Hm."
    output = speaker.dialect.write(thought, "", [("f", {"s": "\na\n"})])
    first, second = (speaker.prompt(HI, *more, tools=TOOLS) for more in ([], turn(*speaker.read(output)[:3])))
    # Harmony's template writes a call's header otherwise than the model does.
    assert second.startswith(first + output.partition("<|channel|>commentary")[0])


def test_gemma_can_neither_stop_nor_speak_as_the_user_where_its_template_has_ended_its_turn(speakers):
    speaker = speakers["gemma4", True]
    fields = {"messages": [HI, *turn("", "So.", CALLS)], "tools": TOOLS}
    outputs = [
        "<|turn>model\nHi",
        "<|turn>model\n" + speaker.dialect.write("Hm.", "", CALLS),
        "<|turn>user\n",
        "",
    ]
    assert [speaker.allows(output, **fields) for output in outputs] == [True, True, False, False]
    assert speaker.read(outputs[0], **fields)[:2] == ("", "Hi")


def test_a_late_tool_is_explained_in_the_models_own_format(speaker):
    late = TOOLS[0] | {"defer_loading": True}
    found = HI | {"content": [{"type": "tool_reference", "tool_name": "f"}]}
    assert speaker.vocabulary.format.how_to_call in speaker.prompt(found, tools=[late])
    quoted = "Quote: " + JsonCallGrammar.how_to_call
    assert quoted in speaker.prompt(found, HI | {"content": quoted}, tools=[late])


def test_a_late_system_message_never_changes_the_start_of_a_prompt(mimo_folder, tmp_path):
    usual = '{{ "Usual." if not messages | selectattr("role", "eq", "system") | list }}'
    folder = dress(
        shutil.copytree(mimo_folder, tmp_path / "model"),
        DIALECTS["muse"]._replace(template=usual + DIALECTS["muse"].template),
    )
    model, late = Model(folder), [HI, *turn("", "Yes?", []), {"role": "system", "content": "Be brief."}]
    first, second = (
        model.preparer.chat(model.body(messages=each), "", 999, {})[0].prompt for each in ([HI], late)
    )
    assert second[: len(first)] == first and "Be brief." in model.vocabulary.decode(second)


def test_a_conversation_keeps_its_date_past_midnight_but_not_past_a_long_pause(speakers):
    body, dates, evening = speakers["harmony", True].body, Dates(), datetime(2030, 1, 1, 23)
    first, later = body(), body(messages=[HI, *turn("", "", CALLS)])

    def day(chat, hours, salt=""):
        return dates.steady(chat, salt, evening + timedelta(hours=hours)).day

    assert [day(first, 0), day(later, 2), day(later, 2, "another"), day(later, 7), day(later, 14)] == [
        1,
        1,
        2,
        1,
        2,
    ]
    assert day(first, 26) == 3
