"""Videos with sound, and masks that leave a frame's number readable."""

import av
import numpy as np

from camera.layout import Area
from tests.camera.video.media import write_video

LEFT = Area(name="left", corners=((0, 0.5), (0.5, 0.5), (0.5, 1), (0, 1)))
RIGHT = Area(name="right", corners=((0.5, 0.5), (1, 0.5), (1, 1), (0.5, 1)))


def with_tone(path, codec, is_damaged=lambda at_s: False, **video):
    def add_tone(container, _):
        stream = container.add_stream(codec, rate=8000, layout="mono")
        wave = (16_000 * np.sin(np.arange(80_000) * 2 * np.pi * 440 / 8000)).astype(np.int16)
        packets = []
        for start in range(0, len(wave), 320):
            frame = av.AudioFrame.from_ndarray(wave[None, start : start + 320], format="s16", layout="mono")
            frame.sample_rate, frame.pts = 8000, start
            packets += stream.encode(frame)
        for packet in packets:
            if is_damaged(packet.pts / 8000):
                packet.update(b"\x5a" * packet.size)
            container.mux(packet)

    return write_video(path, prepare=add_tone, muxer={"max_interleave_delta": "0"}, **video)


def loudness(path):
    """Of each AAC frame, where the tone gives about 0.35."""
    with av.open(str(path)) as container:
        assert container.streams.audio[0].codec_context.name == "aac"
        return np.array([frame.to_ndarray().std() for frame in container.decode(audio=0)])
