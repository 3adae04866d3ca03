"""Finds the earlier events that "he", "that van", "event 12" or "the second one" refers to."""

from dataclasses import dataclass

from agent.language.sentence import HEADS, NotUnderstood, Sentence, Tag, Token, has_tag
from agent.query.question import ConversationState, EventRef, Intent

_AFTER_IMPERSONAL_IT = ("busy", "quiet", "busiest", "quietest", "empty")


@dataclass(frozen=True, slots=True)
class Reference:
    """The events that a question refers to. `mentions` are those of them that an earlier answer gave."""

    event_ids: tuple[int, ...]
    mentions: tuple[EventRef, ...] = ()
    is_exact: bool = False
    """Whether it names one event. A pronoun refers to whatever was last asked about."""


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
    if state:
        pronouns += [each for each in sentence.find(Tag.ARTICLE, "that") if _points_back(sentence, each)]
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
    if has_tag(sentence.earlier(pronoun), *HEADS, Tag.PARCEL, Tag.NOUN) or sentence.has(Tag.WEATHER):
        return False
    if pronoun.text != "it":
        return True
    if sentence.says(*_AFTER_IMPERSONAL_IT) or sentence.find(Tag.ASK, "since_last"):
        return False
    return state is not None or not sentence.has(*HEADS, Tag.TIME, Tag.PLACE)


def _points_back(sentence: Sentence, word: Token) -> bool:
    """Whether it is the "that" of "that van", and not that of "a car that came"."""
    if sentence.before(word).tag in HEADS | {Tag.EVENT}:
        return False
    following = sentence.after(word, [Tag.ADJECTIVE])
    has_noun = following.tag in HEADS or following.is_a(Tag.EVENT, "event")
    return has_noun or following.tag is Tag.COMMA or word.text in ("those", "these")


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
