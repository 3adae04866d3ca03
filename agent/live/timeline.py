"""Turns one camera's reports into spans of time. It touches no file and no row."""

from dataclasses import dataclass, replace

from agent.clock import from_unix
from agent.spans import Span
from agent.store.health import STALE_AFTER
from agent.store.tables import SpanState
from camera.live.reports import HEARTBEAT_S, LinkReport, SightReport

LAPSE_S = 3 * HEARTBEAT_S
MAX_UNSTORED = 2000
_SIGHTS = {
    "clear": SpanState.WATCHED,
    "frozen": SpanState.FROZEN,
    "covered": SpanState.COVERED,
    "unanalysed": SpanState.UNANALYSED,
}
_STATES = {"clear": "watching", "frozen": "frozen", "covered": "covered", "unanalysed": "not_analysed"}


@dataclass(frozen=True, slots=True)
class Timeline:
    first_link_s: float | None = None
    link: LinkReport | None = None
    sight: SightReport | None = None
    unstored: tuple[tuple[SpanState, Span], ...] = ()

    @property
    def current_sight(self) -> SightReport | None:
        if self.link is None or self.sight is None or not self.link.is_online:
            return None
        return self.sight if self.link.at_s - self.sight.until_s <= STALE_AFTER.total_seconds() else None

    @property
    def state(self) -> str:
        if self.link is None:
            return "down"
        if not self.link.is_online:
            return "offline"
        return _STATES[sight.sight] if (sight := self.current_sight) else "not_analysed"

    @property
    def is_recording(self) -> bool:
        return self.link is not None and self.link.is_online and self.link.recording_fault is None

    @property
    def faults(self) -> list[str]:
        link, sight = self.link, self.current_sight
        if link is None:
            return []
        # The recorder tries to write only while packets come, so an offline camera's recording fault is old.
        found = (link.fault, link.recording_fault if link.is_online else None, sight.fault if sight else None)
        return [fault for fault in found if fault]

    def with_sight(self, report: SightReport) -> "Timeline":
        return replace(self, sight=report).with_span(_SIGHTS[report.sight], report.since_s, report.until_s)

    def with_link(self, report: LinkReport) -> "Timeline":
        before, after = self.link, replace(self, link=report)
        if before is None:
            return replace(after, first_link_s=report.at_s)
        has_restarted = before.received_until_s is not None and report.received_until_s is None
        if has_restarted or report.at_s - before.at_s > LAPSE_S:
            return after.with_span(SpanState.DOWN, before.at_s, report.at_s)
        if before.recording_fault or report.recording_fault:
            after = after.with_span(SpanState.NOT_RECORDED, before.at_s, report.at_s)
        if before.is_online and report.is_online:
            return after.with_span(SpanState.ONLINE, before.at_s, report.at_s)
        # Silence takes a while to be sure of, and began with the last packet.
        since_s = (
            min(before.at_s, report.received_until_s or before.at_s) if before.is_online else before.at_s
        )
        return after.with_span(SpanState.OFFLINE, since_s, report.at_s)

    def with_span(self, state: SpanState, since_s: float, until_s: float) -> "Timeline":
        if until_s <= since_s:
            return self  # The clock was set back.
        span, others = Span(from_unix(since_s), from_unix(until_s)), []
        for entry in self.unstored:
            if entry[0] is state and entry[1].touches(span):
                span = span.joined(entry[1])
            else:
                others.append(entry)
        # Time of which nothing is stored reads as not watched, so forgetting it all claims nothing false.
        return replace(self, unstored=(*(others if len(others) < MAX_UNSTORED else ()), (state, span)))

    def without(self, stored: "Timeline") -> "Timeline":
        done = set(stored.unstored)
        return replace(self, unstored=tuple(entry for entry in self.unstored if entry not in done))
