"""What another server's own tools did, earlier in a conversation."""

import json
from typing import Any

_OPAQUE = ("encrypted_", "cache_control", "image_url", "fingerprint")


def without_opaque(value: Any) -> Any:
    """Ciphertext and base64 would fill the context, and tell the model nothing."""
    if isinstance(value, list):
        return list(map(without_opaque, value))
    if not isinstance(value, dict):
        return value
    opaque = (*_OPAQUE, "data") if value.get("type") == "base64" else _OPAQUE
    return {name: without_opaque(item) for name, item in value.items() if not name.startswith(opaque)}


def readable(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(without_opaque(value), ensure_ascii=False)
