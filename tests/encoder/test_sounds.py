import errno
import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from tests.encoder.samples import SOUND_FORMATS, clip, corrupted, picture, sound_file, tone, video_file
from tests.encoder.test_videos import Loaded
from transom.errors import MediaError
from transom_encoder.files import sound as sound_module
from transom_encoder.files.blob import Blob
from transom_encoder.files.limits import FileLimits
from transom_encoder.files.sound import Sound

STEREO = np.stack([tone(1, 48000, 440), tone(1, 48000, 700)])


def read(data, start=None, **limits):
    sound = Sound(Blob(data), FileLimits(**limits), start)
    samples = sound.decode(range(sound.samples))
    assert samples.dtype == np.float32 and sound.size == 4 * len(samples) and np.isfinite(samples).all()
    return samples, sound.rate


def track(data, **limits):
    return read(data, Loaded(Blob(data), FileLimits()).start, **limits)[0]


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


@pytest.mark.parametrize(
    ("codec", "error"),
    [("u8", 2**-7), ("s16le", 2**-15), ("s24le", 2**-22), ("s32le", 1e-7), ("f32le", 1e-7), ("f64le", 1e-7)],
)
def test_wav_of_every_depth(codec, error):
    samples, rate = read(sound_file(STEREO, 48000, codec=f"pcm_{codec}"))
    assert rate == 48000
    np.testing.assert_allclose(samples, STEREO.mean(0), atol=error)


@pytest.mark.parametrize(
    ("format", "codec"),
    [(name, None) for name in ("mp3", "flac", "opus", "ogg", "webm", "m4a")]
    + [
        ("webm", "vorbis"),
        ("m4a", "alac"),
        ("aiff", "pcm_s16be"),
        ("caf", "pcm_s16le"),
        ("wav", "pcm_mulaw"),
    ],
)
def test_compressed_sound_keeps_its_samples_in_place(format, codec):
    # FFmpeg's own Vorbis encoder takes only stereo, and is poor at channels that differ.
    channels = STEREO.mean(0)[None].repeat(2, 0) if "ogg" in format or codec == "vorbis" else STEREO
    samples, rate = read(sound_file(channels, 48000, format, codec=codec))
    assert rate == 48000 and 48000 <= len(samples) <= 49024
    assert np.abs(samples[:48000] - STEREO.mean(0)).mean() < 0.015


def test_bare_aac_has_only_its_encoders_delay():
    samples, _ = read(sound_file(STEREO, 48000, "aac"))
    assert np.abs(samples[1024:49024] - STEREO.mean(0)).mean() < 0.015


@pytest.mark.parametrize(
    ("rate", "count", "format", "codec"),
    [(8000, 1, "wav", None), (11025, 16, "wav", None), (192000, 6, "flac", None), (44100, 8, "wav", None),
     (22050, 6, "m4a", "alac")],
)  # fmt: skip
def test_any_rate_and_number_of_channels(rate, count, format, codec):
    channels = np.random.default_rng(0).uniform(-0.9, 0.9, (count, 3000)).astype(np.float32)
    samples, found = read(sound_file(channels, rate, format, codec=codec))
    assert found == rate
    np.testing.assert_allclose(samples, channels.mean(0), atol=1e-4)


@pytest.mark.parametrize("size", [0, 0x7FFFFFFF, 0x7FFFF000, 0xFFFFFFFF])
def test_a_streamed_wav_header_has_no_length(size):
    data = bytearray(sound_file(tone(1, 8000), 8000))
    for position in (4, data.index(b"data") + 4):
        struct.pack_into("<I", data, position, size)
    np.testing.assert_allclose(read(bytes(data), max_duration=2)[0], tone(1, 8000), atol=1e-4)


@pytest.mark.parametrize("format", ["wav", "flac", "mp3"])
def test_a_tag_may_stand_before_a_file(format):
    data, tag = sound_file(STEREO, 48000, format), b"ID3\3\0\0\0\0\1\2" + bytes(130)
    assert np.array_equal(read(tag + data)[0], read(data)[0])


