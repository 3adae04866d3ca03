"""Completes a follow-up from the previous question, and finds what "he" or "the second one" refers to."""

from dataclasses import dataclass

from agent.language.sentence import HEADS, NotUnderstood, Sentence, Tag, Token, use
from agent.language.times import TIME_FIELDS
from agent.query.calendar import Period
from agent.query.filter import Filter
from agent.query.question import ConversationState, EventRef, Intent, Question
from camera.types import Label

CANNOT_NAME = "I cannot tell who anyone is."
_SUBJECT = ("labels", "together", "names", "condition", "negate_condition")
_PLACES = ("cameras", "zones", "lines", "direction")
_OTHERS = (
    "except_labels",
    "except_names",
    "except_cameras",
    "except_zones",
    "mode",
    "dwell_s",
    "max_dwell_s",
    "min_count",
    "max_count",
    "alerts_only",
)
_OPTIONS = ("intent", "per", "measure", "pick", "min_total", "limit", "topic")
_KEEPS_NO_TIME = (Intent.LAST, Intent.SIMILAR, Intent.NOW, Intent.AVERAGE, Intent.TYPICAL_TIME)


@dataclass(frozen=True, slots=True)
class Reference:
    event_ids: tuple[int, ...]
    mentions: tuple[EventRef, ...] = ()
    is_exact: bool = False
    """Whether it names one event. A pronoun refers to whatever was last asked about."""


def is_follow_up(sentence: Sentence) -> bool:
    """Whether it begins as a follow-up does, with "and", "what about" or "only"."""
    for token in sentence.tokens:
        if token.tag in (Tag.AND, Tag.BUT, Tag.FOLLOW_UP, Tag.EXCEPT) or token.is_a(Tag.FILLER, "only"):
            return True
        if token.tag not in (Tag.FILLER, Tag.COMMA):
            break
    return False


def take_reference(
    sentence: Sentence, state: ConversationState | None, about: int | None, *, wants_one: bool
) -> Reference | None:
    """Takes the words that refer to earlier events. `wants_one` is for "save it", which has taken its own."""
    sentence.take(Tag.FOLLOW_UP)
    pronouns = [each for each in sentence.take(Tag.REFER, "pronoun") if _refers_back(sentence, each, state)]
    if exact := sentence.take_one(Tag.REFER, "event"):
        return Reference((int(exact.base),), is_exact=True)
    if about is not None:
        return Reference((about,), is_exact=True)
    if state and _asks_for_one_more(sentence, state):
        return None
    if exact := sentence.take_one(Tag.REFER):
        chosen = _listed_event(exact, state)
        return Reference((chosen.event_id,), (chosen,), is_exact=True)
    pronouns += [
        each for each in sentence.find(Tag.ARTICLE, "that") if state and _points_back(sentence, each)
    ]
    if not (pronouns or (wants_one and not sentence.has(*HEADS, Tag.TIME, Tag.PLACE))):
        return None
    if state is None:
        raise _unknown_reference(pronouns[0].text if pronouns else "it")
    return Reference(tuple(each.event_id for each in state.focus), state.focus)


def _asks_for_one_more(sentence: Sentence, state: ConversationState) -> bool:
    """Whether "the one before" follows "the last truck", or "the next one" follows "the first"."""
    step = {Intent.LAST: "previous", Intent.FIRST: "next"}.get(state.question.intent)
    return step is not None and bool(sentence.take(Tag.REFER, step))


def _refers_back(sentence: Sentence, pronoun: Token, state: ConversationState | None) -> bool:
    """Whether a pronoun means something in an earlier answer, unlike that in "was it busy"."""
    earlier = sentence.tokens[: sentence.tokens.index(pronoun)]
    if any(each.tag in HEADS | {Tag.PARCEL, Tag.NOUN} for each in earlier) or sentence.has(Tag.WEATHER):
        return False
    if pronoun.text != "it":
        return True
    is_impersonal = sentence.says("busy", "quiet", "busiest", "quietest", "empty") or sentence.find(
        Tag.ASK, "since_last"
    )
    return not is_impersonal and (state is not None or not sentence.has(*HEADS, Tag.TIME, Tag.PLACE))


def _points_back(sentence: Sentence, word: Token) -> bool:
    if sentence.before(word).tag in HEADS | {Tag.EVENT}:  # As in "a car that came".
        return False
    following = sentence.after(word, [Tag.ADJECTIVE])
    return (
        following.tag in HEADS | {Tag.COMMA}
        or following.is_a(Tag.EVENT, "event")
        or (word.text in ("those", "these"))
    )


def _listed_event(token: Token, state: ConversationState | None) -> EventRef:
    if state is None:
        raise _unknown_reference(token.text)
    if not state.listed:
        raise NotUnderstood("The last list was empty, so there is nothing to pick from.")
    if token.value == "position":
        if token.number >= len(state.listed):
            raise NotUnderstood(f"The last list had only {len(state.listed)}.")
        return state.listed[int(token.number)]
    if len(state.focus) == 1 and state.focus[0] in state.listed:
        at = state.listed.index(state.focus[0]) + (1 if token.value == "next" else -1)
        if 0 <= at < len(state.listed):
            return state.listed[at]
    raise NotUnderstood("The last list ends there.")


def _unknown_reference(words: str) -> NotUnderstood:
    return NotUnderstood(
        f'I do not know what "{words}" points to. Name an event, as in "event 12", or ask within a '
        "conversation."
    )


def _has(question: Filter, names: tuple[str, ...] | frozenset[str]) -> bool:
    return any(getattr(question, name) for name in names)


def _copied(source: Filter, names: tuple[str, ...] | frozenset[str]) -> dict[str, object]:
    return {name: getattr(source, name) for name in names}


