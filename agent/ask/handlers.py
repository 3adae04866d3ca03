"""One handler for each kind of question. CONTRIBUTING.md says how to add a kind."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from sqlmodel import Session, col, select

from agent.ask import comparisons, counts, durations, live, system, totals, visual
from agent.ask.fields import LISTING, needs_every_event, unknown_names
from agent.ask.inspection import inspect_events
from agent.ask.result import QueryResult, build_answer
from agent.ask.schemas import Answer
from agent.ask.scope import QueryScope, find_scope
from agent.ask.usual_time import find_usual_time
from agent.context import AppContext
from agent.db.tables import CameraRow, EventRow
from agent.errors import BadInput, NotFound
from agent.language.vocabulary import KIND_OF_LABEL
from agent.query.calendar import period_of_days
from agent.query.filter import Filter
from agent.query.names import watching_cameras
from agent.query.question import Intent, Question
from agent.query.reading import ParseContext
from agent.schemas import Window
from agent.search.engine import QueryImages, images_of_event
from agent.search.service import as_window, images_of_name
from agent.times import Span
from agent.vision.vqa import YesNoScorer
from camera.types import Label
from common.text import as_sentence, format_list

NO_FOOTAGE = "I cannot say: no footage has been analysed yet. Add some with `gatepost analyze`."


@dataclass(frozen=True, slots=True)
class QuestionContext:
    """What a handler needs besides its question."""

    app: AppContext
    site: ParseContext
    scorer: YesNoScorer
    vision: live.LiveVision
    system: system.SystemState
    wants_chart: bool
    on_window: Callable[[Window], None]
    """Called with the time that will be searched, as soon as that is known."""

    def scope(self, question: Question) -> QueryScope:
        """Resolves a question's cameras and time. Raises `NotFound` if there is no footage."""
        with self.app.database.read() as session:
            scope = find_scope(session, question, self.site)
        if scope is None:
            raise NotFound(NO_FOOTAGE)
        self.on_window(as_window(scope.window, self.app.zone))
        return scope

    def compute(self, scope: QueryScope, find: Callable[[Session, QueryScope], QueryResult]) -> Answer:
        """Answers from the database alone."""
        with self.app.database.read() as session:
            return build_answer(find(session, scope), [scope])

    def examples(self, names: tuple[str, ...]) -> list[QueryImages]:
        with self.app.database.read() as session:
            return [images_of_name(self.app, session, name) for name in names]


def _answer_events(ctx: QuestionContext, question: Question) -> Answer:
    scope = ctx.scope(question)
    if question.condition:
        return build_answer(visual.find_by_description(ctx.app, ctx.scorer, scope), [scope])

    def find(session: Session, scope: QueryScope) -> QueryResult:
        intent, per = question.intent, question.per
        if intent is Intent.HOW_LONG:
            return durations.find_duration(session, scope)
        if per and intent in (Intent.FIRST, Intent.LAST):
            return totals.first_or_last_by_group(session, scope, per)
        if per:
            return totals.count_by_group(session, scope, per)
        if intent is Intent.SUMMARISE:
            return totals.summarise(session, scope)
        result = counts.answer_from_tracks(session, scope)
        return (
            totals.with_chart(session, scope, result)
            if ctx.wants_chart and intent is Intent.COUNT
            else result
        )

    return ctx.compute(scope, find)


def _answer_compare(ctx: QuestionContext, question: Question) -> Answer:
    if question.versus == "trend":
        return ctx.compute(ctx.scope(question), comparisons.find_trend)
    if isinstance(question.versus, Filter):
        first = ctx.scope(question)
        second = ctx.scope(question.changed(**dict(question.versus.as_filter()), event_ids=()))
        with ctx.app.database.read() as session:
            return build_answer(comparisons.compare(session, first, second), [first, second])
    if question.periods or question.mode or question.event_ids:
        return ctx.compute(ctx.scope(question), comparisons.compare_with_usual)
    today = period_of_days(ctx.site.now.astimezone(ctx.site.zone).date(), 1, ctx.site.zone)
    answer = ctx.compute(ctx.scope(question.changed(periods=[today])), comparisons.compare_with_usual)
    return answer.with_notes(["I took that to mean today."])


def _answer_busiest(ctx: QuestionContext, question: Question) -> Answer:
    return ctx.compute(ctx.scope(question), totals.find_busiest)


def _answer_average(ctx: QuestionContext, question: Question) -> Answer:
    return ctx.compute(ctx.scope(question), totals.find_average)


def _answer_typical_time(ctx: QuestionContext, question: Question) -> Answer:
    return ctx.compute(ctx.scope(question), find_usual_time)


def _answer_absent(ctx: QuestionContext, question: Question) -> Answer:
    if per := question.per:
        return ctx.compute(
            ctx.scope(question), lambda session, scope: totals.find_empty_groups(session, scope, per)
        )
    # Here `dwell_s` is the shortest empty stretch, and does not select tracks.
    scope, shortest_s = ctx.scope(question.changed(dwell_s=0)), question.dwell_s
    return ctx.compute(
        scope, lambda session, scope: durations.find_empty_stretches(session, scope, shortest_s)
    )


