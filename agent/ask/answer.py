"""Puts facts into words."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta, tzinfo

from agent.ask.facts import Facts
from agent.ask.query import Intent, Query, Unanswerable
from agent.coverage import Hole
from agent.results import Answer, GapReason, Window
from agent.spans import Span
from agent.vocabulary import KIND_OF_LABEL, Kind
from camera.labels import Label, family

MAX_EVENT_LINES = 10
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
_EVENTS = Kind("event", "events", frozenset())
_WHAT_CAN_BE_ASKED = (
    'You can ask "what happened", "how many people came" or "was there a dog", '
    'with the name of a camera and a time such as "yesterday" or "in the last 2 hours". '
    "To find something by how it looks, use `gatepost search`."
)


def decline(question: Unanswerable) -> Answer:
    return _without_facts(f"{question.reason} {_WHAT_CAN_BE_ASKED}")


def compose(query: Query, facts: Facts | None, zone: tzinfo) -> Answer:
    if facts is None:
        return _without_facts(
            "I cannot say: no footage has been analysed yet. Add some with `gatepost analyze`."
        )
    count = sum(facts.tracks.get(label, 0) for label in query.labels) if query.kinds else facts.num_events
    where = f" on {_listed(query.cameras)}" if query.cameras else ""
    scope = f"{where} {_from_to(facts.window, zone)}"
    if facts.any_analysed:
        lines = [" ".join([_finding(query, facts, count, scope), *_caveats(query, facts, count)])]
        lines += [*_evidence(query, facts, zone), *_holes(facts.holes, zone)]
    else:
        lines = [f"I cannot say: there is no analysed footage{scope}.", *_holes(facts.holes, zone)]
    return Answer(
        answer="\n".join(lines),
        window=Window(start=facts.window.start.astimezone(zone), end=facts.window.end.astimezone(zone)),
        count=count,
        event_ids=[event.event_id for event in facts.cited],
        gaps=[hole.as_gap(zone) for hole in facts.holes],
    )


def _without_facts(text: str) -> Answer:
    return Answer(answer=text, window=None, count=None, event_ids=[], gaps=[])


def _finding(query: Query, facts: Facts, count: int, scope: str) -> str:
    if count == 0:
        things = _listed([kind.many for kind in query.kinds or [_EVENTS]], "or")
        found = f"I saw no {things} in the footage analysed{scope}."
        if query.intent is not Intent.WHETHER:
            return found
        is_partial = any(hole.reason != "not_recorded" for hole in facts.holes)
        return f"{'No, not in what was watched' if is_partial else 'No'}. {found}"
    if query.kinds:
        things = _listed(
            [kind.counted(sum(facts.tracks.get(label, 0) for label in kind.labels)) for kind in query.kinds]
        )
        found = f"I saw {things}{scope}, in {_EVENTS.counted(facts.num_events)}."
    else:
        involving = f", with {_tally(facts.tracks)}" if facts.tracks else ""
        found = f"I saw {_EVENTS.counted(count)}{scope}{involving}."
    return f"Yes. {found}" if query.intent is Intent.WHETHER else found


def _caveats(query: Query, facts: Facts, count: int) -> Iterator[str]:
    if (count if query.kinds else sum(facts.tracks.values())) > 1:
        yield "One that left and came back counts again."
    if query.kinds:
        alike = {other for label in query.labels for other in family(label)} | {Label.UNKNOWN}
        if others := {
            label: number for label, number in facts.tracks.items() if label in alike - query.labels
        }:
            yield f"Not counted, but easily confused: {_tally(others)}."


def _evidence(query: Query, facts: Facts, zone: tzinfo) -> Iterator[str]:
    shown = facts.cited[-MAX_EVENT_LINES:]
    if not shown:
        return
    heading = f"The latest {len(shown)} events:" if len(shown) < facts.num_events else "Events:"
    if query.intent is Intent.LIST:
        yield heading
        dated = facts.window.end - facts.window.start > WEEKDAY_SUFFICES
        for event in shown:
            start = event.start.astimezone(zone)
            day = _day(start) if dated else f"{start:%a}"
            yield f"#{event.event_id} {day} {start:%H:%M:%S}, {event.camera}: {event.description}"
    else:
        yield f"{heading} {', '.join(f'#{event.event_id}' for event in shown)}."


def _holes(holes: Sequence[Hole], zone: tzinfo) -> Iterator[str]:
    for reason, heading in GAP_WORDS.items():
        if chosen := [hole for hole in holes if hole.reason == reason]:
            longest = sorted(chosen, key=lambda hole: hole.span.start - hole.span.end)[:MAX_HOLES_NAMED]
            named = [f"{hole.camera} {_from_to(hole.span, zone)}" for hole in chosen if hole in longest]
            if len(chosen) > len(named):
                named.append(f"and {len(chosen) - len(named):,} more")
            yield f"{heading}: {'; '.join(named)}."


def _tally(tracks: Mapping[Label, int]) -> str:
    return _listed([KIND_OF_LABEL[label].counted(tracks[label]) for label in Label if label in tracks])


def _listed(items: Sequence[str], joint: str = "and") -> str:
    return f"{', '.join(items[:-1])} {joint} {items[-1]}" if len(items) > 1 else items[0]


def _from_to(span: Span, zone: tzinfo) -> str:
    start, end = span.start.astimezone(zone), span.end.astimezone(zone)
    first_zone = f" {start:%Z}" if start.utcoffset() != end.utcoffset() else ""
    last_day = f"{_day(end)} " if start.date() != end.date() else ""
    return f"from {_day(start)} {_time(start)}{first_zone} to {last_day}{_time(end)} {end:%Z}"


def _day(moment: datetime) -> str:
    return f"{moment:%a} {moment.day} {moment:%b %Y}"


def _time(moment: datetime) -> str:
    return f"{moment:%H:%M:%S}".removesuffix(":00")
