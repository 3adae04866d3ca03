"""Finds the amounts in a sentence: how many, for how long, and how often."""

import re
from collections.abc import Iterable, Sequence

from agent.language.lexicon import load_lexicon
from agent.language.sentence import HEADS, Tag, Token
from agent.language.times import TIME_WORDS, find_time_phrases, read_duration, read_number

_DAY_S = 86_400
_CLOCK = re.compile(r"\d\d?h\d\d|(?:1[3-9]|2[0-3])h")


def _phrases(text: str) -> list[tuple[str, ...]]:
    return sorted((tuple(each.split()) for each in text.split(",")), key=len, reverse=True)


# Each comparison, and what it adds to a count.
_COMPARISONS = {
    ("max", 0): _phrases(
        "no more than, not more than, no longer than, at most, up to, max, maximum of, maximum"
    ),
    ("min", 0): _phrases("no less than, no fewer than, at least, atleast, minimum of, minimum"),
    ("min", 1): _phrases(
        "more than, more then, longer than, longer then, greater than, over, above, upwards of,"
        "exceeds, exceeded, topped, exceeding, beyond"
    ),
    ("max", -1): _phrases("less than, fewer than, shorter than, under, below"),
    ("exact", 0): _phrases("exactly, only, just"),
}
_OR_MORE = _phrases("or more, or longer, or over, or above, plus, and over, and up")
_OR_LESS = _phrases("or less, or fewer, or under")
_ROUGHLY = _phrases("about, around, like, say")
_UNBROKEN = _phrases("straight, in a row, continuously, at a stretch")
_LIMIT = _phrases(
    "at most, at the most, max, maximum, maximum of, no more than, not more than,"
    "not more often than, no more often than, only, just,"
    "tops, limit to, limit it to, limited to, more than, more often than"
)
_ENOUGH = _phrases(
    "between alerts, between messages, at most, at the most, max, maximum, only, tops,"
    "is enough, is plenty, is fine, will do"
)
_ONCE = _phrases(
    "once, one time, one, 1, one alert, 1 alert, one notification, 1 notification, one message, one ping,"
    "one notice, one text, one email, one warning, 1 message, 1 ping, one reminder, a single alert"
)
_EACH = _phrases("all, every, each, per, in, in every, in any")
_APART = _phrases(
    "pause between the messages, pause between alerts, pause, between the alerts, between the messages,"
    "cooldown, cool down, between alerts, between notifications, between each, gap between alerts,"
    "gap between messages, gap between, between messages, between them, gap, apart"
)
_WAIT = _phrases("wait at least, wait, at least")
_COOLDOWN = _phrases(
    "do not repeat within, do not repeat for, no repeats within, no repeats for, "
    "gap of, cooldown, cooldown of, cool down, cool down of"
)
AMOUNT_WORDS = frozenset(
    word
    for phrases in (
        *_COMPARISONS.values(),
        _OR_MORE,
        _OR_LESS,
        _UNBROKEN,
        _LIMIT,
        _ENOUGH,
        _ONCE,
        _EACH,
        _APART,
        _COOLDOWN,
        _WAIT,
    )
    for phrase in phrases
    for word in phrase
)
_BEFORE_A_TIME = {"last", "past", "next", "previous", "coming", "first", "another"}
_AFTER_A_TIME = {"ago", "back", "earlier", "past", "prior"}
_BEFORE_A_CLOCK = {"at", "after", "before", "by", "since", "until", "till", "to", "past", "from", "and"}
_COUNTED = HEADS | {Tag.EVENT, Tag.ALERTS, Tag.PARCEL}


def read_amount(words: Sequence[str], at: int) -> Token | None:
    """Returns the amount that starts at a word."""
    word = words[at]
    if word.isalpha() and word not in AMOUNT_WORDS and word not in TIME_WORDS:
        return None
    return _cooldown(words, at) or _interval(words, at) or _duration(words, at) or _count(words, at)


def _skip(words: Sequence[str], at: int, phrases: Iterable[tuple[str, ...]]) -> int:
    """Returns the index after the first of the phrases that starts here, or `at` if none does."""
    return at + next((len(each) for each in phrases if tuple(words[at : at + len(each)]) == each), 0)


def _seconds(words: Sequence[str], at: int) -> tuple[float, int] | None:
    return read_duration(words, at) if at < len(words) else None


