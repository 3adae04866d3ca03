"""The words for numbers, days and parts of the day."""

import re
import unicodedata
from dataclasses import replace
from datetime import timedelta

from agent.language.times.cursor import Cursor, Phrases
from agent.language.times.terms import (
    HOUR,
    MINUTE,
    WEEK,
    AllDay,
    CalendarUnit,
    DayHours,
    DayPart,
    Every,
    Opening,
    SunEvent,
    Term,
)
from agent.query.calendar import DAY


def _numbered(names: str, first: int, step: int = 1) -> Phrases[int]:
    return Phrases({name: first + n * step for n, name in enumerate(names.split())})


SMALL_NUMBERS = _numbered(
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen",
    0,
)
TENS = _numbered("twenty thirty forty|fourty fifty sixty seventy eighty ninety", 20, 10)
ORDINALS = _numbered(
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth "
    "fifteenth sixteenth seventeenth eighteenth nineteenth twentieth",
    1,
)
ROUGH_NUMBERS = Phrases(
    {
        "a couple of|a couple|couple of|couple": 2,
        "a few|few": 3,
        "several": 5,
        "half a dozen": 6,
        "a dozen|dozen": 12,
        "a hundred": 100,
        "a thousand": 1000,
    }
)
UNITS = Phrases(
    {
        "second|seconds|sec|secs|s": timedelta(seconds=1),
        "minute|minutes|min|mins|m": MINUTE,
        "hour|hours|hr|hrs|h": HOUR,
        "day|days|d": DAY,
        "week|weeks|wk|wks": WEEK,
        "fortnight|fortnights": 2 * WEEK,
        "month|months": 30 * DAY,
        "year|years|yr|yrs": 365 * DAY,
    }
)
CALENDAR_UNITS = Phrases[CalendarUnit](
    {"weekend|weekends": "weekend", "week|weeks|wk": "week", "month|months": "month", "year|years": "year"}
)
"""The plurals are possessives that have lost their apostrophe, as in "last weeks footage"."""
WEEKDAYS = _numbered(
    "monday|mon tuesday|tues|tue wednesday|weds|wed thursday|thurs|thur|thu friday|fri saturday|sat "
    "sunday|sun",
    0,
)
PLURAL_WEEKDAYS = _numbered("mondays tuesdays wednesdays thursdays fridays saturdays sundays", 0)
WORKDAYS, WEEKEND = (0, 1, 2, 3, 4), (5, 6)
WEEKDAY_GROUPS = Phrases[tuple[int, ...]](
    {
        "weekday|weekdays|week day|week days|workday|workdays|work day|work days|working day|working days"
        "|business day|business days|school day|school days|schoolday|schooldays|during the week"
        "|during the working week|during the work week": WORKDAYS,
        "weekends|week ends": WEEKEND,
    }
)
NIGHT_GROUPS = Phrases[tuple[int, ...]](
    {
        "weeknight|weeknights|week night|week nights": WORKDAYS,
        "school night|school nights|work nights": (0, 1, 2, 3, 6),
    }
)
MONTHS = _numbered(
    "january|jan february|feb march|mar april|apr may june|jun july|jul august|aug september|sept|sep "
    "october|oct november|nov december|dec",
    1,
)
POSSESSIVE_MONTHS = _numbered(
    "januarys februarys marchs aprils mays junes julys augusts septembers octobers novembers decembers", 1
)
HOLIDAYS = Phrases(
    {
        "christmas|christmas day|xmas|xmas day": (12, 25),
        "christmas eve|xmas eve": (12, 24),
        "boxing day": (12, 26),
        "new years eve|new year eve|nye|hogmanay": (12, 31),
        "new years day|new year day|new years|new year": (1, 1),
        "halloween": (10, 31),
        "valentines day": (2, 14),
    }
)


def _loose(name: str, start_h: float, end_h: float) -> DayPart:
    return DayPart(name, DayHours.of(start_h, end_h), is_loose=True)


