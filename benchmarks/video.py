"""Sampling a long video with the encoder's readers, beside one sequential decoder, with identical frames.

python -m benchmarks.video. The sequential decoder decodes every frame and converts only the sampled ones.
The readers' time includes opening and indexing the file, and starting all but the one that an encoder keeps
ready. Each case runs in a fresh process, whose peak resident memory is added to its readers'. The video is
x264 at its defaults: two minutes of a pan, repeated.
"""

import argparse
import asyncio
import hashlib
import io
import multiprocessing
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import psutil
from av.codec.context import ThreadType
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from transom.paths import cache_folder
from transom_encoder.files.blob import Blob
from transom_encoder.readers.pool import Readers
from transom_encoder.settings import MediaSettings

_WIDTH, _HEIGHT, _FPS = 640, 360, 30
_LOOP_SECONDS = 120
_CORES = 2
_BASELINE, _THREADED, _READER = (
    "sequential, 1 thread",
    "sequential, frame threads",
    f"runs in {_CORES} readers",
)


class Result(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    hashes: list[bytes]


def scene(count: int) -> Iterator[NDArray[np.uint8]]:
    """A camera that wanders over detail at every scale, with objects crossing it and a little grain."""
    rng, size = np.random.default_rng(0), (3 * _WIDTH, 3 * _HEIGHT)
    layers = [Image.fromarray(rng.integers(0, 256, (9 * n, 16 * n, 3), np.uint8)) for n in (1, 4, 16, 60)]
    world = np.average([np.array(layer.resize(size)) for layer in layers], 0, [4, 3, 2, 1])
    grain = rng.integers(0, 6, (2 * _HEIGHT, _WIDTH, 3), np.uint8)
    ground = Image.fromarray((world * 0.97).astype(np.uint8))
    things = [(np.array(layers[1].resize((90, 60)))[::step], rng.uniform(1, 4, 2)) for step in (1, -1, 1)]
    for index in range(count):
        left, top = _WIDTH * (1 + 0.9 * np.sin(index / 260)), _HEIGHT * (1 + 0.9 * np.sin(index / 370))
        view = (left, top, left + _WIDTH, top + _HEIGHT)
        frame = np.array(ground.resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR, view))
        frame += grain[int(rng.integers(_HEIGHT)) :][:_HEIGHT]
        for thing, speed in things:
            y, x = (speed * index % (_HEIGHT - 60, _WIDTH - 90)).astype(int)
            frame[y : y + 60, x : x + 90] = thing
        yield frame


def generate(seconds: int) -> Path:
    path = cache_folder("benchmarks") / f"video-{_WIDTH}x{_HEIGHT}-{seconds}s.mp4"
    if path.exists():
        return path
    partial, loop = path.with_suffix(".partial"), min(seconds, _LOOP_SECONDS)
    with av.open(str(partial), "w", "mp4") as output:
        if seconds == loop:
            stream = output.add_stream("libx264", _FPS, width=_WIDTH, height=_HEIGHT)
            stream.thread_type = "FRAME"  # as x264 has it; PyAV's default would cut frames into slices
            for pixels in scene(seconds * _FPS):
                output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            output.mux(stream.encode(None))
        else:
            encoded = generate(loop).read_bytes()
            for offset in range(0, seconds, loop):
                with av.open(io.BytesIO(encoded), "r") as source:
                    if not offset:
                        stream = output.add_stream_from_template(source.streams.video[0])
                    for packet in source.demux(video=0):
                        if packet.pts is not None and packet.dts is not None:
                            shift = int(offset / packet.time_base)
                            packet.pts, packet.dts, packet.stream = (
                                packet.pts + shift,
                                packet.dts + shift,
                                stream,
                            )
                            output.mux(packet)
    return partial.rename(path)


def digest(pixels: NDArray[np.generic]) -> bytes:
    return hashlib.sha1(np.ascontiguousarray(pixels).data).digest()


def read_sequentially(path: Path, frames: list[int], threaded: bool) -> list[bytes]:
    wanted, converter = set(frames), VideoReformatter()
    with av.open(str(path)) as container:
        decoder = container.streams.video[0].codec_context
        decoder.thread_type, decoder.thread_count = ThreadType.FRAME, 0 if threaded else 1
        return [
            digest(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
            for index, frame in enumerate(container.decode(video=0))
            if index in wanted
        ]


async def read_in_runs(readers: Readers, blob: Blob, frames: list[int]) -> list[bytes]:
    video = await readers.open_video(blob)

    async def read(run: Sequence[int]) -> list[bytes]:
        return await asyncio.to_thread(list, map(digest, await readers.decode_frames(blob, video, run)))

    runs = await asyncio.gather(*map(read, video.split(frames, multiple=2, most=len(frames))))
    return [value for run in runs for value in run]


def usage() -> tuple[float, int]:
    """The CPU seconds and peak resident bytes of this process and its readers."""
    processes = [psutil.Process(), *psutil.Process().children()]
    statuses = "".join(Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    peak = 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses)))
    return sum(sum(process.cpu_times()[:2]) for process in processes), peak


def measure(case: str, path: Path, frames: list[int]) -> Result:
    blob, readers = Blob(), Readers(MediaSettings(), _CORES)
    with path.open("rb") as file:  # stands for the download, and warms the page cache for every case
        while chunk := file.read(2**20):
            blob.append(chunk)
    with asyncio.Runner() as runner, closing(readers):
        if case == _READER:
            runner.run(readers.start())
        (used, _), began = usage(), time.perf_counter()
        if case == _READER:
            hashes = runner.run(read_in_runs(readers, blob, frames))
        else:
            hashes = read_sequentially(path, frames, case == _THREADED)
        seconds, (cpu_seconds, peak) = time.perf_counter() - began, usage()
    return Result(seconds, cpu_seconds - used, peak, hashes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=3600, help="rounded up to whole repeats")
    seconds = parser.parse_args().seconds
    seconds += -seconds % min(seconds, _LOOP_SECONDS)
    path, count = generate(seconds), seconds * _FPS
    print(
        f"{seconds} s of H.264, {_WIDTH}x{_HEIGHT} at {_FPS} frames/s, {path.stat().st_size / 2**20:.0f} MiB"
    )
    samplings = {
        "1 frame a second": (list(range(0, count, _FPS)), 1.7),
        "64 frames": (np.unique(np.linspace(0, count - 1, 64).round().astype(int)).tolist(), 6.8),
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for name, (frames, target) in samplings.items():
            print(f"\n{name:28} seconds  CPU seconds  peak MiB")
            results = {}
            for case in (_BASELINE, _THREADED, _READER):
                result = results[case] = fresh.submit(measure, case, path, frames).result()
                assert len(result.hashes) == len(frames) and result.hashes == results[_BASELINE].hashes
                times = f"{result.seconds:7.2f} {result.cpu_seconds:12.2f}"
                print(f"{case:28} {times} {result.peak_bytes / 2**20:9.0f}")
            one, threaded = (
                results[case].seconds / results[_READER].seconds for case in (_BASELINE, _THREADED)
            )
            print(
                f"identical frames, {one:.2f}x one thread (target {target}x), {threaded:.2f}x frame threads"
            )


if __name__ == "__main__":
    main()
