"""A file cannot make FFmpeg open anything else."""

import io
import socket
import struct

import av
import pytest

from tests.encoder.samples import clip, image_file, picture, tone, video_file
from tests.encoder.test_videos import Loaded
from transom.errors import MediaError
from transom_encoder.files import container
from transom_encoder.files.blob import Blob
from transom_encoder.files.limits import FileLimits
from transom_encoder.files.sound import Sound


def playlist(target):
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n".encode()


def script(target):
    return f"ffconcat version 1.0\nfile '{target}'\n".encode()


def manifest(target):
    return (
        '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" type="static"><Period><AdaptationSet>'
        f'<Representation id="0" mimeType="video/mp4"><BaseURL>{target}</BaseURL></Representation>'
        "</AdaptationSet></Period></MPD>"
    ).encode()


@pytest.fixture
def private(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.ts").write_bytes(video_file(clip(5), 5, tone(1, 48000), format="mpegts"))
    (tmp_path / "private1.png").write_bytes(image_file(picture(16, 16)))
    return tmp_path / "private.ts"


def test_without_the_guards_a_script_does_read_a_file(private):
    with av.open(io.BytesIO(script(private.name))) as unguarded:
        assert len(list(unguarded.decode(video=0))) == 5


@pytest.mark.parametrize("whitelist", ["as it is", "widened"])
@pytest.mark.parametrize("naming", [playlist, script, manifest, str.encode])
def test_a_file_that_names_another_is_refused(naming, whitelist, private, monkeypatch):
    if whitelist == "widened":  # the refusal of nested opens holds by itself
        monkeypatch.setattr(container, "_FORMATS", container._FORMATS + ",hls,concat,dash,image2")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/private.ts"
        for target in (private.name, str(private), private.as_uri(), "private%d.png", url):
            for reader in (Loaded, Sound):
                with pytest.raises(MediaError, match="not a readable"):
                    reader(Blob(naming(target)), FileLimits())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_movie_cannot_take_its_frames_from_another_file(tmp_path):
    whole = video_file(clip(5), 5, format="mov")
    (tmp_path / "private.mov").write_bytes(whole)
    path = str(tmp_path / "private.mov").encode()
    path += bytes(len(path) % 2)
    # An alias record: 150 fixed bytes, a field of type 2 with the absolute path, and an end mark.
    record = bytes(150) + struct.pack(">hH", 2, len(path)) + path + struct.pack(">hH", -1, 0)
    alias = struct.pack(">I4sI", 12 + len(record), b"alis", 0) + record
    movie, entry = bytearray(whole), whole.index(b"dref") + 12
    movie[entry : entry + 12] = alias
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        at = movie.index(box) - 4
        struct.pack_into(">I", movie, at, struct.unpack_from(">I", movie, at)[0] + len(alias) - 12)
    allowed = {"enable_drefs": "1", "use_absolute_path": "1"}
    with av.open(io.BytesIO(movie), container_options=allowed) as unguarded:
        assert len(list(unguarded.decode(video=0))) == 5
    with pytest.raises(MediaError, match="no frame"):
        Loaded(Blob(bytes(movie)), FileLimits())
