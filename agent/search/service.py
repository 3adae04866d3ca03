"""Search requests, and the named objects that they can ask for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from datetime import datetime, tzinfo
from functools import reduce
from typing import Literal

from sqlmodel import Session, col, delete, select

from agent.context import AppContext
from agent.db.cameras import camera_names, require_camera
from agent.db.events import event_row
from agent.db.filters import EventFilter
from agent.db.tables import CameraRow, EventRow, ReferenceImageRow
from agent.errors import BadInput, NotFound
from agent.inference.requests import InferenceClient
from agent.language.day_parser import mark_days
from agent.language.entities import (
    NAME,
    KnownNames,
    ParseContext,
    mark_names,
    tokenize_with_names,
    without_places,
)
from agent.language.time_filter import TimeParseError
from agent.language.time_parser import take_time
from agent.language.vocabulary import KIND_OF_WORD, split_words
from agent.media.clips import load_masked_event, privacy_masks
from agent.schemas import Evidence, Match, Matches, NamedObject, Window
from agent.search.engine import (
    MAX_QUERY_IMAGES,
    QueryImages,
    SearchHit,
    images_of_event,
    search_similar,
    search_text,
)
from agent.status import footage_span
from agent.times import Span
from camera.names import fold, is_plain_text
from camera.snapshots import CROP_MARGIN, square_around
from camera.types import Box, DetectedEvent, Label, TrackedObject, family
from camera.zones import covered_pixels

EvidenceStatus = Literal["tracked", "confirmed", "possible"]

MAX_NAMES = 200
MAX_NAME_CHARS = 100
_GRID = (360, 640)


def load_evidence(
    session: Session, moments: Mapping[int, datetime | None], status: EvidenceStatus, zone: tzinfo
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


def as_window(span: Span, zone: tzinfo) -> Window:
    return Window(start=span.start.astimezone(zone), end=span.end.astimezone(zone))


# MERGED
# A search as it is asked for: by words, by an event or by a picture, with its filters.


@dataclass(frozen=True, slots=True)
class SearchFilters:
    cameras: Sequence[str] = ()
    span: Span | None = None
    labels: Sequence[Label] = ()


def search_by_text(
    ctx: AppContext, inference: InferenceClient, text: str, filters: SearchFilters, limit: int
) -> Matches:
    with ctx.database.read() as session:
        text, sieve, sample = _take_filters(ctx, session, text, _event_filter(session, filters), ctx.clock())
    if sample:
        return _to_matches(ctx, search_similar(ctx, inference, sample, sieve, limit), sieve, [])
    found = search_text(ctx.database, inference, text, sieve, limit)
    return _to_matches(ctx, found.hits, sieve, found.warnings)


def search_by_example(
    ctx: AppContext, inference: InferenceClient, like: int | bytes, filters: SearchFilters, limit: int
) -> Matches:
    """`like` is an event's id, or a picture."""
    with ctx.database.read() as session:
        sieve = _event_filter(session, filters)
    sample = images_of_event(ctx, like, filters.labels) if isinstance(like, int) else QueryImages([like])
    hits = [hit for hit in search_similar(ctx, inference, sample, sieve, limit + 1) if hit.event_id != like]
    return _to_matches(ctx, hits[:limit], sieve, [])


def _event_filter(session: Session, filters: SearchFilters) -> EventFilter:
    cameras = tuple(require_camera(session, name).id for name in filters.cameras)
    return EventFilter(cameras, (filters.span,) if filters.span else (), frozenset(filters.labels))


def _take_filters(
    ctx: AppContext, session: Session, text: str, sieve: EventFilter, now: datetime
) -> tuple[str, EventFilter, QueryImages | None]:
    """Takes cameras and days out of the words. With no day, "at night" says how the picture looks."""
    names = load_parse_context(ctx, session, now).names
    ids = {fold(name): key for key, name in camera_names(session).items()}
    words, where, name = mark_names(typed := " ".join(tokenize_with_names(text, names)), names)
    if where.cameras and not sieve.camera_ids:
        cameras = tuple(ids.get(fold(each), 0) for each in where.cameras)
        sieve = replace(sieve, camera_ids=cameras, zones=where.zones, lines=where.lines)
    try:
        if mark_days(words, now, ctx.zone)[1] and not sieve.spans:
            timed = take_time(words, now, ctx.zone)
            spans = (
                timed.when.spans(footage_span(session, ids.values(), now), now, ctx.zone)
                if timed.when
                else []
            )
            words, sieve = timed.rest, replace(sieve, spans=tuple(spans) or (Span(now, now),))
    except TimeParseError as error:
        raise BadInput(str(error)) from error
    rest = without_places(words.replace(NAME, ""))
    return text if rest in (typed, "") else rest, sieve, images_of_name(ctx, session, name) if name else None


def _to_matches(
    ctx: AppContext, hits: Sequence[SearchHit], sieve: EventFilter, warnings: list[str]
) -> Matches:
    with ctx.database.read() as session:
        found = load_evidence(session, {hit.event_id: hit.at for hit in hits}, "possible", ctx.zone)
        cameras = [name for key, name in camera_names(session).items() if key in sieve.camera_ids]
    window = as_window(Span(sieve.spans[0].start, sieve.spans[-1].end), ctx.zone) if sieve.spans else None
    results = [Match(**each.model_dump(exclude={"status"})) for each in found]
    return Matches(results=results, warnings=warnings, window=window, cameras=cameras)


# MERGED
# Things that an owner has named, such as "our car".


