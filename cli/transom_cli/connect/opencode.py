"""opencode, which is set up by a config in a variable. That is laid over the user's config files."""

import json
import os
import re

from transom.errors import SetupError
from transom_cli.connect.launch import KEY_VARIABLE, PROVIDER, Launch
from transom_cli.connect.served import ServedModel

_CONFIG = "OPENCODE_CONFIG_CONTENT"


def launch(base_url: str, model: ServedModel) -> Launch:
    entry = {
        "limit": {"context": model.context, "output": model.output},
        "modalities": {"input": model.input_modalities, "output": ["text"]},
        "attachment": "image" in model.input_modalities,
        "reasoning": model.supports_reasoning,
    }
    provider = {
        "name": "Transom",
        "npm": "@ai-sdk/openai-compatible",
        "env": [KEY_VARIABLE],
        "options": {"baseURL": base_url},
        "models": {model.name: entry},
    }
    ours = {
        "provider": {PROVIDER: provider},
        "enabled_providers": [PROVIDER],  # or a sub-agent or a resumed session could use a vendor's model
        **dict.fromkeys(("model", "small_model"), f"{PROVIDER}/{model.name}"),
    }
    # opencode expands {env:…} and {file:…} before it parses, so an escaped brace stays text.
    text = re.sub(r"\{(?=env:|file:)", r"\\u007b", json.dumps(ours))
    theirs = {name: value for name, value in _users_config().items() if name not in ours}
    merged = f"{json.dumps(theirs, ensure_ascii=False)[:-1]}, {text[1:]}" if theirs else text
    return Launch(command=["opencode"], variables={_CONFIG: text}, merged={_CONFIG: merged})


def _users_config() -> dict[str, object]:
    """It may hold their permissions, so it must not be lost."""
    try:
        return {**json.loads(os.environ.get(_CONFIG) or "{}")}
    except (ValueError, TypeError):
        raise SetupError(f"cannot add to {_CONFIG}, which is not a plain JSON object") from None
