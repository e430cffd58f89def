"""The prefill worker's front. Decoders and routers are both its clients."""

from transom.engine.config import EngineConfig
from transom.serving.front import Front
from transom.serving.settings import ServiceSettings


async def run(model: str, settings: ServiceSettings, config: EngineConfig) -> int:
    return await Front("prefill", settings).run("transom_prefill.engine", model, config)
