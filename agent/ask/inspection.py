"""Answers a question about the images of stored events, such as what a person wore."""

import re
from collections import Counter
from collections.abc import Callable

from agent.ask.counts import answer_from_tracks, matching_events
from agent.ask.result import QueryResult
from agent.ask.scope import QueryScope
from agent.context import AppContext
from agent.inference.requests import Choose, Generate
from agent.language.vocabulary import split_words
from agent.media.clips import load_masked_event
from agent.search.engine import main_track
from agent.search.service import load_evidence
from agent.vision.captioner import ACTION_PROMPT, CLOTHING_PROMPT, COLOUR_PROMPT, MAX_TOKENS, is_monochrome
from agent.vision.grounding import extract_action, extract_clothing, extract_colour
from agent.vision.vqa import CONFIRMED_SCORE, YesNoScorer, YesNoVerdict
from camera.types import DetectedEvent, Label, TrackedObject
from vlm_engine import Question

MAX_EVENTS = 3
MAX_CROPS = 2
CARRIED_ITEMS = (
    "a box or parcel",
    "a bag",
    "a backpack",
    "a phone",
    "a bottle or cup",
    "an umbrella",
    "a tool or stick",
)
_TENSES = {"was": "is", "were": "is", "are": "is", "did": "does", "do": "does", "had": "has", "have": "has"}

_YES_OR_NO = re.compile(r"(?:is|are|was|were|do|does|did|has|have|had|can|could)\b", re.IGNORECASE)
_PRONOUN = re.compile(r"\b(?:it|he|she|they)\b")
_APPEARANCE = re.compile(r"\b(?:wear|wore|dress|cloth|colou?r|look(?:s|ed)? like|describe)")
_NOT_ANSWERABLE = (
    "From pictures I can answer only yes or no, or say a colour, or what someone wore, carried or did."
)


def takes_yes_or_no(prompt: str) -> bool:
    return bool(_YES_OR_NO.match(prompt))


def with_subject(prompt: str, subject: str) -> str:
    """Rewrites a yes/no question in the present tense, with `subject` in place of "it"."""
    first, _, rest = " ".join(split_words(prompt)).partition(" ")
    rest, has_pronoun = _PRONOUN.subn(lambda _: subject, rest, count=1)
    is_plural = not has_pronoun and first in ("are", "were")
    return f"{'Are' if is_plural else _TENSES.get(first, first).title()} {rest}?"


def inspect_events(ctx: AppContext, scorer: YesNoScorer, scope: QueryScope) -> QueryResult:
    """Answers the question's prompt for the latest matching events."""
    with ctx.database.read() as session:
        ids = list(matching_events(session, scope.filter, MAX_EVENTS + 1))
        if not ids:
            return answer_from_tracks(session, scope)
        shown = load_evidence(session, dict.fromkeys(ids[:MAX_EVENTS][::-1]), "tracked", scope.zone)
    replies = []
    for each in shown:
        with ctx.database.read() as session:
            detected = load_masked_event(ctx, session, each.event_id)
        track = main_track(detected, scope.filter.labels) or main_track(detected)
        reply = "I have no close view."
        if track:
            reply = _answer_about_track(scorer, scope.question.prompt, detected, track)
            if sum(other.label == track.label for other in detected.tracks) > 1:
                reply += " That is about the most prominent one."
        replies.append(f"#{each.event_id}: {reply}" if len(shown) > 1 else reply)
    what = "the latest events" if len(ids) > MAX_EVENTS else "the pictures"
    details = [f"The model looked at {what}{scope.phrase}. It can be wrong."]
    return QueryResult(" ".join(replies), None, [each.event_id for each in shown], shown, details)


def verdict_text(verdict: YesNoVerdict) -> str:
    if verdict.answer is None:
        return "I cannot tell."
    if abs(verdict.score) < CONFIRMED_SCORE:
        return "Probably." if verdict.answer else "Probably not."
    return "Yes." if verdict.answer else "No."


def _answer_about_track(
    scorer: YesNoScorer, prompt: str, detected: DetectedEvent, track: TrackedObject
) -> str:
    """Asks the model about one track. Its reply is filtered like a description, to drop names and motives."""
    crops = [crop.jpeg for crop in track.crops[:MAX_CROPS]]
    noun = "object" if track.label is Label.UNKNOWN else track.label

    def read(request: str, extract: Callable[[str], str | None], form: str) -> str:
        requests = (Generate(request, MAX_TOKENS, images=[crop], priority=scorer.priority) for crop in crops)
        replies = (scorer.inference.submit(each).text for each in requests)
        phrase = next(filter(None, map(extract, replies)), None)
        return form.format(phrase) if phrase else "I cannot tell."

    asked = " ".join(split_words(prompt))
    if takes_yes_or_no(asked):
        question = with_subject(asked, f"the {noun}")
        frame = min(detected.frames, key=lambda each: abs(each.at_s - track.crops[0].at_s), default=None)
        return verdict_text(
            YesNoVerdict(scorer.score_views(question, frame.jpeg if frame else None, crops, lambda: None))
        )
    if re.search(r"\b(?:carr[yi]|hold|held)", asked):
        return _carried_item(scorer, crops)
    if re.search(r"\b(?:do|doing|up to)(?: there)?$", asked):
        return read(ACTION_PROMPT.format(noun), extract_action, f"The {noun} seems to be {{}}.")
    if not _APPEARANCE.search(asked):
        return _NOT_ANSWERABLE
    if detected.frames and is_monochrome(detected.frames[0]):
        return "The picture is infrared or grey, so it shows no true colours."
    if track.label is Label.PERSON:
        return read(CLOTHING_PROMPT, extract_clothing, "The person seems to be wearing {}.")
    return read(COLOUR_PROMPT.format(noun), extract_colour, f"The {noun} looks {{}}.")


def _carried_item(scorer: YesNoScorer, crops: list[bytes]) -> str:
    probabilities = Counter[str]()
    question = Question("What is the person carrying?", ("nothing", *CARRIED_ITEMS))
    for crop in crops:
        [choice] = scorer.inference.submit(Choose([question], images=[crop], priority=scorer.priority))
        probabilities.update(choice.probabilities)
    likeliest = max(CARRIED_ITEMS, key=probabilities.__getitem__)
    score = scorer.score_views(f"Is the person carrying {likeliest}?", None, crops, lambda: None)
    if score <= 0:
        return "Nothing that I can make out."
    return f"{'It looks like' if score >= CONFIRMED_SCORE else 'Possibly'} {likeliest}."
