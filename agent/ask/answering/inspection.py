"""Answers what no description says, from another look at an event's pictures."""

import re
from collections import Counter
from collections.abc import Callable

from agent.ask.answering.finding import Finding, evidence
from agent.ask.answering.scope import Scope
from agent.ask.answering.tallies import in_order, tallied
from agent.ask.reading.references import IT
from agent.describe.subjects import is_monochrome
from agent.describe.tidy import action_in, clothing_in, colour_in
from agent.describe.writer import COLOUR, DOING, MAX_TOKENS, WEARING
from agent.footage.pictures import masked_activity
from agent.looking.judge import CONFIRMED, Judge, Verdict
from agent.search.similar import main_track
from agent.site import Site
from camera.activity import Activity, Track
from camera.labels import Label
from vlm_engine import Question

MOST_EVENTS = 3
MOST_VIEWS = 2
LOADS = (
    "a box or parcel",
    "a bag",
    "a backpack",
    "a phone",
    "a bottle or cup",
    "an umbrella",
    "a tool or stick",
)
_TENSES = {"was": "is", "were": "is", "are": "is", "did": "does", "do": "does", "had": "has", "have": "has"}


def inspected(site: Site, judge: Judge, scope: Scope) -> Finding:
    with site.database.read() as session:
        ids = list(in_order(session, scope.sieve, MOST_EVENTS + 1))
        if not ids:
            return tallied(session, scope)
        shown = evidence(session, dict.fromkeys(ids[:MOST_EVENTS][::-1]), "tracked", scope.zone)
    lines = []
    for each in shown:
        with site.database.read() as session:
            activity = masked_activity(site, session, each.event_id)
        track = main_track(activity, scope.sieve.labels) or main_track(activity)
        reply = _reply(judge, scope.query.question, activity, track) if track else "I have no close view."
        which = " That is of the most prominent." * (
            track is not None and sum(t.label == track.label for t in activity.tracks) > 1
        )
        lines.append(f"{f'#{each.event_id}: ' * (len(shown) > 1)}{reply}{which}")
    lines.append(
        f"I looked again at {'the latest events' if ids[MOST_EVENTS:] else 'the pictures'}{scope}. "
        "The model can be wrong."
    )
    return Finding(("\n" if shown[1:] else " ").join(lines), None, [each.event_id for each in shown], shown)


def said(verdict: Verdict) -> str:
    if verdict.answer is None:
        return "I cannot tell."
    if abs(verdict.evidence) < CONFIRMED:
        return "Probably." if verdict.answer else "Probably not."
    return "Yes." if verdict.answer else "No."


def _reply(judge: Judge, asked: str, activity: Activity, track: Track) -> str:
    """The model's own words pass the same filters as a description's, so they hold no name and no motive."""
    crops, thing = (
        [crop.jpeg for crop in track.crops[:MOST_VIEWS]],
        "object" if track.label is Label.UNKNOWN else track.label,
    )

    def read(prompt: str, tidy: Callable[[str], str | None], form: str) -> str:
        replies = (judge.executor.generate(prompt, [crop], MAX_TOKENS, judge.priority).text for crop in crops)
        return (
            form.format(phrase)
            if (phrase := next(filter(None, map(tidy, replies)), None))
            else "I cannot tell."
        )

    if not asked.startswith("what"):
        first, _, rest = asked.replace(IT, f"the {thing}").partition(" ")
        question = f"{_TENSES.get(first, first).title()} {rest}?"
        frame = min(activity.frames, key=lambda each: abs(each.at_s - track.crops[0].at_s), default=None)
        return said(Verdict(judge.weigh_views(question, frame.jpeg if frame else None, crops, lambda: None)))
    if re.search(r"carry|hold", asked):
        return _load(judge, crops)
    if re.search(r"\bdo(?:ing)?$", asked):
        return read(DOING.format(thing), action_in, f"The {thing} seems to be {{}}.")
    if activity.frames and is_monochrome(activity.frames[0]):
        return "The picture is infrared or grey, so it shows no true colours."
    if track.label is Label.PERSON:
        return read(WEARING, clothing_in, "The person seems to be wearing {}.")
    return read(COLOUR.format(thing), colour_in, f"The {thing} looks {{}}.")


def _load(judge: Judge, crops: list[bytes]) -> str:
    beliefs, question = Counter[str](), Question("What is the person carrying?", ("nothing", *LOADS))
    for crop in crops:
        beliefs.update(judge.executor.choose([question], [crop], judge.priority)[0].probabilities)
    likeliest = max(LOADS, key=beliefs.__getitem__)
    weight = judge.weigh_views(f"Is the person carrying {likeliest}?", None, crops, lambda: None)
    return (
        f"{'It looks like' if weight >= CONFIRMED else 'Possibly'} {likeliest}."
        if weight > 0
        else "Nothing that I can make out."
    )
