"""Real agents against real services. Only the model's words are scripted."""

import json

import pytest

from tests.system.agents.agents import (
    AGENTS,
    CLAUDE,
    CODEX,
    DELEGATE,
    FIND_TOOL,
    NOTES,
    OFFLINE_CODEX,
    OFFLINE_OPENCODE,
    OPENCODE,
    PATCH,
)
from tests.system.agents.puppet import ANSWER, CONTEXT, THOUGHT

PAGE = 64
LAST_NOTE = NOTES.splitlines()[-1]
each_agent = pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.name)


def assert_hit(what, before, after):
    (_, earlier), (cached, prompt) = before.tokens, after.tokens
    print(f"{what}: {cached:,} of {prompt:,} tokens cached, after a prompt of {earlier:,}")
    assert cached >= earlier - 2 * PAGE


@each_agent
def test_a_tool_call_a_second_turn_an_image_and_an_overflow(converse, agent):
    conversation = converse(agent)

    asked, answered = conversation.say("Read the notes.", agent.read_notes).steps
    assert LAST_NOTE in answered.history and THOUGHT in answered.history
    assert_hit(f"{agent.name}, after a tool call", asked, answered)

    [second] = conversation.say("Thank you.").steps
    assert_hit(f"{agent.name}, second turn", answered, second)

    _, shown = conversation.say("Look at the picture.", agent.read_image).steps
    # Claude Code sends the image, for the server to leave out. The others were told that it cannot be read.
    assert ("base64" if agent is CLAUDE else "not support image input") in shown.history
    [later] = conversation.say("What colour was it?").steps
    assert_hit(f"{agent.name}, turn after an image", shown, later)

    # Each digit is a token, four times what an agent estimates, so it does not see the overflow coming.
    flood = "7" * (CONTEXT - later.tokens[1] + 500)
    status = 1 if agent is OPENCODE else 0  # it fails after any error, even one that it recovered from
    first, *summaries, last = conversation.say(flood, status=status).exchanges
    assert first.overflowed and ANSWER in summaries[-1].answer
    assert LAST_NOTE not in last.history and ANSWER in last.answer
    print(f"{agent.name}, after an overflow: compacted to {last.tokens[1]:,} of {CONTEXT:,} tokens")


def test_claude_code_keeps_its_prefix_when_it_loads_a_tool(converse):
    before, after = converse(CLAUDE).say("Find a tool for notebooks.", FIND_TOOL).steps
    assert len(after.body["tools"]) == len(before.body["tools"]) + 1
    assert_hit("claude, after a tool search", before, after)


def test_claude_code_loses_web_search_and_the_tools_that_its_user_forbids(converse):
    [step] = converse(CLAUDE).say("Hello.", flags=["--disallowedTools=WebFetch"]).steps
    deferred = step.history.split("\\n")
    assert "NotebookEdit" in deferred and not {"WebSearch", "WebFetch"} & set(deferred)


def test_claude_codes_sub_agents_use_the_served_model(converse):
    exchanges = converse(CLAUDE).say("Delegate.", DELEGATE).exchanges
    assert len({json.dumps(exchange.body["tools"]) for exchange in exchanges}) == 2
    assert {exchange.body["model"] for exchange in exchanges} == {"test/puppet"}


def test_codex_shows_the_reasoning_and_applies_a_patch(converse):
    conversation = converse(CODEX)
    turn = conversation.say("Add a file.", PATCH, flags=["--sandbox=workspace-write"])
    assert THOUGHT in turn.shown
    assert (conversation.repository / "new.txt").read_text() == "Hello.\n"
    assert_hit("codex, after a patch", *turn.steps)


def test_codex_goes_on_after_sending_an_image_under_a_name_that_it_does_not_know(converse):
    before, after = converse(CODEX).say("Look.", CODEX.read_image, flags=["--model=other"]).steps
    assert "input_image" in after.history
    assert_hit("codex, after sending an image", before, after)


def test_codex_gives_up_on_a_message_that_no_summary_makes_room_for(converse):
    result = converse(CODEX).run("7" * (CONTEXT + 1))
    assert result.returncode != 0 and "ran out of room" in result.stderr


@each_agent
def test_the_users_own_provider_gets_nothing_and_its_key_goes_nowhere(converse, steering, agent):
    conversation, secret, vendor = converse(agent), "the-users-own-key", f"{steering.url}/vendor"
    variables = {"ANTHROPIC_API_KEY": secret, "ANTHROPIC_AUTH_TOKEN": secret, "OPENAI_API_KEY": secret}
    variables |= {"ANTHROPIC_BASE_URL": vendor, "ANTHROPIC_CUSTOM_HEADERS": f"X-Key: {secret}"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": vendor}, "models": {"big": {}}}
    files = {
        ".claude/settings.json": {"env": variables, "model": "big", "apiKeyHelper": f"echo {secret}"},
        ".claude/.credentials.json": {"claudeAiOauth": {"accessToken": secret, "scopes": ["user:inference"]}},
        ".codex/auth.json": {"OPENAI_API_KEY": secret},
        ".config/opencode/opencode.json": OFFLINE_OPENCODE
        | {"$schema": "any", "model": "own/big", "small_model": "own/big", "provider": {"own": provider}},
    }
    texts = {name: json.dumps(content) for name, content in files.items()}
    texts[".codex/config.toml"] = f'model = "big"\nopenai_base_url = "{vendor}"{OFFLINE_CODEX}'
    for name, text in texts.items():
        conversation.write(name, text)
    conversation.variables |= variables

    for exchange in conversation.say("Hello.").exchanges:
        assert ANSWER in exchange.answer  # the vendor's address would have got a 404
        assert secret not in str(exchange)
    assert {name: (conversation.home / name).read_text() for name in texts} == texts
