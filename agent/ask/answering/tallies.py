"""Answers that the tracks alone can give: what, how many, whether, when and for how long."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import BigInteger, type_coerce
from sqlmodel import Session, col, func, select

from agent.ask.answering.finding import MAX_SHOWN, Finding, evidence
from agent.ask.answering.scope import Scope
from agent.ask.answering.wording import EVENTS, length, listed, moment, tally
from agent.ask.query import Intent
from agent.store.sieve import Sieve, joined_ids, split_ids
from agent.store.tables import CrossingRow, StayRow, TrackRow
from camera.labels import Label, family

MAX_CITED = 1000


@dataclass(frozen=True, slots=True)
class Tally:
    tracks: Mapping[Label, int]
    """Of every label, whether or not it was asked about. At a line, these are crossings."""
    num_events: int
    count: int
    cited: list[int]
    """Oldest first; the latest `MAX_CITED` if there are more."""


def count_up(session: Session, scope: Scope) -> Tally:
    sieve, anything = scope.sieve, replace(scope.sieve, labels=frozenset())
    by_label = select(TrackRow.label, func.count(), joined_ids(col(TrackRow.event_id))).where(
        *anything.tracks()
    )
    if sieve.lines:
        by_label = by_label.join(CrossingRow).where(*sieve.crossings())
    rows = session.exec(by_label.group_by(TrackRow.label).order_by(TrackRow.label)).all()
    tracks, cited = {Label(label): count for label, count, _ in rows}, in_order(session, sieve, MAX_CITED)
    if sieve.is_about_tracks:
        num_events = len(
            split_ids(" ".join(ids for label, _, ids in rows if label in (sieve.labels or tracks)))
        )
    else:
        num_events = session.exec(select(func.count()).select_from(sieve.matches().subquery())).one()
    is_of_tracks = (sieve.labels or sieve.lines) and not scope.query.counts_events
    count = (
        sum(n for label, n in tracks.items() if label in (sieve.labels or tracks))
        if is_of_tracks
        else num_events
    )
    return Tally(tracks, num_events, count, list(cited)[::-1])


def in_order(session: Session, sieve: Sieve, limit: int, *, latest_first: bool = True) -> dict[int, datetime]:
    """Events, each with the start of its first match in that order."""
    rows, found = sieve.matches().subquery(), dict[int, datetime]()
    ordered = select(rows.c.event_id, rows.c.start_at).order_by(
        rows.c.start_at.desc() if latest_first else rows.c.start_at
    )
    for most in (4 * limit, 64 * limit, None):  # A limit spares a sort, but a crowd has many tracks.
        fetched = session.exec(ordered.limit(most)).all()
        for event_id, start in fetched:
            if len(found) < limit:
                found.setdefault(event_id, start)
        if len(found) == limit or len(fetched) != most:
            break
    return found


def tallied(session: Session, scope: Scope) -> Finding:
    query, found = scope.query, count_up(session, scope)
    if not (scope.coverage.any_analysed or found.tracks):
        return Finding(f"I cannot say: there is no analysed footage{scope}.", 0)
    if not found.num_events:
        return Finding(" ".join([_nothing(scope), *_caveats(session, scope, found)]), 0)
    if query.intent in (Intent.FIRST, Intent.LAST):
        finding = _one_end(session, scope)
    else:
        shown = evidence(session, dict.fromkeys(found.cited[-MAX_SHOWN:]), "tracked", scope.zone)
        text = " ".join([_something(scope, found), *_caveats(session, scope, found)])
        is_brief = query.intent in (Intent.COUNT, Intent.WHETHER) and not query.subject.role
        finding = Finding(text, found.count, found.cited, shown, found.num_events, is_brief)
    if query.intent is Intent.HOW_LONG:
        finding = _timed(session, scope, finding)
    if query.subject.ignored and query.intent is not Intent.WHETHER:
        finding = replace(finding, notes=[f'I could not check "{query.subject.ignored}", and left it out.'])
    if not query.subject.role:
        return finding
    doubt = f'I cannot tell who is who, so any of these, or none, may be "{query.subject.role}".'
    shown = [each.model_copy(update={"status": "possible"}) for each in finding.shown]
    return replace(finding, text=f"{finding.text} {doubt}", count=None, shown=shown)


def things(scope: Scope, found: Tally) -> str:
    """Such as "2 people and 1 car"."""
    kinds = scope.query.subject.kinds
    if kinds:
        return listed(
            [kind.counted(sum(found.tracks.get(label, 0) for label in kind.labels)) for kind in kinds]
        )
    return tally(found.tracks) if scope.sieve.lines and found.tracks else EVENTS.counted(found.num_events)


def _nothing(scope: Scope) -> str:
    wanted = listed([kind.many for kind in scope.query.subject.kinds or [EVENTS]], "or")
    text = f"I saw no {wanted} in the footage analysed{scope}."
    if scope.query.intent is not Intent.WHETHER:
        return text
    return f"{'No, not in what was watched' if scope.is_partial else 'No'}. {text}"


def _something(scope: Scope, found: Tally) -> str:
    subject = scope.query.subject
    if subject.kinds or scope.sieve.lines:
        text = f"I saw {things(scope, found)}{scope}, in {EVENTS.counted(found.num_events)}."
    else:
        text = (
            f"I saw {things(scope, found)}{scope}{f', with {tally(found.tracks)}' if found.tracks else ''}."
        )
    if scope.query.intent is not Intent.WHETHER:
        return text
    if subject.ignored:
        return f'I cannot check "{subject.ignored}". {text}'
    if found.count < scope.query.least:
        return f"{'No, not in what was watched' if scope.is_partial else 'No'}. {text}"
    if subject.needs_all and not all(kind.labels & found.tracks.keys() for kind in subject.kinds):
        return f"Only in part. {text}"
    return f"{'Possibly' if subject.role else 'Yes'}. {text}"


def _caveats(session: Session, scope: Scope, found: Tally) -> Iterator[str]:
    sieve = scope.sieve
    if sieve.lines and found.count:
        yield "That counts each crossing, whoever made it."
    elif (found.count if sieve.labels else sum(found.tracks.values())) > 1:
        yield "One that left and came back counts again."
    alike = {other for label in sieve.labels for other in (*family(label), Label.UNKNOWN)} - sieve.labels
    if others := {label: number for label, number in found.tracks.items() if label in alike}:
        yield f"Not counted, but easily confused: {tally(others)}."
    if (
        not found.count
        and (sieve.zones or sieve.lines)
        and in_order(session, replace(sieve, zones=(), lines=()), 1)
    ):
        yield (
            "There were some elsewhere in the picture, and a zone or line counts only from when it was drawn."
        )


def _one_end(session: Session, scope: Scope) -> Finding:
    is_last = scope.query.intent is Intent.LAST
    found = in_order(session, scope.sieve, min(scope.query.how_few, MAX_SHOWN), latest_first=is_last)
    shown = evidence(session, dict(sorted(found.items(), key=lambda pair: pair[1])), "tracked", scope.zone)
    what, which = (
        listed([kind.one for kind in scope.query.subject.kinds or [EVENTS]], "or"),
        scope.query.intent,
    )
    text = f"The {which} {what} that I saw{scope} was at {moment(next(iter(found.values())), scope.zone)}."
    return Finding(text, len(shown), [each.event_id for each in shown], shown)


def _timed(session: Session, scope: Scope, finding: Finding) -> Finding:
    sieve = scope.sieve
    rows: Any = sieve.matches()
    if sieve.zones:
        rows = select(StayRow.start_at, StayRow.end_at).join(TrackRow).where(*sieve.tracks(), *sieve.stays())
    elif sieve.lines:
        rows = select(col(TrackRow.start_at), col(TrackRow.end_at)).where(*sieve.tracks())
    found = rows.subquery().c
    micros = type_coerce(found.end_at, BigInteger) - type_coerce(found.start_at, BigInteger)
    first, last, total, count = session.exec(
        select(func.min(found.start_at), func.max(found.end_at), func.sum(micros), func.count())
    ).one()
    in_view = timedelta(microseconds=int(total))
    ends = f"first seen at {moment(first, scope.zone)}, and last at {moment(last, scope.zone)}"
    if count == 1:
        text = f"For {length(in_view)}: {ends}."
    else:
        text = (
            f"For {length(in_view)} in all, over {count:,} appearances: {ends}, which "
            f"is {length(last - first)} later."
        )
    return replace(finding, text=f"{text} {finding.text}", seconds=in_view.total_seconds())
