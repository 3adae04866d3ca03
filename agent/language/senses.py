"""Settles the words that have several meanings, such as "stop", "report" and "who", by their neighbours."""

from agent.language.sentence import HEADS, Sentence, Tag, Token
from agent.language.words import is_english

MAX_PERSONAL_NAMES = 2
"""With more unknown words than this, they are another language and not names."""
_SUMMARIES = ("report", "update", "brief", "resume")
_THIS = {"day": ("today",), "days": ("today",), "week": ("this", "week"), "month": ("this", "month")}
_SIZES = ("little", "short", "small", "full")


def settle_senses(sentence: Sentence) -> None:
    _settle_muting(sentence)
    for token in sentence.tokens:
        before, after = sentence.before(token, [Tag.ARTICLE]), sentence.after(token)
        if token.text in _SUMMARIES and _is_a_summary(sentence, token):
            token.tag, token.value = Tag.ASK, "summary"
        elif token.text in ("who", "which", "what") and before.tag in HEADS:
            token.tag, token.value = Tag.FILLER, "relative"  # As in "anyone who comes".
        elif token.text in _SIZES and (after.tag in (Tag.ASK, Tag.ALERTS) or after.text in _SUMMARIES):
            token.tag = Tag.FILLER
        elif token.base == "picking up" and before.words[-1:] in (("camera",), ("cameras",), ("you",)):
            token.tag, token.value = Tag.MOVE, "any"
        elif (
            token.base == "dropping off"
            and not sentence.has(*HEADS, Tag.PARCEL)
            and sentence.says("activity", "traffic")
        ):
            token.tag, token.value = Tag.ASK, "trend"
        elif token.base == "sitting" and (
            sentence.has(Tag.DURATION) or sentence.find(Tag.ASK, "how_long", "average")
        ):  # It means only "staying".
            token.tag, token.value = Tag.MOVE, "stay"
        elif token.text == "alert" and token.tag is Tag.ALERTS and _is_a_verb(sentence, token):
            token.tag, token.value = Tag.NOTIFY, "strong"
        elif (
            token.is_a(Tag.REFER, "position")
            and token.number <= 0
            and sentence.first().is_a(Tag.WHEN, "time")
        ):
            token.tag, token.value = Tag.ASK, "last" if token.number else "first"  # "When was the last one?"
        elif (
            token.tag is Tag.PER
            and token.text in _THIS
            and sentence.before(token).text in ("the", "my")
            and sentence.find(Tag.ASK, "summary")
        ):
            token.tag, token.words = (
                (Tag.FILLER, token.words) if sentence.has(Tag.TIME) else (Tag.TIME, _THIS[token.text])
            )
        elif token.text == "just now" and sentence.first().is_a(Tag.AUXILIARY, "present"):
            token.tag, token.value = Tag.NOW, "now"
        elif (
            token.text == "gone"
            and before.is_a(Tag.AUXILIARY, "present")
            and after.tag not in (Tag.PREPOSITION, Tag.MOVE)
        ):
            token.tag = Tag.NOT
        elif token.text == "weekday" and before.is_a(Tag.ASK, "most", "least"):
            token.tag, token.value = Tag.PER, "weekday"
        elif (
            token.text in ("total", "number")
            and sentence.first([Tag.COMMA, Tag.AND]) is token
            and not sentence.has(Tag.ASK)
        ):
            token.tag, token.value = Tag.ASK, "count"
        elif token.tag is Tag.OPEN_UP and token.words[0] in ("we", "i") and not sentence.has(Tag.WHEN):
            token.tag = Tag.UNKNOWN
        elif _sets_one_apart(sentence, token):
            token.tag, token.value = Tag.UNFAMILIAR, "any"
        elif _is_more_than_filler(sentence, token):
            token.tag = Tag.UNKNOWN
        elif _is_personal_name(sentence, token):
            token.tag, token.value = Tag.ROLE, "person"