def _cooldown(words: Sequence[str], start: int) -> Token | None:
    """Reads "at most once every 10 minutes", "cooldown 5 min" or "10 minutes between alerts"."""
    if (at := _skip(words, start, _COOLDOWN)) == start:
        once = _skip(words, limit := _skip(words, start, _LIMIT), _ONCE)
        at = _skip(words, once, _EACH)
        is_rate = at > once or (once > limit and words[once : once + 1] in (["a"], ["an"]))
        if once == start or not is_rate:
            found = _seconds(words, _skip(words, start, _WAIT))
            end = _skip(words, found[1], _APART) if found else 0
            return (
                Token(Tag.COOLDOWN, tuple(words[start:end]), "set", number=found[0])
                if found and end > found[1]
                else None
            )
    if not (found := _seconds(words, at)):
        return None
    return Token(Tag.COOLDOWN, tuple(words[start : _skip(words, found[1], _ENOUGH)]), "set", number=found[0])


def _interval(words: Sequence[str], start: int) -> Token | None:
    found = _seconds(words, start + 1) if words[start] in ("every", "each") else None
    if not found or (found[0] >= _DAY_S and not words[found[1] - 1].endswith("hours")):
        return None
    return Token(Tag.INTERVAL, tuple(words[start : found[1]]), number=found[0])


def _comparison(words: Sequence[str], at: int) -> tuple[str, int, int]:
    """Returns the kind of bound, what it adds to a count, and the index after it."""
    for (bound, offset), phrases in _COMPARISONS.items():
        if (end := _skip(words, at, phrases)) > at:
            return bound, offset, end
    return "any", 0, at


def _bound_after(words: Sequence[str], at: int, bound: str) -> tuple[str, int]:
    for name, phrases in (("min", _OR_MORE), ("max", _OR_LESS)):
        if (end := _skip(words, at, phrases)) > at:
            return name, end
    return bound, at


def _is_in_a_time(words: Sequence[str], at: int) -> bool:
    start = max(0, at - 6)
    return any(at - start in each for each in find_time_phrases(words[start : at + 6]))


def _duration(words: Sequence[str], start: int) -> Token | None:
    """Reads "for more than 10 minutes". "The last 10 minutes" and "10 minutes ago" are times."""
    lead = words[start] if words[start] in ("for", "during", "in", "within", "after") else ""
    bound, _, at = _comparison(words, _skip(words, start + 1, _ROUGHLY) if lead else start)
    if not (found := _seconds(words, at)) or (
        start and words[start - 1] in _BEFORE_A_TIME | {"at", "since", "before", "by"}
    ):
        return None
    if not lead and bound == "any" and _CLOCK.fullmatch(words[at]):
        return None  # As in "22h30".
    if words[found[1] - 1].lstrip("0123456789-") == "h" and _is_in_a_time(words, at):
        return None  # As in "yesterday 18h" and "between 22 and 5 h".
    is_grouping = words[at] in ("a", "an") or (found[1] == at + 1 and words[at].isalpha())  # As "cars a day".
    if (
        is_grouping and lead not in ("for", "during", "after") and bound == "any"
    ) or _AFTER_A_TIME.intersection(words[found[1] : found[1] + 1]):
        return None
    if at == start and not is_grouping and _BEFORE_A_TIME.intersection(words[max(0, start - 3) : start]):
        return None
    bound, end = _bound_after(words, found[1], bound)
    if bound in ("any", "exact"):
        bound = "within" if lead in ("in", "within") else "any"
    return Token(Tag.DURATION, tuple(words[start : _skip(words, end, _UNBROKEN)]), bound, number=found[0])


def _count(words: Sequence[str], start: int) -> Token | None:
    """Reads "more than 3", "3 or more" or the number in "3 white vans"."""
    bound, offset, at = _comparison(words, start)
    if at >= len(words) or (
        words[at] in ("a", "an") and words[at + 1 : at + 2] not in (["couple"], ["dozen"], ["few"])
    ):
        return None
    if not (found := read_number(words, at)) or found[0] % 1 or _seconds(words, at):
        return None
    bound, end = _bound_after(words, found[1], bound)
    before = words[start - 1] if start else ""
    is_of_group = before == "of" and any(
        each in ("group", "groups", "queue", "crowd") for each in words[:start][-2:]
    )
    is_counted = _is_counted(words, end, may_be_singular=found[0] == 1)
    if bound in ("any", "exact") and not (is_of_group or (is_counted and before not in _BEFORE_A_CLOCK)):
        return None
    return Token(Tag.NUMBER, tuple(words[start:end]), bound, number=found[0] + offset)


def _is_counted(words: Sequence[str], at: int, *, may_be_singular: bool) -> bool:
    while at < len(words) and (found := load_lexicon().match(words, at)):
        if found[0].tag is not Tag.ADJECTIVE:
            is_plural = words[found[1] - 1].endswith(
                ("s", "people", "men", "children", "deer", "sheep", "staff")
            )
            return (found[0].tag in _COUNTED or words[at] == "times") and (is_plural or may_be_singular)
        at = found[1]
    return False
