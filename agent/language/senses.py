"""Settles the words that have several meanings, such as "stop", "report" and "who", by their neighbours."""

from dataclasses import dataclass

from agent.language.sentence import HEADS, Sentence, Tag, Token
from agent.language.words import is_english

MAX_PERSONAL_NAMES = 2
"""With more unknown words than this, they are another language and not names."""
_SUMMARIES = ("report", "update", "brief", "resume")
_THIS = {"day": ("today",), "days": ("today",), "week": ("this", "week"), "month": ("this", "month")}
_MAY_MUTE = ("quiet", "shut", "no", "turn", "switch")
_SIZES = ("little", "short", "small", "full")
_IRREGULAR_PLURALS = ("people", "men", "women", "children")
_AFTER_A_NAME = (Tag.MOVE, Tag.AUXILIARY, Tag.SITE, Tag.PREPOSITION)
_ALSO_NAMES = (Tag.KIND, Tag.SUBTYPE, Tag.AUXILIARY, Tag.ADJECTIVE)
"""A word with one of these tags can also be a name, as "Kitty" and "Will" are."""


@dataclass(frozen=True, slots=True)
class _Sense:
    """What a token means after all. An empty field leaves the token's own."""

    tag: Tag
    value: str = ""
    words: tuple[str, ...] = ()


def settle_senses(sentence: Sentence) -> None:
    """Gives each token the sense of the first of `_SENSES` that finds one."""
    for token in sentence.tokens:
        if sense := next(filter(None, (find(sentence, token) for find in _SENSES)), None):
            token.tag = sense.tag
            token.value = sense.value or token.value
            token.words = sense.words or token.words


def settle_muting(sentence: Sentence) -> None:
    """Finds the requests to mute whose words are apart, as in "turn the garden alerts off"."""
    for stop in sentence.find(Tag.STOP):
        if sentence.has(Tag.ALERTS):
            stop.tag = Tag.MUTE
        elif sentence.before(stop).tag is Tag.CAMERA:
            stop.tag, stop.value = Tag.FAULT, "fault"
        elif stop.text == "stop" and not _begins_clause(sentence, stop):
            stop.tag, stop.value = Tag.MOVE, "stay"
    for token in sentence.tokens:
        if token.text in _MAY_MUTE and _begins_clause(sentence, token) and _begins_muting(sentence, token):
            token.tag = Tag.MUTE
            sentence.take(Tag.ASK, "more")
        is_kept_quiet = token.text in ("quiet", "silent") and sentence.says("keep")
        if is_kept_quiet or (token.tag is Tag.ALERTS and sentence.after(token).text == "off"):
            token.tag = Tag.MUTE


def _begins_clause(sentence: Sentence, token: Token) -> bool:
    return sentence.before(token, [Tag.FILLER]).tag is Tag.COMMA or sentence.before(token).text == "so"


def _begins_muting(sentence: Sentence, first: Token) -> bool:
    has_alerts = sentence.has(Tag.ALERTS)
    match first.text:
        case "quiet":
            return has_alerts or sentence.says("for", "until", "till")
        case "shut":
            return has_alerts or sentence.says("up")
        case "no":  # As in "no more garden alerts".
            return (
                sentence.after(
                    first, [Tag.ASK, Tag.PLACE, Tag.AREA, Tag.KIND, Tag.CAMERA, Tag.AND, Tag.OR]
                ).tag
                is Tag.ALERTS
            )
    return has_alerts and sentence.says("off")


