import io
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from PIL import Image

from tests.encoder.samples import clip, corrupted, image_file, tone, video_file
from transom.errors import MediaError
from transom_encoder.files import findings
from transom_encoder.files import frames as frames_module
from transom_encoder.files import packets as packets_module
from transom_encoder.files import video as video_module
from transom_encoder.files.blob import Blob
from transom_encoder.files.limits import FileLimits
from transom_encoder.files.video import Video, index_video

CLIP = clip(60)
X264 = "keyint=12:scenecut=0:b-adapt=0"
X265 = "keyint=12:scenecut=0:b-adapt=0:log-level=none:pools=none:frame-threads=1"
PLAIN, OPEN = {"x264-params": X264}, {"x264-params": f"{X264}:open-gop=1:keyint=14"}
KINDS = {
    "mp4": {"options": PLAIN},
    "open groups": {"options": OPEN},
    "gradual refresh": {"options": {"x264-params": f"{X264}:intra-refresh=1"}},
    "fragmented": {"options": PLAIN, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "10-bit": {"options": PLAIN, "pix_fmt": "yuv420p10le"},
    "hevc": {"format": "mov", "codec": "libx265", "options": {"x265-params": X265}},
    "hevc layers": {"codec": "libx265", "options": {"x265-params": f"{X265}:temporal-layers=3"}},
    "av1": {"codec": "libsvtav1", "options": {"g": "16", "preset": "11"}},
    "prores": {"format": "mov", "codec": "prores", "pix_fmt": "yuv422p10le"},
    "mkv": {"format": "matroska", "options": OPEN},
    "vp9": {"format": "webm", "codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}},
    "browser": {"format": "webm", "codec": "libvpx", "options": {"g": "12"}, "muxer": {"live": "1"}},
    "avi h264": {"format": "avi", "options": PLAIN},
    "avi open groups": {"format": "avi", "options": OPEN},
    "avi mpeg4": {"format": "avi", "codec": "mpeg4", "options": {"bf": "2"}},
    "avi mjpeg": {"format": "avi", "codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "avi raw": {"format": "avi", "codec": "rawvideo", "pix_fmt": "bgr24"},
    "avi palette": {"format": "avi", "codec": "rawvideo", "pix_fmt": "pal8"},
    "ts": {"format": "mpegts", "options": OPEN},
    "ts mpeg2": {"format": "mpegts", "codec": "mpeg2video", "options": {"bf": "2"}},
    "ps": {"format": "mpeg", "codec": "mpeg2video", "options": {"bf": "2"}},
    "ps h264": {"format": "mpeg", "options": PLAIN},
    "flv": {"format": "flv", "options": PLAIN},
    "wmv": {"format": "asf", "codec": "wmv2"},
    "gif": {"format": "gif", "codec": "gif", "pix_fmt": "rgb8"},
}


@cache
def sample(kind):
    frames = CLIP
    if kind == "avi palette":
        palette = np.random.default_rng(0).integers(0, 256, (256, 4), np.uint8) | np.uint8([255, 0, 0, 0])
        frames = [av.VideoFrame.from_ndarray((frame[..., 0].copy(), palette), "pal8") for frame in CLIP]
    return video_file(frames, 25, **KINDS[kind])


class Loaded(findings.Outline):
    """Both halves of a video, the encoder's and a reader's, in this process."""

    def __init__(self, blob, limits):
        super().__init__(index_video(blob, notes := Blob(), limits), notes, limits)
        self.decode = Video(blob, notes, self.index_offset).decode


def load(data, **limits):
    return Loaded(Blob(data), FileLimits(**limits))


def everything(video):
    pixels = video.decode(range(len(video.times)))
    assert pixels.shape == (len(video.times), video.height, video.width, 3) and pixels.dtype == np.uint8
    return pixels


def sequential(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)])


def packets(data):
    with av.open(io.BytesIO(data)) as container:
        return [(packet.pts, packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def assert_close(pixels, expected, error=4):
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).mean((-1, -2, -3)).max() < error


@pytest.mark.parametrize("kind", KINDS)
def test_any_choice_of_frames_equals_a_sequential_decode(kind):
    video, expected, rng = load(sample(kind)), sequential(sample(kind)), np.random.default_rng(0)
    assert (video.height, video.width, video.has_sound) == (48, 64, False)
    np.testing.assert_allclose(video.times, np.arange(60) / 25, atol=1e-3)
    assert video.duration == pytest.approx(2.4, abs=1e-3)
    choices = [range(60), *([index] for index in range(60)), *np.sort(rng.integers(60, size=(6, 7))).tolist()]
    with ThreadPoolExecutor(3) as pool:
        for frames, pixels in zip(choices, pool.map(video.decode, choices), strict=True):
            assert np.array_equal(pixels, expected[frames]), frames


def test_a_frame_with_the_stamp_of_the_next_is_kept(monkeypatch):
    read = packets_module.read_packets

    def misstamped(container, stream):
        found = list(read(container, stream))
        found[30].dts = found[31].dts = found[0].dts + round(31 / 25 / stream.time_base)
        return found

    monkeypatch.setattr(packets_module, "read_packets", misstamped)
    np.testing.assert_allclose(load(sample("ps h264")).times, np.arange(60) / 25, atol=1e-3)


def test_only_needed_frames_are_decoded(monkeypatch):
    video, decode, fed, made = load(sample("mp4")), frames_module.decode_packet, [], []

    def spy(decoder, packet):
        frames = decode(decoder, packet)
        fed.extend([packet.pts] if packet is not None else [])
        made.extend(frames)
        return frames

    monkeypatch.setattr(frames_module, "decode_packet", spy)
    video.decode([12, 47])
    assert fed == [12, *range(36, 36 + len(fed) - 1)] and len(fed) <= 13
    assert len(made) <= len(fed) - 4


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_variable_rate_keeps_its_times(format):
    times = 3 + np.cumsum(np.random.default_rng(0).integers(10, 900, 20)) / 1000
    video = load(video_file(CLIP[:20], 25, format=format, times=times, options={"crf": "10"}))
    np.testing.assert_allclose(video.times + video.start, times, atol=1e-3)
    assert video.times[0] == 0 and video.duration > video.times[-1]
    assert_close(everything(video), CLIP[:20])


def test_an_edit_list_hides_the_frames_it_cuts():
    data = video_file(CLIP, 25, options=PLAIN, times=(np.arange(60) - 5) / 25)
    video = load(data)
    assert len(video.times) == 55 and video.start == 0
    assert np.array_equal(everything(video), sequential(data))
    assert_close(video.decode([0]), CLIP[5:6], 8)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_the_display_matrix_is_applied(turns, flip):
    data = video_file(
        CLIP[:3], 25, prepare=lambda stream: stream.set_display_rotation(90 * turns, hflip=flip)
    )
    expected = np.rot90(sequential(data), turns, (1, 2))
    assert np.array_equal(everything(load(data)), expected[:, :, ::-1] if flip else expected)


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts"])
def test_pixels_become_square(format):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    data = video_file(CLIP[:3], 25, format=format, prepare=prepare, options={"crf": "10"})
    expected = np.rot90(CLIP[:3].repeat(2, axis=2), format != "mpegts", (1, 2))  # which has no matrix
    assert_close(everything(load(data)), expected)


@pytest.mark.parametrize("size", [(33, 47), (1, 1)])
def test_odd_sizes(size):
    frames = CLIP[:3, : size[0], : size[1]]
    assert_close(everything(load(video_file(frames, 25, options={"crf": "5"}))), frames)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)]
)
@pytest.mark.parametrize("kind", [{"options": {"qp": "0"}}, {"format": "matroska", "codec": "ffv1"}])
def test_the_colour_matrix_and_range_are_followed(kind, matrix, red, blue, full):
    r, g, b = colour = np.array([200, 40, 90])
    y = red * r + (1 - red - blue) * g + blue * b
    u, v = (b - y) / (2 - 2 * blue), (r - y) / (2 - 2 * red)
    yuv = [y, 128 + u, 128 + v] if full else [16 + y * 219 / 255, 128 + u * 224 / 255, 128 + v * 224 / 255]
    frame = av.VideoFrame.from_ndarray(
        np.round(yuv).astype(np.uint8).repeat(256).reshape(3, 16, 16), "yuv444p"
    )

    def prepare(stream):
        for tagged in (frame, stream.codec_context):
            tagged.colorspace, tagged.color_range = matrix, 1 + full

    data = video_file([frame], 25, pix_fmt="yuv444p", prepare=prepare, **kind)
    assert everything(load(data))[0, 8, 8] == pytest.approx(colour, abs=2)