@pytest.mark.parametrize("format", ["mp3", "flac", "m4a"])
def test_cover_art_is_neither_sound_nor_video(format):
    data = sound_file(STEREO, 48000, format, cover=picture(32, 32))
    assert b"PNG" in data
    assert np.abs(read(data)[0][:48000] - STEREO.mean(0)).mean() < 0.015
    with pytest.raises(MediaError, match="no video track"):
        Loaded(Blob(data), FileLimits())


def test_joined_files_keep_the_first_rate():
    data = sound_file(tone(1, 16000), 16000, "aac") + sound_file(STEREO[[1, 1]], 48000, "aac")
    samples, rate = read(data)
    assert rate == 16000 and len(samples) / rate == pytest.approx(2, abs=0.15)
    assert (pitch(samples[:16000], rate), pitch(samples[-16000:], rate)) == (440, 700)


def test_any_range_can_be_read_and_the_end_is_padded():
    sound = Sound(Blob(sound_file(STEREO[0], 48000, codec="pcm_f32le")), FileLimits())
    assert np.array_equal(sound.decode(range(100, 900)), STEREO[0, 100:900])
    assert sound.decode(range(47999, 48002)).tolist() == [STEREO[0, -1], 0, 0]
    assert len(sound.decode(range(5, 5))) == 0


def test_wild_floats_become_finite():
    wild = np.array([0.5, np.nan, np.inf, -1e30] * 100, np.float32)
    assert read(sound_file(wild, 8000, codec="pcm_f32le"))[0][:4].tolist() == [0.5, 0, 0, -8]


@pytest.mark.parametrize(("format", "codec"), [("mp4", "aac"), ("matroska", "flac"), ("mpegts", "aac")])
@pytest.mark.parametrize(("video_at", "sound_at"), [(0, 0), (0, 0.5), (0.25, 0)])
def test_a_track_is_aligned_with_the_first_frame(format, codec, video_at, sound_at):
    sound = np.concatenate([np.zeros(24000, np.float32), tone(0.5, 48000)])
    times = video_at + np.arange(10) / 10
    data = video_file(
        clip(10),
        10,
        sound,
        format=format,
        sound_codec=codec,
        times=times,
        sound_times=lambda at: at + sound_at,
    )
    onset = (np.abs(track(data)) > 0.1).argmax() / 48000
    assert onset == pytest.approx(0.5 + sound_at - video_at, abs=0.003)


def test_a_gap_in_a_track_is_silence():
    sound = tone(2, 48000)
    data = video_file(
        clip(20),
        10,
        sound,
        format="matroska",
        sound_codec="flac",
        sound_times=lambda at: None if 0.5 < at < 1 else at,
    )
    samples = track(data)
    assert len(samples) == pytest.approx(96000, abs=48) and not samples[30000:48000].any()
    assert np.array_equal(samples[:24000], read(data)[0][:24000]) and samples[-20000:].std() > 0.3
    assert len(read(data)[0]) < 76000


def test_a_huge_gap_is_refused_before_it_is_filled():
    data = video_file(
        clip(2), 10, tone(0.3, 48000), format="matroska", sound_codec="flac", sound_times=lambda at: at * 1e6
    )
    with pytest.raises(MediaError, match="longer than the limit"):
        track(data)


def test_joined_broadcasts_play_one_after_the_other():
    parts = [video_file(clip(10), 10, channel, format="mpegts") for channel in STEREO]
    samples = track(b"".join(parts))
    assert (pitch(samples[:48000], 48000), pitch(samples[-48000:], 48000)) == (440, 700)


