"""Starts a router."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from transom.errors import SetupError
from transom.models.source import fetch_model
from transom.serving import http
from transom.serving.settings import ServiceSettings
from transom.spec import read_spec
from transom.wire.messages import Role
from transom_router.api import Api
from transom_router.discovery import listing, read_workers_file, watch_workers_file
from transom_router.dispatcher import Dispatcher
from transom_router.fleet import Fleet
from transom_router.links import Links, Listing
from transom_router.placement import Placer
from transom_router.settings import RouterSettings


async def run(
    model: str,
    service: ServiceSettings,
    settings: RouterSettings,
    urls: Mapping[Role, Sequence[str]],
    workers_file: Path | None = None,
) -> int:
    if not (urls["decode"] or workers_file):
        raise SetupError("the router needs --decode-url or --workers-file")
    fixed = [listing(role, url) for role in urls for url in urls[role]]
    first_listed = read_workers_file(workers_file) if workers_file else []
    bound = http.bind(service.host, service.port)
    folder = fetch_model(model, weights=False)
    spec = read_spec(folder)
    fleet = Fleet(spec.config_digest, time.monotonic)
    dispatcher = Dispatcher(fleet, Placer(fleet), settings, service.queue_timeout)
    api = Api(settings.served_model_name or model, folder, spec, dispatcher, settings, service)
    links = Links(dispatcher, service)

    def use(listed: list[Listing]) -> None:
        links.listed = dict.fromkeys(fixed + listed)

    use(first_listed)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(links.run())]
        if workers_file:
            tasks.append(group.create_task(watch_workers_file(workers_file, use)))
        stop = http.stop_on_signals()
        await http.serve(
            api.create_app(), bound, stop, lambda: dispatcher.fail_all("the server is shutting down")
        )
        for task in tasks:
            task.cancel()
    return 0
