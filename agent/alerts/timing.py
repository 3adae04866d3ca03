"""The times in a rule's sentence: its weekly hours, its dwell, its cooldown and how often it runs."""

import re
from datetime import datetime, time, timedelta

from agent.ask.reading.setting import Setting
from agent.ask.times.days import spell_out_weekends
from agent.ask.times.hours import CLOCK, choices, likeliest
from agent.ask.times.names import AMOUNTS, DAYS_OF_WORD, PARTS, UNITS, WEEKDAYS
from agent.ask.times.phrases import take_time
from agent.ask.times.when import DAY, BadTime
from agent.vocabulary import one_of

MORNING = timedelta(hours=6)

_LENGTH = (
    rf"(?:(?P<amount>\d{{1,6}}(?:\.\d+)?|half an?|{one_of(AMOUNTS)}) ?)?(?P<unit>{one_of([*UNITS, 's'])})s?\b"
)
_COOLDOWN = re.compile(
    r"\b(?:(?:but )?(?:at most|no more than|not more than|only) (?:once )?(?:every|per|an?|each)"
    rf"|(?:with )?(?:a )?cooldown(?: of)?) {_LENGTH}"
)
_EVERY = re.compile(rf"\b(?:every|each) (?!day|night|week){_LENGTH}|\bhourly\b")
_DWELL = re.compile(
    rf"\b(?:for (?:more than |over |at least |longer than )?|more than |longer than |over ){_LENGTH}"
    r"(?: or more)?"
)
_DAY = rf"\b(?:on |at |every |each )?({one_of(DAYS_OF_WORD)})s?\b"
_ANY_DAY = one_of([*WEEKDAYS, "sat", "sun"])
_PLAINLY_DAYS = re.compile(
    rf"\b{_ANY_DAY}(?:(?: to| through| until| and| or)? {_ANY_DAY})+\b|\b(?:on|every|each) sat\b"
    r"|\b(?:on|every|each) sun\b(?= (?:is|are|send|tell|outside)\b)"
)
_USUAL_TIMES = {"morning": 8, "day": 8, "week": 8, "afternoon": 15, "evening": 20, "night": 21}


def take_interval(words: str) -> tuple[str, float, float]:
    """Returns the cooldown, and the time between checks. Each is 0 if it is not given."""
    words, cooldown_s = _take(_COOLDOWN, re.sub(r"\b(?:with(?:out)? )?(?:no|without) cooldown\b", "", words))
    words, every_s = _take(_EVERY, words)
    return words, cooldown_s, every_s


def take_dwell(words: str) -> tuple[str, float]:
    return _take(_DWELL, words)


def take_week(
    words: str, setting: Setting, doubts: list[str]
) -> tuple[str, tuple[time, time] | None, tuple[int, ...]]:
    words, weekdays = _take_days(words)
    words, is_outside = re.subn(r"\b(?:outside|out)(?: of)?(?: the hours of)? (?=\d)", "from ", words)
    timed = take_time(f"every day {words}", setting.now, setting.zone)
    doubts += timed.readings
    if timed.when and any(each.start for each in timed.when.stretches):
        doubts.append("A rule repeats each week, so its dates are left out. Remove it when it is not wanted.")
    if not (timed.when and (hours := timed.when.hours)):
        return timed.rest, None, weekdays
    if is_outside:
        return timed.rest, (_clock(hours.end), _clock(hours.start)), weekdays
    # To an owner, "after 11pm" does not stop at midnight.
    is_all_night = (
        hours.end == DAY and hours.start >= timedelta(hours=17) and re.search(r"\b(?:after|past) ", words)
    )
    if is_all_night and timed.readings:
        doubts[-1] = doubts[-1].replace("to 00:00", "to 06:00")
    return timed.rest, (_clock(hours.start), _clock(MORNING if is_all_night else hours.end)), weekdays


def take_time_of_day(words: str) -> tuple[str, time, tuple[int, ...]]:
    """For something that is sent once a day, or once a week."""
    words, weekdays = _take_days(words)
    each = re.search(
        rf"\b(?:(?:every|each) ({one_of(_USUAL_TIMES)})|daily|weekly|^ ?(morning|evening))\b", words
    )
    part = (each[1] or each[2] or each[0]) if each else "day"
    words, usual = (
        words.replace(each[0], "", 1) if each else words,
        timedelta(hours=_USUAL_TIMES.get(part, 8)),
    )
    if clock := re.search(rf"\bat ({CLOCK})(?: in the (morning|afternoon|evening))?", words):
        if re.match(rf" and {CLOCK}|.*\band at {CLOCK}", words[clock.end() :]):
            raise BadTime("A digest has one time of day, so add a second for the other.")
        words, part = words.replace(clock[0], ""), clock[2] or part
        if within := PARTS.get(part):
            usual = likeliest(choices(clock[1]), within, bool)
        else:
            usual = min(choices(clock[1]), key=lambda at: abs(at - timedelta(hours=11.5)))
    return words, _clock(usual), weekdays or (0,) * bool(each and "week" in each[0])


def _take_days(words: str) -> tuple[str, tuple[int, ...]]:
    def spread(match: re.Match[str]) -> str:
        first, last = DAYS_OF_WORD[match[1]][0], DAYS_OF_WORD[match[2]][-1]
        days.update((first + n) % 7 for n in range((last - first) % 7 + 1))
        return ""

    days = set[int]()
    words = _PLAINLY_DAYS.sub(
        lambda m: re.sub(r"\bsat\b", "saturday", re.sub(r"\bsun\b", "sunday", m[0])), words
    )
    words = spell_out_weekends(words)
    words = re.sub(rf"(?:\bfrom )?{_DAY} (?:to|through|until) {_DAY}", spread, words)
    days.update(day for name in re.findall(_DAY, words) for day in DAYS_OF_WORD[name])
    return re.sub(rf"(?:\b(?:at|on|during) the )?{_DAY}(?:(?: and| or)? {_DAY})*", "", words), tuple(
        sorted(days)
    )


def _take(pattern: re.Pattern[str], words: str) -> tuple[str, float]:
    if not (match := pattern.search(words)):
        return words, 0
    amount, unit = match["amount"] or "1", UNITS.get(match["unit"] or "hour", timedelta(seconds=1))
    count = 0.5 if "half" in amount else AMOUNTS.get(amount) or float(amount)
    return " ".join(words.replace(match[0], "").split()), count * unit.total_seconds()


def _clock(after_midnight: timedelta) -> time:
    return (datetime.min + after_midnight % DAY).time()  # noqa: DTZ901 - Only the time of day is kept.
