"""Codex compacts its history on no error. It does so when an answer is interrupted with its context full."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from transom_router.request.base import Json

INTERRUPTED: Json = {"incomplete_details": {"reason": "interrupted"}}
# Codex compares the total with the context that it assumes, which may be larger than this server's.
FULL_CONTEXT: Json = {"total_tokens": 1 << 24}


def is_codex_turn(client_metadata: Any) -> bool:
    """Its request for a summary needs the plain error, on which it drops its oldest item and asks again."""
    with suppress(LookupError, TypeError, ValueError):
        return bool(from_json(client_metadata["x-codex-turn-metadata"])["request_kind"] == "turn")
    return False