def test_a_gif_has_its_own_delays_and_a_white_background():
    layers = np.dstack([CLIP[0], np.full((48, 64), 255, np.uint8)])[None].repeat(3, 0)
    layers[:, :8, :, 3], layers[:, 8:16, :, :3] = 0, np.uint8([0, 90, 180])[:, None, None, None]
    first, *rest = map(Image.fromarray, layers)
    video = load(
        image_file(first, "GIF", save_all=True, append_images=rest, duration=[100, 500, 200], loop=0)
    )
    assert video.times == pytest.approx([0, 0.1, 0.6]) and video.duration == pytest.approx(0.8)
    assert (everything(video)[:, :8] == 255).all()
    assert everything(video)[:, 12, 0, 0] == pytest.approx([0, 90, 180], abs=4)


def test_joined_recordings_change_size_and_restart_their_clock():
    large = CLIP[20:40].repeat(2, 1).repeat(2, 2)
    parts = [video_file(frames, 25, format="mpegts", options={"crf": "10"}) for frames in (CLIP[:20], large)]
    video = load(b"".join(parts))
    np.testing.assert_allclose(video.times, np.arange(40) / 25, atol=1e-3)
    assert_close(everything(video), CLIP[:40], 5)
    assert_close(video.decode([30]), CLIP[30:31], 5)


