"""Joins the days and the hours in a question into one time."""

import re
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo

from agent.ask.times.days import Days, mark_days
from agent.ask.times.hours import CLOCK, TO, Part, choices, likeliest, take_hours, take_part
from agent.ask.times.idioms import plainly
from agent.ask.times.names import DAYS_OF_WORD, NIGHT, PARTS, WEEKDAYS
from agent.ask.times.when import DAY, BadTime, Hours, Stretch, When, instant, whole_days
from agent.vocabulary import one_of

_MARK = r"DAY\d+"
_POINT = (
    rf"(?:{CLOCK} (?:on )?{_MARK}(?: {one_of(PARTS)})?|{_MARK}(?: {one_of(PARTS)})?"
    rf"(?: (?:at )?{CLOCK}(?!{TO}{CLOCK}(?! (?:on )?DAY)))?)"
)
_BETWEEN = re.compile(rf"\bbetween ({_POINT})(?: and |{TO})({_POINT})|(?:\bfrom )?\b({_POINT}){TO}({_POINT})")
_OPEN = re.compile(
    rf"\b(?:(?P<since>since|starting) (?P<from>{_POINT}|{CLOCK})|from (?P<on>{_POINT})(?: onwards?|{TO}now)"
    rf"|(?P<how>after|before|until|till|up to) (?=DAY)(?P<edge>{_POINT}))"
)
_LISTED = re.compile(
    rf"(?:\b(?:on|in|during|over|within|for|from|of|at|about) )?{_MARK}(?:(?: and| or)?(?: on)? {_MARK})*"
)
_STEP = re.compile(
    r"\b(?:the )?(?:(?:day|night|week) (?:before|after)(?: that)?$|(?:previous|following|next) "
    r"(?:day|night|week)$)"
)
_EACH = re.compile(r"\b(?:(?:every|each|any) day|daily|ever|usually|typically|normally|of all time)\b")
_WEEKLY = re.compile(
    rf"\b(?:(?:on|at|during) )?(?:(weekday|weekend|{one_of(n for n in WEEKDAYS if n.endswith('day'))})s"
    rf"|(?:every|each|a) (weekday|weekend|{one_of(WEEKDAYS)}))\b"
)


@dataclass(frozen=True, slots=True)
class Timed:
    rest: str
    when: When | None
    readings: tuple[str, ...] = ()
    """How doubtful words were taken."""


def take_time(
    words: str, now: datetime, zone: tzinfo, before: When | None = None, *, is_sequel: bool = False
) -> Timed:
    """Raises `BadTime`. Days that it leaves unsaid are as `before`, and in a sequel so are the hours."""
    reader = _Reader(plainly(words), now, zone)
    when = reader.step(before) if before else None
    when = when or reader.read(before, is_sequel=is_sequel)
    if "DAY" in reader.words:
        raise BadTime('That names more than one time. Ask about one, or compare two with "vs".')
    return Timed(" ".join(reader.words.split()), when, tuple(filter(None, reader.readings)))