def give_name(ctx: AppContext, name: str, event_id: int, place: int | None) -> NamedObject:
    """Naming it again adds a view of it, and drops the oldest past `MAX_QUERY_IMAGES`."""
    name, folded = " ".join(name.split()), _fold(name)
    if not folded or len(name) > MAX_NAME_CHARS or not is_plain_text(name):
        raise BadInput(f"a name needs a letter or digit, and at most {MAX_NAME_CHARS} printable characters")
    if folded in KIND_OF_WORD:
        raise BadInput(f'"{name}" means any {KIND_OF_WORD[folded].one}: try "our {name}"')
    with ctx.database.write() as session:
        earlier = _references(session, folded)
        kinds = [KIND_OF_WORD[word] for word in folded.split() if word in KIND_OF_WORD]
        labels = {
            kin
            for each in [Label(e.label) for e in earlier] or [*(kinds[-1].labels if kinds else ())]
            for kin in family(each)
        }
        track = _choose_track(load_masked_event(ctx, session, event_id), event_id, place, labels)
        if earlier and track.label not in labels:
            raise BadInput(f"{earlier[0].name} is a {earlier[0].label}, but that is a {track.label}")
        if not earlier and len(list_names(session)) >= MAX_NAMES:
            raise BadInput(f"there may be at most {MAX_NAMES} names")
        for old in [each for each in earlier if each.event_id == event_id] or earlier[: 1 - MAX_QUERY_IMAGES]:
            session.delete(old)
        session.add(
            ReferenceImageRow(
                name=name,
                folded_name=folded,
                label=track.label,
                event_id=event_id,
                camera_id=event_row(session, event_id).camera_id,
                region=list(astuple(_crop_region(track))),
                jpeg=track.crops[0].jpeg,
            )
        )
        return next(each for each in list_names(session) if _fold(each.name) == folded)


def list_names(session: Session) -> list[NamedObject]:
    found: dict[str, NamedObject] = {}
    columns = select(
        ReferenceImageRow.folded_name,
        ReferenceImageRow.name,
        ReferenceImageRow.label,
        ReferenceImageRow.event_id,
    )
    for folded, name, label, event_id in session.exec(columns.order_by(col(ReferenceImageRow.id))):
        found.setdefault(folded, NamedObject(name=name, label=Label(label), event_ids=[])).event_ids.append(
            event_id
        )
    return [found[folded] for folded in sorted(found)]


def forget_name(session: Session, name: str) -> None:
    _require_references(session, name)
    session.exec(delete(ReferenceImageRow).where(col(ReferenceImageRow.folded_name) == _fold(name)))


def images_of_name(ctx: AppContext, session: Session, name: str) -> QueryImages:
    """Without any crop that a privacy mask touches, which may have been drawn since."""
    examples, clear = _require_references(session, name), []
    for each in examples:
        privacy = privacy_masks(ctx, session, session.get_one(CameraRow, each.camera_id).name)
        if not (privacy and covered_pixels(privacy, *_GRID)[Box(*each.region).pixels(_GRID)].any()):
            clear.append(each.jpeg)
    if not clear:
        raise NotFound(f"the pictures of {name} are at a privacy mask: name it again, in another event")
    return QueryImages(clear, Label(examples[0].label))


def _require_references(session: Session, name: str) -> Sequence[ReferenceImageRow]:
    if not (examples := _references(session, _fold(name))):
        raise NotFound(f"nothing is named {name}")
    return examples


def _crop_region(track: TrackedObject) -> Box:
    """Where its crop may have been cut, in a frame of any usual shape."""
    near = sorted(track.path, key=lambda seen: abs(seen.at_s - track.crops[0].at_s))[:2]
    return reduce(
        Box.union,
        (square_around(seen.box, shape, CROP_MARGIN) for seen in near for shape in (_GRID, _GRID[::-1])),
    )


def _choose_track(
    activity: DetectedEvent, event_id: int, place: int | None, labels: set[Label]
) -> TrackedObject:
    tracks = sorted(activity.tracks, key=lambda track: track.start_s)
    if place is not None and not 1 <= place <= len(tracks):
        raise BadInput(f"event {event_id} has tracks 1 to {len(tracks)}, and no track {place}")
    fitting = [tracks[place - 1]] if place else [t for t in tracks if t.label in labels] or tracks
    if len(fitting) > 1:
        choices = ", ".join(f"{n} ({t.label}, from {t.start_s:.0f} s)" for n, t in enumerate(tracks[:10], 1))
        raise BadInput(f"event {event_id} has several tracks, so say which: {choices}")
    if not (fitting and fitting[0].crops):
        raise BadInput(f"event {event_id} has no close view of that")
    return fitting[0]


def _references(session: Session, folded: str) -> Sequence[ReferenceImageRow]:
    return session.exec(
        select(ReferenceImageRow)
        .where(ReferenceImageRow.folded_name == folded)
        .order_by(col(ReferenceImageRow.id))
    ).all()


def _fold(name: str) -> str:
    return " ".join(split_words(name))


# MERGED
# The owner's names, which a question or a rule may use.


def load_parse_context(ctx: AppContext, session: Session, now: datetime) -> ParseContext:
    zones, lines, configs = (
        defaultdict[str, tuple[str, ...]](tuple),
        defaultdict[str, tuple[str, ...]](tuple),
        ctx.camera_configs(),
    )
    for config in configs.values():
        for zone in config.layout.zones:
            zones[zone.name] += (config.name,)
        for line in config.layout.lines:
            lines[line.name] += (config.name,)
    every = [*camera_names(session).values(), *(each.name for each in configs.values())]
    cameras = tuple({fold(name): name for name in every}.values())
    names = KnownNames(cameras, zones, lines, tuple(each.name for each in list_names(session)))
    return ParseContext(names, now, ctx.zone, any(not each.is_folder for each in configs.values()))
