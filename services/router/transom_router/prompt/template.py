"""A checkpoint's chat template, rendered in Jinja's sandbox with the helpers that templates expect."""

import json
import re
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from transom.checkpoint.spec import read_optional_json
from transom.errors import SetupError


def template_source(folder: Path, name: str = "default") -> str | None:
    """As in transformers, any template in a file hides all those in the tokenizer's config."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if any(file.exists() for file in files.values()):
        return files[name].read_text(encoding="utf-8-sig") if name in files and files[name].exists() else None
    sources = read_optional_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(sources, list):
        sources = {named["name"]: named["template"] for named in sources}
    return (sources if isinstance(sources, dict) else {"default": sources}).get(name) or None


def compile_template(source: str, special_tokens: dict[str, str]) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse}
    # `generation` blocks only mark text for training.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
    try:
        return environment.from_string(source, helpers | special_tokens)
    except TemplateError as error:
        raise SetupError(f"the model's chat template is not valid: {error}") from error


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
