"""The prefill worker's front. Decoders and routers are both its clients."""

from transom.engine.config import EngineConfig
from transom.serving.holder import HolderFront
from transom.serving.settings import ServiceSettings


async def run(model: str, settings: ServiceSettings, config: EngineConfig) -> int:
    return await HolderFront("prefill", settings).run("transom_prefill.engine", model, config)