def _settle_muting(sentence: Sentence) -> None:
    """Finds the requests to mute whose words are apart, as in "turn the garden alerts off"."""
    first, has_alerts = sentence.first(), sentence.has(Tag.ALERTS)
    for stop in sentence.find(Tag.STOP):
        if has_alerts:
            stop.tag = Tag.MUTE
        elif stop.text == "stop" and stop is not first:
            stop.tag, stop.value = Tag.MOVE, "stay"
    is_quietened = first.text == "quiet" and (has_alerts or sentence.says("for", "until", "till"))
    is_shut_up = first.text == "shut" and (has_alerts or sentence.says("up"))
    is_refused = first.is_a(Tag.NO, "any") and has_alerts and not sentence.has(Tag.WHEN)
    is_turned_off = first.text in ("turn", "switch") and has_alerts and sentence.says("off")
    if is_quietened or is_shut_up or is_refused or is_turned_off:
        first.tag = Tag.MUTE
        sentence.take(Tag.ASK, "more")
    for token in sentence.tokens:
        is_kept_quiet = token.text in ("quiet", "silent") and sentence.says("keep")
        if is_kept_quiet or (token.tag is Tag.ALERTS and sentence.after(token).text == "off"):
            token.tag = Tag.MUTE


def _is_a_summary(sentence: Sentence, token: Token) -> bool:
    """Whether "report" is a noun, as in "daily cat report", and not as in "report cats"."""
    if sentence.has(Tag.WHEN, Tag.ALERTS):
        return False
    has_object = sentence.after(token).tag in HEADS | {Tag.ARTICLE}
    is_described = sentence.before(token).tag in (Tag.TIME, Tag.KIND, Tag.ADJECTIVE) and sentence.has(
        Tag.TIME
    )
    return (is_described and not has_object) or not sentence.has(*HEADS)


def _is_a_verb(sentence: Sentence, alert: Token) -> bool:
    return sentence.after(alert).tag is Tag.WHEN or sentence.first([Tag.FILLER, Tag.SEVERITY]) is alert


def _sets_one_apart(sentence: Sentence, token: Token) -> bool:
    """Whether it is as in "a new car" or "someone else", which need to know who is who."""
    if token.text == "else":
        return sentence.before(token).tag in HEADS
    head = sentence.after(token, [Tag.ADJECTIVE])
    is_one = (
        head.tag in HEADS
        and head.base == head.text
        and head.text not in ("people", "men", "women", "children")
    )
    return (
        token.text in ("new", "different", "other")
        and is_one
        and sentence.before(token, [Tag.ARTICLE]).tag is not Tag.OR
    )


def _is_more_than_filler(sentence: Sentence, token: Token) -> bool:
    """Whether a word means something here that no filter can hold, as in "everyone has left"."""
    if token.text in ("everyone", "everybody"):
        return bool(sentence.find(Tag.MOVE, "out")) or sentence.says("gone", "home")
    if token.text in ("quickly", "quick", "again"):
        return sentence.before(token, [Tag.FILLER]).tag is Tag.MOVE and not sentence.is_past
    if token.tag is Tag.NOT and not token.is_used:  # As in "cars that did not stop".
        is_relative = sentence.before(token, [Tag.AUXILIARY]).text in ("that", "who", "which")
        return (
            is_relative or bool(sentence.find(Tag.ASK, "count") and not sentence.has(Tag.PER))
        ) and sentence.after(token).tag is Tag.MOVE
    return False


def _is_personal_name(sentence: Sentence, token: Token) -> bool:
    """Whether a word is a name, as in "did Sarah come home", "anyone except Tom" or "Tom's van"."""
    if token.tag is not Tag.UNKNOWN:  # "Kitty" and "Will" are also words.
        is_plural = token.text.endswith("s")
        is_word = token.tag in (Tag.KIND, Tag.SUBTYPE, Tag.AUXILIARY, Tag.ADJECTIVE) and not is_plural
        return (
            is_word
            and token.is_capitalised
            and sentence.before(token).tag in (Tag.WHEN, Tag.AUXILIARY, Tag.EXCEPT)
        )
    if not token.text.isalpha() or len(sentence.find(Tag.UNKNOWN)) > MAX_PERSONAL_NAMES:
        return False
    before, after = sentence.before(token), sentence.after(token, [Tag.ADJECTIVE])
    if token.is_capitalised and token.text.endswith("s") and after.tag in (Tag.KIND, Tag.SUBTYPE):
        return after.value != "person"
    is_subject = before.tag in (Tag.AUXILIARY, Tag.WHEN) and after.tag in (
        Tag.MOVE,
        Tag.AUXILIARY,
        Tag.SITE,
        Tag.PREPOSITION,
    )
    has_other_subject = sentence.has(*HEADS, Tag.EVENT, Tag.NO, Tag.CAMERA, Tag.NOUN, Tag.PARCEL)
    if not (token.is_excepted or (is_subject and not has_other_subject)):
        return False
    return token.is_capitalised or after.tag is Tag.MOVE or not is_english(token.text)