def _answer_now(ctx: QuestionContext, question: Question) -> Answer:
    if question.names and not (question.labels or unknown_names(question, ctx.site.names)):
        # A live view can only be searched for that kind of object.
        question = question.changed(
            labels=[each.label for each in ctx.examples(question.names) if each.label]
        )
    cameras = watching_cameras(question, ctx.site.names) if question.zones else question.cameras
    if question.event_ids and not cameras:
        with ctx.app.database.read() as session:
            of_events = select(CameraRow.name).join(EventRow).where(col(EventRow.id).in_(question.event_ids))
            cameras = tuple(filter(question.has_camera, session.exec(of_events)))
    return live.answer_live(ctx.app, ctx.scorer, ctx.vision, question.changed(cameras=cameras), ctx.site.now)


def _answer_health(ctx: QuestionContext, question: Question) -> Answer:
    now = ctx.site.now
    match question.topic:
        case "outages":
            scope = ctx.scope(question)
            return build_answer(system.find_outages(scope), [scope])
        case "cameras":
            answer = system.describe_cameras(ctx.app, question)
        case "storage":
            answer = system.describe_storage(ctx.app, now)
        case "status":
            answer = system.describe_health(ctx.system.health(), question)
        case "mode":
            answer = system.describe_mode(ctx.app, now)
        case "rules":
            cameras = question.selected_cameras(ctx.site.names.cameras)
            answer = system.describe_rules(ctx.system.rules(), ctx.system.schedules(), cameras)
    return answer.model_copy(
        update={"intent": question.intent, "window": as_window(Span(now, now), ctx.app.zone)}
    )


def _answer_inspect(ctx: QuestionContext, question: Question) -> Answer:
    scope = ctx.scope(question)
    return build_answer(inspect_events(ctx.app, ctx.scorer, scope), [scope])


def _answer_similar(ctx: QuestionContext, question: Question) -> Answer:
    scope, event_ids = ctx.scope(question.changed(event_ids=())), question.event_ids[: visual.MAX_EXAMPLES]
    examples = [images_of_event(ctx.app, each, frozenset(question.selected_labels)) for each in event_ids]
    noun = KIND_OF_LABEL[examples[0].label].one if examples[0].label else "scene"
    target = f"the {noun} of {format_list([f'#{each}' for each in event_ids], 'or')}"
    return build_answer(visual.find_similar(ctx.app, ctx.scorer.inference, scope, examples, target), [scope])


HANDLERS: dict[Intent, Callable[[QuestionContext, Question], Answer]] = {
    Intent.LIST: _answer_events,
    Intent.COUNT: _answer_events,
    Intent.WHETHER: _answer_events,
    Intent.FIRST: _answer_events,
    Intent.LAST: _answer_events,
    Intent.HOW_LONG: _answer_events,
    Intent.SUMMARISE: _answer_events,
    Intent.COMPARE: _answer_compare,
    Intent.BUSIEST: _answer_busiest,
    Intent.AVERAGE: _answer_average,
    Intent.TYPICAL_TIME: _answer_typical_time,
    Intent.ABSENT: _answer_absent,
    Intent.NOW: _answer_now,
    Intent.HEALTH: _answer_health,
    Intent.INSPECT: _answer_inspect,
    Intent.SIMILAR: _answer_similar,
}


def answer_question(ctx: QuestionContext, question: Question) -> Answer:
    """Runs the question's handler, unless it is about someone or something with a name."""
    if not (question.names or question.except_names) or question.intent is Intent.NOW:
        return HANDLERS[question.intent](ctx, question)
    if unknown := unknown_names(question, ctx.site.names):
        return _answer_about_someone(ctx, question, unknown)
    return _answer_by_likeness(ctx, question)


def _quoted(names: list[str] | tuple[str, ...]) -> str:
    return format_list([f'"{name}"' for name in names], "or")


def _answer_about_someone(ctx: QuestionContext, question: Question, names: list[str]) -> Answer:
    """Lists who was seen as only possible, with no count, because nobody can be recognised."""
    is_listing = not needs_every_event(question)
    intent = question.intent if is_listing and question.intent is not Intent.WHETHER else Intent.LIST
    labels = question.labels or (() if question.except_labels else (Label.PERSON,))
    scope = ctx.scope(question.changed(intent=intent, labels=labels, per=None, measure="objects"))
    if question.condition:
        found = visual.find_by_description(ctx.app, ctx.scorer, scope)
    else:
        with ctx.app.database.read() as session:
            find = durations.find_duration if intent is Intent.HOW_LONG else counts.answer_from_tracks
            found = find(session, scope)
    result = QueryResult(
        f"{found.headline} I cannot tell who is who, so I could not pick out {_quoted(names)}."
    )
    if found.shown:
        doubt = f"I cannot tell who is who, so any of these, or none, may be {_quoted(names)}."
        result = QueryResult(
            f"Possibly. {doubt}" if question.intent is Intent.WHETHER else doubt,
            event_ids=found.event_ids,
            shown=[each.model_copy(update={"status": "possible"}) for each in found.shown],
            details=[as_sentence(found.headline), *found.details],
        )
    return build_answer(replace(result, notes=found.notes), [scope]).model_copy(
        update={"intent": question.intent}
    )


def _answer_by_likeness(ctx: QuestionContext, question: Question) -> Answer:
    names = question.names or question.except_names
    if question.intent not in LISTING or needs_every_event(question):
        raise BadInput(f"Of {_quoted(names)} I can say only when something like it was seen.")
    scope, find = ctx.scope(question), visual.find_similar if question.names else visual.find_unlike
    result = find(ctx.app, ctx.scorer.inference, scope, ctx.examples(names), _quoted(names))
    unchecked = [*filter(None, [question.condition]), *(question.except_names if question.names else ())]
    notes = [f"I did not check {_quoted(unchecked)}."] if unchecked else []
    return build_answer(replace(result, notes=notes), [scope])
