"""Search requests, and the named objects, such as "our car", that a search or a question can ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from datetime import datetime, tzinfo
from functools import reduce
from typing import Literal

from sqlmodel import Session, col, select

from agent.context import AppContext
from agent.db.cameras import require_camera
from agent.db.events import event_row
from agent.db.filters import EventFilter, read_ids
from agent.db.tables import CameraRow, EventRow, ReferenceImageRow
from agent.errors import BadInput, NotFound
from agent.inference.requests import InferenceClient
from agent.known_names import load_parse_context
from agent.language.search import parse_search
from agent.language.vocabulary import KIND_OF_WORD, split_words
from agent.media.clips import load_masked_event, privacy_masks
from agent.query.describe import describe_filter
from agent.query.filter import Filter
from agent.schemas import Evidence, Match, Matches, NamedObject, Window
from agent.search.engine import (
    MAX_QUERY_IMAGES,
    QueryImages,
    SearchHit,
    images_of_event,
    search_phrase,
    search_similar,
    search_text,
)
from agent.selection import select_events
from agent.times import Span
from camera.names import is_plain_text
from camera.snapshots import CROP_MARGIN, square_around
from camera.types import Box, DetectedEvent, Label, TrackedObject, family
from camera.zones import covered_pixels

EvidenceStatus = Literal["tracked", "confirmed", "possible"]

MAX_NAMES = 200
MAX_NAME_CHARS = 100
_GRID = (360, 640)
"""The height and width at which a crop's region is compared with the privacy masks."""


def load_evidence(
    session: Session, moments: Mapping[int, datetime | None], status: EvidenceStatus, zone: tzinfo
) -> list[Evidence]:
    """Loads events in the order given, leaving out any that have been deleted."""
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


def search_by_text(
    ctx: AppContext, inference: InferenceClient, text: str, given: Filter, protected: bool | None, limit: int
) -> Matches:
    """Searches for text. The places, days, exceptions and named object in it are added to the filter."""
    with ctx.database.read() as session:
        said, words = parse_search(text, load_parse_context(ctx, session, ctx.clock()))
        form, understood, warnings = _combine(given, said, ctx.zone)
        _refuse_fields(form, "except_names", "negate_condition")
        if len(form.names) > 1 or (form.names and form.condition):
            raise BadInput("a search can look for one named thing, or for a condition, at a time")
        event_filter, scope = _select(ctx, session, form, protected)
        images = images_of_name(ctx, session, form.names[0]) if form.names else None
    if images:
        hits = _search_similar(ctx, inference, images, event_filter, limit)
    else:
        words = f"{words} {search_phrase(form.condition)}".strip()
        found = search_text(ctx.database, inference, words, event_filter, limit)
        hits, warnings = found.hits, warnings + found.warnings
    return scope.model_copy(
        update={"results": _load(ctx, hits), "warnings": warnings, "understood": understood}
    )


def search_by_example(
    ctx: AppContext,
    inference: InferenceClient,
    like: int | bytes,
    form: Filter,
    protected: bool | None,
    limit: int,
) -> Matches:
    """Searches for events that look like an event, given by id, or like an encoded image."""
    _refuse_fields(form, "names", "except_names", "condition")
    with ctx.database.read() as session:
        event_filter, scope = _select(ctx, session, form, protected)
    images = (
        images_of_event(ctx, like, form.selected_labels) if isinstance(like, int) else QueryImages([like])
    )
    hits = _search_similar(ctx, inference, images, event_filter, limit)
    return scope.model_copy(update={"results": _load(ctx, hits)})


def _combine(given: Filter, said: Filter, zone: tzinfo) -> tuple[Filter, list[str], list[str]]:
    """Adds the parts of `said` that `given` lacks. Also returns those parts, and warnings about the rest."""
    taken = {part.fields: part for part in describe_filter(given, zone)}
    form, understood, warnings = given, [], []
    for part in describe_filter(said, zone):
        if (other := taken.get(part.fields)) is None:
            form = form.changed(**{name: getattr(said, name) for name in part.fields})
            understood.append(str(part))
        elif other != part:
            warnings.append(f'"{part}" in the words was not used, because the filter has "{other}"')
    return form, understood, warnings


def _refuse_fields(form: Filter, *names: str) -> None:
    for name in names:
        if getattr(form, name):
            raise BadInput(f"this search ranks events by likeness, so it cannot use {name}")


def _select(
    ctx: AppContext, session: Session, form: Filter, protected: bool | None
) -> tuple[EventFilter, Matches]:
    """Returns the SQL filter, and an empty result that says which time and cameras are searched."""
    for camera in form.cameras:
        if not ctx.camera_config(camera):
            require_camera(session, camera)
    found, now = select_events(session, form, None, ctx.calendar), ctx.clock()
    latest = max(now, found.footage.end) if found.footage else now
    spans = form.spans(found.footage, latest, ctx.calendar) if form.periods else []
    scope = Matches(
        results=[],
        warnings=[],
        window=as_window(Span(spans[0].start, spans[-1].end), ctx.zone) if spans else None,
        cameras=list(found.cameras.values()) if form.cameras or form.except_cameras else [],
    )
    return replace(found.filter, protected=protected), scope