def _summary(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads "report" as a noun in "daily cat report", but not in "report cats"."""
    if token.text not in _SUMMARIES or sentence.has(Tag.WHEN, Tag.ALERTS):
        return None
    has_object = sentence.after(token).tag in HEADS | {Tag.ARTICLE}
    has_modifier = sentence.before(token).tag in (Tag.TIME, Tag.KIND, Tag.ADJECTIVE)
    is_noun = has_modifier and sentence.has(Tag.TIME) and not has_object
    return _Sense(Tag.ASK, "summary") if is_noun or not sentence.has(*HEADS) else None


def _relative_pronoun(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads the "who" of "anyone who comes", which asks nothing."""
    if token.text in ("who", "which", "what") and sentence.before(token, [Tag.ARTICLE]).tag in HEADS:
        return _Sense(Tag.FILLER, "relative")
    return None


def _size_of_message(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads the "short" of "a short summary", which describes no object."""
    after = sentence.after(token)
    if token.text in _SIZES and (after.tag in (Tag.ASK, Tag.ALERTS) or after.text in _SUMMARIES):
        return _Sense(Tag.FILLER)
    return None


def _detecting(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads "did the camera pick up a car", in which nothing is carried away."""
    if token.base != "picking up":
        return None
    is_seeing = sentence.before(token, [Tag.ARTICLE]).words[-1:] in (("camera",), ("cameras",), ("you",))
    return _Sense(Tag.MOVE, "any") if is_seeing else None


def _decreasing(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads "is traffic dropping off", in which nothing is delivered."""
    if token.base != "dropping off" or sentence.has(*HEADS, Tag.PARCEL):
        return None
    return _Sense(Tag.ASK, "trend") if sentence.says("activity", "traffic") else None


def _staying(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads the "sits" of "sits there for 10 minutes", which means only "stays"."""
    if token.base != "sitting":
        return None
    has_length = sentence.has(Tag.DURATION) or sentence.find(Tag.ASK, "how_long", "average")
    return _Sense(Tag.MOVE, "stay") if has_length else None


def _alert_as_verb(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads the "alert" of "alert if someone comes"."""
    if token.text != "alert" or token.tag is not Tag.ALERTS:
        return None
    is_verb = sentence.after(token).tag is Tag.WHEN or sentence.first([Tag.FILLER, Tag.SEVERITY]) is token
    return _Sense(Tag.NOTIFY, "strong") if is_verb else None


def _first_or_last(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads "when was the last one", which is not about a place in the last list."""
    if token.is_a(Tag.REFER, "position") and token.number <= 0 and sentence.first().is_a(Tag.WHEN, "time"):
        return _Sense(Tag.ASK, "last" if token.number else "first")
    return None


def _period_of_summary(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads the "week" of "summarise the week" as this week."""
    if token.tag is not Tag.PER or token.text not in _THIS:
        return None
    if sentence.before(token).text not in ("the", "my") or not (
        sentence.find(Tag.ASK, "summary") or sentence.says(*_SUMMARIES)
    ):
        return None
    return _Sense(Tag.FILLER) if sentence.has(Tag.TIME) else _Sense(Tag.TIME, words=_THIS[token.text])


def _at_present(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads the "just now" of "is anyone there just now"."""
    if token.text == "just now" and sentence.first().is_a(Tag.AUXILIARY, "present"):
        return _Sense(Tag.NOW, "now")
    return None


def _missing(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads "the car is gone" as "the car is not there"."""
    if token.text != "gone" or sentence.after(token).tag in (Tag.PREPOSITION, Tag.MOVE):
        return None
    return _Sense(Tag.NOT) if sentence.before(token, [Tag.ARTICLE]).is_a(Tag.AUXILIARY, "present") else None


def _day_of_week(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads the "weekday" of "busiest weekday" as a grouping."""
    if token.text == "weekday" and sentence.before(token, [Tag.ARTICLE]).is_a(Tag.ASK, "most", "least"):
        return _Sense(Tag.PER, "weekday")
    return None


def _total(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads the "total" of "total cars today" as "how many"."""
    if token.text not in ("total", "number") or sentence.has(Tag.ASK):
        return None
    return _Sense(Tag.ASK, "count") if sentence.first([Tag.COMMA, Tag.AND]) is token else None


def _stated_opening(sentence: Sentence, token: Token) -> _Sense | None:
    """Makes a bare "we open" or "we close" unknown, unless the sentence asks when."""
    if token.tag is Tag.OPEN_UP and token.words[0] in ("we", "i") and not sentence.has(Tag.WHEN):
        return _Sense(Tag.UNKNOWN)
    return None


def _unfamiliar(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads "a new car" and "someone else", which need to know who is who."""
    if token.text == "else":
        return _Sense(Tag.UNFAMILIAR, "any") if sentence.before(token).tag in HEADS else None
    if token.text not in ("new", "different", "other") or sentence.before(token, [Tag.ARTICLE]).tag is Tag.OR:
        return None
    head = sentence.after(token, [Tag.ADJECTIVE])
    is_singular = head.base == head.text and head.text not in _IRREGULAR_PLURALS
    return _Sense(Tag.UNFAMILIAR, "any") if head.tag in HEADS and is_singular else None


def _beyond_filters(sentence: Sentence, token: Token) -> _Sense | None:
    """Makes a word unknown if no filter can hold what it means here, as in "everyone has left"."""
    if token.text in ("everyone", "everybody"):
        is_beyond = bool(sentence.find(Tag.MOVE, "out")) or sentence.says("gone", "home")
    elif token.text in ("quickly", "quick", "again"):
        is_beyond = sentence.before(token, [Tag.FILLER]).tag is Tag.MOVE and not sentence.is_past
    else:
        is_beyond = _negates_movement(sentence, token)
    return _Sense(Tag.UNKNOWN) if is_beyond else None


def _negates_movement(sentence: Sentence, token: Token) -> bool:
    """Whether it is the "not" of "cars that did not stop"."""
    if token.tag is not Tag.NOT or token.is_used or sentence.after(token).tag is not Tag.MOVE:
        return False
    is_relative = sentence.before(token, [Tag.AUXILIARY]).text in ("that", "who", "which")
    return is_relative or bool(sentence.find(Tag.ASK, "count") and not sentence.has(Tag.PER))


def _personal_name(sentence: Sentence, token: Token) -> _Sense | None:
    """Reads a name, as in "did Sarah come home", "anyone except Tom" or "Tom's van"."""
    if token.tag is Tag.UNKNOWN:
        is_name = _is_unknown_name(sentence, token)
    else:
        may_be_name = token.tag in _ALSO_NAMES and token.is_capitalised and not token.text.endswith("s")
        is_name = may_be_name and sentence.before(token).tag in (Tag.WHEN, Tag.AUXILIARY, Tag.EXCEPT)
    return _Sense(Tag.ROLE, "person") if is_name else None


def _is_unknown_name(sentence: Sentence, token: Token) -> bool:
    if not token.text.isalpha() or len(sentence.find(Tag.UNKNOWN)) > MAX_PERSONAL_NAMES:
        return False
    before, after = sentence.before(token), sentence.after(token, [Tag.ADJECTIVE])
    if token.is_capitalised and token.text.endswith("s") and after.tag in (Tag.KIND, Tag.SUBTYPE):
        return after.value != "person"
    is_subject = before.tag in (Tag.AUXILIARY, Tag.WHEN) and after.tag in _AFTER_A_NAME
    has_other_subject = sentence.has(*HEADS, Tag.EVENT, Tag.NO, Tag.CAMERA, Tag.NOUN, Tag.PARCEL)
    if not (token.is_excepted or (is_subject and not has_other_subject)):
        return False
    return token.is_capitalised or after.tag is Tag.MOVE or not is_english(token.text)


_SENSES = (
    _summary, _relative_pronoun, _size_of_message, _detecting, _decreasing, _staying, _alert_as_verb,
    _first_or_last, _period_of_summary, _at_present, _missing, _day_of_week, _total, _stated_opening,
    _unfamiliar, _beyond_filters, _personal_name,
)  # fmt: skip
