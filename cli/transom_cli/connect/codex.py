"""Codex, which is set up by overrides of its config and by a catalog of one model."""

import hashlib
import json
import os
from importlib.resources import files
from pathlib import Path

from transom.paths import cache_folder
from transom_cli.connect.launch import KEY_VARIABLE, PROVIDER, Launch
from transom_cli.connect.served import ServedModel

_EFFORTS = {
    "none": "No thinking",
    "low": "Brief thinking",
    "medium": "Some thinking",
    "high": "Full thinking",
}


def launch(base_url: str, model: ServedModel) -> Launch:
    provider = {"name": "Transom", "base_url": base_url, "env_key": KEY_VARIABLE, "wire_api": "responses"}
    settings = {
        "model_provider": PROVIDER,
        **{f"model_providers.{PROVIDER}.{name}": value for name, value in provider.items()},
        **dict.fromkeys(("model", "review_model", "agents.default_subagent_model"), model.name),
        "model_catalog_json": str(_write_catalog(model)),
        "model_context_window": model.context,  # the user's own would win over the catalog's
        "model_auto_compact_token_limit": model.context - model.output,
        "web_search": "disabled",  # OpenAI's servers run it
    }
    command = ["codex"]
    for name, value in settings.items():
        command += ["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"]  # TOML has no surrogate pairs
    return Launch(command=command)


def _write_catalog(model: ServedModel) -> Path:
    """Codex offers apply_patch only to a model in its catalog, and reads a catalog only from a file."""
    efforts = _EFFORTS if model.supports_reasoning else {}
    entry = {
        "slug": model.name,
        "display_name": model.name,
        "base_instructions": (files(__package__) / "codex_instructions.txt").read_text(),
        "context_window": model.context,
        "max_context_window": model.context,
        "truncation_policy": {"mode": "tokens", "limit": min(10_000, model.context // 8)},
        "input_modalities": [kind for kind in model.input_modalities if kind in ("text", "image")],
        "supported_reasoning_levels": [{"effort": e, "description": words} for e, words in efforts.items()],
        "default_reasoning_level": "high" if efforts else None,
        "default_reasoning_summary": "auto",
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        "experimental_supported_tools": [],
        "support_verbosity": False,
        "supported_in_api": True,
        "visibility": "list",
        "priority": 0,
    }
    text = json.dumps({"models": [entry]}, indent=2)
    path = cache_folder("codex") / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
    draft = path.with_suffix(f".{os.getpid()}")  # another Codex may be reading the file
    draft.write_text(text)
    return draft.replace(path)
