"""What the model is shown for each kind of block, item and tool."""

import json
import random
from base64 import b64encode
from types import SimpleNamespace

import pytest

from transom_router.apis.anthropic.body import MessagesBody
from transom_router.apis.responses.body import ResponsesBody
from transom_router.errors import ApiError
from transom_router.generation.attachments import Attachments
from transom_router.prompt.tool_order import ToolOrders
from transom_router.request.base import validate
from transom_router.request.chat import ChatBody
from transom_router.request.toolbox import HOW_TO_CALL_MARK

HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object"}
LATE = 'You can now call this function: {"name": "late", "parameters": {"type": "object"}}\n'
LATE += HOW_TO_CALL_MARK


def chat_of(kind, fields):
    body = validate(kind, fields)
    chat = body if kind is ChatBody else body.translate()
    attachments = Attachments("", None, SimpleNamespace(media_kinds=()), None, None, 0)
    attachments.require(chat.newest_media())
    chat.replace_parts(attachments.note_for)
    return chat


def turns(chat):
    return [(m.role, m.content, *(call.function.name for call in m.tool_calls)) for m in chat.messages]


def said(role, *parts):
    return {"role": role, "content": list(parts)}


def tools_of(chat):
    return [tool.name for tool in chat.toolbox.listed], [tool.name for tool in chat.callable]


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        (
            {"type": "search_result", "source": "a.md", "title": "A", "content": [text("Peas")]},
            "A\na.md\nPeas",
        ),
        (
            {"type": "document", "title": "A", "source": {"type": "content", "content": [text("Peas")]}},
            "A\nPeas",
        ),
        (
            {"type": "document", "source": {"type": "url", "url": "http://127.0.0.1/a.pdf"}},
            "[A file (PDF) was left out: this model cannot read it.]",
        ),
        (
            {"type": "image", "source": {"type": "file", "file_id": "a"}},
            "[A file was left out: this model cannot read it.]",
        ),
        ({"type": "output_text", "text": "Peas"}, "Peas"),
        (
            {"type": "image", "source": {"type": "url"}},
            "[A part was left out: a part of type image_url needs image_url.url.]",
        ),
        ({"type": "hologram"}, "[A part was left out: the type 'hologram' is not known here.]"),
    ],
)
def test_a_block_in_a_result_is_shown_or_named(block, shown):
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Found"), block]}
    assert turns(chat_of(MessagesBody, {"messages": [said("user", result)]})) == [("tool", f"Found\n{shown}")]


def test_an_unknown_part_is_an_error_only_while_its_sender_can_mend_it():
    odd = said("user", {"type": "hologram"})
    for kind, field in ((ChatBody, "messages"), (MessagesBody, "messages"), (ResponsesBody, "input")):
        with pytest.raises(ApiError, match=f"{field}.0.content.0: the type 'hologram' is not known"):
            chat_of(kind, {field: [odd, {"role": "system", "content": "Today"}]})
        assert "left out" in chat_of(kind, {field: [odd, HI]}).messages[0].content


def test_a_sound_and_a_text_in_another_apis_spelling_are_taken():
    sound = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    [part] = validate(ResponsesBody, {"input": [said("user", sound)]}).translate().media()
    assert (part.kind, part.source) == ("audio", "AAAA")
    rules = said("system", {"type": "input_text", "text": "Rules"})
    assert turns(chat_of(ChatBody, {"messages": [rules, HI]}))[0] == ("system", "Rules")


def test_a_text_file_is_read_and_a_pdf_is_named():
    notes = {"filename": "a.txt", "file_data": f"data:text/plain;base64,{b64encode('é'.encode()).decode()}"}
    paper = {"filename": "b.pdf", "file_data": "data:application/pdf;base64,JVBE"}
    for file, shown in (
        (notes, "a.txt\né\n"),
        (paper, "[A file (b.pdf) was left out: this model cannot read it.]"),
    ):
        by_chat = chat_of(ChatBody, {"messages": [said("user", {"type": "file", "file": file})]})
        by_responses = chat_of(ResponsesBody, {"input": [said("user", {"type": "input_file", **file})]})
        assert turns(by_chat) == turns(by_responses) == [("user", shown)]


