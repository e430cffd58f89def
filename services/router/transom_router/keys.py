"""API keys. Each is a tenant, whose requests share no KV and no embeddings with another's."""

import hashlib

from fastapi import Request

from transom.serving.http import bearer_token
from transom_router.errors import ApiError
from transom_router.settings import RouterSettings


def _tenant(key: str) -> str:
    return hashlib.sha256(b"transom tenant " + key.encode()).hexdigest()


class Keys:
    def __init__(self, settings: RouterSettings) -> None:
        # Comparing digests tells a guesser nothing by its timing.
        self._tenants = set(map(_tenant, settings.api_key))

    def require_admin(self, request: Request) -> None:
        self.tenant(request)

    def tenant(self, request: Request) -> str:
        """What the caller's cache salts begin with."""
        if not self._tenants:
            return ""
        given = (bearer_token(request), *(request.headers.get(name, "") for name in ("x-api-key", "api-key")))
        for tenant in map(_tenant, given):
            if tenant in self._tenants:
                return tenant
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
