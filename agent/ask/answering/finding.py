"""What was found for a query, and the whole answer that is made of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from typing import Literal

from sqlmodel import Session, col, select

from agent.ask.answering.scope import Scope
from agent.ask.answering.wording import EVENTS, day, from_to
from agent.coverage import Hole
from agent.results import Answer, Evidence, Figure, GapReason, Window
from agent.spans import Span
from agent.store.tables import CameraRow, EventRow

MAX_SHOWN = 10
MAX_HOLES_NAMED = 3
# In a longer window a weekday may come twice.
WEEKDAY_SUFFICES = timedelta(days=6)
GAP_WORDS: dict[GapReason, str] = {
    "offline": "Camera offline",
    "frozen": "Picture frozen",
    "covered": "Camera covered",
    "down": "Gatepost not running",
    "not_watched": "Not watched",
    "not_analysed": "Not analysed",
    "expired": "Events no longer kept",
    "not_recorded": "Watched but not recorded",
}

Status = Literal["tracked", "confirmed", "possible"]
_HEADINGS: dict[Status, str] = {"tracked": "Events", "confirmed": "Confirmed", "possible": "Possible"}


@dataclass(frozen=True, slots=True)
class Finding:
    text: str
    count: int | None = None
    event_ids: Sequence[int] = ()
    shown: Sequence[Evidence] = ()
    num_events: int = 0
    """Of which `shown` may be only the latest."""
    is_brief: bool = False
    """Whether its events get only their numbers."""
    figures: Sequence[Figure] = ()
    seconds: float | None = None
    notes: Sequence[str] = ()


def evidence(
    session: Session, moments: Mapping[int, datetime | None], status: Status, zone: tzinfo
) -> list[Evidence]:
    """In the order given, without any that retention has removed meanwhile."""
    rows = select(EventRow.id, CameraRow.name, EventRow.start_at, EventRow.description).join(CameraRow)
    found = {
        key: Evidence(
            event_id=key,
            camera=camera,
            at=(moments[key] or start).astimezone(zone),
            description=text,
            status=status,
        )
        for key, camera, start, text in session.exec(rows.where(col(EventRow.id).in_(moments)))
    }
    return [found[key] for key in moments if key in found]


def compose(finding: Finding, scopes: Sequence[Scope]) -> Answer:
    """A comparison has two scopes."""
    query, zone = scopes[0].query, scopes[0].zone
    spans = sorted({span for scope in scopes for span in scope.sieve.spans})
    window = Span(spans[0].start, max(span.end for span in spans))
    holes = list(dict.fromkeys(hole for scope in scopes for hole in scope.coverage.holes))
    notes, backlog = [*finding.notes, *query.notes], max(scope.backlog for scope in scopes)
    lines = [
        finding.text,
        *_events(finding, window),
        *filter(None, [" ".join(notes)]),
        *name_holes(holes, zone),
    ]
    if backlog:
        lines.append(f"Tracked, but not yet described or indexed: {EVENTS.counted(backlog)}.")
    if query.wants_export and finding.shown:
        first = finding.shown[0].event_id
        lines.append(
            f"To keep it: `gatepost protect {first}`, and `gatepost export clip.mp4 --event {first}`."
        )
    return Answer(
        answer="\n".join(lines),
        window=as_window(window, zone),
        count=finding.count,
        event_ids=list(finding.event_ids),
        gaps=[hole.as_gap(zone) for hole in holes],
        intent=query.intent,
        windows=[as_window(span, zone) for span in spans],
        evidence=list(finding.shown),
        figures=list(finding.figures),
        seconds=finding.seconds,
        backlog=backlog,
        notes=notes,
    )


def as_window(span: Span, zone: tzinfo) -> Window:
    return Window(start=span.start.astimezone(zone), end=span.end.astimezone(zone))


def name_holes(holes: Sequence[Hole], zone: tzinfo) -> Iterator[str]:
    for reason, heading in GAP_WORDS.items():
        if chosen := [hole for hole in holes if hole.reason == reason]:
            longest = sorted(chosen, key=lambda hole: hole.span.start - hole.span.end)[:MAX_HOLES_NAMED]
            named = [f"{hole.camera} {from_to(hole.span, zone)}" for hole in chosen if hole in longest]
            if len(chosen) > len(named):
                named.append(f"and {len(chosen) - len(named):,} more")
            yield f"{heading}: {'; '.join(named)}."


def _events(finding: Finding, window: Span) -> Iterator[str]:
    for status, heading in _HEADINGS.items():
        if not (shown := [each for each in finding.shown if each.status == status]):
            continue
        if len(finding.shown) < finding.num_events:
            heading = f"The latest {len(shown)} {'possible ' * (status == 'possible')}events"
        if finding.is_brief:
            yield f"{heading}: {', '.join(f'#{each.event_id}' for each in shown)}."
            continue
        yield f"{heading}:"
        for each in shown:
            date = day(each.at) if window.end - window.start > WEEKDAY_SUFFICES else f"{each.at:%a}"
            yield f"#{each.event_id} {date} {each.at:%H:%M:%S}, {each.camera}: {each.description}"
