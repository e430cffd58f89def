"""The decode worker's front. Routers are its clients."""

from transom.engine.config import EngineConfig
from transom.serving.holder import HolderFront
from transom.serving.settings import ServiceSettings


async def run(model: str, settings: ServiceSettings, config: EngineConfig) -> int:
    return await HolderFront("decode", settings).run("transom_decode.engine", model, config)
