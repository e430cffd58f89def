"""Claude Code, which is set up by variables."""

import os

from transom_cli.connect.launch import Launch
from transom_cli.connect.served import ServedModel

_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    *(f"ANTHROPIC_DEFAULT_{family}_MODEL" for family in ("FABLE", "OPUS", "SONNET", "HAIKU")),
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
# Variables that start so hold the user's credentials, or choose another provider or model.
_VENDORS = ("ANTHROPIC_", "CLAUDE_CODE_OAUTH_", "CLAUDE_CODE_API_KEY_")
_PROVIDERS = [
    f"CLAUDE_CODE_USE_{p}" for p in ("ANTHROPIC", "BEDROCK", "FOUNDRY", "GATEWAY", "MANTLE", "VERTEX")
]


def launch(base_url: str, model: ServedModel) -> Launch:
    variables = {
        # Or the user's settings files would override these variables, and add a key of their own.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
        **dict.fromkeys(_MODEL_VARIABLES, model.name),
        "CLAUDE_CODE_SUBAGENT_MODEL_FORCE": "1",  # also for those whose files name another model
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",  # or its default model would ignore the next
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(model.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(model.output),
    }
    # A printed script may run in another environment, so the usual ones are always named.
    removed = {"ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_UNIX_SOCKET", *_PROVIDERS}
    removed |= {name for name in os.environ if name.startswith((*_VENDORS, *_PROVIDERS))}
    return Launch(
        # Anthropic's servers run the search. Here the model's guess would be shown as its results.
        command=["claude", "--disallowedTools=WebSearch"],
        variables=variables,
        key_variable="ANTHROPIC_AUTH_TOKEN",
        removed=sorted(removed),
    )