def test_a_recording_that_begins_inside_a_group_starts_at_its_first_keyframe():
    data = sample("ts")
    video = load(data[packets(data)[3][1] :])
    assert np.array_equal(everything(video), sequential(data)[14:])


@pytest.mark.parametrize("count", [0, 7, -1, 2**31 - 1])
def test_the_stated_number_of_frames_is_not_believed(count):
    data = bytearray(sample("avi mjpeg"))
    for position in (data.index(b"avih") + 24, data.index(b"strh") + 40):
        struct.pack_into("<i", data, position, count)
    video = load(bytes(data))
    assert (len(video.times), video.duration) == (60, pytest.approx(2.4))


def wiped(data, chosen):
    damaged, by_time = bytearray(data), sorted(packets(data))
    for index in chosen:
        _, position, size = by_time[index]
        damaged[position : position + size] = b"\xff" * size
    return bytes(damaged)


def test_a_broken_frame_is_replaced_by_its_nearest_good_neighbour():
    data = video_file(CLIP, 25, options={"g": "1"})
    nearest = {1: 0, 2: 3, 10: 9, 58: 57, 59: 57} | {
        index: 19 if index < 30 else 40 for index in range(20, 40)
    }
    video, expected = load(wiped(data, nearest)), sequential(data)[[nearest.get(at, at) for at in range(60)]]
    assert np.array_equal(everything(video), expected)
    for index in nearest:
        assert np.array_equal(video.decode([index])[0], expected[index])


def test_a_neighbour_is_found_across_many_groups_that_give_no_frame(monkeypatch):
    video, expected, decode = load(sample("mp4")), sequential(sample("mp4")), frames_module.decode_packet
    monkeypatch.setattr(
        frames_module, "decode_packet", lambda *given: [f for f in decode(*given) if not 0 < f.pts < 48]
    )
    assert np.array_equal(video.decode([5, 20, 40]), expected[[0, 0, 48]])
    assert np.array_equal(video.decode([40]), expected[[48]])


def test_a_broken_keyframe_spoils_only_its_group():
    video, expected = load(wiped(sample("mp4"), [24])), sequential(sample("mp4"))
    intact = [*range(24), *range(36, 60)]
    assert np.array_equal(everything(video)[intact], expected[intact])
    assert len(video.decode([24, 30])) == 2


