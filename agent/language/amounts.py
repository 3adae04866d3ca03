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
    "leave me alone for, leave us alone for, "
    "do not repeat within, do not repeat for, no repeats within, no repeats for, "
    "gap of, cooldown, cooldown of, cool down, cool down of"
)
_LISTS = (
    *_COMPARISONS.values(), _OR_MORE, _OR_LESS, _UNBROKEN, _LIMIT, _ENOUGH, _ONCE, _EACH, _APART, _COOLDOWN,
    _WAIT,
)  # fmt: skip
AMOUNT_WORDS = frozenset(word for phrases in _LISTS for phrase in phrases for word in phrase)
_PLURAL_ENDINGS = ("s", "people", "men", "children", "deer", "sheep", "staff")
_GROUPS = {"group", "groups", "queue", "crowd"}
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
    """Reads "cooldown 5 min" or "at most once every 10 minutes"."""
    at = _skip(words, start, _COOLDOWN)
    if at == start:
        at = _skip_rate(words, start)
    if at == start:
        return _pause(words, start)
    if not (found := _seconds(words, at)):
        return None
    seconds, end = found
    return Token(Tag.COOLDOWN, tuple(words[start : _skip(words, end, _ENOUGH)]), "set", number=seconds)


def _skip_rate(words: Sequence[str], start: int) -> int:
    """Returns the index after "at most once every" or the "once" of "once an hour", or else `start`."""
    after_limit = _skip(words, start, _LIMIT)
    after_once = _skip(words, after_limit, _ONCE)
    end = _skip(words, after_once, _EACH)
    is_once_a = after_once > after_limit and words[end : end + 1] in (["a"], ["an"])
    return end if after_once > start and (end > after_once or is_once_a) else start


def _pause(words: Sequence[str], start: int) -> Token | None:
    """Reads "wait 10 minutes between alerts"."""
    if not (found := _seconds(words, _skip(words, start, _WAIT))):
        return None
    seconds, at = found
    end = _skip(words, at, _APART)
    return Token(Tag.COOLDOWN, tuple(words[start:end]), "set", number=seconds) if end > at else None


def _interval(words: Sequence[str], start: int) -> Token | None:
    """Reads "every 10 minutes". "Every day" is a time."""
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


def _duration(words: Sequence[str], start: int) -> Token | None:
    """Reads "for more than 10 minutes". "The last 10 minutes" and "10 minutes ago" are times."""
    lead = words[start] if words[start] in ("for", "during", "in", "within", "after") else ""
    bound, _, at = _comparison(words, _skip(words, start + 1, _ROUGHLY) if lead else start)
    if not (found := _seconds(words, at)):
        return None
    seconds, end = found
    is_unit_only = words[at] in ("a", "an") or (end == at + 1 and words[at].isalpha())
    if is_unit_only and bound == "any" and lead not in ("for", "during", "after"):
        return None  # As in "cars a day".
    if _is_time(words, start, at, end, is_unit_only=is_unit_only):
        return None
    bound, end = _bound_after(words, end, bound)
    if bound in ("any", "exact"):
        bound = "within" if lead in ("in", "within") else "any"
    return Token(Tag.DURATION, tuple(words[start : _skip(words, end, _UNBROKEN)]), bound, number=seconds)


def _is_time(words: Sequence[str], start: int, at: int, end: int, *, is_unit_only: bool) -> bool:
    """Whether the length from `at` to `end` is part of a time. Words such as "for" begin at `start`."""
    before = words[start - 1] if start else ""
    if before in _BEFORE_A_TIME | {"at", "since", "before", "by"}:
        return True
    if not _AFTER_A_TIME.isdisjoint(words[end : end + 1]):
        return True
    if words[end - 1].lstrip("0123456789-") == "h" and _is_in_time_phrase(words, at):
        return True  # As in "after 23h" and "between 22 and 5 h".
    if at > start:
        return False
    if _CLOCK.fullmatch(words[at]):
        return True  # As in "22h30".
    return not is_unit_only and not _BEFORE_A_TIME.isdisjoint(words[max(0, start - 3) : start])


def _is_in_time_phrase(words: Sequence[str], at: int) -> bool:
    start = max(0, at - 6)
    return any(at - start in each for each in find_time_phrases(words[start : at + 6]))


def _count(words: Sequence[str], start: int) -> Token | None:
    """Reads "more than 3", "3 or more" or the number in "3 white vans"."""
    bound, offset, at = _comparison(words, start)
    if at >= len(words) or _is_article(words, at):
        return None
    if not (found := read_number(words, at)) or found[0] % 1 or _seconds(words, at):
        return None
    number, end = found
    bound, end = _bound_after(words, end, bound)
    before = words[start - 1] if start else ""
    is_of_group = before == "of" and not _GROUPS.isdisjoint(words[max(0, start - 2) : start])
    is_counted = _is_counted(words, end, may_be_singular=number == 1)
    if bound in ("any", "exact") and not (is_of_group or (is_counted and before not in _BEFORE_A_CLOCK)):
        return None
    return Token(Tag.NUMBER, tuple(words[start:end]), bound, number=number + offset)


def _is_article(words: Sequence[str], at: int) -> bool:
    """Whether it is the "a" of "a car", and not that of "a dozen cars"."""
    return words[at] in ("a", "an") and words[at + 1 : at + 2] not in (["couple"], ["dozen"], ["few"])


def _is_counted(words: Sequence[str], at: int, *, may_be_singular: bool) -> bool:
    """Whether something countable follows, after any adjectives."""
    while at < len(words) and (found := load_lexicon().match(words, at)):
        entry, end = found
        if entry.tag is not Tag.ADJECTIVE:
            is_countable = entry.tag in _COUNTED or words[at] == "times"
            return is_countable and (may_be_singular or words[end - 1].endswith(_PLURAL_ENDINGS))
        at = end
    return False
