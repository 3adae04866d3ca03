"""Watches one camera's packets: awake, it decodes them all; dozing, only keyframes until something moves."""

import math
from collections.abc import Callable

from camera.layout import Layout
from camera.live.reports import ActivityReport, SightReport
from camera.perception.budget import Demand
from camera.perception.decoding import LiveDecoder
from camera.perception.events import EventReporter
from camera.perception.heartbeat import Heartbeat
from camera.perception.models import CameraModels, SharedModels
from camera.perception.sentry import Sentry
from camera.recording.feed import FeedPacket, StreamStart
from camera.video import Frame
from camera.watcher import Watcher

CHECK_S = 0.9
WAKEFUL_S = 4.0
"""How long a camera stays awake after motion that comes to nothing."""
LONGEST_DOZE_S = 5.0
"""With keyframes further apart than this, a whole visit could fall between two."""
MOST_BUFFERED_BYTES = 32 * 2**20
BREAK_S = 6.0
"""Packets that stop for this long end whatever was going on."""
HURRY_S, HURRIED_STEP_S = 1.5, 0.45
"""This far behind, only two frames a second are watched,"""
GIVE_UP_S, CAUGHT_UP_S = 10.0, 2.0
"""and this far behind, none until it has caught up."""
RECOVERY_S = 5.0


class Post:
    def __init__(
        self,
        key: str,
        layout: Layout,
        models: SharedModels,
        report: Callable[[SightReport | ActivityReport], None],
    ) -> None:
        self._key, self._layout, self._models, self._report = key, layout, models, report
        self._sentry, self._heartbeat = Sentry(layout), Heartbeat(key, report)
        self._decoder: LiveDecoder | None = None
        self._events: EventReporter | None = None
        """Exists while the camera is awake."""
        self._buffer: list[FeedPacket] = []
        """While it dozes: the packets since the last keyframe that was checked."""
        self._buffered_bytes = 0
        self._packet_s = self._checked_s = self._seen_s = self._stirred_s = self._keyframe_s = -math.inf
        self._has_long_gop = self._has_given_up = False
        self._hurried_s = -math.inf
        # Not until the budget says so: many cameras all waking at once would never catch up.
        self.may_decode_all = False
        self.latest: Frame | None = None

    def demand(self) -> Demand:
        if self._decoder is None or self.latest is None:
            return Demand(math.inf, is_busy=False, is_allowed=False)
        is_behind = abs(self._packet_s - self._hurried_s) < RECOVERY_S
        return Demand(self._decoder.cost, self._is_busy(), self.may_decode_all, is_behind)

    def start(self, start: StreamStart) -> None:
        self._decoder = LiveDecoder(start, self._decoder.cost if self._decoder else None)
        self._buffer, self._buffered_bytes = [], 0
        self._keyframe_s = -math.inf
        # An event may go on across a short break, but the break itself was not seen.
        self._heartbeat.interrupt()

    def take(self, packet: FeedPacket, behind_s: float = 0.0) -> None:
        if self._decoder is None:
            return
        if abs(packet.at_s - self._packet_s) > BREAK_S:
            self.interrupt()
            self._checked_s = packet.at_s - CHECK_S
        self._packet_s = packet.at_s
        self._note_keyframes(packet)
        self._has_given_up = behind_s > (CAUGHT_UP_S if self._has_given_up else GIVE_UP_S)
        if behind_s > HURRY_S:
            self._hurried_s = packet.at_s
        if self._has_given_up:
            self._stop_watching()
            self._heartbeat.missed(packet.at_s, "this machine cannot keep up with the camera")
            self._checked_s = packet.at_s
        elif self._events is None or (packet.is_keyframe and not self._must_stay_awake()):
            self._doze(packet, self._decoder)
        else:
            self._watch(packet, self._decoder, self._events, is_hurried=behind_s > HURRY_S)

    def interrupt(self) -> None:
        """The packets have stopped, or it is time to."""
        self._stop_watching()
        self._sentry.interrupt()
        self._heartbeat.interrupt()
        self._seen_s = self._stirred_s = self._keyframe_s = -math.inf
        self.latest = None

    def abandon(self) -> None:
        """After a crash, closes the open event without trusting anything else."""
        if self._events:
            self._events.abandon()

    def _note_keyframes(self, packet: FeedPacket) -> None:
        is_overdue = LONGEST_DOZE_S < packet.at_s - self._keyframe_s < math.inf
        self._has_long_gop = is_overdue or (self._has_long_gop and not packet.is_keyframe)
        if packet.is_keyframe:
            self._keyframe_s = packet.at_s

    def _is_busy(self) -> bool:
        return self._has_long_gop or (self._events is not None and self._events.is_busy)

    def _must_stay_awake(self) -> bool:
        return self.may_decode_all or self._is_busy() or self._packet_s - self._stirred_s < WAKEFUL_S

    def _stop_watching(self) -> None:
        if self._events:
            self._events.finish()
        self._events, self._buffer, self._buffered_bytes = None, [], 0

    def _doze(self, packet: FeedPacket, decoder: LiveDecoder) -> None:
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
            self._wake(decoder, CameraModels(self._models, self._models.detector))
        elif is_check:
            self._buffer, self._buffered_bytes = [packet], len(packet.data)
        elif is_full:
            self._stop_watching()

    def _wake(self, decoder: LiveDecoder, models: CameraModels) -> None:
        """The buffer begins with a keyframe in which all was quiet, and that is the scene to learn."""
        self._events = EventReporter(self._key, Watcher(models, models, self._layout), self._report)
        buffered, self._buffer, self._buffered_bytes = self._buffer, [], 0
        self._seen_s = -math.inf
        decoder.reset()
        for packet in buffered:
            self._watch(packet, decoder, self._events, is_hurried=False)

    def _watch(
        self, packet: FeedPacket, decoder: LiveDecoder, events: EventReporter, is_hurried: bool
    ) -> None:
        for frame in decoder.decode(packet):
            if frame.at_s - self._checked_s >= CHECK_S:
                self._check(frame, frame.at_s)
            if frame.at_s - self._seen_s > (HURRIED_STEP_S if is_hurried else 0):
                self._seen_s, self.latest = frame.at_s, frame.masked(self._layout.privacy)
                events.see(frame)
        if packet.at_s - self._checked_s > 2 * BREAK_S:
            self._check(None, packet.at_s)

    def _check(self, frame: Frame | None, at_s: float) -> bool:
        """Reports on the camera's sight, and says whether anything has moved."""
        self._checked_s = at_s
        if frame is None:
            self._heartbeat.missed(at_s, "its video cannot be decoded")
            return False
        self.latest = frame.masked(self._layout.privacy)
        finding = self._sentry.check(self.latest)
        if self._models.detector is None:
            self._heartbeat.missed(at_s, self._models.fault or "the detector is loading")
        else:
            is_awake = self._events is not None or self.may_decode_all
            self._heartbeat.saw(finding, at_s, "all" if is_awake else "keyframes", self._models.fault)
        return finding.has_motion
