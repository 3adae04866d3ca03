"""Analyses video late, when the machine is too slow to analyse it live.

If all cameras fell behind at once, each would get too few detections to confirm anything. So a late camera
only checks its keyframes, and queues the periods with motion as clips. The queues take turns, each long
enough to open an event. What does not fit in a queue is reported as not analysed.
"""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from camera.live.reporters import CoverageReporter, EventReporter
from camera.live.scheduler import LiveDecoder
from camera.recording.feed import FeedPacket, StreamStart

log = logging.getLogger(__name__)

CLIP_S = 8.0
"""A clip ends at the first keyframe after this long: enough for a quiet start and a confirmed track."""
MAX_CLIP_BYTES = 16 * 2**20
MAX_WAITING_CLIPS = 4
"""For each camera. More would only make its events later."""
MAX_WAITING_BYTES = 16 * 2**20
IDLE_POLL_S = 1.0


@dataclass(eq=False, slots=True)
class BacklogClip:
    """Packets that wait to be analysed. One period of motion, an "activity", may take several clips."""

    stream: StreamStart
    packets: deque[FeedPacket]
    since_s: float
    until_s: float
    num_bytes: int
    begins_activity: bool
    ends_activity: bool


class ClipBuffer:
    """Keeps one camera's packets since its last keyframe without motion, and cuts activity into clips."""

    def __init__(self, stream: StreamStart, submit: Callable[[BacklogClip], None]) -> None:
        self._stream, self._submit = stream, submit
        self.packets: list[FeedPacket] = []
        self._num_bytes = 0
        self.has_motion = False
        self._begins_activity = True

    def add(self, packet: FeedPacket) -> None:
        """Adds the next packet, if it can be decoded, here or by a live decoder that a clip continues."""
        if not (self.packets or packet.is_keyframe or self.has_motion):
            return
        self.packets.append(packet)
        self._num_bytes += len(packet.data)
        if self._num_bytes > MAX_CLIP_BYTES:
            self.flush()

    def mark(self, at_s: float, has_motion: bool) -> None:
        """Records the result of a keyframe's motion check. Call it before adding that keyframe."""
        had_motion, self.has_motion = self.has_motion, has_motion
        if not has_motion:
            self._cut(at_s, is_wanted=had_motion)
        elif self.packets and (at_s - self.packets[0].at_s >= CLIP_S or 2 * self._num_bytes > MAX_CLIP_BYTES):
            self._cut(at_s, is_wanted=True)

    def flush(self) -> None:
        """Ends the current clip, because the stream breaks off."""
        self.mark(max((packet.at_s for packet in self.packets), default=0.0), has_motion=False)

    def _cut(self, until_s: float, is_wanted: bool) -> None:
        packets, num_bytes, self.packets, self._num_bytes = self.packets, self._num_bytes, [], 0
        if is_wanted and packets:
            begins, ends = self._begins_activity, not self.has_motion
            self._submit(
                BacklogClip(self._stream, deque(packets), packets[0].at_s, until_s, num_bytes, begins, ends)
            )
        self._begins_activity = not self.has_motion


@dataclass(slots=True)
class AnalysisState:
    """The state that lets a clip continue from the end of the one before."""

    decoder: LiveDecoder
    events: EventReporter
    until_s: float


