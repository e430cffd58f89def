"""`transom connect`, with a stub for the server and for each agent. tests/system/agents runs real ones."""

import json
import re
import subprocess
import sys
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

from benchmarks.stack import free_port
from tests.services.server import TRANSOM

AGENTS = ["claude", "codex", "opencode"]
KEY = "it's-a-$key"
AWKWARD_NAME = "a/b \"c\" 'd' $(touch e) `f` \\ {env:HOME} {file:g} 한🙂"
STUB = f"""#!{sys.executable}
import json, os, sys
print(json.dumps([sys.argv[1:], dict(os.environ)]))
"""
each_agent = pytest.mark.parametrize("agent", AGENTS)


class Models(BaseHTTPRequestHandler):
    def do_GET(self):
        is_allowed = not self.server.key or self.headers["authorization"] == f"Bearer {self.server.key}"
        self.send_response(404 if self.path != "/v1/models" else 200 if is_allowed else 401)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [self.server.card]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Models) as server:
        server.url, server.key = f"http://127.0.0.1:{server.server_port}", None
        server.card = {"id": "org/model", "max_model_len": 65_536}
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def shell(tmp_path):
    for agent in AGENTS:
        (tmp_path / agent).write_text(STUB)
        (tmp_path / agent).chmod(0o755)

    def run(*command, **variables):
        variables = {"HOME": str(tmp_path), "PATH": str(tmp_path), "LC_ALL": "C.UTF-8"} | variables
        return subprocess.run(
            command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=60
        )

    return run


@pytest.fixture
def connect(server, shell):
    return lambda agent, *words, **variables: shell(
        *TRANSOM, "connect", agent, *words, **{"TRANSOM_URL": server.url} | variables
    )


