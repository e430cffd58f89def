"""Chooses an agent's settings, and prints them or starts it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies

from transom.errors import SetupError
from transom_cli.bench.settings import Target
from transom_cli.connect import claude, codex, opencode
from transom_cli.connect.launch import Launch
from transom_cli.connect.served import ServedModel, ask_for_model


class _Agent(NamedTuple):
    launch: Callable[[str, ServedModel], Launch]
    package: str
    least_context: int  # with less, its own prompt and the room that it keeps free leave none for work


_AGENTS = {
    "claude": _Agent(claude.launch, "@anthropic-ai/claude-code", 48_000),
    "codex": _Agent(codex.launch, "@openai/codex", 16_000),
    "opencode": _Agent(opencode.launch, "opencode-ai", 16_000),
}


def connect_agent(name: str, arguments: Sequence[str], target: Target, show: bool) -> None:
    agent, model = _AGENTS[name], ask_for_model(target)
    if model.context < agent.least_context:
        raise SetupError(
            f"{model.name} is served with a context of {model.context:,} tokens, and {name} needs "
            f"{agent.least_context:,} for its own prompt and room to work. Serve a model with a longer "
            "context, or raise --max-context or --kv-memory if one of those is the limit."
        )
    launch = agent.launch(target.base_url, model)
    variables = launch.variables | _proxy_exception(target)
    launch = replace(launch, command=[*launch.command, *arguments], variables=variables)
    if show:
        print(launch.script(needs_key=bool(target.key)))
    else:
        launch.start(target.key, agent.package)


def _proxy_exception(target: Target) -> dict[str, str]:
    """An agent would send even its requests for this machine through the user's proxy."""
    proxies = getproxies()
    if target.may_use_proxy or not proxies.keys() - {"no"} or proxies.get("no") == "*":
        return {}
    hosts = ",".join(filter(None, [proxies.get("no"), urlsplit(target.base_url).hostname]))
    return {"NO_PROXY": hosts, "no_proxy": hosts}
