"""Answers about what is known only by its looks. Search finds candidates, and the model checks them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from sqlmodel import col, select

from agent.ask.answering.finding import MAX_SHOWN, Finding, Status, evidence
from agent.ask.answering.scope import Scope
from agent.ask.answering.wording import EVENTS, length, moment
from agent.ask.query import Intent
from agent.jobs.executor import Executor
from agent.looking.claims import question_of
from agent.looking.judge import CONFIRMED, UNSURE, Judge
from agent.looking.stored import check_hit
from agent.results import Evidence
from agent.search.finder import Hit, search
from agent.search.similar import LOOKS_ALIKE, Sample, similar
from agent.site import Site
from agent.store.sieve import read_ids
from agent.store.tables import EventRow
from camera.labels import Label, family
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MOST_CHECKED = MAX_SHOWN
MOST_MISSES = 4
"""In a row. The candidates only get less likely."""
UNCHECKED_OFFERED = 3


def sighted(site: Site, judge: Judge, scope: Scope) -> Finding:
    subject = scope.query.subject
    # The detector confuses kin, and the model is about to look for itself.
    labels = frozenset(other for label in subject.labels for other in (*family(label), Label.UNKNOWN))
    sieve = replace(scope.sieve, labels=labels)
    with site.database.read() as session:
        total = len(read_ids(session, sieve.matches().subquery().c.event_id))
    if not (total or scope.coverage.any_analysed):
        return Finding(f"I cannot say: there is no analysed footage{scope}.", 0)
    found = search(site.database, judge.executor, subject.description, sieve, MOST_CHECKED) if total else None
    weights, notes = _check(site, judge, scope, found.hits if found else [], labels)
    sure = [hit for hit, weight in weights.items() if weight is not None and weight >= CONFIRMED]
    others = [hit for hit, weight in weights.items() if weight is None or -UNSURE < weight < CONFIRMED]
    confirmed, possible = _shown(site, sure, "confirmed"), _shown(site, others, "possible")
    checked = sum(weight is not None for weight in weights.values())
    text = _verdict(scope, len(confirmed), len(possible), is_thorough=checked == total)
    if checked:
        which = "the" if checked == total else f"the {checked} likeliest of"
        text += f" I looked again at {which} {EVENTS.counted(total)}."
    if not (subject.kinds or confirmed):
        notes.append("I have pictures only of times when something moved.")
    if subject.role or subject.name:
        notes.append(f'I cannot tell whether any of these is "{subject.role or subject.name}".')
    return _shaped(site, scope, Finding(text, len(confirmed), notes=notes), confirmed, possible)


def lookalikes(
    site: Site, executor: Executor, scope: Scope, sample: Sample, of: str, besides: Sequence[int]
) -> Finding:
    """Never more than possible: two white vans look the same."""
    hits = similar(
        site,
        executor,
        sample,
        replace(scope.sieve, labels=frozenset()),
        MAX_SHOWN + len(besides),
        LOOKS_ALIKE,
    )
    possible = _shown(site, [hit for hit in hits if hit.event_id not in besides][:MAX_SHOWN], "possible")
    if not possible:
        if not scope.coverage.any_analysed:
            return Finding(f"I cannot say: there is no analysed footage{scope}.")
        return Finding(
            f"I found nothing that looks like {of}{scope}. From another side or in other light, I "
            "could miss it."
        )
    amount = (
        f"at least {EVENTS.counted(len(possible))}"
        if len(possible) == MAX_SHOWN
        else EVENTS.counted(len(possible))
    )
    text = (
        f"Possibly. Something looks like {of} in {amount}{scope}. That goes by looks alone, so it may be "
        "another."
    )
    return _shaped(site, scope, Finding(text), [], possible)


def _shown(site: Site, hits: Sequence[Hit], status: Status) -> list[Evidence]:
    moments = {hit.event_id: hit.at for hit in sorted(hits, key=lambda hit: hit.at)}
    with site.database.read() as session:
        return evidence(session, moments, status, site.zone)


def _check(
    site: Site, judge: Judge, scope: Scope, hits: Sequence[Hit], labels: frozenset[Label]
) -> tuple[dict[Hit, float | None], list[str]]:
    """None stands for one that the model could not check."""
    question, weights, misses = question_of(scope.query.subject.description), dict[Hit, float | None](), 0
    try:
        for hit in hits:
            if (weight := check_hit(site, judge, hit, question, labels)) is not None:
                weights[hit], misses = weight, misses + 1 if weight <= -UNSURE else 0
            if misses == MOST_MISSES:
                break
    except ModelError as error:
        log.warning("Candidates go unchecked: %s", error)
        weights |= dict.fromkeys([hit for hit in hits if hit not in weights][:UNCHECKED_OFFERED])
        return weights, [f"The model could not check these, so they are only the nearest: {error}"]
    return weights, []


def _verdict(scope: Scope, confirmed: int, possible: int, *, is_thorough: bool) -> str:
    what, is_closed = f'"{scope.query.subject.description}"', scope.query.intent is Intent.WHETHER
    is_doubtful = scope.query.subject.role or scope.query.subject.name
    if confirmed:
        more = f", and it is possible in {possible} more" if possible else ""
        amount = f"{'at least ' * (not is_thorough)}{EVENTS.counted(confirmed)}"
        return (
            f"{('Possibly. ' if is_doubtful else 'Yes. ') * is_closed}I found {what} "
            f"in {amount}{scope}{more}."
        )
    if possible:
        return (
            f"{'Possibly. ' * is_closed}I could not confirm {what}{scope}, but it is possible "
            f"in {EVENTS.counted(possible)}."
        )
    lead = (
        "No. " if is_thorough and not scope.is_partial and scope.query.subject.kinds else "Not that I found. "
    )
    return f"{lead * is_closed}There is no match for {what} in the footage analysed{scope}."


def _shaped(
    site: Site, scope: Scope, finding: Finding, confirmed: list[Evidence], possible: list[Evidence]
) -> Finding:
    """To what the question wanted of them."""
    intent, shown, text, seconds = scope.query.intent, confirmed + possible, finding.text, None
    best = confirmed or possible
    if best and intent in (Intent.FIRST, Intent.LAST):
        shown = [best[0 if intent is Intent.FIRST else -1]]
        text += f" Of those, the {intent} was at {moment(shown[0].at, scope.zone)}."
    elif best and intent is Intent.HOW_LONG:
        with site.database.read() as session:
            rows = select(EventRow.start_at, EventRow.end_at).where(
                col(EventRow.id).in_(each.event_id for each in best)
            )
            total = sum((end - start for start, end in session.exec(rows)), timedelta())
        text, seconds = (
            f"{text} In all, {'they' if best[1:] else 'it'} lasted {length(total)}.",
            total.total_seconds(),
        )
    event_ids = [each.event_id for each in sorted(shown, key=lambda each: each.at)]
    return replace(finding, text=text, shown=shown, event_ids=event_ids, seconds=seconds)
