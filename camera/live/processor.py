"""Watches one camera's packets: awake, it decodes them all; dozing, only keyframes until something moves.

A camera that falls far behind is late: it checks keyframes, and leaves the rest to `Backlog`.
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
WAKEFUL_S = 4.0
"""How long a camera stays awake after motion that comes to nothing."""
LONGEST_DOZE_S = 5.0
"""With keyframes further apart than this, a whole visit could fall between two."""
MOST_BUFFERED_BYTES = 32 * 2**20
BREAK_S = 6.0
"""Packets that stop for this long end whatever was going on."""
HURRY_S = 1.5
"""This far behind, fewer frames are watched. If clips are waiting already, it joins them."""
LATE_S = 10.0
"""This far behind, its video is queued as clips."""
UNCHECKED_S = 30.0
"""This far behind, there is no time even to check keyframes, so all its video is taken to show motion."""
RECOVERY_S = 5.0
REPEAT_EVENT_S = 10.0
"""The server closes an open event that it has not heard of for 30 s."""


class CameraProcessor:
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
        self._sentry, self._heartbeat = FrameChecker(layout), CoverageReporter(key, report)
        self._backlog, self._clips = backlog, ClipQueue(key, self._new_events, self._heartbeat)
        self._cutter: ClipBuffer | None = None
        """Exists while the camera is late."""
        self._stream: StreamStart | None = None
        self._decoder: LiveDecoder | None = None
        self._events: EventReporter | None = None
        """Exists while the camera is awake."""
        self._buffer: list[FeedPacket] = []
        """While it dozes: the packets since the last keyframe that was checked."""
        self._buffered_bytes = 0
        self._packet_s = self._checked_s = self._stirred_s = self._keyframe_s = -math.inf
        self._has_long_gop = False
        self._hurried_s = self._checked_keyframe_s = self._repeated_s = -math.inf
        # Not until the budget says so: many cameras all waking at once would never catch up.
        self.may_decode_all = False
        self.latest: Frame | None = None

    def demand(self) -> DecodeDemand:
        if self._decoder is None or self.latest is None:
            return DecodeDemand(math.inf, is_busy=False, is_allowed=False)
        is_behind = self._cutter is not None or abs(self._packet_s - self._hurried_s) < RECOVERY_S
        return DecodeDemand(self._decoder.cost, self._is_busy(), self.may_decode_all, is_behind)

    def start(self, start: StreamStart) -> None:
        self._stream = start
        self._decoder = LiveDecoder(start, self._decoder.cost if self._decoder else None)
        if self._cutter:
            self._cutter.flush()
            self._cutter = self._new_cutter(start)
        self._buffer, self._buffered_bytes = [], 0
        self._keyframe_s = -math.inf
        # An event may go on across a short break, but the break itself was not seen.
        self._heartbeat.interrupt()

    def take(self, packet: FeedPacket, behind_s: float = 0.0) -> None:
        if self._decoder is None:
            return
        if abs(packet.at_s - self._packet_s) > BREAK_S:
            self.interrupt()
            self._checked_s = self._checked_keyframe_s = packet.at_s - CHECK_S
        else:
            self._heartbeat.count(packet.at_s - self._packet_s, is_late=self._cutter is not None)
        self._packet_s = packet.at_s
        self._note_keyframes(packet)
        if behind_s > HURRY_S:
            self._hurried_s = packet.at_s
        if self._cutter is None and self._is_too_late(behind_s):
            self._become_late(self._decoder)
        elif self._cutter and packet.is_keyframe and behind_s <= HURRY_S and self._may_go_live(self._cutter):
            self._go_live(self._cutter)
        if self._cutter:
            self._queue(packet, self._cutter, self._decoder, may_check=behind_s <= UNCHECKED_S)
        elif self._events is None or (packet.is_keyframe and not self._must_stay_awake()):
            self._doze(packet, self._decoder, behind_s)
        else:
            self._watch(packet, self._decoder, self._events, is_hurried=behind_s > HURRY_S)

    def interrupt(self) -> None:
        """The packets have stopped, or it is time to."""
        self._stop_watching()
        if self._cutter:
            self._cutter.flush()
        self._sentry.interrupt()
        self._heartbeat.interrupt()
        self._stirred_s = self._keyframe_s = -math.inf
        self.latest = None

    def close(self) -> None:
        self.interrupt()
        self._backlog.close(self._clips)

    def abandon(self) -> None:
        """After a crash, closes the open event without trusting anything else."""
        if self._events:
            self._events.abandon()
        self._backlog.close(self._clips)

    def _note_keyframes(self, packet: FeedPacket) -> None:
        is_overdue = LONGEST_DOZE_S < packet.at_s - self._keyframe_s < math.inf
        self._has_long_gop = is_overdue or (self._has_long_gop and not packet.is_keyframe)
        if packet.is_keyframe:
            self._keyframe_s = packet.at_s

    def _is_keyframe(self, frame: Frame) -> bool:
        return abs(frame.at_s - self._keyframe_s) < 1e-3

    def _is_busy(self) -> bool:
        return self._has_long_gop or (self._events is not None and self._events.is_busy)

    def _is_too_late(self, behind_s: float) -> bool:
        return behind_s > (LATE_S if self._backlog.is_idle else HURRY_S)

    def _must_stay_awake(self) -> bool:
        return self.may_decode_all or self._is_busy() or self._packet_s - self._stirred_s < WAKEFUL_S

    def _stop_watching(self) -> None:
        if self._events:
            self._events.finish()
        self._events, self._buffer, self._buffered_bytes = None, [], 0

    def _doze(self, packet: FeedPacket, decoder: LiveDecoder, behind_s: float) -> None:
        if self._events:
            self._stop_watching()
        is_check = packet.is_keyframe and (not self._buffer or packet.at_s - self._buffer[0].at_s >= CHECK_S)
        if is_check and self._check(decoder.decode_alone(packet), packet.at_s):
            self._stirred_s = packet.at_s
        if self._buffer or packet.is_keyframe:
            self._buffer.append(packet)
            self._buffered_bytes += len(packet.data)
        else:
            # Nothing can be decoded until a keyframe, so the wait for one is not seen.
            self._heartbeat.interrupt()
        is_full = self._buffered_bytes > MOST_BUFFERED_BYTES
        if self._buffer and self._models.detector and (is_full or self._must_stay_awake()):
            self._wake(decoder, behind_s)
        elif is_check:
            self._buffer, self._buffered_bytes = [packet], len(packet.data)
        elif is_full:
            self._stop_watching()

    def _wake(self, decoder: LiveDecoder, behind_s: float) -> None:
        """The buffer begins with a keyframe in which all was quiet, and that is the scene to learn."""
        self._events = self._new_events()
        buffered, self._buffer, self._buffered_bytes = self._buffer, [], 0
        decoder.reset()
        began_s = self._clock()
        for number, packet in enumerate(buffered):
            if self._is_too_late(behind_s + self._clock() - began_s):
                self._buffer = buffered[number:]
                self._become_late(decoder)
                return
            self._watch(packet, decoder, self._events, is_hurried=False)

    def _watch(
        self, packet: FeedPacket, decoder: LiveDecoder, events: EventReporter, is_hurried: bool
    ) -> None:
        for frame in decoder.decode(packet):
            last_check_s = self._checked_keyframe_s if self._is_keyframe(frame) else self._checked_s
            if frame.at_s - last_check_s >= CHECK_S:
                self._check(frame, frame.at_s)
            self.latest = frame.masked(self._layout.privacy)
            events.see(frame, is_hurried)
        if packet.at_s - self._checked_s > 2 * BREAK_S:
            self._check(None, packet.at_s)

    def _check(self, frame: Frame | None, at_s: float) -> bool:
        """Reports on the camera's sight, and says whether anything has moved."""
        if (finding := self._examine(frame, at_s)) is None:
            self._heartbeat.missed(at_s, "its video cannot be decoded")
            return False
        if self._models.detector is None:
            self._heartbeat.missed(at_s, self._models.fault or "the detector is loading")
        else:
            is_awake = self._events is not None or self.may_decode_all
            self._heartbeat.saw(finding, at_s, "all" if is_awake else "keyframes", self._models.fault)
        return finding.has_motion

    def _examine(self, frame: Frame | None, at_s: float) -> FrameCheck | None:
        self._checked_s = at_s
        if frame is None:
            return None
        if self._is_keyframe(frame):
            self._checked_keyframe_s = at_s
        self.latest = frame.masked(self._layout.privacy)
        return self._sentry.check(self.latest, self._is_keyframe(frame))

    def _new_events(self) -> EventReporter:
        assert self._models.detector is not None
        models = CameraModels(self._models, self._models.detector)
        return EventReporter(self._key, CameraPipeline(models, models, self._layout), self._report)

    def _new_cutter(self, stream: StreamStart) -> ClipBuffer:
        return ClipBuffer(stream, partial(self._backlog.submit, self._clips))

    def _become_late(self, decoder: LiveDecoder) -> None:
        """Whatever is being followed goes on in the first clip, which begins with the buffer."""
        assert self._stream is not None
        cutter = self._cutter = self._new_cutter(self._stream)
        if self._events:
            since_s = self._buffer[0].at_s if self._buffer else self._packet_s
            self._clips.analysis = AnalysisState(decoder, self._events, since_s)
            self._decoder, cutter.is_active = LiveDecoder(self._stream, decoder.cost), True
            if self._events.is_busy:
                self._stirred_s = self._packet_s
            self._heartbeat.seen_until(since_s)
        for packet in self._buffer:
            cutter.keep(packet)
        self._events, self._buffer, self._buffered_bytes = None, [], 0

    def _may_go_live(self, cutter: ClipBuffer) -> bool:
        if not self._backlog.is_done(self._clips):
            return False
        is_decodable = bool(cutter.packets) and cutter.packets[0].is_keyframe
        return not cutter.is_active or (self._backlog.is_idle and is_decodable)

    def _go_live(self, cutter: ClipBuffer) -> None:
        self._clips.finish()
        self._cutter, self._buffer = None, cutter.packets
        self._buffered_bytes = sum(len(packet.data) for packet in self._buffer)
        if cutter.is_active:
            self._stirred_s = self._packet_s
            self._heartbeat.resume(self._buffer[0].at_s)

    def _queue(self, packet: FeedPacket, cutter: ClipBuffer, decoder: LiveDecoder, may_check: bool) -> None:
        at_s, has_detector = packet.at_s, self._models.detector is not None
        if abs(at_s - self._repeated_s) >= REPEAT_EVENT_S:
            self._repeated_s = at_s
            self._backlog.repeat_open_event(self._clips)
        if self._has_long_gop and has_detector and cutter.packets:
            self._stirred_s, cutter.is_active = at_s, True
        if packet.is_keyframe and (not cutter.packets or at_s - self._checked_s >= CHECK_S):
            finding = self._examine(decoder.decode_alone(packet), at_s) if may_check else None
            if finding is None or finding.has_motion:
                self._stirred_s = at_s
            was_active = cutter.is_active
            cutter.mark(at_s, is_active=has_detector and at_s - self._stirred_s < WAKEFUL_S)
            if not has_detector:
                self._heartbeat.missed(at_s, self._models.fault or "the detector is loading")
            elif finding and (finding.sight != "clear" or not (was_active or cutter.is_active)):
                self._heartbeat.saw(finding, at_s, "keyframes", LATE)
            else:
                self._heartbeat.queued(at_s)
        elif self._has_long_gop and cutter.is_active:
            self._heartbeat.queued(at_s)
        cutter.keep(packet)
        if not cutter.packets:
            self._heartbeat.interrupt()
