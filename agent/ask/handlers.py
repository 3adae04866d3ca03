"""One handler for each kind of question.

To add a kind, add an `Intent` in `agent.language.query`, its patterns to `INTENT_PATTERNS` in
`agent.language.intents`, and its handler to `HANDLERS` here.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from sqlmodel import Session

from agent.ask import counts, visual
from agent.ask.result import QueryResult, QueryScope, build_answer, find_scope
from agent.context import AppContext
from agent.errors import NotFound
from agent.language.query import Intent, Query, QuerySubject
from agent.language.vocabulary import KIND_OF_LABEL
from agent.schemas import Answer, CameraStatus, Figure, Window
from agent.search.engine import images_of_event
from agent.search.service import as_window, images_of_name
from agent.status import camera_status
from agent.times import Span
from agent.vision.vqa import YesNoScorer
from common.text import format_count, format_duration

_CAMERA_STATES = {
    "watching": "is being watched",
    "offline": "is offline",
    "frozen": "has a frozen picture",
    "covered": "is covered",
    "not_analysed": "is online, but is not being analysed",
    "down": "is not being watched, since Gatepost is not running",
}

NO_FOOTAGE = "I cannot say: no footage has been analysed yet. Add some with `gatepost analyze`."


@dataclass(frozen=True, slots=True)
class QuestionContext:
    """What a handler needs besides its query."""

    app: AppContext
    scorer: YesNoScorer
    vision: visual.LiveVision
    now: datetime
    wants_chart: bool
    on_window: Callable[[Window], None]
    """Called with the time that will be searched, as soon as that is known."""

    def scope(self, query: Query) -> QueryScope:
        """Resolves a query's cameras and time. Raises `NotFound` if there is no footage."""
        with self.app.database.read() as session:
            scope = find_scope(session, query, self.now, self.app.zone)
        if scope is None:
            raise NotFound(NO_FOOTAGE)
        self.on_window(as_window(scope.window, self.app.zone))
        return scope


def _answer_events(ctx: QuestionContext, query: Query) -> Answer:
    scope = ctx.scope(query)
    return build_answer(_find(ctx, scope, counts.answer_from_tracks), [scope])


def _answer_count(ctx: QuestionContext, query: Query) -> Answer:
    scope = ctx.scope(query)
    result = _find(ctx, scope, counts.answer_from_tracks)
    if ctx.wants_chart:
        with ctx.app.database.read() as session:
            result = counts.with_chart(session, scope, result)
    return build_answer(result, [scope])


def _answer_compare(ctx: QuestionContext, query: Query) -> Answer:
    assert query.versus
    first, second = ctx.scope(query), ctx.scope(query.versus)
    with ctx.app.database.read() as session:
        return build_answer(counts.compare(session, first, second), [first, second])


def _answer_busiest(ctx: QuestionContext, query: Query) -> Answer:
    scope = ctx.scope(query)
    return build_answer(_find(ctx, scope, counts.find_busiest), [scope])


def _answer_summary(ctx: QuestionContext, query: Query) -> Answer:
    scope = ctx.scope(query)
    return build_answer(_find(ctx, scope, counts.summarise), [scope])


def _answer_now(ctx: QuestionContext, query: Query) -> Answer:
    if name := query.subject.name:  # A live view can only be searched for that kind of object.
        with ctx.app.database.read() as session:
            label = images_of_name(ctx.app, session, name).label
        query = replace(query, subject=QuerySubject((KIND_OF_LABEL[label],) if label else (), name=name))
    return visual.answer_live(ctx.app, ctx.scorer, ctx.vision, query, ctx.now)


def _answer_health(ctx: QuestionContext, query: Query) -> Answer:
    is_about_now = bool(query.question)
    if is_about_now and (cameras := [each for each in camera_status(ctx.app) if query.where.has(each.name)]):
        return Answer(
            answer="\n".join(map(_describe_camera, cameras)),
            window=as_window(Span(ctx.now, ctx.now), ctx.app.zone),
            count=sum(each.state == "watching" for each in cameras),
            intent=query.intent,
        )
    scope = ctx.scope(query)
    return build_answer(_find_outages(scope), [scope])


def _answer_inspect(ctx: QuestionContext, query: Query) -> Answer:
    scope = ctx.scope(query)
    return build_answer(visual.inspect_events(ctx.app, ctx.scorer, scope), [scope])


def _answer_similar(ctx: QuestionContext, query: Query) -> Answer:
    scope, event_id = ctx.scope(replace(query, event_ids=())), query.event_ids[0]
    images = images_of_event(ctx.app, event_id, query.subject.labels)
    target = f"the {KIND_OF_LABEL[images.label].one if images.label else 'scene'} of #{event_id}"
    result = visual.find_similar(ctx.app, ctx.scorer.inference, scope, images, target)
    return build_answer(result, [scope])


HANDLERS: dict[Intent, Callable[[QuestionContext, Query], Answer]] = {
    Intent.LIST: _answer_events,
    Intent.WHETHER: _answer_events,
    Intent.FIRST: _answer_events,
    Intent.LAST: _answer_events,
    Intent.HOW_LONG: _answer_events,
    Intent.COUNT: _answer_count,
    Intent.COMPARE: _answer_compare,
    Intent.BUSIEST: _answer_busiest,
    Intent.SUMMARISE: _answer_summary,
    Intent.NOW: _answer_now,
    Intent.HEALTH: _answer_health,
    Intent.INSPECT: _answer_inspect,
    Intent.SIMILAR: _answer_similar,
}


def _find(
    ctx: QuestionContext, scope: QueryScope, from_tracks: Callable[[Session, QueryScope], QueryResult]
) -> QueryResult:
    """Finds a named or described subject by its appearance, and any other with `from_tracks`."""
    subject = scope.query.subject
    if subject.name:
        with ctx.app.database.read() as session:
            images = images_of_name(ctx.app, session, subject.name)
        result = visual.find_similar(ctx.app, ctx.scorer.inference, scope, images, f'"{subject.name}"')
        if subject.description:
            return replace(result, notes=[f'I did not check "{subject.description}".'])
        return result
    if subject.description:
        return visual.find_by_description(ctx.app, ctx.scorer, scope)
    with ctx.app.database.read() as session:
        return from_tracks(session, scope)


def _find_outages(scope: QueryScope) -> QueryResult:
    """Counts outages. Time before a camera was added, or whose events have expired, is not one."""
    outages = [gap for gap in scope.coverage.gaps if gap.reason not in ("not_watched", "expired")]
    if not outages:
        if not scope.coverage.any_analysed:
            return QueryResult(f"I cannot say: nothing was watched{scope}.", 0)
        qualifier = ", in what was watched" if scope.unwatched else ""
        return QueryResult(f"There was no outage{scope}{qualifier}.", 0, seconds=0)
    total_s = sum((gap.span.end - gap.span.start for gap in outages), timedelta()).total_seconds()
    verb = "was" if len(outages) == 1 else "were"
    text = (
        f"There {verb} {format_count(len(outages), 'outage')}{scope}, for {format_duration(total_s)} in all."
    )
    by_camera = Counter(gap.camera for gap in outages)
    figures = [Figure(label=name, count=count) for name, count in by_camera.items()]
    return QueryResult(text, len(outages), figures=figures, seconds=total_s)


def _describe_camera(camera: CameraStatus) -> str:
    text = f"{camera.name} {_CAMERA_STATES[camera.state]}"
    if camera.online:
        text += ", and is recording" if camera.recording else ", but is not recording"
    return " ".join([f"{text}.", *camera.faults])
