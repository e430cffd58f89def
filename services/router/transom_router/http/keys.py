"""API keys. Each is a tenant, whose requests share no KV and no embeddings with another's."""

import hashlib

from fastapi import Request

from transom.serving.http import bearer_token
from transom_router.errors import ApiError
from transom_router.settings import RouterSettings


def _tenant(key: str) -> str:
    return hashlib.sha256(b"transom tenant " + key.encode()).hexdigest()


def _given(request: Request) -> list[str]:
    keys = (bearer_token(request), *(request.headers.get(name, "") for name in ("x-api-key", "api-key")))
    return list(map(_tenant, keys))


class Keys:
    def __init__(self, settings: RouterSettings) -> None:
        # Comparing digests tells a guesser nothing by its timing.
        self._tenants = set(map(_tenant, settings.api_key))
        self._admin = _tenant(settings.admin_key) if settings.admin_key else None

    def require_admin(self, request: Request) -> None:
        """Only a server with no key of either kind shows its workers and totals to all."""
        if self._admin in _given(request) or not (self._admin or self._tenants):
            return
        self.tenant(request)
        raise ApiError(403, "the status takes the admin key (--admin-key)", code="admin_key_required")

    def tenant(self, request: Request) -> str:
        """What the caller's cache salts begin with. The admin is one more tenant."""
        if not self._tenants:
            return ""
        for tenant in _given(request):
            if tenant in self._tenants or tenant == self._admin:
                return tenant
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
