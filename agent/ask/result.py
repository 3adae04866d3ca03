"""What a handler found, and the answer that is made from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import time, timedelta

from sqlmodel import Session

from agent.ask.gaps import describe_gaps, summarise_gaps
from agent.ask.schemas import Answer
from agent.ask.scope import QueryScope
from agent.ask.wording import format_span
from agent.language.vocabulary import EVENTS
from agent.query.question import Intent
from agent.schemas import Evidence, Figure
from agent.search.service import EvidenceStatus, as_window, load_evidence
from agent.times import Span, subtract_spans, total_seconds
from common.text import as_sentence, format_datetime, format_list, format_weekday_time

MAX_SHOWN = 10
MAX_CAMERAS_NAMED = 3
MAX_WEEKDAY_WINDOW = timedelta(days=6)
"""In a longer window a weekday may occur twice, so events are listed with their dates."""
_HEADINGS: dict[EvidenceStatus, str] = {"tracked": "Events", "confirmed": "Confirmed", "possible": "Possible"}


@dataclass(frozen=True, slots=True)
class QueryResult:
    """What a handler found."""

    headline: str
    count: int | None = None
    event_ids: Sequence[int] = ()
    shown: Sequence[Evidence] = ()
    details: Sequence[str] = ()
    """Sentences that support or qualify the headline."""
    is_brief: bool = False
    """Whether the answer lists only the ids of its events."""
    figures: Sequence[Figure] = ()
    seconds: float | None = None
    value: float | None = None
    time_of_day: time | None = None
    notes: Sequence[str] = ()
    num_events: int = 0
    """How many events matched, if that is more than `event_ids` can hold."""

    def citing(self, session: Session, scope: QueryScope, event_ids: Sequence[int]) -> "QueryResult":
        """Returns a copy that is based on these events, oldest first, and shows the latest of them."""
        shown = load_evidence(session, dict.fromkeys(event_ids[-MAX_SHOWN:]), "tracked", scope.zone)
        return replace(self, event_ids=event_ids, shown=shown)


def not_watched(scope: QueryScope, count: int | None = 0) -> QueryResult:
    """The result for a scope with no analysed footage."""
    return QueryResult(f"I cannot say: there is no analysed footage{scope.where}{scope.when}.", count)


def build_answer(result: QueryResult, scopes: Sequence[QueryScope]) -> Answer:
    """Makes the answer from a result, adding its events, its window and its gaps.

    A comparison has several scopes.
    """
    question, zone = scopes[0].question, scopes[0].zone
    spans = sorted({span for scope in scopes for span in scope.spans})
    window = Span(spans[0].start, max(span.end for span in spans))
    gaps = list(dict.fromkeys(gap for scope in scopes for gap in scope.coverage.gaps))
    cameras = list(dict.fromkeys(name for scope in scopes for name in scope.cameras.values()))
    asked = subtract_spans(window, spans, ())
    backlog = max(scope.backlog for scope in scopes)
    details = [" ".join(result.details)] if result.details else []
    parts = f", in {len(asked):,} separate periods" if len(asked) > 1 else ""
    searched = format_list(cameras) if len(cameras) <= MAX_CAMERAS_NAMED else f"{len(cameras)} cameras"
    details.append(f"Searched {searched} {format_span(window, zone)}{parts}.")
    if backlog:
        details.append(f"Tracked, but not yet described or indexed: {EVENTS.format_count(backlog)}.")
    if question.export and result.shown:
        first = result.shown[0].event_id
        details.append(
            f"To keep it: `gatepost protect {first}`, and `gatepost export clip.mp4 --event {first}`."
        )
    headline, gap_summary = (
        as_sentence(result.headline),
        summarise_gaps(gaps, total_seconds(asked), len(cameras)),
    )
    answer = Answer(
        answer="\n".join(
            filter(None, [headline, *_event_lines(result, window, question.intent), *details, gap_summary])
        ),
        headline=headline,
        details=details,
        gap_summary=gap_summary,
        gap_details=list(describe_gaps(gaps, zone)),
        window=as_window(window, zone),
        count=result.count,
        event_ids=list(result.event_ids),
        gaps=[gap.as_gap(zone) for gap in gaps],
        intent=question.intent,
        windows=[as_window(span, zone) for span in spans],
        evidence=list(result.shown),
        figures=list(result.figures),
        seconds=result.seconds,
        value=result.value,
        time_of_day=result.time_of_day,
        backlog=backlog,
    )
    return answer.with_notes([*result.notes, *dict.fromkeys(note for each in scopes for note in each.notes)])


def _event_lines(result: QueryResult, window: Span, intent: Intent) -> Iterator[str]:
    """Yields the lines that cite the events."""
    format_at = format_datetime if window.end - window.start > MAX_WEEKDAY_WINDOW else format_weekday_time
    for status, heading in _HEADINGS.items():
        if not (shown := [each for each in result.shown if each.status == status]):
            continue
        if len(result.shown) < max(len(result.event_ids), result.num_events):
            which = "first" if intent is Intent.FIRST else "latest"
            heading = f"The {which} {len(shown)} {'possible events' if status == 'possible' else 'events'}"
        if result.is_brief:
            yield f"{heading}: {', '.join(f'#{each.event_id}' for each in shown)}."
            continue
        if status != "tracked" or heading != _HEADINGS[status]:
            yield f"{heading}:"
        for each in shown:
            yield f"#{each.event_id} {format_at(each.at, seconds=True)}, {each.camera}: {each.description}"
