"""Completes a follow-up, such as "and yesterday?" or "what was he wearing?", from the previous question."""

from collections.abc import Iterable

from agent.language.references import Reference
from agent.language.sentence import NotUnderstood, Sentence, Tag
from agent.language.times import TIME_FIELDS
from agent.query.calendar import Period
from agent.query.filter import Filter
from agent.query.question import ConversationState, Intent, Question
from camera.types import Label

CANNOT_NAME = "I cannot tell who anyone is."
_NO_EVENT = "The last answer found no event to look at."
_SUBJECT = ("labels", "together", "names", "condition", "negate_condition")
_PLACES = ("cameras", "zones", "lines", "direction")
_OTHERS = (
    "except_labels", "except_names", "except_cameras", "except_zones", "mode", "dwell_s", "max_dwell_s",
    "min_count", "max_count", "alerts_only",
)  # fmt: skip
_OPTIONS = ("intent", "per", "measure", "pick", "min_total", "limit", "topic")
_KEEPS_NO_TIME = (Intent.LAST, Intent.SIMILAR, Intent.NOW, Intent.AVERAGE, Intent.TYPICAL_TIME)


def is_follow_up(sentence: Sentence) -> bool:
    """Whether it begins as a follow-up does, with "and", "what about" or "only"."""
    for token in sentence.tokens:
        if token.tag in (Tag.AND, Tag.BUT, Tag.FOLLOW_UP, Tag.EXCEPT) or token.is_a(Tag.FILLER, "only"):
            return True
        if token.tag not in (Tag.FILLER, Tag.COMMA):
            break
    return False


def _has(question: Filter, names: Iterable[str]) -> bool:
    return any(getattr(question, name) for name in names)


def _copied(source: Filter, names: Iterable[str]) -> dict[str, object]:
    return {name: getattr(source, name) for name in names}


def complete(
    sentence: Sentence, question: Question, state: ConversationState, *, is_stated: bool
) -> Question:
    """Fills in what a question leaves out. A follow-up keeps everything, and any other only the time.

    `is_stated` is whether the sentence itself says what to compute.
    """
    if is_follow_up(sentence) or not _stands_alone(sentence, question, is_stated=is_stated):
        return _follow(sentence, question, state, is_stated=is_stated)
    has_own_time = _has(question, TIME_FIELDS) or question.mode or question.versus
    if has_own_time or question.intent in _KEEPS_NO_TIME or not _has(state.question, TIME_FIELDS):
        return question
    sentence.notes.append('I kept the time of the last question. "Ever" lifts that.')
    return question.changed(**_whole_time(state.question))


def _stands_alone(sentence: Sentence, question: Question, *, is_stated: bool) -> bool:
    """Whether it is a whole question, as "any cars" and "what happened today" are, but "how many" is not."""
    if _has(question, _SUBJECT) or question.prompt or sentence.has(Tag.EVENT):
        return True
    is_open = is_stated and question.intent in (Intent.LIST, Intent.SUMMARISE, Intent.NOW)
    return is_open and sentence.has(Tag.MOVE, Tag.TIME, Tag.PLACE, Tag.NOW)


def _follow(sentence: Sentence, question: Question, state: ConversationState, *, is_stated: bool) -> Question:
    """Keeps each part of the previous question that this one does not replace."""
    before = state.question
    if question.intent is Intent.SIMILAR:
        if not state.focus:
            raise NotUnderstood(_NO_EVENT)
        return question.changed(labels=question.labels or before.labels, event_ids=[state.focus[-1].event_id])
    has_subject = _has(question, _SUBJECT) or bool(question.prompt or sentence.find(Tag.EVENT, "thing"))
    kept = {name: getattr(before, name) for name in _OTHERS if not getattr(question, name)}
    kept |= _kept_subject(sentence, question, before) if has_subject else _copied(before, _SUBJECT)
    kept |= _kept_places(sentence, question, before)
    if not _has(question, TIME_FIELDS) and question.intent is not Intent.NOW:
        kept |= _whole_time(before)
    if before.intent is Intent.HEALTH and not has_subject:
        kept |= {"intent": Intent.HEALTH, "topic": "outages" if _has(question, TIME_FIELDS) else before.topic}
    elif not is_stated:
        kept |= _kept_intent(sentence, question, before, has_subject=has_subject)
    return question.changed(**kept)


def _kept_subject(sentence: Sentence, question: Question, before: Question) -> dict[str, object]:
    """Keeps the labels for "only red ones". Any other new subject also drops the old exceptions."""
    if not question.labels and (sentence.has(Tag.REFER) or sentence.says("one", "ones")):
        return {"labels": before.labels}
    return _copied(question, ("except_labels", "except_names"))


def _kept_places(sentence: Sentence, question: Question, before: Question) -> dict[str, object]:
    """Keeps the places, unless the follow-up is as "and the garden", "anywhere" or "except the porch"."""
    is_any_camera = sentence.has(Tag.CAMERA) and not sentence.has(Tag.PLACE)
    if _has(question, _PLACES) or is_any_camera or sentence.says("anywhere", "everywhere"):
        return _copied(question, ("except_cameras", "except_zones"))
    return {} if question.except_cameras and before.cameras else _copied(before, _PLACES)


