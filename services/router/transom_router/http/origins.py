"""Lets web pages from other origins call the API."""

import re
from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp


def allow_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Browsers name an origin in lower case, without a last slash or its scheme's usual port."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=[
            re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", o.lower().rstrip("/")) for o in origins
        ],
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )
