"""Answers that set counts side by side: comparisons, the busiest time, and summaries."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, timedelta
from itertools import takewhile

from sqlalchemy import BigInteger, type_coerce
from sqlmodel import Session, col, func, select

from agent.ask.answering.finding import MAX_SHOWN, Finding, evidence
from agent.ask.answering.scope import Scope
from agent.ask.answering.tallies import MAX_CITED, count_up, in_order, tallied, things
from agent.ask.answering.wording import EVENTS, listed
from agent.ask.times.hours import spelt
from agent.ask.times.when import Hours, Stretch, When, whole_days
from agent.results import Figure
from agent.spans import Span, without
from agent.store.sieve import Sieve
from agent.store.tables import EPOCH, MICROSECOND, EventRow

HOUR = timedelta(hours=1)
SLOT = timedelta(minutes=15)
"""Every zone's hours begin on one."""
MAX_TIES_NAMED = 3
MOST_DAYS_CHARTED = 62

Key = int | date | str
"""An hour of the day, a day, or a camera."""


def compared(session: Session, first: Scope, second: Scope) -> Finding:
    sides = [(scope, count_up(session, scope)) for scope in (first, second)]
    if blind := [scope for scope, found in sides if not (scope.coverage.any_analysed or found.tracks)]:
        return Finding(f"I cannot compare: there is no analysed footage{blind[0]}.")
    difference = sides[0][1].count - sides[1][1].count
    verdict = f"{abs(difference):,} {'more' if difference > 0 else 'fewer'}" if difference else "as many"
    counted = ", against ".join(f"{things(scope, found)}{scope}" for scope, found in sides)
    text = f"I saw {counted}: {verdict} in the first."
    lengths = [sum((span.end - span.start for span in scope.sieve.spans), timedelta()) for scope, _ in sides]
    if min(lengths) < 0.9 * max(lengths):
        text += " The two times are not equally long."
    if first.sieve.lines:
        text += " That counts each crossing, whoever made it."
    cited = list(dict.fromkeys(each for _, found in sides for each in found.cited))
    shown = evidence(session, dict.fromkeys(sides[0][1].cited[-MAX_SHOWN:]), "tracked", first.zone)
    figures = [
        Figure(label=f"{things(scope, found).partition(' ')[2]}{scope}", count=found.count)
        for scope, found in sides
    ]
    return Finding(
        text, sides[0][1].count, cited, shown, sides[0][1].num_events, is_brief=True, figures=figures
    )


def busiest(session: Session, scope: Scope) -> Finding:
    query, counts = scope.query, _counts(session, scope, scope.query.per)
    if not counts:
        return tallied(session, scope)
    watched = set[Key]()
    for key in takewhile(lambda _: query.per != "hour" or len(watched) < 24, _watched(scope)):
        watched.add(key)
    # An hour in which a camera was down is not thereby a quiet one.
    choices = (watched or counts) if query.wants_least else counts
    best = (min if query.wants_least else max)(counts[key] for key in choices)
    winners = sorted(key for key in choices if counts[key] == best)
    what = listed([kind.many for kind in query.subject.kinds or [EVENTS]])
    ties = [_label(key) for key in winners[1:]]
    text = (
        f"The {'quietest' if query.wants_least else 'busiest'} {query.per} for {what}{scope} "
        f"was {_label(winners[0])}, with {best:,}."
    )
    if ties:
        others = listed(ties) if len(ties) <= MAX_TIES_NAMED else f"{len(ties):,} others"
        text += f" As many were seen for {others}."
    cited = list(in_order(session, _narrowed(scope, winners[0]), MAX_CITED))[::-1] if best else []
    shown = evidence(session, dict.fromkeys(cited[-MAX_SHOWN:]), "tracked", scope.zone)
    figures = [Figure(label=_label(key), count=counts[key]) for key in sorted({*watched, *counts})]
    return Finding(text, best, cited, shown, len(cited), is_brief=True, figures=figures)


def summarised(session: Session, scope: Scope) -> Finding:
    finding = tallied(session, scope)
    if finding.num_events < 2:
        return finding
    text, cameras, hours = finding.text, _counts(session, scope, "camera"), _counts(session, scope, "hour")
    if len(cameras) > 1:
        text += f" By camera: {listed([f'{name} {count:,}' for name, count in cameras.most_common()])}."
    if len(hours) > 1 and (top := hours.most_common(2))[0][1] > top[1][1]:
        text += f" The busiest hour was {_label(top[0][0])}, with {top[0][1]:,}."
    return replace(
        finding, text=text, figures=[Figure(label=str(name), count=n) for name, n in cameras.most_common()]
    )


