"""The front of a worker's further machines. It answers probes, and leaves requests to machine 0."""

import asyncio
from contextlib import suppress

from prometheus_client import CollectorRegistry

from transom.serving import http
from transom.settings.engine import EngineConfig
from transom.settings.service import ServiceSettings
from transom.worker.ranks.processes import first_death, kill, start_ranks


async def run_node(
    name: str, engine_module: str, model: str, settings: ServiceSettings, config: EngineConfig
) -> int:
    bound = http.bind(settings.host, settings.port)
    signalled, stop = http.stop_on_signals(), asyncio.Event()
    ranks = await start_ranks(engine_module, name, model, settings, config)
    loaded = asyncio.gather(*(rank.reader.read(1) for rank in ranks))

    async def await_signals() -> None:
        """Machine 0 needs these ranks for as long as it drains, and ends them when it is done."""
        await signalled.wait()
        told_to_stop.set()
        signalled.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(signalled.wait(), settings.drain_timeout if loaded.done() else 0)

    told_to_stop = asyncio.Event()
    death, draining = asyncio.create_task(first_death(ranks)), asyncio.create_task(await_signals())
    for task in (death, draining):
        task.add_done_callback(lambda _: stop.set())
    app = http.create_app(
        name,
        CollectorRegistry(),
        unhealthy=lambda: None,
        unready=lambda: None if loaded.done() and all(loaded.result()) else "the model is loading",
    )
    await http.serve(app, bound, stop, lambda: None)
    status = 0 if told_to_stop.is_set() else await death
    for pending in (death, draining, loaded):
        pending.cancel()
    await kill(ranks)
    return status