def started(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def codex_settings(arguments):
    settings = tomllib.loads("\n".join(arguments[1::2]))
    [entry] = json.loads(Path(settings["model_catalog_json"]).read_text())["models"]
    return settings, entry


def opencode_model(variables):
    [provider] = json.loads(variables["OPENCODE_CONFIG_CONTENT"])["provider"].values()
    [(name, entry)] = provider["models"].items()
    return name, entry


def test_each_agent_is_told_what_the_model_can_do(server, connect):
    server.card |= {"input_modalities": ["text", "image", "video"], "supports_reasoning": True}
    _, variables = started(connect("claude"))
    assert variables["ANTHROPIC_BASE_URL"] == server.url
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "65536"
    assert variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == "16384"

    settings, entry = codex_settings(started(connect("codex"))[0])
    assert settings["model_providers"][settings["model_provider"]]["base_url"] == f"{server.url}/v1"
    assert (entry["context_window"], settings["model_auto_compact_token_limit"]) == (65_536, 49_152)
    assert entry["input_modalities"] == ["text", "image"] and entry["supported_reasoning_levels"]

    _, entry = opencode_model(started(connect("opencode"))[1])
    assert entry["limit"] == {"context": 65_536, "output": 16_384}
    assert entry["attachment"] and entry["reasoning"] and "image" in entry["modalities"]["input"]


def test_a_models_name_stays_text(server, connect):
    server.card["id"] = AWKWARD_NAME
    assert started(connect("claude"))[1]["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == AWKWARD_NAME
    settings, entry = codex_settings(started(connect("codex"))[0])
    assert settings["model"] == entry["slug"] == AWKWARD_NAME
    _, variables = started(connect("opencode"))
    assert opencode_model(variables)[0] == AWKWARD_NAME
    assert not re.search(r"\{(env|file):", variables["OPENCODE_CONFIG_CONTENT"])


@each_agent
def test_the_printed_script_starts_the_agent_as_the_command_does(server, connect, shell, agent):
    server.card["id"], server.key = AWKWARD_NAME, KEY
    user = {"TRANSOM_URL": server.url, "TRANSOM_API_KEY": f"{KEY} theirs", "TRANSOM_ADMIN_KEY": "theirs"}
    arguments, variables = started(connect(agent, "--", "-p", "a task", "--port=1", **user))
    script = connect(agent, "--show", "-p", "a task", **user).stdout
    later = user | (
        {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_API_KEY": "theirs"} if agent == "claude" else {}
    )
    pasted = started(shell("/bin/sh", "-c", script, "script", "--port=1", **later))
    assert arguments[-3:] == ["-p", "a task", "--port=1"] and pasted[0] == arguments
    assert {
        name: value for name, value in pasted[1].items() if name not in ("PWD", "SHLVL", "_")
    } == variables
    assert "$key" not in script and "theirs" not in str(variables)
    assert not re.search("sandbox|approv|permission|danger|trust", script.replace(variables["HOME"], ""))


@each_agent
def test_the_first_key_is_passed_in_a_variable_and_in_no_argument(server, connect, agent):
    server.key = KEY
    arguments, variables = started(connect(agent, f"--api-key={KEY} another"))
    assert KEY in variables.values() and KEY not in " ".join(arguments)


def test_claude_code_gets_none_of_the_users_credentials_or_providers(connect):
    names = ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_UNIX_SOCKET"]
    names += ["CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX"]
    _, variables = started(connect("claude", **dict.fromkeys(names, "theirs"), EDITOR="ed"))
    assert "theirs" not in variables.values() and variables["EDITOR"] == "ed"
    assert variables["ANTHROPIC_AUTH_TOKEN"]  # or it would send the user's login


def test_the_agents_own_double_dash_reaches_it(connect):
    assert started(connect("codex", "exec", "--", "--port"))[0][-3:] == ["exec", "--", "--port"]


def test_the_users_inline_opencode_config_is_kept(connect, shell):
    theirs = {"permission": {"bash": "ask"}, "username": "{env:USER}", "enabled_providers": ["vendor"]}
    text = started(connect("opencode", OPENCODE_CONFIG_CONTENT=json.dumps(theirs)))[1][
        "OPENCODE_CONFIG_CONTENT"
    ]
    config = json.loads(text)
    assert config["permission"] == {"bash": "ask"} and "{env:USER}" in text
    assert config["enabled_providers"] == list(config["provider"])
    script = connect("opencode", "--show", OPENCODE_CONFIG_CONTENT=json.dumps(theirs)).stdout
    refused = shell("/bin/sh", "-c", script, OPENCODE_CONFIG_CONTENT=json.dumps(theirs))
    assert "permission" not in script and refused.returncode == 1 and not refused.stdout
    assert "not a plain JSON object" in connect("opencode", OPENCODE_CONFIG_CONTENT="{ // mine\n}").stderr


def test_a_server_on_this_machine_is_not_reached_through_a_proxy(server, connect):
    _, variables = started(connect("codex", HTTP_PROXY=server.url, NO_PROXY="example.test"))
    assert variables["NO_PROXY"] == variables["no_proxy"] == "example.test,127.0.0.1"


def test_each_failure_is_named(server, connect, tmp_path):
    def failure(*words, **variables):
        result = connect(*words, **variables)
        assert result.returncode != 0 and not result.stdout and "Traceback" not in result.stderr
        return result.stderr

    assert "Is 'transom serve' running?" in failure("codex", f"--url=127.0.0.1:{free_port()}")
    assert "answered 404" in failure("codex", f"--url={server.url}/elsewhere")
    assert "npm install -g @openai/codex" in failure("codex", PATH=str(tmp_path / "empty"))
    server.card = {"id": "small", "max_model_len": 8192}
    assert "a context of 8,192 tokens, and claude needs" in failure("claude")
    server.card = {"id": "two\nlines", "max_model_len": 65_536}
    assert r"named 'two\nlines'" in failure("claude", "--show")
    server.card = {"id": "another server's"}
    assert "Is it a Transom server?" in failure("claude")
    server.key = KEY
    assert "needs a key" in failure("claude") and "refused the key" in failure("claude", "--api-key=wrong")
