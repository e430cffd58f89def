"""A reader's own program. It confines itself, then does one job after another."""

import importlib
import os
import signal
import socket
import warnings
from contextlib import suppress

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image

from transom.errors import MediaError, SetupError
from transom_encoder.files.blob import Blob
from transom_encoder.files.container import sound_decoders
from transom_encoder.files.findings import PictureFound, SoundFound
from transom_encoder.files.image import Picture
from transom_encoder.files.limits import FileLimits
from transom_encoder.files.mending import lacks_its_end
from transom_encoder.files.sound import Sound, has_packets
from transom_encoder.files.video import Video, index_video
from transom_encoder.readers import confine
from transom_encoder.readers.messages import (
    DecodeFrames,
    DecodePicture,
    DecodeSound,
    Done,
    Job,
    OpenPicture,
    OpenVideo,
    OutOfDisk,
    OutOfMemory,
    Refused,
    Setup,
    receive_job,
    send,
)

# The libraries import these on first use, and a confined reader cannot open them.
_LATE_IMPORTS = ("PIL.ImageColor", "numpy.ma", "av.subtitles.codeccontext", "av.subtitles.stream")


def _do(job: Job, files: list[Blob], limits: FileLimits) -> Struct | NDArray[np.uint8]:
    match job:
        case OpenPicture(checks_pixels):
            picture = Picture(files[0], limits)
            if checks_pixels:
                picture.decode()
            return PictureFound(picture.height, picture.width, lacks_its_end(files[0]))
        case DecodePicture():
            return Picture(files[0], limits).decode()
        case OpenVideo():
            return index_video(files[0], files[1], limits)
        case DecodeFrames(index_offset, frames):
            return Video(files[0], files[1], index_offset).decode(frames)
        case DecodeSound(start):
            if start is not None and not has_packets(files[0]):
                return Done()
            return SoundFound(Sound(files[0], limits, start, files[1]).rate)


def _serve(channel: socket.socket, limits: FileLimits) -> None:
    job, descriptors = receive_job(channel, Job)
    try:
        result = _do(job, [Blob.of(descriptor) for descriptor in descriptors], limits)
    except MediaError as error:
        result = Refused(str(error))
    except MemoryError:
        result = OutOfMemory()
    except OSError as error:
        result = OutOfDisk(error.errno or 0)
    for descriptor in descriptors:
        os.close(descriptor)
    if isinstance(result, Struct):
        send(channel, result)
    else:
        send(channel, Done(result.nbytes))
        channel.sendall(np.ascontiguousarray(result).data)


def _prepare(setup: Setup) -> None:
    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    Image.init()
    sound_decoders()
    warnings.simplefilter("ignore")
    os.dup2(1, 2)  # from here on, the encoder's log is out of reach: decoders quote their input
    confine.restrict(setup.memory_bytes, setup.file_bytes)
    if setup.filtered:
        confine.filter_calls()


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the encoder finishes its work before it stops
        signal.signal(number, signal.SIG_IGN)
    with socket.socket(fileno=0) as channel, suppress(EOFError, ConnectionError):
        setup, _ = receive_job(channel, Setup)
        try:
            _prepare(setup)
        except SetupError as error:
            send(channel, Refused(str(error)))
            return
        send(channel, Done())
        while True:
            _serve(channel, setup.limits)


if __name__ == "__main__":
    main()