MORNING = DayPart("morning", DayHours.of(0, 12))
AFTERNOON = DayPart("afternoon", DayHours.of(12, 18))
EVENING = DayPart("evening", DayHours.of(18, 24))
NIGHT = DayPart("night", DayHours.of(18, 30))
OVERNIGHT = DayPart("overnight", NIGHT.hours)
DARK = DayPart("dark", DayHours(18 * HOUR, 30 * HOUR, "sunset", "sunrise"), is_daily=True)
DAYTIME = _loose("daytime", 6, 18)
_END_OF_DAY = _loose("end of day", 17, 19)
PLURAL_PARTS = Phrases({"mornings": MORNING, "afternoons": AFTERNOON, "evenings": EVENING, "nights": NIGHT})
PARTS = Phrases(
    {
        "morning|forenoon": MORNING,
        "afternoon": AFTERNOON,
        "evening": EVENING,
        "night": NIGHT,
        "overnight|over night|all night|all night long|the whole night|all through the night": OVERNIGHT,
        "nighttime|night time|night hours": _loose("night", 18, 30),
        "middle of the night|dead of night|dead of the night": DayPart("night", DayHours.of(24, 29)),
        "mid morning|midmorning": _loose("morning", 9, 11.5),
        "mid afternoon|midafternoon": _loose("afternoon", 14, 16),
        "first thing|first thing in the morning": _loose("morning", 5, 9),
        "early hours|small hours|wee hours|early hours of the morning": _loose("early hours", 0, 5),
        "lunchtime|lunch time|lunch hour|lunch break|middle of the day": _loose("lunch", 11.5, 14),
        "dinnertime|dinner time|suppertime|supper time": _loose("dinner", 18, 20.5),
        "teatime|tea time": _loose("tea", 16, 19),
        "breakfast time": _loose("breakfast", 6.5, 9),
        "end of the day|end of day": _END_OF_DAY,
        "end of each day|end of every day": replace(_END_OF_DAY, is_daily=True, is_repeated=True),
        "bedtime|bed time": _loose("bedtime", 21, 23),
        "daytime|day time|daytime hours|during the day|during day": DAYTIME,
        "daylight|daylight hours": DayPart("daylight", DayHours(6 * HOUR, 18 * HOUR, "sunrise", "sunset")),
        "school hours|school time": _loose("school", 8.5, 15.5),
        "after school": _loose("after school", 15, 18),
        "after work": _loose("after work", 17, 24),
        "after dark|after nightfall|hours of darkness": DARK,
    }
)
NAMED_PARTS = Phrases(
    {
        "lunch": _loose("lunch", 11.5, 14),
        "dinner|supper": _loose("dinner", 18, 20.5),
        "breakfast": _loose("breakfast", 6.5, 9),
        "dawn|sunrise|sun rise|sunup|daybreak|first light": _loose("sunrise", 5, 8),
        "dusk|sunset|sun set|sundown|nightfall|twilight": _loose("sunset", 17, 21),
    }
)
"""These are times only after a preposition or a day, since "eating lunch" is not one."""
AFTER_NOON = DayPart("pm", DayHours.of(12, 24))
EARLY = {"morning": DayHours.of(0, 8), "afternoon": DayHours.of(12, 15), "evening": DayHours.of(17, 20)}
EARLY["night"] = DayHours.of(18, 22)
LATE = {"morning": DayHours.of(10, 12), "afternoon": DayHours.of(15, 18), "evening": DayHours.of(21, 24)}
LATE["night"] = DayHours.of(22, 30)
SUN_EVENTS = Phrases[SunEvent](
    {
        "dawn|sunrise|sun rise|sunup|sun up|daybreak|first light|it gets light|it got light"
        "|the sun rises|the sun rose|the sun comes up|the sun came up": "sunrise",
        "dusk|sunset|sun set|sundown|sun down|nightfall|it gets dark|it got dark|the sun sets|the sun set"
        "|the sun goes down|the sun went down": "sunset",
    }
)
OPENING_HOURS = (
    "opening hours|opening times|open hours|business hours|office hours|working hours|work hours"
    "|trading hours|shop hours|store hours|service hours|operating hours|hours of operation|clinic hours"
    "|business times|trading times|shop times|store times|working time|shop timings|shop timing|store timings"
    "|office timings|office timing|business timings|working timings|opening timings"
)
_WHILE = ("while", "when", "whilst", "whenever")
_WE_ARE = ("we are", "were", "we were", "i am", "im", "i was")


def _while(subjects: tuple[str, ...], states: str) -> str:
    return "|".join(f"{a} {b} {c}".strip() for a in _WHILE for b in subjects for c in states.split("|"))


_IT_IS = ("it is", "its", "it was", "it gets", "it got")
_ASLEEP = _while((*_WE_ARE, "everyone is", "everyone was", ""), "asleep|sleeping|in bed")
FIXED_PHRASES = Phrases[Term](
    {
        "every day|each day|everyday|daily|any day|every single day|every day of the week"
        "|any day of the week|all days|7 days a week|seven days a week|on a daily basis": Every("day"),
        "every week|each week|weekly|on a weekly basis": Every("week"),
        "ever|all time|of all time|for all time|since the beginning|since the start|from now on"
        "|until further notice|indefinitely|forever": Every("ever"),
        "any time|anytime|at any time|at any hour|any hour|any time of day|any time of the day"
        "|at any time of day"
        "|at any time of the day|24/7|24 7|24 x 7|twenty four seven|24 hours a day|at all times|at all hours"
        "|all the time|around the clock|round the clock|day and night|day or night|night and day"
        "|night or day": AllDay(means_today=False),
        "all day|all day long|the whole day|the entire day|for the whole day|throughout the day": AllDay(
            means_today=True
        ),
        "out of hours|outside hours|outside of hours|off hours|during off hours"
        "|during closed hours|during closing hours|non business hours|during non business hours"
        "|if we are closed"
        f"|non working hours|during non working hours|{_while(_WE_ARE, 'closed|shut|not open')}"
        "|while closed": Opening("closed"),
        f"{_while(_WE_ARE, 'open')}|since we opened|since i opened|since opening": Opening("open"),
        "after hours|afterhours|after closing|after closing time|after close|after we close"
        "|after we closed|after we shut"
        "|after i close|after i closed|after we close up|after we closed up|after we lock up"
        "|after we locked up|after i locked up|after close of business": Opening("after"),
        "before opening|before opening time|before we open|before we opened|before i open|before i opened"
        "|before we open up|before we opened up": Opening("before"),
        f"{_while(_IT_IS, 'dark|dark out|dark outside')}|when dark|once it is dark|once its dark"
        "|once it gets dark": DARK,
        f"{_ASLEEP}|{_while(('we', 'i'), 'slept|sleep')}": _loose("asleep", 23, 31),
        _while(("i was", "we were"), "at work|working|at the office"): _loose("at work", 9, 17),
    }
)
DEPARTURES = (
    "left|left home|left the house|left for work|went out|went to bed|went to work|got home|got back|got up"
    "|woke up|closed|opened|locked up|arrived"
)
"""What the owner did in "since I left at 8". The time says all that is needed."""