def charted(session: Session, scope: Scope, finding: Finding) -> Finding:
    """Adds a count's figures, by hour within a day and else by day, if they add up to it."""
    window, per = scope.window, "hour" if scope.window.end - scope.window.start <= 25 * HOUR else "day"
    counts = _counts(session, scope, per)
    if finding.figures or not counts or counts.total() != finding.count:
        return finding
    moments = (window.start + n * SLOT for n in range(-((window.start - window.end) // SLOT)))
    if window.end - window.start > MOST_DAYS_CHARTED * 24 * HOUR:
        keys = sorted(counts)
    else:
        keys = list(dict.fromkeys([*(_key(at, scope, per) for at in moments), *counts]))
    figures = [Figure(label=_label(key), count=counts[key]) for key in keys]
    return replace(finding, figures=figures) if len(figures) <= MOST_DAYS_CHARTED + 1 else finding


def _counts(session: Session, scope: Scope, per: str) -> Counter[Key]:
    """Each counts once, where it began."""
    rows, counts = scope.sieve.matches().subquery(), Counter[Key]()
    if per == "camera":
        by_camera = select(EventRow.camera_id, func.count()).join(rows, rows.c.event_id == EventRow.id)
        found = sorted(session.exec(by_camera.group_by(col(EventRow.camera_id))))
        return Counter({scope.cameras[key]: n for key, n in found})
    seasons = (scope.window.end - timedelta(days=90 * n) for n in range(4))
    is_on_the_hour = not any((at.astimezone(scope.zone).utcoffset() or HOUR) % HOUR for at in seasons)
    size, first = HOUR if is_on_the_hour else SLOT, scope.window.start
    slot = type_coerce(rows.c.start_at, BigInteger) // (size // MICROSECOND)
    for number, count in sorted(session.exec(select(slot.label("slot"), func.count()).group_by("slot"))):
        counts[_key(max(EPOCH + number * size, first), scope, per)] += count
    return counts


def _key(at: datetime, scope: Scope, per: str) -> Key:
    return at.astimezone(scope.zone).hour if per == "hour" else at.astimezone(scope.zone).date()


def _watched(scope: Scope) -> Iterator[Key]:
    """Those that were seen whole at least once."""
    holes, per = [hole for hole in scope.coverage.holes if hole.reason != "not_recorded"], scope.query.per
    if per == "camera":
        yield from set(scope.cameras.values()) - {hole.camera for hole in holes}
        return
    for span in without(scope.window, scope.sieve.spans, [hole.span for hole in holes]):
        step = timedelta(hours=1 if per == "hour" else 12)
        for at in (span.start + n * step for n in range((span.end - span.start) // step + 1)):
            local = at.astimezone(scope.zone)
            start = at - timedelta(minutes=local.minute, seconds=local.second, microseconds=local.microsecond)
            unit = Stretch(start, start + step) if per == "hour" else whole_days(local.date(), 1, scope.zone)
            if unit.start and unit.end and span.start <= unit.start and unit.end <= span.end:
                yield _key(at, scope, per)


def _narrowed(scope: Scope, key: Key) -> Sieve:
    sieve, window = scope.sieve, scope.window
    if isinstance(key, str):
        return replace(sieve, camera_ids=tuple(each for each, name in scope.cameras.items() if name == key))
    footage = scope.footage or window
    last = min(window.end, footage.end)
    stretch = Stretch(max(window.start, footage.start, last - timedelta(days=700)), last)
    when = (
        When((stretch,), Hours.of(key, key + 1))
        if isinstance(key, int)
        else When((whole_days(key, 1, scope.zone),))
    )
    parts: list[Span] = without(
        window, when.spans(None, window.end, scope.zone), without(window, [window], sieve.spans)
    )
    return replace(sieve, spans=tuple(parts) or sieve.spans)


def _label(key: Key) -> str:
    if isinstance(key, int):
        return spelt(Hours.of(key, key + 1))
    return key if isinstance(key, str) else f"{key:%a} {key.day} {key:%b %Y}"
