"""Has readers open and decode files. They start on demand, are used again, and end when left idle."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from transom.errors import MediaError, SetupError
from transom_encoder.files.blob import Blob
from transom_encoder.files.findings import Outline, PictureFound, Samples, SoundFound, VideoFound
from transom_encoder.files.limits import FileLimits, most_derived_bytes
from transom_encoder.files.refusals import check_pixels
from transom_encoder.readers.messages import (
    DecodeFrames,
    DecodePicture,
    DecodeSound,
    Done,
    Job,
    OpenPicture,
    OpenVideo,
    Setup,
)
from transom_encoder.readers.reader import Reader
from transom_encoder.settings import MediaSettings

_FEWEST_AT_ONCE, _MOST_AT_ONCE = 2, 32
_START_SECONDS, _IDLE_SECONDS = 120, 60
_GRACE_SECONDS = 0.25  # for a job that nobody wants any more; a new reader costs as much


class Readers:
    def __init__(self, settings: MediaSettings, cores: int) -> None:
        self._limits = FileLimits(max_pixels=settings.max_pixels, max_duration=settings.max_duration)
        file_bytes = most_derived_bytes(settings.size("max_media_bytes"), self._limits)
        filtered = settings.media_sandbox == "on"
        self._setup = Setup(self._limits, settings.size("media_memory"), file_bytes, filtered)
        self._seconds = settings.media_timeout
        at_once = min(max(cores, _FEWEST_AT_ONCE), _MOST_AT_ONCE)
        # Opening a long sound or video takes seconds, and must hold up neither pictures nor pieces.
        self._headers, self._indexes, self._pixels = (asyncio.Semaphore(at_once) for _ in range(3))
        self._threads = ThreadPoolExecutor(3 * at_once, "reader")
        self._idle: dict[Reader, asyncio.TimerHandle] = {}  # the latest last

    async def start(self) -> None:
        """Have one ready, which also proves that this machine can confine it."""
        try:
            await self._ask(self._headers, None, (), Done)
        except MediaError as error:
            hint = "; --media-sandbox=off does without seccomp" if "seccomp" in str(error) else ""
            raise SetupError(f"cannot start a process to decode media: {error}{hint}") from error

    def close(self) -> None:
        while self._idle:
            reader, timer = self._idle.popitem()
            timer.cancel()
            reader.close()

    async def open_picture(self, blob: Blob) -> PictureFound:
        found: PictureFound = await self._ask(self._headers, OpenPicture(), [blob], PictureFound)
        check_pixels(found.width, found.height, self._limits)
        if found.seems_cut:  # find out now, while the router can still leave the file out
            await self._ask(self._pixels, OpenPicture(checks_pixels=True), [blob], PictureFound)
        return found

    async def open_video(self, blob: Blob) -> Outline:
        found = await self._ask(self._indexes, OpenVideo(), [blob, notes := Blob()], VideoFound)
        notes.measure()
        return Outline(found, notes, self._limits)

    async def open_sound(self, blob: Blob, start: float | None = None) -> Samples | None:
        """With a video's `start`, its track, or None if that is empty."""
        kind = SoundFound if start is None else SoundFound | Done
        found = await self._ask(self._indexes, DecodeSound(start), [blob, spool := Blob()], kind)
        spool.measure()
        return Samples.checked(found, spool, self._limits) if isinstance(found, SoundFound) else None

    async def decode_picture(self, blob: Blob, picture: PictureFound) -> NDArray[np.uint8]:
        """[1, height, width, 3]"""
        pixels = np.empty((1, picture.height, picture.width, 3), np.uint8)
        await self._ask(self._pixels, DecodePicture(), [blob], Done, pixels.data)
        return pixels

    async def decode_frames(self, blob: Blob, video: Outline, frames: Sequence[int]) -> NDArray[np.uint8]:
        """[frames, height, width, 3] for sorted indices into `times`."""
        pixels = np.empty((len(frames), video.height, video.width, 3), np.uint8)
        job = DecodeFrames(video.index_offset, list(map(int, frames)))
        await self._ask(self._pixels, job, [blob, video.notes], Done, pixels.data)
        return pixels

    async def _ask(
        self,
        lane: asyncio.Semaphore,
        job: Job | None,
        files: Sequence[Blob],
        kind: Any,
        pixels: memoryview | None = None,
    ) -> Any:
        """A job keeps its place in the lane until it has really ended, even if its caller has gone."""
        await lane.acquire()
        try:
            reader = self._take()
        except OSError:
            lane.release()
            raise
        loop, seconds = asyncio.get_running_loop(), _START_SECONDS if job is None else self._seconds
        late = f"decoding it takes over {seconds:g} s (--media-timeout)"
        timers = [loop.call_later(seconds, reader.end, late)]

        def finish(_: object) -> None:
            for timer in timers:
                timer.cancel()
            self._give_back(reader)
            lane.release()
            call.exception()  # or asyncio would log one that nobody waits for

        call = loop.run_in_executor(self._threads, reader.ask, job, files, kind, pixels)
        call.add_done_callback(finish)
        try:
            await asyncio.wait([call])
        finally:
            if not call.done():
                timers.append(loop.call_later(_GRACE_SECONDS, reader.end, "its request has gone"))
        return call.result()

    def _take(self) -> Reader:
        while self._idle:
            reader, timer = self._idle.popitem()
            timer.cancel()
            if reader.is_usable:
                return reader
            self._threads.submit(reader.close)
        return Reader(self._setup)

    def _give_back(self, reader: Reader) -> None:
        if reader.is_usable:
            self._idle[reader] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire, reader)
        else:
            self._threads.submit(reader.close)

    def _retire(self, reader: Reader) -> None:
        if len(self._idle) > 1:
            del self._idle[reader]
            self._threads.submit(reader.close)
