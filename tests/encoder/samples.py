"""Seeded pictures, clips and sounds, and real files of them as bytes."""

import io
import os
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain

import av
import numpy as np
import pillow_heif
from PIL import Image

pillow_heif.register_heif_opener()

# A name for `sound_file`: its container and codec.
SOUND_FORMATS = {
    "wav": ("wav", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "flac": ("flac", "flac"),
    "opus": ("ogg", "libopus"),
    "ogg": ("ogg", "vorbis"),
    "webm": ("webm", "libopus"),
    "m4a": ("mp4", "aac"),
    "aac": ("adts", "aac"),
}


def picture(height, width, seed=0):
    """Smooth colours, so that lossy formats keep them, with no symmetry."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def clip(count, height=48, width=64, seed=0):
    """A pan across a picture, in which every frame is unlike the others."""
    wide = picture(height, width + 2 * count, seed)
    frames = np.stack([wide[:, 2 * index : 2 * index + width] for index in range(count)])
    for index, frame in enumerate(frames):
        frame[: height // 3, : width // 3] = index * 47 % 256
    return frames


def tone(seconds, rate, hertz=440.0):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def image_file(array, format="PNG", **options):
    file = io.BytesIO()
    (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(file, format, **options)
    return file.getvalue()


@contextmanager
def _keeping_priority():
    """As root, SVT-AV1 makes its caller a real-time thread, and every later child process inherits that."""
    before = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        os.sched_setscheduler(0, *before)


def video_file(
    frames,
    fps,
    sound=None,
    rate=48000,
    *,
    format="mp4",
    codec="libx264",
    pix_fmt=None,
    options=None,
    muxer=None,
    times=None,
    prepare=None,
    sound_codec="aac",
    sound_times=None,
):
    """`times` are in seconds. `prepare` is called with the video stream before anything is written."""
    file, frames = io.BytesIO(), iter(frames)
    first = next(frames)
    with _keeping_priority(), av.open(file, "w", format, container_options=muxer or {}) as container:
        stream = container.add_stream(codec, Fraction(fps).limit_denominator(1001), options=options or {})
        is_array = isinstance(first, np.ndarray)
        stream.height, stream.width = first.shape[:2] if is_array else (first.height, first.width)
        stream.pix_fmt = pix_fmt or ("yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p")
        stream.codec_context.thread_count = 1  # the same bytes on any machine
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        packets = [] if sound is None else _encode_sound(container, sound, rate, sound_codec, sound_times)
        for index, pixels in enumerate(chain([first], frames)):
            frame = pixels
            if is_array:
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = index if times is None else round(times[index] * 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None) + packets)
    return file.getvalue()


def slow_video(seconds):
    """A small file that takes long to decode: one keyframe, then 200 large, unchanged frames a second."""
    start = video_file(
        np.zeros((33, 960, 960, 3), np.uint8), 200, format="avi", options={"preset": "ultrafast"}
    )
    file = io.BytesIO()
    with av.open(io.BytesIO(start)) as source, av.open(file, "w", "avi") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        stream.time_base = Fraction(1, 200)
        given = [bytes(packet) for packet in source.demux() if packet.size]
        for index in range(200 * seconds):
            packet = av.Packet(given[17 + (index - 1) % 16 if index else 0])  # frame numbers wrap at 16
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 200), not index
            packet.pts = packet.dts = index
            container.mux(packet)
    return file.getvalue()


def sound_file(samples, rate, format="wav", *, codec=None, cover=None):
    """`samples` is [n] or [channels, n]. `cover` is a picture to attach."""
    file, (name, usual) = io.BytesIO(), SOUND_FORMATS.get(format, (format, None))
    with av.open(file, "w", name) as container:
        packets = _encode_sound(container, samples, rate, codec or usual)
        if cover is not None:
            art = container.add_stream("png")
            art.height, art.width, art.pix_fmt = *cover.shape[:2], "rgb24"
            art.disposition = av.stream.Disposition.attached_pic
            container.mux(art.encode(av.VideoFrame.from_ndarray(cover, "rgb24")) + art.encode(None))
        container.mux(packets)
    return file.getvalue()


def _encode_sound(container, samples, rate, codec, times=None):
    """`times` maps a packet's time in seconds to the one it is given, or to None to leave it out."""
    channels = np.atleast_2d(np.asarray(samples, np.float32))
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1", 16: "hexadecagonal"}[len(channels)]
    stream = container.add_stream(codec, rate, layout=layout, options={"strict": "experimental"})
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels.T).reshape(1, -1), "flt", layout)
    frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
    packets = []
    for packet in stream.encode(frame) + stream.encode(None):
        if times:
            if (time := times(float(packet.pts * packet.time_base))) is None:
                continue
            packet.pts = packet.dts = round(time / packet.time_base)
        packets.append(packet)
    return packets


def corrupted(data, rng):
    """The file with some bytes changed, a stretch zeroed or removed, or its end cut off."""
    damaged, at = bytearray(data), int(rng.integers(len(data)))
    match rng.integers(5):
        case 0:
            del damaged[at:]
        case 1:
            del damaged[at : at + int(rng.integers(1, 200))]
        case 2:
            damaged[at : at + 64] = bytes(64)
        case kind:
            for position in rng.integers(min(len(data), 400) if kind == 3 else len(data), size=6):
                damaged[position] = rng.choice([0, 255, rng.integers(256)])
    return bytes(damaged)