@pytest.mark.parametrize("kind", ["fragmented", "mkv", "browser", "ts", "avi mpeg4"])
def test_a_file_that_is_cut_short_keeps_what_it_has(kind):
    data = sample(kind)
    _, position, size = packets(data)[40]
    pixels = everything(load(data[: position + size // 2]))
    assert 36 <= len(pixels) <= 48 and np.array_equal(pixels[:36], sequential(data)[:36])


def test_unusable_files_name_the_cause():
    for data, cause in [
        (b"", "not a readable MP4"),
        (image_file(CLIP[0]), "not a readable MP4"),
        (sample("mp4")[:2000], "not a readable MP4"),
        (wiped(sample("mp4"), range(60)), "no frame of the video can be decoded"),
    ]:
        with pytest.raises(MediaError, match=cause):
            load(data)


def test_limits_are_checked_before_decoding(monkeypatch):
    data = video_file(CLIP[:30], 10, tone(1, 48000))
    assert everything(video := load(data, max_pixels=48 * 64, max_duration=3)).any() and video.has_sound
    monkeypatch.setattr(video_module, "_first_frame", None)
    with pytest.raises(MediaError, match="64x48 is more than the limit of 3,071 pixels"):
        load(data, max_pixels=48 * 64 - 1)
    for long in (data, sample("browser")):
        with pytest.raises(MediaError, match="longer than the limit of 2 seconds"):
            load(long, max_duration=2)


def test_a_frame_over_the_limit_is_not_decoded_whatever_the_header_says():
    large = np.zeros((2, 480, 640, 3), np.uint8)
    lying = video_file(large, 25).replace(struct.pack(">HH", 640, 480), struct.pack(">HH", 64, 48))
    with pytest.raises(MediaError, match=r"no frame .* over 10,000 pixels"):
        load(lying, max_pixels=10_000)
    growing = b"".join(video_file(frames, 25, format="mpegts") for frames in (CLIP, large))
    pixels = everything(load(growing, max_pixels=10_000))
    assert len(pixels) == 62 and pixels[60:].mean() > 50  # the black frames were never made


@pytest.mark.parametrize("multiple", [1, 2, 3])
def test_runs_cover_the_frames_within_their_bounds(multiple, monkeypatch):
    video, rng = load(sample("open groups")), np.random.default_rng(0)
    for _ in range(100):
        room, most = rng.integers(1, 30, 2).tolist()
        monkeypatch.setattr(findings, "RUN_BYTES", room * CLIP[0].nbytes)
        frames = np.sort(rng.integers(60, size=multiple * rng.integers(20))).tolist()
        runs = video.split(frames, multiple, most)
        assert [index for run in runs for index in run] == frames
        assert all(
            len(run) % multiple == 0 and 0 < len(run) <= max(multiple, min(room, most)) for run in runs
        )


def test_runs_are_cut_at_keyframes_and_distant_samples_are_spread(monkeypatch):
    video = load(sample("mp4"))
    assert [run[0] for run in video.split(range(0, 60, 2), 2, 16)] == [0, 24, 48]
    assert len(video.split([11, 23, 35, 47], 2, 16)) == 1
    monkeypatch.setattr(findings, "_RUN_WORK", 20)
    assert video.split([11, 23, 35, 47], 2, 16) == [[11, 23], [35, 47]]


def test_memory_is_only_a_small_index():
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    blob = Blob(video_file([noise] * 1000, 25, **KINDS["avi raw"]))
    load(sample("avi raw"))
    tracemalloc.start()
    Loaded(blob, FileLimits()).decode([0, 999])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < blob.size / 20


@pytest.mark.parametrize(
    "kind", ["mp4", "fragmented", "hevc", "mkv", "browser", "avi h264", "ts", "flv", "gif"]
)
def test_a_corrupted_file_gives_frames_or_a_media_error(kind):
    rng, decoded = np.random.default_rng(0), 0
    for _ in range(30):
        with suppress(MediaError):
            video = load(corrupted(sample(kind), rng), max_pixels=10**5)
            assert video.times[0] == 0 and (np.diff(video.times) > 0).all() and video.duration > 0
            for run in video.split(range(0, len(video.times), 7), 1, 4):
                assert len(video.decode(run)) == len(run)
            decoded += 1
    assert decoded
