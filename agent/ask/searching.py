"""A search as it is asked for: by words, by an event or by a picture, with its filters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from sqlmodel import Session

from agent.ask.answering.finding import as_window, evidence
from agent.ask.known_names import read_setting
from agent.ask.reading.places import NAME, mark_names, without_places
from agent.ask.reading.words import split_among
from agent.ask.times.days import mark_days
from agent.ask.times.phrases import take_time
from agent.ask.times.when import BadTime
from agent.coverage import all_footage
from agent.errors import BadInput
from agent.jobs.executor import Executor
from agent.results import Match, Matches
from agent.search.finder import Hit, search
from agent.search.named_things import sample_of_name
from agent.search.similar import Sample, sample_of_event, similar
from agent.site import Site
from agent.spans import Span
from agent.store.cameras import camera_names, named_camera
from agent.store.sieve import Sieve
from camera.labels import Label
from camera.names import fold


@dataclass(frozen=True, slots=True)
class Filters:
    cameras: Sequence[str] = ()
    span: Span | None = None
    labels: Sequence[Label] = ()


def by_words(site: Site, executor: Executor, text: str, filters: Filters, limit: int) -> Matches:
    with site.database.read() as session:
        text, sieve, sample = _narrowed(site, session, text, _sieve(session, filters), site.clock())
    if sample:
        return _matches(site, similar(site, executor, sample, sieve, limit), sieve, [])
    found = search(site.database, executor, text, sieve, limit)
    return _matches(site, found.hits, sieve, found.warnings)


def by_likeness(site: Site, executor: Executor, like: int | bytes, filters: Filters, limit: int) -> Matches:
    """`like` is an event's id, or a picture."""
    with site.database.read() as session:
        sieve = _sieve(session, filters)
    sample = sample_of_event(site, like, filters.labels) if isinstance(like, int) else Sample([like])
    hits = [hit for hit in similar(site, executor, sample, sieve, limit + 1) if hit.event_id != like]
    return _matches(site, hits[:limit], sieve, [])


def _sieve(session: Session, filters: Filters) -> Sieve:
    cameras = tuple(named_camera(session, name).id for name in filters.cameras)
    return Sieve(cameras, (filters.span,) if filters.span else (), frozenset(filters.labels))


def _narrowed(
    site: Site, session: Session, text: str, sieve: Sieve, now: datetime
) -> tuple[str, Sieve, Sample | None]:
    """Takes cameras and days out of the words. With no day, "at night" says how the picture looks."""
    names = read_setting(site, session, now).names
    ids = {fold(name): key for key, name in camera_names(session).items()}
    words, where, name = mark_names(typed := " ".join(split_among(text, names)), names)
    if where.cameras and not sieve.camera_ids:
        cameras = tuple(ids.get(fold(each), 0) for each in where.cameras)
        sieve = replace(sieve, camera_ids=cameras, zones=where.zones, lines=where.lines)
    try:
        if mark_days(words, now, site.zone)[1] and not sieve.spans:
            timed = take_time(words, now, site.zone)
            spans = (
                timed.when.spans(all_footage(session, ids.values(), now), now, site.zone)
                if timed.when
                else []
            )
            words, sieve = timed.rest, replace(sieve, spans=tuple(spans) or (Span(now, now),))
    except BadTime as error:
        raise BadInput(str(error)) from error
    rest = without_places(words.replace(NAME, ""))
    return text if rest in (typed, "") else rest, sieve, sample_of_name(site, session, name) if name else None


def _matches(site: Site, hits: Sequence[Hit], sieve: Sieve, warnings: list[str]) -> Matches:
    with site.database.read() as session:
        found = evidence(session, {hit.event_id: hit.at for hit in hits}, "possible", site.zone)
        cameras = [name for key, name in camera_names(session).items() if key in sieve.camera_ids]
    window = as_window(Span(sieve.spans[0].start, sieve.spans[-1].end), site.zone) if sieve.spans else None
    results = [Match(**each.model_dump(exclude={"status"})) for each in found]
    return Matches(results=results, warnings=warnings, window=window, cameras=cameras)
