"""Starts a router."""

import asyncio
from collections.abc import Sequence
from urllib.parse import urlsplit

from transom.errors import SetupError
from transom.models.source import fetch_model
from transom.serving import http
from transom.serving.settings import ServiceSettings
from transom.spec import read_spec
from transom_router.api import Api
from transom_router.fleet import Fleet, Worker
from transom_router.settings import RouterSettings
from transom_router.vocabulary import Vocabulary


async def run(
    model: str,
    service: ServiceSettings,
    settings: RouterSettings,
    prefill_urls: Sequence[str],
    decode_urls: Sequence[str],
) -> int:
    for url in (*prefill_urls, *decode_urls):
        _check_url(url)
    bound = http.bind(service.host, service.port)
    folder = fetch_model(model, weights=False)
    spec = read_spec(folder)
    workers = [Worker("prefill", url, spec.config_digest) for url in prefill_urls]
    workers += [Worker("decode", url, spec.config_digest) for url in decode_urls]
    api = Api(settings.served_model_name or model, spec, Vocabulary(folder, spec), Fleet(workers), settings)

    def end_streams() -> None:
        for worker in workers:
            worker.fail_requests("the server is shutting down")

    async with asyncio.TaskGroup() as tasks:
        links = [tasks.create_task(worker.stay_connected(service)) for worker in workers]
        await http.serve(api.create_app(), bound, http.stop_on_signals(), end_streams)
        for link in links:
            link.cancel()
    return 0


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise SetupError(f"a worker's URL must look like http://HOST:PORT, not {url!r}")