def _kept_intent(
    sentence: Sentence, question: Question, before: Question, *, has_subject: bool
) -> dict[str, object]:
    """Keeps what to compute, for a follow-up such as "and cars?" that does not say."""
    if before.intent is Intent.NOW:
        return _looked_again(question, before, has_subject=has_subject)
    if before.intent is Intent.COMPARE:
        return _compared_again(question, before, has_subject=has_subject)
    if before.intent in (Intent.INSPECT, Intent.SIMILAR):
        return {}
    if any(each.is_a(Tag.REFER, "previous", "next") for each in sentence.tokens):  # As in "the one before".
        return _copied(before, _OPTIONS) | {"limit": before.limit + 1}
    return _copied(before, _OPTIONS)


def _looked_again(question: Question, before: Question, *, has_subject: bool) -> dict[str, object]:
    """Repeats a question about the live picture. With a time, it asks the same of the recordings."""
    if not _has(question, TIME_FIELDS):
        return {
            "intent": Intent.NOW,
            "measure": before.measure,
            "prompt": "" if has_subject else before.prompt,
        }
    condition = question.condition if has_subject else before.condition or before.prompt
    return {"intent": Intent.WHETHER, "condition": condition}


def _compared_again(question: Question, before: Question, *, has_subject: bool) -> dict[str, object]:
    """Repeats a comparison of two times for another subject or place. With a new time, it only counts."""
    if not isinstance(before.versus, Filter):
        return {"intent": Intent.COMPARE, "versus": before.versus, "per": before.per}
    if _has(question, TIME_FIELDS) or _copied(before, TIME_FIELDS) == _copied(before.versus, TIME_FIELDS):
        return {"intent": Intent.COUNT}
    changes = _copied(question, _SUBJECT) if has_subject else {}
    changes |= _copied(question, _PLACES) if _has(question, _PLACES) else {}
    return {
        "intent": Intent.COMPARE,
        "versus": before.versus.changed(**changes),
        **_copied(before, TIME_FIELDS),
    }


def _whole_time(question: Question) -> dict[str, object]:
    """Returns a question's times. Those of a comparison cover both sides."""
    others = question.versus.periods if isinstance(question.versus, Filter) else ()
    return _copied(question, TIME_FIELDS) | {"periods": tuple(dict.fromkeys(question.periods + others))}


def resolve_reference(
    sentence: Sentence,
    question: Question,
    reference: Reference,
    state: ConversationState | None,
    prompt: str,
    *,
    is_stated: bool,
) -> Question:
    """Completes a question that contains "he", "it" or "the second one". `prompt` is its own wording."""
    before = state.question if state and (reference.mentions or not reference.is_exact) else Question()
    cameras = question.cameras or tuple(each.camera for each in reference.mentions) or before.cameras
    if sentence.take(Tag.NOW, "now") or (sentence.says("still") and not sentence.is_past):
        if not _has(before, _SUBJECT):
            raise NotUnderstood("I do not know what to look for. Say what it is.")
        return Question(intent=Intent.NOW, cameras=cameras).changed(**_copied(before, _SUBJECT))
    is_of_all = sentence.says("any", "which") and sentence.says("them", "those", "these")
    if state and not reference.is_exact and (is_of_all or _is_new_question(question, state)):
        return _follow(sentence, question, state, is_stated=is_stated)
    if not reference.event_ids:
        raise NotUnderstood(_NO_EVENT)
    has_deed = bool(sentence.take(Tag.DOING, "taking", "leaving"))
    if sentence.says("who") and has_deed and reference.mentions:  # As in "who took it".
        sentence.notes.append("I cannot tell who did that. These are the people who were seen there since.")
        since = Period(start=min(each.start for each in reference.mentions))
        return Question(labels=(Label.PERSON,), cameras=cameras, periods=(since,))
    asks_how_it_looks = question.intent is Intent.WHETHER and (
        question.condition or has_deed or question.max_count
    )
    if question.intent is Intent.INSPECT or asks_how_it_looks:
        return Question(
            intent=Intent.INSPECT, labels=before.labels, event_ids=reference.event_ids, prompt=prompt
        )
    return _about_events(sentence, question, before, reference.event_ids)


def _about_events(
    sentence: Sentence, question: Question, before: Question, event_ids: tuple[int, ...]
) -> Question:
    """Limits a question that needs no model, such as "how long did he stay", to the events referred to."""
    if question.intent is Intent.SIMILAR:
        example = event_ids[:1] if before.condition else event_ids[-1:]
        return question.changed(labels=question.labels or before.labels, event_ids=example)
    if sentence.says("who"):
        sentence.notes.append(CANNOT_NAME)
        return Question(intent=Intent.LIST, event_ids=event_ids)
    sentence.take(Tag.ASK, "what")
    if question.intent is Intent.COUNT:
        return question.changed(event_ids=event_ids)
    if question.intent in (Intent.WHETHER, Intent.HOW_LONG):
        return question.changed(event_ids=event_ids, labels=question.labels or before.labels)
    return question.changed(event_ids=event_ids, intent=Intent.LIST)


def _is_new_question(question: Question, state: ConversationState) -> bool:
    """Whether "it" means the previous subject and not one event, as in "did it come yesterday"."""
    if question.intent in (Intent.SIMILAR, Intent.INSPECT):
        return False
    if _has(question, _SUBJECT):
        needs_whole_list = question.intent is Intent.WHETHER and state.is_cut and not question.condition
        return question.intent is Intent.COUNT or needs_whole_list
    if question.intent not in (Intent.LIST, Intent.WHETHER, Intent.HOW_LONG):
        return True
    if question.intent is Intent.HOW_LONG and state.is_cut:
        return True
    return _has(question, (*TIME_FIELDS, *_PLACES, *_OTHERS))
