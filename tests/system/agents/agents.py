"""The real agents, each with a scratch home and repository, and started by `transom connect`."""

import json
import subprocess
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from PIL import Image

from benchmarks.gpu.packages import ROOT
from tests.services.server import TRANSOM
from tests.system.agents.puppet import ANSWER, call

INSTALLED = ROOT / ".venv" / "agents"
KEY = "a-made-up-key"
NOTES = "".join(f"{line:03} The fox jumps over the dog {line**5}.\n" for line in range(250))


@dataclass(frozen=True)
class Agent:
    name: str
    program: str  # the packages' install scripts, which would link it, are not run
    begin: tuple
    resume: tuple
    read_notes: str
    read_image: str


CLAUDE = Agent(
    "claude",
    "@anthropic-ai/claude-code-*/claude",
    begin=("-p",),
    resume=("-c", "-p"),
    read_notes=call("Read", file_path="notes.txt"),
    read_image=call("Read", file_path="red.png"),
)
CODEX = Agent(
    "codex",
    "@openai/codex-*/vendor/*/bin/codex",
    begin=("exec",),
    resume=("exec", "resume", "--last"),
    read_notes=call("exec_command", cmd="cat notes.txt"),
    read_image=call("view_image", path="red.png"),
)
OPENCODE = Agent(
    "opencode",
    "opencode-*/bin/opencode",
    begin=("run",),
    resume=("run", "-c"),
    read_notes=call("read", filePath="notes.txt"),
    read_image=call("read", filePath="red.png"),
)
AGENTS = [CLAUDE, CODEX, OPENCODE]
FIND_TOOL = call("ToolSearch", query="select:NotebookEdit")
DELEGATE = call("Agent", description="Look", prompt="Look around.", subagent_type="Explore", model="haiku")
PATCH = call("apply_patch", input="*** Begin Patch\n*** Add File: new.txt\n+Hello.\n*** End Patch\n")
CALLS = [FIND_TOOL, DELEGATE, PATCH, *(line for a in AGENTS for line in (a.read_notes, a.read_image))]

_OFFLINE_VARIABLES = [
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
    *(f"DISABLE_{what}" for what in ("TELEMETRY", "ERROR_REPORTING", "AUTOUPDATER")),
    *(f"OPENCODE_DISABLE_{what}" for what in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS")),
    *(f"OPENCODE_DISABLE_{what}" for what in ("LSP_DOWNLOAD", "CLAUDE_CODE", "SHARE")),
]
OFFLINE_CODEX = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.exporter = "none"
otel.metrics_exporter = "none"
features.api_key_model_discovery = false
features.apps = false
features.daemon_auto_start = false
features.daemon_updates = false
features.model_catalog_lookup = false
features.plugins = false
features.remote_plugin = false
"""
OFFLINE_OPENCODE = {"autoupdate": False, "share": "disabled"}


class Turn(NamedTuple):
    shown: str
    exchanges: list  # all that it sent
    steps: list  # those that offered tools, which leaves out titles


class Conversation:
    def __init__(self, agent, steering, folder):
        self.agent, self.home, self.repository = agent, folder / "home", folder / "repository"
        self._steering, self._has_begun = steering, False
        subprocess.run(["git", "init", "-q", self.repository], check=True)
        (self.repository / "notes.txt").write_text(NOTES)
        Image.new("RGB", (64, 64), "red").save(self.repository / "red.png")
        self.write(".codex/config.toml", OFFLINE_CODEX)
        self.write(".config/opencode/opencode.json", json.dumps(OFFLINE_OPENCODE))
        if not (programs := sorted((INSTALLED / "node_modules").glob(agent.program))):
            pytest.fail(f"{agent.name} is not installed. Run: make test-agents")
        self.variables = dict.fromkeys(_OFFLINE_VARIABLES, "1") | {
            "HOME": str(self.home),
            "PATH": f"{programs[0].parent}:/usr/bin:/bin",
            "HTTPS_PROXY": steering.url,  # which refuses to connect, so no other host is reached
            "TRANSOM_API_KEY": KEY,
            "npm_config_offline": "true",
        }

    def write(self, name, text):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)

    def run(self, message, *calls, flags=()):
        steering, agent = self._steering, self.agent
        steering.calls, steering.exchanges = list(calls), []
        arguments = [*flags, *(agent.resume if self._has_begun else agent.begin), message]
        self._has_begun = True
        return subprocess.run(
            [*TRANSOM, "connect", agent.name, f"--url={steering.url}", *arguments],
            cwd=self.repository,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )

    def say(self, message, *calls, flags=(), status=0):
        """The model makes these calls, one in each step, and then answers."""
        result, exchanges = self.run(message, *calls, flags=flags), self._steering.exchanges
        shown = result.stdout + result.stderr
        assert result.returncode == status and ANSWER in result.stdout, shown[-2000:]
        assert not self._steering.calls
        return Turn(shown, exchanges, [exchange for exchange in exchanges if exchange.body.get("tools")])
