"""A bounded buffer between a producer that cannot wait and a connection that can."""

import asyncio

from transom.wire.codec import MAX_FRAME_BYTES, frame


class Outlet:
    """Frames that pile up leave together. A reader that falls too far behind is cut off."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._changed = asyncio.Event()
        self._closed = False

    def put(self, payload: bytes) -> None:
        if len(self._pending) + len(payload) > MAX_FRAME_BYTES:
            self.close()
        if not self._closed:
            self._pending += frame(payload)
            self._changed.set()

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    def __aiter__(self) -> "Outlet":
        return self

    async def __anext__(self) -> bytes:
        if not self._closed:
            await self._changed.wait()
            self._changed.clear()
        if not self._pending:
            raise StopAsyncIteration
        data, self._pending = bytes(self._pending), bytearray()
        return data
