"""API keys. Each is a tenant, whose requests share no KV and no embeddings with another's."""

import hashlib
from collections.abc import Iterable

from fastapi import Request

from transom.serving.http import bearer_token
from transom_router.errors import ApiError


def _tenant(key: str) -> str:
    return hashlib.sha256(b"transom tenant " + key.encode()).hexdigest()


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._tenants = set(map(_tenant, keys))  # comparing digests tells a guesser nothing by its timing

    def tenant(self, request: Request) -> str:
        """What the caller's cache salts begin with."""
        if not self._tenants:
            return ""
        given = (bearer_token(request), *(request.headers.get(name, "") for name in ("x-api-key", "api-key")))
        for tenant in map(_tenant, given):
            if tenant in self._tenants:
                return tenant
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