def complete(
    sentence: Sentence, question: Question, state: ConversationState, *, is_stated: bool
) -> Question:
    """Fills in what a question leaves out. A follow-up keeps everything, and any other only the time."""
    before = state.question
    has_subject = _has(question, _SUBJECT) or bool(question.prompt) or sentence.has(Tag.EVENT)
    is_whole = has_subject or (
        is_stated
        and question.intent in (Intent.LIST, Intent.SUMMARISE, Intent.NOW)
        and sentence.has(Tag.MOVE, Tag.TIME, Tag.PLACE, Tag.NOW)
    )
    if is_whole and not is_follow_up(sentence):
        if (
            _has(question, TIME_FIELDS)
            or question.mode
            or question.intent in _KEEPS_NO_TIME
            or question.versus
            or not _has(before, TIME_FIELDS)
        ):
            return question
        sentence.notes.append('I kept the time of the last question. "Ever" lifts that.')
        return question.changed(**_whole_time(before))
    return _follow(sentence, question, state, is_stated=is_stated)


def _follow(sentence: Sentence, question: Question, state: ConversationState, *, is_stated: bool) -> Question:
    before, is_timeless = state.question, not _has(question, TIME_FIELDS)
    has_subject = _has(question, _SUBJECT) or bool(question.prompt) or bool(sentence.find(Tag.EVENT, "thing"))
    if question.intent is Intent.SIMILAR:
        return question.changed(
            labels=question.labels or before.labels,
            event_ids=[each.event_id for each in state.focus[-1:]] or _no_event(),
        )
    kept = {name: getattr(before, name) for name in _OTHERS if not getattr(question, name)}
    if not has_subject:
        kept |= _copied(before, _SUBJECT)
    elif not question.labels and (
        sentence.has(Tag.REFER) or sentence.says("one", "ones")
    ):  # As in "only red ones".
        kept["labels"] = before.labels
    else:
        kept |= {"except_labels": question.except_labels, "except_names": question.except_names}
    if (
        sentence.says("anywhere", "everywhere")
        or (sentence.has(Tag.CAMERA) and not sentence.has(Tag.PLACE))
        or _has(question, _PLACES)
    ):
        kept |= {"except_cameras": question.except_cameras, "except_zones": question.except_zones}
    elif not (question.except_cameras and before.cameras):
        kept |= _copied(before, _PLACES)
    if is_timeless and question.intent is not Intent.NOW:
        kept |= _whole_time(before)
    if before.intent is Intent.HEALTH and not has_subject:
        kept |= {"intent": Intent.HEALTH, "topic": before.topic if is_timeless else "outages"}
    elif not is_stated and before.intent is Intent.NOW:
        kept |= (
            {"intent": Intent.NOW, "measure": before.measure, "prompt": "" if has_subject else before.prompt}
            if is_timeless
            else {
                "intent": Intent.WHETHER,
                "condition": kept.get("condition", question.condition)
                or ("" if has_subject else before.prompt),
            }
        )
    elif not is_stated and before.intent is Intent.COMPARE:
        kept |= _compared_again(question, before, has_subject=has_subject)
    elif not is_stated and before.intent not in (Intent.INSPECT, Intent.SIMILAR):
        kept |= _copied(before, _OPTIONS)
        if any(each.is_a(Tag.REFER, "previous", "next") for each in sentence.tokens):
            kept["limit"] = before.limit + 1
    return question.changed(**kept)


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


def _no_event() -> list[int]:
    raise NotUnderstood("The last answer found no event to look at.")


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
    event_ids = reference.event_ids or _no_event()
    deeds = sentence.take(Tag.DOING, "taking", "leaving")
    if sentence.says("who") and deeds and reference.mentions:
        sentence.notes.append("I cannot tell who did that. These are the people who were seen there since.")
        return Question(
            labels=(Label.PERSON,),
            cameras=cameras,
            periods=(Period(start=min(each.start for each in reference.mentions)),),
        )
    chosen = Question(labels=before.labels, event_ids=tuple(event_ids), intent=question.intent)
    if question.intent is Intent.SIMILAR:
        first = event_ids[:1] if before.condition else event_ids[-1:]
        return question.changed(labels=question.labels or before.labels, event_ids=first)
    if question.intent is Intent.INSPECT or (
        question.intent is Intent.WHETHER and (question.condition or deeds or question.max_count)
    ):
        return chosen.changed(intent=Intent.INSPECT, prompt=prompt)
    if sentence.says("who"):
        sentence.notes.append(CANNOT_NAME)
        return chosen.changed(intent=Intent.LIST, labels=())
    use(sentence.find(Tag.ASK, "what"))
    if question.intent in (Intent.WHETHER, Intent.COUNT, Intent.HOW_LONG):
        labels = question.labels or (before.labels if question.intent is not Intent.COUNT else ())
        return question.changed(event_ids=event_ids, labels=labels)
    return question.changed(event_ids=event_ids, intent=Intent.LIST)


def _is_new_question(question: Question, state: ConversationState) -> bool:
    """Whether "it" means the previous subject and not one event, as in "did it come yesterday"."""
    if question.intent in (Intent.SIMILAR, Intent.INSPECT):
        return False
    if _has(question, _SUBJECT):
        return question.intent is Intent.COUNT or (
            question.intent is Intent.WHETHER and state.is_cut and not question.condition
        )
    is_of_all = question.intent not in (Intent.LIST, Intent.WHETHER, Intent.HOW_LONG)
    return (
        is_of_all
        or _has(question, TIME_FIELDS)
        or _has(question, _PLACES)
        or _has(question, _OTHERS)
        or (question.intent is Intent.HOW_LONG and state.is_cut)
    )
