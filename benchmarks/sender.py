"""Plays a file to an RTSP server as a camera would, and notes when each frame left."""

import itertools
import threading
import time
from fractions import Fraction
from pathlib import Path
from typing import Self

import av

from benchmarks.scenes import FPS


class Sender:
    """`sent_s[n]` is when the nth frame was sent, which is frame `n % len(frames)` of the file."""

    def __init__(self, video: Path, url: str) -> None:
        self.sent_s: list[float] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._send, daemon=True)
        self._output = av.open(url, "w", format="rtsp", options={"rtsp_transport": "tcp"})
        with av.open(str(video)) as source:
            self._stream = self._output.add_stream_from_template(source.streams.video[0])
            packets = [packet for packet in source.demux(video=0) if packet.size]
        self.frames = [bytes(packet) for packet in packets]
        self._is_keyframe = [packet.is_keyframe for packet in packets]

    def __enter__(self) -> Self:
        self._output.start_encoding()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self._output.close()

    def _send(self) -> None:
        started = time.monotonic()
        for number in itertools.count():
            if self._stop.wait(started + number / FPS - time.monotonic()):
                return
            packet = av.Packet(self.frames[number % len(self.frames)])
            packet.stream, packet.time_base = self._stream, Fraction(1, FPS)
            packet.pts = packet.dts = number
            packet.is_keyframe = self._is_keyframe[number % len(self.frames)]
            self.sent_s.append(time.time())
            self._output.mux(packet)
