"""How long a request's media wait for an encoder."""

import asyncio
import time
from types import SimpleNamespace

from transom.settings.service import ServiceSettings
from transom.wire.media import Inspected, MediaOptions
from transom_router.fleet.encoders import Encoder, Encoders
from transom_router.fleet.worker import Worker
from transom_router.generation.attachments import Attachments
from transom_router.request.parts import MediaPart
from transom_router.request.spool import Spool, Spools
from transom_router.settings import RouterSettings

QUEUE_SECONDS = 0.05


class Listed(Encoders):
    """Those in `names` are ready, and answer at once."""

    def __init__(self):
        super().__init__(SimpleNamespace(clock=time.monotonic), ServiceSettings())
        self.names, self.asked = [], []

    def ready(self, avoid=(), identity=None):
        return [Encoder(Worker("encoder", f"http://{name}", None), name, "") for name in self.names]

    async def inspect(self, encoder, request, content, size):
        self.asked.append(encoder.address)
        return Inspected(request.use, b"digest", b"key", [], "", [1], 0)


def test_media_whose_encoder_was_lost_wait_for_the_next_one_past_the_queues_timeout():
    async def scenario():
        restaging = asyncio.create_task(attachments.restage("old"))
        await asyncio.wait([restaging], timeout=2 * QUEUE_SECONDS)
        encoders.names.append("new")
        await restaging

    encoders, spec = Listed(), SimpleNamespace(media_kinds={"image"})
    attachments = Attachments("id", Spool(Spools()), spec, encoders, RouterSettings(), QUEUE_SECONDS)
    attachments.keep([MediaPart("image", "data:,bytes", MediaOptions(), "part")], "", 99)
    asyncio.run(scenario())
    assert encoders.asked == ["new"]
