"""Keeps separate services on one commit of a hub model, although each starts when it will.

A router refuses workers of another commit. Left to itself, a service that restarts after a push would take
the new one, and so be of no use until all the others had restarted too.
"""

import asyncio
import logging
import re
from dataclasses import replace
from pathlib import Path

import httpx
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from transom.hub import commit_of, fetch_config
from transom.serving import http
from transom.serving.link import internal_client
from transom.settings.service import ServiceSettings

logger = logging.getLogger(__name__)

_PATH = "/internal/commit"


def settle_commit(model: str, service: ServiceSettings) -> ServiceSettings:
    """With --revision-from, `revision` becomes the commit that is running, or else the hub's latest."""
    if not service.revision_from or service.revision or Path(model).expanduser().exists():
        return replace(service, revision_from=None)
    commit = asyncio.run(_running_commit(model, service, service.revision_from.split()))
    return replace(service, revision=commit or commit_of(fetch_config(model).parent))


def share_commit(app: FastAPI, model: str, service: ServiceSettings) -> None:
    """A service that was given a revision tells nobody, so that dropping the flag leads back to main."""

    async def answer(request: Request) -> Response:
        if service.internal_secret and not http.has_bearer_token(request, service.internal_secret):
            raise HTTPException(401, "the internal secret is missing or wrong")
        return JSONResponse({model: service.revision})

    if service.revision_from:
        app.add_route(_PATH, answer)


async def _running_commit(model: str, service: ServiceSettings, urls: list[str]) -> str | None:
    async def ask(client: httpx.AsyncClient, url: str) -> str | None:
        try:
            async with asyncio.timeout(service.link_timeout):
                commit = (await client.get(url.rstrip("/") + _PATH)).raise_for_status().json()[model]
            return commit if re.fullmatch("[0-9a-f]{40}", commit) else None
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError, LookupError, TypeError):
            return None  # it is not up yet, or has another model

    async with internal_client(service) as client:
        commits = await asyncio.gather(*(ask(client, url) for url in urls))
    for url, commit in zip(urls, commits, strict=True):
        if commit:
            logger.info("taking commit %s of %s, as %s has", commit, model, url)
            return commit
    return None