class _Reader:
    def __init__(self, words: str, now: datetime, zone: tzinfo) -> None:
        self.words, self._now, self._zone = words, now, zone
        self._today = now.astimezone(zone).date()
        self._days: list[Days] = []
        self.readings: list[str | None] = []

    def step(self, before: When) -> When | None:
        """Such as "the day before", from the days of the last question."""
        first = before.stretches[0] if len(before.stretches) == 1 else None
        if not (first and first.start and first.end and first.is_whole_days and (match := self._take(_STEP))):
            return None
        size, day = 7 if "week" in match[0] else 1, first.start.astimezone(self._zone).date()
        day += size * DAY * (1 if re.search("after|next|following", match[0]) else -1)
        return replace(
            before, stretches=(whole_days(day, round((first.end - first.start) / DAY), self._zone),)
        )

    def read(self, before: When | None, *, is_sequel: bool) -> When | None:
        weekdays = tuple(day for m in _WEEKLY.finditer(self.words) for day in DAYS_OF_WORD[m[1] or m[2]])
        words, is_always = _EACH.subn("", _WEEKLY.sub("", self.words))
        words, is_overnight = re.subn(r"\bover ?night\b", "", words)
        self.words, self._days = mark_days(" ".join(words.split()), self._now, self._zone)
        self.readings += [each.reading for each in self._days]
        days = self._between() or self._open_ended() or self._listed()
        if len({each.hours for each in days}) > 1:  # As in "today or last night".
            spans = (
                s
                for each in days
                for s in When((each.stretch,), each.hours).spans(None, self._now, self._zone)
            )
            return When(tuple(Stretch(span.start, span.end) for span in spans))
        stretches = tuple(each.stretch for each in days) or (
            before.stretches if before and not is_always else ()
        )
        within = NIGHT if is_overnight else days[0].hours if days else None
        hours, part = self._hours(
            within, is_today=self._is_today(stretches) and not (before and before.hours)
        )
        if not (days or weekdays or is_always or hours):
            return None
        if is_always and not (days or weekdays or hours):
            return When((Stretch(None, None),))
        if before and is_sequel and days and not hours:
            return self._with_hours_of(before, When(stretches, None, weekdays))
        if hours and not stretches and not (is_always or weekdays or (part and part.is_daily)):
            days = [Days(whole_days(self._today, 1, self._zone), repeats=DAY)]
            stretches = (days[0].stretch,)
        if part and part.is_outside:  # It takes in the first morning, and stops with the last day.
            return When(tuple(replace(each, is_whole_days=False) for each in stretches), hours, weekdays)
        if hours and len(days) == 1 and days[0].repeats and not self._has_begun(stretches[0], hours):
            stretches = (self._earlier(stretches[0], days[0].repeats),)
        return When(stretches, hours, weekdays)

    def _hours(self, within: Hours | None, *, is_today: bool) -> tuple[Hours | None, Part | None]:
        self.words, part = take_part(self.words)
        within = part.hours if part else within
        self.words, hours, reading = take_hours(
            self.words, within, self._is_past if is_today else lambda _: True
        )
        self.readings.append(reading if hours or not part else part.reading)
        return hours or within, part

    def _with_hours_of(self, before: When, when: When) -> When:
        """Unless they make no sense there, as last night's do not for "today"."""
        weekdays = when.weekdays or before.weekdays * (not self._is_one_day(when.stretches))
        kept = When(when.stretches, before.hours, weekdays)
        is_sound = all(each.is_whole_days for each in when.stretches) and kept.spans(
            None, self._now, self._zone
        )
        return (
            kept if is_sound and not (before.hours == NIGHT and self._is_one_day(before.stretches)) else when
        )

    def _between(self) -> list[Days]:
        if not (match := self._take(_BETWEEN)):
            return []
        first, second = (each for each in match.groups() if each)
        start, end = self._edge(first, is_end=False), self._edge(second, is_end=True)
        if start >= end and self._named(first).repeats:  # "From Friday to Monday", asked on a Saturday.
            self._days = [
                replace(d, stretch=self._earlier(d.stretch, 7 * DAY)) if d is self._named(first) else d
                for d in self._days
            ]
            start = self._edge(first, is_end=False)
        if start >= end:
            raise BadTime("That time ends before it begins.")
        is_whole = all(re.fullmatch(_MARK, each) and not self._named(each).hours for each in (first, second))
        return [Days(Stretch(start, end, is_whole and self._named(first).stretch.is_whole_days))]

    def _open_ended(self) -> list[Days]:
        if not (match := self._take(_OPEN)):
            return []
        if point := match["from"] or match["on"]:
            return [
                Days(
                    Stretch(self._edge(point, is_end=False) if "DAY" in point else self._latest(point), None)
                )
            ]
        if match["how"] == "after":
            return [Days(Stretch(self._edge(match["edge"], is_end=True), None))]
        return [Days(Stretch(None, self._edge(match["edge"], is_end=match["how"] != "before")))]

    def _listed(self) -> list[Days]:
        match = self._take(_LISTED)
        return [self._named(each) for each in re.findall(_MARK, match[0])] if match else []

    def _edge(self, point: str, *, is_end: bool) -> datetime:
        """Where "tuesday", "tuesday evening" or "3pm on tuesday" begins or ends."""
        days, (rest, part) = self._named(point), take_part(re.sub(_MARK, "", point))
        stretch, hours = days.stretch, part.hours if part else days.hours
        assert stretch.start
        day = stretch.start.astimezone(self._zone).date()
        if clock := re.search(CLOCK, rest):
            moment = likeliest(choices(clock[0]), hours, lambda at: instant(day, at, self._zone) <= self._now)
            return self._noted(clock[0], instant(day, moment, self._zone, is_end=is_end))
        if hours:
            return instant(day, hours.end if is_end else hours.start, self._zone, is_end=is_end)
        return (stretch.end or self._now) if is_end else stretch.start

    def _latest(self, clock: str) -> datetime:
        self.words, part = take_part(self.words)
        options = [likeliest(choices(clock), part.hours, self._is_past) % DAY] if part else choices(clock)
        if match := self._take(re.compile(rf"^{_MARK}|{_MARK}$")):
            return self._edge(f"{match[0]} {clock}", is_end=False)
        moments = (instant(self._today - back * DAY, at, self._zone) for back in (0, 1, 2) for at in options)
        return self._noted(clock, max(moment for moment in moments if moment < self._now))

    def _noted(self, clock: str, moment: datetime) -> datetime:
        if len(choices(clock)) > 1:
            self.readings.append(f'I took "{clock}" to mean {moment.astimezone(self._zone):%H:%M}.')
        return moment

    def _named(self, point: str) -> Days:
        return self._days[int(re.findall(r"DAY(\d+)", point)[0])]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.search(self.words):
            self.words = " ".join(f"{self.words[: match.start()]} {self.words[match.end() :]}".split())
        return match

    def _is_past(self, clock: timedelta) -> bool:
        return instant(self._today, clock, self._zone) < self._now

    def _is_today(self, stretches: tuple[Stretch, ...]) -> bool:
        return stretches == (whole_days(self._today, 1, self._zone),)

    def _is_one_day(self, stretches: tuple[Stretch, ...]) -> bool:
        return all(
            each.start and each.end and each.end - each.start < 2 * DAY - DAY / 2 for each in stretches
        )

    def _has_begun(self, stretch: Stretch, hours: Hours) -> bool:
        return bool(When((stretch,), hours).spans(None, self._now, self._zone))

    def _earlier(self, stretch: Stretch, by: timedelta) -> Stretch:
        assert stretch.start
        return whole_days(stretch.start.astimezone(self._zone).date() - by, 1, self._zone)
