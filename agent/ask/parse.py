"""From words to a `Query`. Every word must be accounted for, so that no condition is dropped unseen."""

import re
from collections.abc import Sequence
from datetime import datetime, tzinfo

from agent.ask.query import Intent, Query, Unanswerable
from agent.ask.times import TIME_PHRASE, span_of
from agent.vocabulary import KIND_OF_WORD, Kind, split_words


def _one_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


# A camera's name is replaced by a mark in capitals, which no typed word can be.
_CAMERA = "CAMERA"
_AT = _one_of("on at in into by from to near for of")
_PLACES = re.compile(rf"(?:\b{_AT} )?{_CAMERA}(?: (?:and|or) (?:{_AT} )?{_CAMERA})*")
_WITHIN = _one_of("on in into from of across during")
_WHICHEVER = _one_of("the this these my our any all")
_FOOTAGE = _one_of("videos? clips? footage recordings? files? cameras? scene frame view")
_EVERYWHERE = re.compile(rf"\b(?:{_WITHIN} (?:{_WHICHEVER} )*|(?:{_WHICHEVER} )+){_FOOTAGE}\b")
# With one camera this can only be what it sees. Among several, it is one that the question fails to name.
_THE_ROOM = re.compile(r"\b(?:(?:in|into|to) )?(?:the|this) room\b")
_KIND = _one_of(" ".join(KIND_OF_WORD))
_COUNT = re.compile(r"\b(?:how many(?: times)?|number of|count of|count)\b")
_LIST = re.compile(
    r"\b(?:whats?|anything|something)\b.*\b(?:happen(?:ed|ing|s)?|see|seen|show|miss)\b"
    r"|\b(?:summary|summari[sz]e|recap|describe)\b|^(?:please )?(?:list|show)\b"
    rf"|^(?:whats|what is|what was)$|^(?:what|which) (?:{_KIND}|events)\b"
)
_WHETHER = re.compile(rf"^{_one_of('was were is are did has have had any anyone anybody anything')}\b")
_MOVE = _one_of(
    """comes? came coming go goes gone went walk(?:ed|s)? drives? drove driven pass(?:ed|ing)?
    moved? rode ran"""
)
# Phrases that add no condition to having been seen.
_PLAIN_PRESENCE = re.compile(
    rf"\b(?:{_MOVE} (?:by|past|through|over|a?round|along|across|in|into|to visit)"
    r"|(?:stop|stopped|drop|dropped) by|(?:show|shows|showed|shown|turn|turned) up"
    r"|in total|in all|at all|so far)\b"
)
_GOING_ON = re.compile(r"\b(?:(?:going|went) on|(?:takes?|took|taken) place)\b")
_WHO = re.compile(r"^(?:(?:please )?(?:tell|show) me )?whos?\b")
_EVENT_WORDS = frozenset({"event", "events", "activity", "anything", "something", "everything"})
_FILLER = re.compile(
    _one_of(
        """a an the any all some there here is are was were be been did do does has have had i you we me us
        please can could tell give show list summary summari[sz]e recap whats? total altogether
        happen(?:ed|ing|s)? occur(?:red)? comes? came visit(?:ed|s)? appear(?:ed|s)? arrived? pass(?:ed)?
        see saw seen spot(?:ted)? detect(?:ed)? record(?:ed)? captured? caught present around
        enter(?:ed|s)? approach(?:ed)? cross(?:ed)? moved? tracked counted found visible overall
        describe miss which hi hello thanks"""
    )
)
_KIND_LIST = re.compile(rf"\b{_KIND}(?: (?:{_KIND} )*(?:and|or) (?:{_one_of('a an any the')} )?{_KIND})*\b")
_TIME_LEAD = re.compile(rf"\b{_one_of('on in during over within for from of')} $")


def parse(text: str, cameras: Sequence[str], now: datetime, zone: tzinfo) -> Query | Unanswerable:
    words, named = _take_cameras(" ".join(split_words(text)), cameras)
    words = _EVERYWHERE.sub("", _GOING_ON.sub("happening", _WHO.sub("list people", words)))
    if len(cameras) <= 1:
        words = _THE_ROOM.sub("", words)
    words = _tidy(_PLACES.sub("", _PLAIN_PRESENCE.sub("", words), count=1))
    window = None
    if phrase := TIME_PHRASE.search(words):
        window = span_of(phrase, now, zone)
        words = _tidy(f"{_TIME_LEAD.sub('', words[: phrase.start()])} {words[phrase.end() :]}")
    intent = _intent(words)
    words, kinds = _take_kinds(_tidy(_COUNT.sub("", words)), intent)
    # Beside a kind, "events" would be a second thing to count.
    known = frozenset() if kinds else _EVENT_WORDS
    if unknown := [word for word in words.split() if word not in known and not _FILLER.fullmatch(word)]:
        shown = " ".join(unknown[:8]).replace(_CAMERA, "(a second camera)")[:80]
        return Unanswerable(f'I cannot take "{shown}" into account, so any answer might be wrong.')
    about_events = not _EVENT_WORDS.isdisjoint(words.split())
    if intent is None or (intent is not Intent.LIST and not kinds and not about_events):
        return Unanswerable("I did not understand that question.")
    if window is not None and window.start >= window.end:
        return Unanswerable("That time has not begun yet.")
    return Query(intent, kinds, named, window)


def _tidy(words: str) -> str:
    return " ".join(words.split())


def _intent(words: str) -> Intent | None:
    if _COUNT.search(words):
        return Intent.COUNT
    if _LIST.search(words):
        return Intent.LIST
    return Intent.WHETHER if _WHETHER.search(words) else None


def _take_kinds(words: str, intent: Intent | None) -> tuple[str, tuple[Kind, ...]]:
    """Takes one list, such as "people and cars". "A dog and a cat" asks for both at once, and is left."""
    listed = _KIND_LIST.search(words)
    if listed is None or (intent is Intent.WHETHER and "and" in listed[0].split()):
        return words, ()
    kinds = dict.fromkeys(KIND_OF_WORD[word] for word in listed[0].split() if word in KIND_OF_WORD)
    return f"{words[: listed.start()]} {words[listed.end() :]}", tuple(kinds)


def _take_cameras(words: str, cameras: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """Longer names go first, so that "back door" is not read as the camera "door"."""
    spellings: dict[str, list[str]] = {}
    for camera in cameras:
        spellings.setdefault(" ".join(split_words(camera)), []).append(camera)
    named: list[str] = []
    for name in sorted(filter(None, spellings), key=len, reverse=True):
        pattern = rf"cam(?:era)? {name}|{name} cam(?:era)?"
        # A camera called "dog", "today" or "2" is meant only if the question calls it a camera.
        if not _has_another_meaning(name):
            pattern += f"|{name}"
        words, num_found = re.subn(rf"\b(?:(?:the|my|our) )?(?:{pattern})\b", _CAMERA, words)
        if num_found:
            named += spellings[name]
    return words, tuple(named)


def _has_another_meaning(name: str) -> bool:
    if any(TIME_PHRASE.fullmatch(lead + name) for lead in ("", "this ", "last ")):
        return True
    return all(
        word.isdigit() or word in KIND_OF_WORD or word in _EVENT_WORDS or _FILLER.fullmatch(word)
        for word in name.split()
    )
