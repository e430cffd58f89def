"""Real reader processes: what they return, what they cannot do, and what is believed of them."""

import asyncio
import io
import os
import socket
import subprocess
import sys
from contextlib import closing

import av
import msgspec
import numpy as np
import psutil
import pytest
from PIL import Image

from benchmarks.stack import wait_for
from tests.encoder.samples import SOUND_FORMATS, clip, image_file, picture, sound_file, tone, video_file
from tests.encoder.test_images import FORMATS, UNREADABLE_METADATA
from tests.encoder.test_videos import KINDS, everything, load, sample
from transom.errors import MediaError, SetupError
from transom_encoder.files.blob import Blob
from transom_encoder.files.findings import FRAME, PictureFound, SoundFound, VideoFound
from transom_encoder.files.image import Picture
from transom_encoder.files.limits import FileLimits
from transom_encoder.files.sound import Sound
from transom_encoder.readers import pool
from transom_encoder.readers.messages import Done
from transom_encoder.readers.pool import Readers
from transom_encoder.settings import MediaSettings

PIXELS = picture(32, 48)


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def readers(run):
    with closing(Readers(MediaSettings(), 2)) as readers:
        yield readers


async def read_picture(readers, data):
    return (await readers.decode_picture(blob := Blob(data), await readers.open_picture(blob)))[0]


async def read_video(readers, data):
    video = await readers.open_video(blob := Blob(data))
    return await readers.decode_frames(blob, video, range(len(video.times)))