TO = "to|-|until|till|til|untill|through|thru|through to|up to|upto|up until|up till"
HEDGES = (
    "about|around|round|round about|like|roughly|approximately|approx|maybe|say|close to|near|circa|towards"
)

SMALL_WORDS = frozenset(
    """a about after all an and any around as at back before between by during every for from i if in
    into is it its like my near no not of off on once or our out outside over since so the this that through
    to until up was we were when whenever while""".split()  # noqa: SIM905
)
"""Common words that make no time without a word of another kind."""

_LINKING_WORDS = """afterwards ago also am approx approximately beginning but circa clock close coming
commencing current dark date day daytime each earlier early effective end ending entire evening exactly
following gone half hours hr hundred inside ish just last late lately later little m maybe mid midday middle
midnight moment moments next nightly noon normal normally now o oclock oh onward onwards other p past period
plus pm point preceding present previous prior quarter quarters recent recently regular rest roughly round
same say sharp shortly some sometime soon start starting than thirtieth thousand three throughout time times
today todays tomorrow tomorrows tonight tonights typically upcoming usual usually very whole within
then those yesterday yesterdays
least less more right short under"""
_TABLES = (
    *(SMALL_NUMBERS, TENS, ORDINALS, ROUGH_NUMBERS, UNITS, CALENDAR_UNITS, WEEKDAYS, PLURAL_WEEKDAYS, MONTHS),
    *(WEEKDAY_GROUPS, NIGHT_GROUPS, HOLIDAYS, PARTS, PLURAL_PARTS, NAMED_PARTS, SUN_EVENTS, FIXED_PHRASES),
    POSSESSIVE_MONTHS,
    Phrases(dict.fromkeys((OPENING_HOURS, DEPARTURES, TO, HEDGES, _LINKING_WORDS))),
)
TIME_WORDS = SMALL_WORDS.union(word for table in _TABLES for word in table.words if word.isalpha())
"""Every alphabetic word that the grammar knows."""

_AFTER_A_TIME = frozenset(
    """, _ - at on in by near and or to until till til through after before between from around about vs
    versus than compared but except not only please thanks thank if when whenever while was were is are did
    do does has have had can could would will tell show send give let alert notify ping text warn message
    email then so i we you there any anyone anybody anything someone somebody something nobody who what how
    which where with for during over since this last next that every each daily today yesterday tomorrow
    tonight onwards onward against busier quieter slower better worse those
    outside unless too again ok the a an my our""".split()  # noqa: SIM905
)
_DAY_TABLES = (WEEKDAYS, PLURAL_WEEKDAYS, MONTHS, PLURAL_PARTS, NIGHT_GROUPS, HOLIDAYS)
_DAY_WORDS = frozenset(word for table in _DAY_TABLES for word in table.by_first_word) | {
    *("morning", "afternoon", "evening", "night", "overnight", "weekday", "weekdays", "weekends")
}


def is_at_phrase_end(cursor: Cursor) -> bool:
    """Whether what comes next could follow a time, and is not a noun as in "the 4th car" or "sun hat"."""
    word = cursor.peek()
    return cursor.is_time or not word or word in _AFTER_A_TIME or word in _DAY_WORDS or word[0].isdigit()


def take_onwards(cursor: Cursor) -> bool:
    """Moves past the end of "from Monday onwards" or "from 9pm on", but not of "from Monday on the porch"."""
    is_last = cursor.peek(1) in (
        "",
        ",",
        "please",
        "if",
        "when",
        "whenever",
        "and",
        "tell",
        "alert",
        "notify",
    )
    return bool(cursor.take("onwards|onward") or (is_last and cursor.take("on")))


def split_time_words(text: str) -> list[str]:
    """Splits a text that holds only times into words. A dash between words is the word "-"."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("&", " and ").replace("@", " at ")
    text = re.sub("['\N{RIGHT SINGLE QUOTATION MARK}]", "", re.sub(r"(?<![a-z])([ap])\.m\b\.?", r"\1m", text))
    text = re.sub(r"[,;()\n]|(?<!\d)/", " , ", re.sub("[\N{EN DASH}\N{EM DASH}]", "-", text))
    return re.findall(r"(?:[^\W_]|(?<=\d)[:./-](?=\d))+|[,-]", text)