def _search_similar(
    ctx: AppContext, inference: InferenceClient, images: QueryImages, event_filter: EventFilter, limit: int
) -> list[SearchHit]:
    """Applies the filter's labels first, because `search_similar` replaces them with those of the images."""
    if event_filter.labels and images.label:
        with ctx.database.read() as session:
            ids = tuple(read_ids(session, event_filter.matches().subquery().c.event_id).tolist())
        event_filter = replace(event_filter, event_ids=ids, matches_nothing=not ids)
    return search_similar(ctx, inference, images, event_filter, limit)


def _load(ctx: AppContext, hits: Sequence[SearchHit]) -> list[Match]:
    with ctx.database.read() as session:
        found = load_evidence(session, {hit.event_id: hit.at for hit in hits}, "possible", ctx.zone)
    return [Match(**each.model_dump(exclude={"status"})) for each in found]


def give_name(ctx: AppContext, name: str, event_id: int, track_number: int | None) -> NamedObject:
    """Names a track. Naming it again adds a reference image, and only the latest few are kept."""
    name, folded = " ".join(name.split()), _fold(name)
    if not folded or len(name) > MAX_NAME_CHARS or not is_plain_text(name):
        raise BadInput(f"a name needs a letter or digit, and at most {MAX_NAME_CHARS} printable characters")
    if folded in KIND_OF_WORD:
        raise BadInput(f'"{name}" means any {KIND_OF_WORD[folded].one}: try "our {name}"')
    with ctx.database.write() as session:
        earlier = _references(session, folded)
        kinds = [KIND_OF_WORD[word] for word in folded.split() if word in KIND_OF_WORD]
        # The name's earlier images say what kind of object it is. Failing that, its last noun does.
        expected = {Label(each.label) for each in earlier} or (kinds[-1].labels if kinds else ())
        labels = {similar for label in expected for similar in family(label)}
        track = _choose_track(load_masked_event(ctx, session, event_id), event_id, track_number, labels)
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
        named = found.setdefault(folded, NamedObject(name=name, label=Label(label), event_ids=[]))
        named.event_ids.append(event_id)
    return [found[folded] for folded in sorted(found)]


def forget_name(session: Session, name: str) -> None:
    for reference in _require_references(session, name):
        session.delete(reference)


def images_of_name(ctx: AppContext, session: Session, name: str) -> QueryImages:
    """Returns a named object's reference images, except any that a privacy mask now touches."""
    references, unmasked = _require_references(session, name), []
    for each in references:
        privacy = privacy_masks(ctx, session, session.get_one(CameraRow, each.camera_id).name)
        if not (privacy and covered_pixels(privacy, *_GRID)[Box(*each.region).pixels(_GRID)].any()):
            unmasked.append(each.jpeg)
    if not unmasked:
        raise NotFound(f"the pictures of {name} overlap a privacy mask: name it again, in another event")
    return QueryImages(unmasked, Label(references[0].label))


def _require_references(session: Session, name: str) -> Sequence[ReferenceImageRow]:
    if not (references := _references(session, _fold(name))):
        raise NotFound(f"nothing is named {name}")
    return references


def _crop_region(track: TrackedObject) -> Box:
    """Returns the region that a track's crop can cover, in a landscape or a portrait frame."""
    near = sorted(track.path, key=lambda point: abs(point.at_s - track.crops[0].at_s))[:2]
    return reduce(
        Box.union,
        (square_around(point.box, shape, CROP_MARGIN) for point in near for shape in (_GRID, _GRID[::-1])),
    )


def _choose_track(
    detected: DetectedEvent, event_id: int, track_number: int | None, labels: set[Label]
) -> TrackedObject:
    tracks = sorted(detected.tracks, key=lambda track: track.start_s)
    if track_number is not None and not 1 <= track_number <= len(tracks):
        raise BadInput(f"event {event_id} has tracks 1 to {len(tracks)}, and no track {track_number}")
    candidates = (
        [tracks[track_number - 1]] if track_number else [t for t in tracks if t.label in labels] or tracks
    )
    if len(candidates) > 1:
        choices = ", ".join(f"{n} ({t.label}, from {t.start_s:.0f} s)" for n, t in enumerate(tracks[:10], 1))
        raise BadInput(f"event {event_id} has several tracks, so say which: {choices}")
    if not (candidates and candidates[0].crops):
        raise BadInput(f"event {event_id} has no close view of that")
    return candidates[0]


def _references(session: Session, folded: str) -> Sequence[ReferenceImageRow]:
    return session.exec(
        select(ReferenceImageRow)
        .where(ReferenceImageRow.folded_name == folded)
        .order_by(col(ReferenceImageRow.id))
    ).all()


def _fold(name: str) -> str:
    return " ".join(split_words(name))
