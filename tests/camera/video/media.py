"""Makes small videos whose frames can be told apart: each shows its own number as a row of bars."""

from fractions import Fraction

import av
import numpy as np

BITS = 10


def numbered_image(number, width=160, height=96):
    rgb = np.zeros((height, width, 3), np.uint8)
    bits = (number >> np.arange(BITS)) & 1
    rgb[: height // 2] = 255 * bits[np.arange(width) * BITS // width, None]
    rgb[height // 2 :] = np.random.default_rng(number).integers(96, 160, (height - height // 2, width, 1))
    return rgb


def number_of(frame):
    row = frame.rgb()[frame.height // 4, :, 1]
    bars = row[((np.arange(BITS) + 0.5) * frame.width / BITS).astype(int)] > 128
    return int(bars @ (1 << np.arange(BITS)))


def write_video(
    path,
    numbers=range(100),
    *,
    ticks=None,
    draw=numbered_image,
    size=(160, 96),
    codec="libx264",
    pix_fmt="yuv420p",
    gop=10,
    x264="",
    format=None,
    muxer=None,
    prepare=lambda container, stream: None,
):
    """Ten frames a second. A frame's timestamp in tenths of a second is its number, unless `ticks` differ."""
    options = {
        "libx264": {"preset": "ultrafast", "x264-params": f"keyint={gop}:scenecut=0:{x264}"},
        "libx265": {"preset": "ultrafast", "x265-params": f"keyint={gop}:log-level=none:pools=1"},
    }
    with av.open(str(path), "w", format=format, container_options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=10, options=options.get(codec))
        (stream.width, stream.height), stream.pix_fmt, stream.thread_count = size, pix_fmt, 1
        prepare(container, stream)
        for number, tick in zip(numbers, ticks or numbers, strict=True):
            frame = av.VideoFrame.from_ndarray(draw(number, *size), format="rgb24")
            frame = frame.reformat(
                format=pix_fmt, dst_color_range=stream.codec_context.color_range, threads=1
            )
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def add_silence(container, codec, seconds):
    stream = container.add_stream(codec, rate=8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.int16), format="s16", layout="mono")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux([*stream.encode(frame), *stream.encode()])


def joined(path, first, second):
    """Two transport streams end to end. Each is given as arguments of `write_video`."""
    path.write_bytes(b"".join(write_video(path, **part).read_bytes() for part in (first, second)))
    return path


def behind_vendor_header(path):
    path.write_bytes(b"IMKH" + bytes(36) + write_video(path, format="vob").read_bytes())
    return path


def halved(path):
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    return path


def with_damaged_packets(path, packets):
    """Overwrites those packets of an MP4."""
    with av.open(str(path)) as container:
        places = [(packet.pos, packet.size) for packet in container.demux(video=0)]
    with path.open("r+b") as file:
        for position, size in (places[number] for number in packets):
            file.seek(position)
            file.write(b"\xff" * size)
    return path


EARLY = {"numbers": range(50)}
LATE = {"numbers": range(50, 100)}
B_FRAMES = "bframes=3:b-adapt=0:b-pyramid=normal"

# Each of these holds frames 0 to 99, and should show frame n at n / 10 seconds.
TEN_SECONDS = {
    "plain.mp4": write_video,
    "reordered.mp4": lambda path: write_video(path, x264=B_FRAMES),
    "reordered.mkv": lambda path: write_video(path, x264=B_FRAMES),
    "reordered.avi": lambda path: write_video(path, x264=B_FRAMES),
    "reordered.ts": lambda path: write_video(path, x264=B_FRAMES),
    "reordered_program.mpg": lambda path: write_video(path, x264=B_FRAMES, format="vob"),
    "open_gop.mp4": lambda path: write_video(path, x264=f"{B_FRAMES}:open-gop=1"),
    "long_gop.mp4": lambda path: write_video(path, gop=600),
    "late_start.mkv": lambda path: write_video(path, ticks=range(7000, 7100)),
    "fragmented.mp4": lambda path: write_video(path, muxer={"movflags": "frag_keyframe+empty_moov"}),
    "hev1.mp4": lambda path: write_video(path, codec="libx265"),
    "ten_bit.mp4": lambda path: write_video(path, pix_fmt="yuv420p10le"),
    "odd_size.mkv": lambda path: write_video(path, size=(161, 97), pix_fmt="yuv444p"),
    "g711.mov": lambda path: write_video(path, prepare=lambda output, _: add_silence(output, "pcm_alaw", 10)),
    "longer_sound.mkv": lambda path: write_video(
        path, prepare=lambda output, _: add_silence(output, "pcm_s16le", 14)
    ),
    "mpeg4.avi": lambda path: write_video(path, codec="mpeg4"),
    "flash.flv": write_video,
    "raw.264": lambda path: write_video(path, format="h264"),
    "raw_reordered.dat": lambda path: write_video(path, format="h264", x264=B_FRAMES),
    "vendor_header.mp4": behind_vendor_header,
    "jump_back.ts": lambda path: joined(path, EARLY | {"ticks": range(50_000, 50_050)}, LATE),
    "jump_forward.ts": lambda path: joined(path, EARLY, LATE | {"ticks": range(50_000, 50_050)}),
    "restart.ts": lambda path: joined(path, EARLY, LATE | {"ticks": range(50)}),
    "resolution_change.ts": lambda path: joined(path, EARLY, LATE | {"size": (320, 192)}),
}