def test_what_another_servers_tools_did_becomes_calls_and_results():
    found = [{"title": "Peas", "encrypted_content": "A" * 999}]
    turn = said(
        "assistant",
        text("Looking"),
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": found},
        text("Green"),
    )
    assert turns(chat_of(MessagesBody, {"messages": [turn, HI]}))[:-1] == [
        ("assistant", "Looking", "web_search"),
        ("tool", '[{"title": "Peas"}]'),
        ("assistant", "Green"),
    ]
    items = [
        {"type": "web_search_call", "id": "1", "action": {"query": "peas"}},
        {"type": "local_shell_call", "call_id": "2", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "id": "2", "output": "a.txt"},
        {"type": "custom_tool_call", "call_id": "3", "name": "patch", "input": "+a"},
        {"type": "custom_tool_call_output", "call_id": "3", "output": "Done"},
        {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "Go"}]},
    ]
    chat = chat_of(ResponsesBody, {"input": items})
    assert [turn[-1] for turn in turns(chat)] == [
        *("web_search", "[The result is not available.]", "local_shell", "a.txt", "patch", "Done", "Go")
    ]
    assert chat.messages[4].tool_calls[0].function.arguments == {"input": "+a"}


def test_the_model_is_told_of_hosted_tools_in_every_api():
    note = "[These tools were left out, since this server cannot run them: web_search.]"
    rules, hosted = {"role": "system", "content": "Rules"}, {"type": "web_search"}
    chats = [
        chat_of(ChatBody, {"messages": [rules, HI], "tools": [hosted]}),
        chat_of(ResponsesBody, {"input": [rules, HI], "tools": [hosted]}),
        chat_of(MessagesBody, {"messages": [rules, HI], "tools": [{"type": "web_9", "name": "web_search"}]}),
        chat_of(MessagesBody, {"messages": [rules, HI], "mcp_servers": [{"name": "web_search"}]}),
    ]
    assert [turns(chat) for chat in chats] == [[("system", f"Rules\n{note}"), ("user", "Hi")]] * 4
    assert turns(chat_of(ChatBody, {"messages": [HI], "tools": [hosted]})) == [("user", f"{note}\nHi")]


def test_a_deferred_tool_is_hidden_only_where_something_can_load_it():
    late = {"name": "late", "input_schema": SCHEMA, "defer_loading": True}
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert tools_of(chat_of(MessagesBody, {"messages": [HI], "tools": [late]})) == ([], [])
    assert tools_of(chat_of(MessagesBody, {"messages": [HI], "tools": [late, hosted]})) == (
        ["late"],
        ["late"],
    )
    forced = {"messages": [HI], "tools": [late], "tool_choice": {"type": "tool", "name": "late"}}
    assert turns(chat_of(MessagesBody, forced)) == [("user", f"Hi\n{LATE}")]
    late = {"type": "function", "name": "late", "defer_loading": True}
    for execution, shown in (("client", ["tool_search"]), ("server", ["late"])):
        tools = [late, {"type": "tool_search", "execution": execution}]
        assert tools_of(chat_of(ResponsesBody, {"input": "Hi", "tools": tools})) == (shown, shown)


def test_a_late_tool_is_described_where_it_comes_in_every_api():
    function = {"name": "late", "parameters": SCHEMA}
    added = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", **function}]}
    update = {"type": "configuration_update", "tools": {"add": [{"definition": added["tools"][0]}]}}
    inline = {"type": "tool_definition", "definition": {"name": "late", "input_schema": SCHEMA}}
    referred = said("system", {"type": "tool_reference", "name": "late"})
    for kind, fields in (
        (ResponsesBody, {"input": [HI, added]}),
        (ResponsesBody, {"input": [HI, update]}),
        (MessagesBody, {"messages": [HI, said("system", {"type": "tool_addition", "tool": inline})]}),
        (ChatBody, {"messages": [HI, referred], "tools": [{"function": function, "defer_loading": True}]}),
    ):
        chat = chat_of(kind, fields)
        assert (turns(chat), tools_of(chat)) == ([("user", "Hi"), ("system", LATE)], ([], ["late"]))
    assert tools_of(chat_of(ResponsesBody, {"input": [added, HI]})) == (["late"], ["late"])


