"""One pass of decoding: frames on a repaired clock, and an account of what was wrong with them."""

from collections.abc import Iterator
from itertools import islice

import av
from av.video.stream import VideoStream

from camera.clock import Clock
from camera.shape import pixel_aspect
from camera.video.container import Source
from camera.video.frame import Frame

_SHORTFALL_S = 1.0


class Decoder:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._codec = source.stream.codec_context
        self._tick_s, self._step_s, self._max_gap_s = source.tick_s, source.step_s, source.max_gap_s
        self._clock = Clock(self._step_s, self._max_gap_s)
        self._declared_size = (self._codec.width, self._codec.height)
        # These store no presentation times, and the ones that FFmpeg makes up are out of order.
        self._by_dts = source.format in ("avi", "asf") and self._codec.has_b_frames
        self._damage_s: float | None = None
        self._jump_s: float | None = None
        self.first_pts: int | None = None
        self.seconds = 0.0
        """Where the latest frame ends."""

    def frames(self, skipped_packets: int = 0) -> Iterator[Frame]:
        """Times count from the first frame after the `skipped_packets`."""
        for decoded in self._decoded(skipped_packets):
            if not self.seconds:
                self.first_pts = decoded.pts
            ticks = decoded.dts if self._by_dts else decoded.pts
            at_s = self._clock.stamp(self._source.seconds_of(ticks))
            if self._clock.jumps and self._jump_s is None:
                self._jump_s = at_s
            yield self._frame(at_s, decoded)

    def frames_from_keyframe(self, keyframe_pts: int, first_pts: int) -> Iterator[Frame]:
        """Only for a file whose timestamps need no repair. `first_pts` is that of its first frame."""
        self._source.container.seek(keyframe_pts, stream=self._source.stream)
        for decoded in self._decoded():
            if decoded.pts is not None and decoded.pts >= first_pts:
                yield self._frame(round((decoded.pts - first_pts) * self._tick_s, 6), decoded)

    def warnings(self) -> list[str]:
        """Call once `frames` has run out."""
        found = []
        declared_s = self._source.declared_seconds
        if declared_s and declared_s - self.seconds > max(_SHORTFALL_S, 2 * self._step_s):
            found.append(
                f"cut short or damaged: only {self.seconds:.1f} s of {declared_s:.1f} s could be read"
            )
        elif self._damage_s is not None and self.seconds - self._damage_s < _SHORTFALL_S:
            found.append(f"cut short or damaged at the end: {self.seconds:.1f} s could be read")
        if self._damage_s is not None and self.seconds - self._damage_s >= _SHORTFALL_S:
            found.append(f"damaged, first at {self._damage_s:.1f} s: some frames are missing or spoilt")
        if not found and self._source.records and self._source.records.has_skipped_damage:
            found.append("cut short or damaged: some frames are missing")
        if self._jump_s is not None:
            found.append(f"timestamps jump, first at {self._jump_s:.1f} s: later times assume no break")
        if self._source.format in ("mjpeg", "mpjpeg"):
            found.append(f"no timestamps: times assume {1 / self._step_s:g} frames a second")
        return found

    def _decoded(self, skipped_packets: int = 0) -> Iterator[av.VideoFrame]:
        # Multipart JPEG has no end mark, so reading past its last picture always fails.
        on_failure = (lambda: None) if self._source.format == "mpjpeg" else self._note_damage
        for packet in islice(self._source.packets(on_failure), skipped_packets, None):
            yield from self._decode(packet)
        yield from self._decode(None)

    def _decode(self, packet: "av.Packet[VideoStream] | None") -> list[av.VideoFrame]:
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError:
            self._note_damage()
            return []
        # In MPEG-TS the mark is also set where two undamaged recordings were joined.
        is_partial = packet is not None and packet.is_corrupt and self._source.format != "mpegts"
        if is_partial or any(frame.is_corrupt for frame in frames):
            self._note_damage()
        return frames

    def _note_damage(self) -> None:
        if self._damage_s is None:
            self._damage_s = self.seconds

    def _frame(self, at_s: float, decoded: av.VideoFrame) -> Frame:
        frame = Frame(at_s, decoded, self._pixel_aspect(decoded))
        self._source.check_size(decoded.width, decoded.height)
        self._source.check_size(frame.width, frame.height)
        duration_s = self._source.seconds_of(decoded.duration) or 0.0
        self.seconds = round(at_s + (duration_s if 0 < duration_s <= self._max_gap_s else self._step_s), 6)
        return frame

    def _pixel_aspect(self, decoded: av.VideoFrame) -> float:
        # The container's word overrides the codec's, but describes only the resolution that it began with.
        as_declared = (decoded.width, decoded.height) == self._declared_size
        aspect = self._source.stream.sample_aspect_ratio if as_declared else self._codec.sample_aspect_ratio
        return pixel_aspect(decoded.width, decoded.height, aspect)
