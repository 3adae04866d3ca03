"""Processes one live camera's packets, in one of three modes.

- Active: it decodes every packet, and runs the pipeline on the frames.
- Idle: it decodes only keyframes, and buffers the rest until one of those shows motion.
- Late: it has fallen far behind, so it checks keyframes and queues the rest in `ClipBacklog`.
"""

import math
import time
from collections.abc import Callable
from functools import partial

from camera.layout import Layout
from camera.live.backlog import AnalysisState, ClipBacklog, ClipBuffer, ClipQueue
from camera.live.checks import FrameCheck, FrameChecker
from camera.live.reporters import LATE, CoverageReporter, EventReporter
from camera.live.scheduler import CameraModels, DecodeDemand, LiveDecoder, SharedModels
from camera.pipeline import CameraPipeline
from camera.recording.feed import FeedPacket, StreamStart
from camera.types import AnalysisReport, EventReport
from camera.video import Frame

CHECK_S = 0.9
"""The shortest time between two checks for motion and tampering."""
STAY_ACTIVE_S = 4.0
"""How long a camera stays active after motion that leads to no track."""
MAX_IDLE_GOP_S = 5.0
"""A camera with keyframes further apart never goes idle, since a whole visit could fall between two."""
MAX_BUFFERED_BYTES = 32 * 2**20
BREAK_S = 6.0
"""A gap in the packets of this length ends the open event."""
HURRY_S = 1.5
"""This far behind, fewer frames are analysed. If the backlog already has clips, the camera goes late."""
LATE_S = 10.0
"""This far behind, the camera goes late."""
UNCHECKED_S = 30.0
"""This far behind, there is no time even to check keyframes, so all video is assumed to show motion."""
RECOVERY_S = 5.0
"""A camera still counts as behind for this long after it has caught up."""
REPEAT_EVENT_S = 10.0
"""How often a waiting open event is reported again. The server closes it after 30 s without a report."""