@pytest.mark.parametrize("format", ["mp3", "flac", "m4a", "opus"])
def test_damage_loses_only_its_own_packets(format):
    data = bytearray(sound_file(tone(4, 48000), 48000, format))
    data[len(data) // 2 : len(data) // 2 + 300] = np.random.default_rng(0).bytes(300)
    samples, rate = read(bytes(data))
    assert len(samples) > 2.9 * rate and pitch(samples[-rate // 2 :], rate) == 440


@pytest.mark.parametrize("format", ["wav", "flac", "m4a", "mp3"])
def test_a_long_sound_is_refused_before_it_is_decoded(format, monkeypatch):
    data = sound_file(tone(3, 16000), 16000, format)
    read(data, max_duration=3)
    monkeypatch.setattr(sound_module, "_decode", None)
    with pytest.raises(MediaError, match="longer than the limit of 2 seconds"):
        read(data, max_duration=2)


def test_a_header_that_understates_the_duration_does_not_help():
    data = bytearray(sound_file(tone(3, 16000), 16000, "flac"))
    struct.pack_into(">I", data, 22, 100)  # STREAMINFO's count of samples
    with pytest.raises(MediaError, match="longer than the limit of 2 seconds"):
        read(bytes(data), max_duration=2)


def test_high_rates_have_a_shorter_limit():
    with pytest.raises(MediaError, match="seconds at 384,000 Hz"):
        read(sound_file(np.zeros(384000), 384000), max_duration=2)
    with pytest.raises(MediaError, match="rate of 1,000,000 Hz"):
        read(sound_file(np.zeros(100), 1_000_000))


def test_a_full_disk_is_not_blamed_on_the_file(monkeypatch):
    def append(self, data):
        if len(data):
            raise OSError(errno.ENOSPC, "full")

    blob = Blob(sound_file(STEREO, 48000))
    monkeypatch.setattr(Blob, "append", append)
    with pytest.raises(OSError, match="full"):
        Sound(blob, FileLimits())


def test_memory_does_not_grow_with_length():
    blob = Blob(sound_file(tone(60, 16000), 16000, "flac"))
    Sound(Blob(sound_file(tone(1, 8000), 8000)), FileLimits())
    tracemalloc.start()
    sound = Sound(blob, FileLimits())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sound.size / 10


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a readable WAV"),
        (b"plain text" * 50, "not a readable WAV"),
        (video_file(clip(2), 10), "no sound track"),
        (sound_file(np.zeros(10), 8000)[:-20], "empty"),
    ],
    ids=range(4),
)
def test_unusable_files_name_the_cause(data, cause):
    with pytest.raises(MediaError, match=cause):
        read(data)


@pytest.mark.parametrize("format", SOUND_FORMATS)
def test_a_corrupted_file_gives_samples_or_a_media_error(format):
    data, rng, decoded = sound_file(STEREO[:, :20000], 8000, format), np.random.default_rng(0), 0
    for trial in range(60):
        with suppress(MediaError):
            decoded += len(read(corrupted(data, rng), 0.0 if trial % 2 else None, max_duration=10)[0]) > 0
    assert decoded


@pytest.mark.parametrize(("format", "codecs"), [("webm", ("libvpx", "libopus")), ("flv", ("libx264", "aac"))])
def test_a_track_with_nothing_in_it_is_no_sound(format, codecs):
    options = {"format": format, "codec": codecs[0], "sound_codec": codecs[1]}
    files = [video_file(clip(8), 4, tone(2, 48000), **options, sound_times=t) for t in (None, lambda _: None)]
    assert [sound_module.has_packets(Blob(file)) for file in files] == [True, False]


@pytest.mark.parametrize("kind", [8, 9], ids=["sound", "video"])
@pytest.mark.parametrize("byte", [4, 7], ids=["a minute", "hours"])
def test_one_stray_timestamp_changes_nothing(kind, byte):
    data, tags, at = bytearray(video_file(clip(40), 4, tone(10, 48000), format="flv")), [], 13
    while at + 11 < len(data):
        tags += [at] if data[at] == kind else []
        at += int.from_bytes(data[at + 1 : at + 4]) + 15
    data[tags[len(tags) // 4] + byte] ^= 1
    video = Loaded(blob := Blob(bytes(data)), FileLimits())
    heard = Sound(blob, FileLimits(), video.start).decode(range(480_000))
    assert video.duration == pytest.approx(10, abs=0.3)
    assert (np.abs(heard).reshape(100, -1).max(1) > 0.1).sum() >= 99