@pytest.mark.parametrize("format", FORMATS)
def test_confinement_changes_no_picture(run, readers, format):
    """A library that imports or opens something on first use would fail here."""
    exif, checked = Image.Exif(), 0
    exif[274] = 6
    for mode in ("RGB", "RGBA", "P", "LA", "1", "CMYK", "I;16", "F"):
        try:
            data = image_file(Image.fromarray(PIXELS).convert("L").convert(mode), format, exif=exif.tobytes())
        except (OSError, ValueError, KeyError):  # the format lacks the mode
            continue
        assert np.array_equal(run(read_picture(readers, data)), Picture(Blob(data), FileLimits()).decode())
        checked += 1
    assert checked >= 3


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_picture_that_is_cut_short_is_refused_on_opening(run, readers, format):
    data = image_file(picture(200, 200), format)
    assert run(readers.open_picture(Blob(data + b"trailer"))).height == 200
    assert not run(readers.open_picture(Blob(data))).seems_cut
    with pytest.raises(MediaError, match="cut short"):
        run(readers.open_picture(Blob(data[: len(data) // 2])))


def test_a_confined_reader_mends_a_picture(run, readers):
    png, jpeg = image_file(PIXELS), image_file(PIXELS, "JPEG")
    for data, whole in [(png[:33] + UNREADABLE_METADATA["large text"] + png[33:], png), (jpeg[:-2], jpeg)]:
        assert np.array_equal(run(read_picture(readers, data)), Picture(Blob(whole), FileLimits()).decode())


@pytest.mark.parametrize("kind", KINDS)
def test_confinement_changes_no_video(run, readers, kind):
    assert np.array_equal(run(read_video(readers, sample(kind))), everything(load(sample(kind))))


def test_a_video_may_have_subtitles_data_and_attachments(run, readers):
    def add_others(stream):
        if stream.container.format.name == "matroska":
            stream.container.add_attachment("notes.txt", "text/plain", b"notes")
            stream.container.add_stream_from_template(subtitles.streams.subtitles[0])
        else:
            stream.container.add_data_stream("klv")

    with av.open(io.BytesIO(b"1\n00:00:00,000 --> 00:00:01,000\nHello\n"), format="srt") as subtitles:
        for format in ("matroska", "mpegts"):
            data = video_file(clip(5), 25, format=format, prepare=add_others)
            assert np.array_equal(run(read_video(readers, data)), everything(load(data)))


@pytest.mark.parametrize("format", SOUND_FORMATS)
def test_confinement_changes_no_sound(run, readers, format):
    blob = Blob(sound_file(np.stack([tone(1, 48000), tone(1, 48000, 700)]), 48000, format))
    sound, expected = run(readers.open_sound(blob)), Sound(blob, FileLimits())
    assert (sound.rate, sound.samples) == (expected.rate, expected.samples)
    assert np.array_equal(sound.decode(range(sound.samples)), expected.decode(range(sound.samples)))


def test_a_decoder_that_runs_out_of_memory_never_gives_other_frames(run):
    options = {"x264-params": "ref=16:bframes=0", "preset": "ultrafast"}
    small = clip(18, 45, 80)
    blob = Blob(video_file((frame.repeat(32, 0).repeat(32, 1) for frame in small), 25, options=options))

    async def last_frame(memory):
        with closing(Readers(MediaSettings(media_memory=memory), 1)) as readers:
            return await readers.decode_frames(blob, await readers.open_video(blob), [17])

    assert np.abs(run(last_frame("256MiB"))[0, 16::32, 16::32].astype(int) - small[17]).mean() < 3
    with pytest.raises(MediaError, match=r"over 100,663,296 bytes of memory \(--media-memory\)"):
        run(last_frame("96MiB"))


def test_readers_are_used_again_and_all_but_one_end_when_idle(run, monkeypatch):
    others, data = set(psutil.Process().children()), image_file(PIXELS)

    def started():
        return set(psutil.Process().children()) - others

    async def burst():
        await asyncio.gather(*(readers.open_picture(Blob(data)) for _ in range(40)))

    with closing(Readers(MediaSettings(), 3)) as readers:
        run(burst())
        assert len(first := started()) == 3
        monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.05)
        run(burst())
        assert started() <= first
        run(asyncio.to_thread(wait_for, lambda: len(started()) == 1))
        [last] = started()
        last.kill()  # with no job, which must cost nobody
        wait_for(lambda: last.status() == psutil.STATUS_ZOMBIE)
        assert np.array_equal(run(read_picture(readers, data)), PIXELS)


def test_without_libseccomp_the_start_fails_unless_the_filter_is_turned_off(run, tmp_path, monkeypatch):
    (tmp_path / "libseccomp.so.2").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    with pytest.raises(SetupError, match=r"libseccomp is not installed.*--media-sandbox=off"):
        run(Readers(MediaSettings(), 1).start())
    with closing(Readers(MediaSettings(media_sandbox="off"), 1)) as readers:
        assert np.array_equal(run(read_picture(readers, image_file(PIXELS))), PIXELS)


ATTEMPTS = """
import os, resource, socket, sys, threading
from transom_encoder.readers import confine
path, port, filtered = sys.argv[1:]
attempts = {
    "read": lambda: open(path).read(),
    "write": lambda: open(path, "a"),
    "list": lambda: os.listdir(os.path.dirname(path)),
    "parent": lambda parent=os.getppid(): open(f"/proc/{parent}/status"),
    "signal": lambda parent=os.getppid(): os.kill(parent, 0),
    "connect": lambda: socket.socket().connect(("127.0.0.1", int(port))),
    "fork": lambda: os.fork() or os._exit(0),
    "limits": lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
    "thread": lambda: threading.Thread().start(),
}
confine.restrict(2**28, 2**20)
if filtered:
    confine.filter_calls()
for name, attempt in attempts.items():
    try:
        attempt()
        print(name, flush=True)
    except OSError:
        pass
"""


def test_the_filter_leaves_no_files_network_or_other_processes(tmp_path):
    (path := tmp_path / "token").write_text("made up")
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = [sys.executable, "-c", ATTEMPTS, str(path), str(server.getsockname()[1])]
        plain, filtered = (subprocess.check_output([*command, on], text=True).split() for on in ("", "on"))
    assert len(plain) == 9 and filtered == ["thread"]


def framed(message):
    return len(data := msgspec.msgpack.encode(message)).to_bytes(4) + data


def video_found(times=(0, 1), duration=2.0, side=8):
    frames = np.array([(time, 0, 0) for time in times], FRAME).tobytes()
    return framed(VideoFound(side, side, 0.0, duration, False, frames, 0))


@pytest.mark.parametrize(
    ("job", "answer", "cause"),
    [
        ("open_picture", framed(PictureFound(10**6, 10**6)), "limit of 128,000,000 pixels"),
        ("open_picture", framed(PictureFound(-1, -1)), "makes no sense"),
        ("open_picture", framed(SoundFound(8000)), "makes no sense"),
        ("open_picture", b"\xff" * 4, "makes no sense"),
        ("open_picture", b"\0\0\0\2\xc1\xc1", "makes no sense"),
        ("open_sound", framed(SoundFound(0)), "makes no sense"),
        ("open_sound", framed(Done()), "makes no sense"),
        ("open_video", video_found(side=10**6), "pixels"),
        ("open_video", video_found(duration=1e9), "longer than the limit"),
        ("open_video", video_found(duration=float("nan")), "no sense"),
        ("open_video", video_found(times=()), "no sense"),
        ("open_video", video_found(times=(0, 1, 0.5)), "no sense"),
        ("open_video", video_found(times=(0, float("inf"))), "no sense"),
        ("decode_picture", framed(Done(2**40)), "makes no sense"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_readers_answers_are_checked(run, monkeypatch, tmp_path, job, answer, cause):
    (answers := tmp_path / "answers").write_bytes(framed(Done()) + answer)
    stand_in, start = ["sh", "-c", f"cat {answers} >&0; exec cat"], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda _, **options: start(stand_in, **options))
    more = [PictureFound(2, 2)] if job == "decode_picture" else []
    with closing(Readers(MediaSettings(), 1)) as readers, pytest.raises(MediaError, match=cause):
        run(getattr(readers, job)(Blob(b"x"), *more))