class CameraProcessor:
    """Chooses each packet's mode. Other threads use only `demand`, `may_decode_all` and `latest`."""

    def __init__(
        self,
        key: str,
        layout: Layout,
        models: SharedModels,
        backlog: ClipBacklog,
        report: Callable[[AnalysisReport | EventReport], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self._key, self._layout, self._models, self._report = key, layout, models, report
        self._checker, self._coverage = FrameChecker(layout), CoverageReporter(key, report)
        self._backlog, self._clips = backlog, ClipQueue(key, self._new_events, self._coverage)
        self._clip_buffer: ClipBuffer | None = None
        """Set while the camera is late."""
        self._stream: StreamStart | None = None
        self._decoder: LiveDecoder | None = None
        self._events: EventReporter | None = None
        """Set while the camera is active."""
        self._buffer: list[FeedPacket] = []
        """While the camera is idle: the packets since the last keyframe that was checked."""
        self._buffered_bytes = 0
        self._packet_s = self._checked_s = self._motion_s = self._keyframe_s = -math.inf
        self._has_long_gop = False
        self._hurried_s = self._checked_keyframe_s = self._repeated_s = -math.inf
        # Off until the budget allows it. Many cameras going active at once would never catch up.
        self.may_decode_all = False
        self.latest: Frame | None = None

    def demand(self) -> DecodeDemand:
        """Returns what the camera needs from the decoding budget."""
        if self._decoder is None or self.latest is None:
            return DecodeDemand(math.inf, is_busy=False, is_allowed=False)
        is_behind = self._clip_buffer is not None or abs(self._packet_s - self._hurried_s) < RECOVERY_S
        return DecodeDemand(self._decoder.cost, self._is_busy(), self.may_decode_all, is_behind)

    def start(self, start: StreamStart) -> None:
        """Begins a new stream, or continues after a break."""
        self._stream = start
        self._decoder = LiveDecoder(start, self._decoder.cost if self._decoder else None)
        if self._clip_buffer:
            self._clip_buffer.flush()
            self._clip_buffer = self._new_clip_buffer(start)
        self._buffer, self._buffered_bytes = [], 0
        self._keyframe_s = -math.inf
        # An event may continue across a short break, but the break itself was not analysed.
        self._coverage.interrupt()

    def process(self, packet: FeedPacket, behind_s: float = 0.0) -> None:
        """Takes the next packet. `behind_s` is how late it is, apart from the camera's own latency."""
        if self._decoder is None:
            return
        if abs(packet.at_s - self._packet_s) > BREAK_S:
            self.interrupt()
            self._checked_s = self._checked_keyframe_s = packet.at_s - CHECK_S
        else:
            self._coverage.count(packet.at_s - self._packet_s, is_late=self._clip_buffer is not None)
        self._packet_s = packet.at_s
        self._note_keyframes(packet)
        if behind_s > HURRY_S:
            self._hurried_s = packet.at_s
        if self._clip_buffer is None and self._is_too_late(behind_s):
            self._become_late(self._decoder)
        elif (
            self._clip_buffer
            and packet.is_keyframe
            and behind_s <= HURRY_S
            and self._may_go_live(self._clip_buffer)
        ):
            self._go_live(self._clip_buffer)
        if self._clip_buffer:
            self._process_late(packet, self._clip_buffer, self._decoder, may_check=behind_s <= UNCHECKED_S)
        elif self._events is None or (packet.is_keyframe and not self._must_be_active()):
            self._process_idle(packet, self._decoder, behind_s)
        else:
            self._process_active(packet, self._decoder, self._events, is_hurried=behind_s > HURRY_S)

    def interrupt(self) -> None:
        """Ends the open event and the reported coverage, because the packets have stopped."""
        self._become_idle()
        if self._clip_buffer:
            self._clip_buffer.flush()
        self._checker.interrupt()
        self._coverage.interrupt()
        self._motion_s = self._keyframe_s = -math.inf
        self.latest = None

    def close(self) -> None:
        self.interrupt()
        self._backlog.close(self._clips)

    def abandon(self) -> None:
        """After a crash, closes the open event as it was last reported."""
        if self._events:
            self._events.abandon()
        self._backlog.close(self._clips)

    def _note_keyframes(self, packet: FeedPacket) -> None:
        is_overdue = MAX_IDLE_GOP_S < packet.at_s - self._keyframe_s < math.inf
        self._has_long_gop = is_overdue or (self._has_long_gop and not packet.is_keyframe)
        if packet.is_keyframe:
            self._keyframe_s = packet.at_s

    def _is_keyframe(self, frame: Frame) -> bool:
        return abs(frame.at_s - self._keyframe_s) < 1e-3

    def _is_busy(self) -> bool:
        return self._has_long_gop or (self._events is not None and self._events.is_busy)

    def _is_too_late(self, behind_s: float) -> bool:
        return behind_s > (LATE_S if self._backlog.is_idle else HURRY_S)

    def _must_be_active(self) -> bool:
        return self.may_decode_all or self._is_busy() or self._packet_s - self._motion_s < STAY_ACTIVE_S

    def _become_idle(self) -> None:
        if self._events:
            self._events.finish()
        self._events, self._buffer, self._buffered_bytes = None, [], 0

    def _process_idle(self, packet: FeedPacket, decoder: LiveDecoder, behind_s: float) -> None:
        if self._events:
            self._become_idle()
        is_check = packet.is_keyframe and (not self._buffer or packet.at_s - self._buffer[0].at_s >= CHECK_S)
        if is_check and self._check(decoder.decode_alone(packet), packet.at_s):
            self._motion_s = packet.at_s
        if self._buffer or packet.is_keyframe:
            self._buffer.append(packet)
            self._buffered_bytes += len(packet.data)
        else:
            # Nothing can be decoded before a keyframe, so the wait for one is not reported as analysed.
            self._coverage.interrupt()
        is_full = self._buffered_bytes > MAX_BUFFERED_BYTES
        if self._buffer and self._models.detector and (is_full or self._must_be_active()):
            self._become_active(decoder, behind_s)
        elif is_check:
            self._buffer, self._buffered_bytes = [packet], len(packet.data)
        elif is_full:
            self._become_idle()

    def _become_active(self, decoder: LiveDecoder, behind_s: float) -> None:
        """Goes active by replaying the buffer, whose first keyframe becomes the background."""
        self._events = self._new_events()
        buffered, self._buffer, self._buffered_bytes = self._buffer, [], 0
        decoder.reset()
        began_s = self._clock()
        for number, packet in enumerate(buffered):
            if self._is_too_late(behind_s + self._clock() - began_s):
                self._buffer = buffered[number:]
                self._become_late(decoder)
                return
            self._process_active(packet, decoder, self._events, is_hurried=False)

    def _process_active(
        self, packet: FeedPacket, decoder: LiveDecoder, events: EventReporter, is_hurried: bool
    ) -> None:
        for frame in decoder.decode(packet):
            last_check_s = self._checked_keyframe_s if self._is_keyframe(frame) else self._checked_s
            if frame.at_s - last_check_s >= CHECK_S:
                self._check(frame, frame.at_s)
            self.latest = frame.masked(self._layout.privacy)
            events.process(frame, is_hurried)
        if packet.at_s - self._checked_s > 2 * BREAK_S:
            self._check(None, packet.at_s)

    def _check(self, frame: Frame | None, at_s: float) -> bool:
        """Checks a frame and reports the coverage. Returns whether anything has moved."""
        if (check := self._examine(frame, at_s)) is None:
            self._coverage.missed(at_s, "its video cannot be decoded")
            return False
        if self._models.detector is None:
            self._coverage.missed(at_s, self._models.error or "the detector is loading")
        else:
            is_active = self._events is not None or self.may_decode_all
            self._coverage.checked(check, at_s, "all" if is_active else "keyframes", self._models.error)
        return check.has_motion

    def _examine(self, frame: Frame | None, at_s: float) -> FrameCheck | None:
        self._checked_s = at_s
        if frame is None:
            return None
        if self._is_keyframe(frame):
            self._checked_keyframe_s = at_s
        self.latest = frame.masked(self._layout.privacy)
        return self._checker.check(self.latest, self._is_keyframe(frame))

    def _new_events(self) -> EventReporter:
        assert self._models.detector is not None
        models = CameraModels(self._models, self._models.detector)
        return EventReporter(self._key, CameraPipeline(models, models, self._layout), self._report)

    def _new_clip_buffer(self, stream: StreamStart) -> ClipBuffer:
        return ClipBuffer(stream, partial(self._backlog.submit, self._clips))

    def _become_late(self, decoder: LiveDecoder) -> None:
        """Goes late. The first clip starts with the buffer, and continues whatever is being tracked."""
        assert self._stream is not None
        clip_buffer = self._clip_buffer = self._new_clip_buffer(self._stream)
        if self._events:
            since_s = self._buffer[0].at_s if self._buffer else self._packet_s
            self._clips.analysis = AnalysisState(decoder, self._events, since_s)
            self._decoder, clip_buffer.has_motion = LiveDecoder(self._stream, decoder.cost), True
            if self._events.is_busy:
                self._motion_s = self._packet_s
            self._coverage.checked_until(since_s)
        for packet in self._buffer:
            clip_buffer.add(packet)
        self._events, self._buffer, self._buffered_bytes = None, [], 0

    def _may_go_live(self, clip_buffer: ClipBuffer) -> bool:
        """Whether a late camera has caught up enough to leave the backlog."""
        if not self._backlog.is_done(self._clips):
            return False
        is_decodable = bool(clip_buffer.packets) and clip_buffer.packets[0].is_keyframe
        return not clip_buffer.has_motion or (self._backlog.is_idle and is_decodable)

    def _go_live(self, clip_buffer: ClipBuffer) -> None:
        self._clips.finish()
        self._clip_buffer, self._buffer = None, clip_buffer.packets
        self._buffered_bytes = sum(len(packet.data) for packet in self._buffer)
        if clip_buffer.has_motion:
            self._motion_s = self._packet_s
            self._coverage.resume(self._buffer[0].at_s)

    def _process_late(
        self, packet: FeedPacket, clip_buffer: ClipBuffer, decoder: LiveDecoder, may_check: bool
    ) -> None:
        at_s, has_detector = packet.at_s, self._models.detector is not None
        if abs(at_s - self._repeated_s) >= REPEAT_EVENT_S:
            self._repeated_s = at_s
            self._backlog.repeat_open_event(self._clips)
        if self._has_long_gop and has_detector and clip_buffer.packets:
            self._motion_s, clip_buffer.has_motion = at_s, True
        if packet.is_keyframe and (not clip_buffer.packets or at_s - self._checked_s >= CHECK_S):
            check = self._examine(decoder.decode_alone(packet), at_s) if may_check else None
            if check is None or check.has_motion:
                self._motion_s = at_s
            had_motion = clip_buffer.has_motion
            clip_buffer.mark(at_s, has_motion=has_detector and at_s - self._motion_s < STAY_ACTIVE_S)
            if not has_detector:
                self._coverage.missed(at_s, self._models.error or "the detector is loading")
            elif check and (check.state != "clear" or not (had_motion or clip_buffer.has_motion)):
                self._coverage.checked(check, at_s, "keyframes", LATE)
            else:
                self._coverage.queued(at_s)
        elif self._has_long_gop and clip_buffer.has_motion:
            self._coverage.queued(at_s)
        clip_buffer.add(packet)
        if not clip_buffer.packets:
            self._coverage.interrupt()