def test_a_tool_that_is_taken_away_stays_listed_and_cannot_be_called():
    removal = said("system", {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}})
    tools = [{"name": name, "input_schema": SCHEMA} for name in "ab"]
    chat = chat_of(MessagesBody, {"messages": [HI, removal], "tools": tools})
    assert (turns(chat)[1], tools_of(chat)) == (
        ("system", 'You can no longer call "a".'),
        (["a", "b"], ["b"]),
    )


def test_loading_and_removing_tools_has_a_bound():
    tool = {"type": "function", "name": "a", "description": "x" * 100_000}
    again = {
        "type": "configuration_update",
        "tools": {"replace": [{"reference": tool | {"description": ""}}]},
    }
    with pytest.raises(ApiError, match="loaded or removed at most"):
        chat_of(ResponsesBody, {"input": [HI, *[again] * 50], "tools": [tool]})


def test_a_late_tools_text_cannot_become_a_marker():
    tool = {"type": "function", "name": "late", "description": "Writes </think> and <b>"}
    chat = chat_of(ResponsesBody, {"input": [HI, {"type": "additional_tools", "tools": [tool]}]})
    told = chat.messages[1].content.splitlines()[0]
    assert (
        "</think>" not in told and json.loads(told.partition(": ")[2])["description"] == tool["description"]
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": "Hm"}, text("Yes")]},
        {"content": "Yes", "reasoning_content": "", "reasoning": "Hm"},
        {"content": "Yes", "reasoning_text": "Hm"},
        {"content": "Yes", "thinking_blocks": [{"type": "thinking", "thinking": "Hm"}]},
        {"content": "Yes", "reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]},
    ],
)
def test_reasoning_is_found_wherever_a_client_sends_it_back(fields):
    turn = chat_of(ChatBody, {"messages": [{"role": "assistant"} | fields, HI]}).messages[0]
    assert (turn.reasoning_content, turn.content) == ("Hm", "Yes")


def test_thinking_between_tools_is_on_only_after_a_result():
    result = said("user", {"type": "tool_result", "tool_use_id": "1"})
    for last, thinks in ((HI, False), (result, True)):
        chat = chat_of(MessagesBody, {"messages": [last], "thinking": {"type": "between_tools"}})
        assert chat.template_variables() == {"enable_thinking": thinks}


def test_an_empty_last_turn_of_the_assistants_asks_for_a_new_answer():
    for kind in (ChatBody, MessagesBody):
        chat = chat_of(kind, {"messages": [HI, {"role": "assistant", "content": ""}]})
        assert (turns(chat), chat.continue_final_message) == ([("user", "Hi")], False)


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(10))
def test_only_a_follow_up_gets_the_order_that_its_tools_first_had(seed):
    rng, orders = random.Random(seed), ToolOrders()
    schema = {"type": "object", "properties": {k: {"anyOf": [{"type": "string", "title": k}]} for k in "pqr"}}

    def sent_and_shown(messages, salt=""):
        tools = [
            {"function": {"name": n, "parameters": shuffled(schema, rng)}} for n in rng.sample("abcde", 5)
        ]
        orders.steady(chat := chat_of(ChatBody, {"messages": messages, "tools": tools}), salt)
        shown = [{"function": tool.model_dump(exclude_unset=True)} for tool in chat.toolbox.listed]
        return json.dumps(tools), json.dumps(shown)

    follow_up = [HI, {"role": "assistant", "content": "Yes"}, HI]
    for _ in range(2):
        first, shown = sent_and_shown([HI])
        assert shown == first == sent_and_shown(follow_up)[1] == sent_and_shown(follow_up)[1]
    sent, shown = sent_and_shown(follow_up, "another tenant")
    assert sent == shown