class ClipQueue:
    """One camera's clips. Only `ClipBacklog` changes it, under its lock or during the camera's turn."""

    def __init__(self, key: str, new_events: Callable[[], EventReporter], coverage: CoverageReporter) -> None:
        self.key, self._new_events, self._coverage = key, new_events, coverage
        self.waiting: list[BacklogClip] = []
        self.current: BacklogClip | None = None
        self.analysis: AnalysisState | None = None
        self.last_turn = -math.inf
        self.is_in_turn = self.is_closed = False

    @property
    def is_empty(self) -> bool:
        return not (self.current or self.waiting or self.is_in_turn)

    def add(self, clip: BacklogClip) -> None:
        """Queues a clip, and drops the oldest that do not fit. It drops the start of activity last."""
        waiting = self.waiting
        waiting.append(clip)
        while len(waiting) > MAX_WAITING_CLIPS or (
            len(waiting) > 1 and sum(each.num_bytes for each in waiting) > MAX_WAITING_BYTES
        ):
            index = next((n for n, each in enumerate(waiting) if not each.begins_activity), 0)
            if index:
                waiting[index - 1].ends_activity = True
            dropped = waiting.pop(index)
            self._coverage.skipped(dropped.since_s, dropped.until_s)

    def analyse(self, clip: BacklogClip, is_hurried: bool) -> None:
        """Analyses the clip until it ends, an event opens, or `CLIP_S` of it is done."""
        analysis = self.analysis
        if analysis is None or analysis.until_s != clip.since_s:
            self.finish()
            analysis = self.analysis = AnalysisState(
                LiveDecoder(clip.stream), self._new_events(), clip.since_s
            )
        was_open, num_frames = analysis.events.is_open, 0
        while clip.packets and not self.is_closed:
            for frame in analysis.decoder.decode(clip.packets.popleft()):
                analysis.events.process(frame, is_hurried)
                analysis.until_s, num_frames = frame.at_s, num_frames + 1
            has_opened = analysis.events.is_open and not was_open
            if has_opened or analysis.until_s - clip.since_s > CLIP_S:
                break
        if not clip.packets:
            analysis.until_s = clip.until_s
            if clip.ends_activity:
                self.finish()
        if num_frames:
            self._coverage.analysed(clip.since_s, analysis.until_s)
        clip.since_s = analysis.until_s

    def finish(self) -> None:
        """Closes the open event, if there is one."""
        analysis, self.analysis = self.analysis, None
        if analysis:
            analysis.events.finish()

    def abandon(self, clip: BacklogClip) -> None:
        """After a crash, drops the clip and closes the open event as it was last reported."""
        analysis, self.analysis = self.analysis, None
        clip.packets.clear()
        if analysis:
            analysis.events.abandon()


class ClipBacklog:
    """The clips of all cameras. The camera whose last turn was longest ago goes next."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: list[ClipQueue] = []
        """The queues that are not empty."""
        self._num_turns = 0

    @property
    def is_idle(self) -> bool:
        return not self._queues

    def submit(self, queue: ClipQueue, clip: BacklogClip) -> None:
        with self._changed:
            queue.add(clip)
            if queue not in self._queues:
                self._queues.append(queue)
            self._changed.notify_all()

    def is_done(self, queue: ClipQueue) -> bool:
        with self._changed:
            return queue.is_empty

    def repeat_open_event(self, queue: ClipQueue) -> None:
        """Reports a waiting open event again, so that the server does not close it."""
        with self._changed:
            if queue.analysis and not queue.is_in_turn:
                queue.analysis.events.repeat()

    def close(self, queue: ClipQueue) -> None:
        """Drops the camera's clips, and returns once its turn is over."""
        with self._changed:
            queue.is_closed = True
            self._changed.wait_for(lambda: not queue.is_in_turn)
            queue.current, queue.waiting = None, []
            if queue in self._queues:
                self._queues.remove(queue)
        queue.finish()

    def run(self, stop: threading.Event, on_progress: Callable[[], None]) -> None:
        """Analyses clips until `stop` is set. Several threads may run it at once."""
        while not stop.is_set():
            self.take_turn(IDLE_POLL_S)
            on_progress()

    def take_turn(self, timeout_s: float = 0.0) -> bool:
        """Gives one camera its turn. Returns whether any was waiting."""
        with self._changed:
            if not (ready := self._changed.wait_for(self._ready, timeout_s)):
                return False
            queue = min(ready, key=lambda each: each.last_turn)
            self._num_turns += 1
            queue.is_in_turn, queue.last_turn = True, self._num_turns
            clip = queue.current = queue.current or queue.waiting.pop(0)
            is_hurried = any(each.waiting for each in self._queues)
        try:
            queue.analyse(clip, is_hurried)
        except Exception:
            log.exception("Analysing a clip of %s failed, so the rest of it is skipped", queue.key)
            queue.abandon(clip)
        with self._changed:
            queue.is_in_turn, queue.current = False, clip if clip.packets else None
            if queue.is_empty:
                self._queues.remove(queue)
            self._changed.notify_all()
        return True

    def _ready(self) -> list[ClipQueue]:
        return [queue for queue in self._queues if not (queue.is_in_turn or queue.is_closed)]
