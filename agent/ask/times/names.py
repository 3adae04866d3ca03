"""The words that times are made of."""

from datetime import timedelta

from agent.ask.times.when import Hours


def _numbered(*spellings: str, first: int) -> dict[str, int]:
    return {name: number for number, names in enumerate(spellings, first) for name in names.split()}


WEEKDAYS = _numbered(
    *("monday mon", "tuesday tues tue", "wednesday weds wed", "thursday thurs thur thu", "friday fri"),
    *("saturday", "sunday"),
    first=0,
)
DAYS_OF_WORD = {"weekday": (0, 1, 2, 3, 4), "weekend": (5, 6)} | {name: (n,) for name, n in WEEKDAYS.items()}
MONTHS = _numbered(
    *("january jan", "february feb", "march mar", "april apr", "may", "june jun", "july jul", "august aug"),
    *("september sept sep", "october oct", "november nov", "december dec"),
    first=1,
)
NUMBERS = _numbered(
    *("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    first=1,
)
AMOUNTS = NUMBERS | {"a": 1, "an": 1, "couple": 2, "few": 3, "several": 5, "fourteen": 14, "fifteen": 15}
AMOUNTS |= {"twenty": 20, "twenty four": 24, "thirty": 30, "forty": 40, "forty five": 45, "forty eight": 48}
AMOUNTS |= {"fifty": 50, "sixty": 60, "ninety": 90}
UNITS = {
    **dict.fromkeys(("second", "sec"), timedelta(seconds=1)),
    **dict.fromkeys(("minute", "min", "m"), timedelta(minutes=1)),
    **dict.fromkeys(("hour", "hr", "h"), timedelta(hours=1)),
    **dict.fromkeys(("day", "d"), timedelta(days=1)),
    **dict.fromkeys(("week", "wk"), timedelta(weeks=1)),
    "fortnight": timedelta(weeks=2),
    "month": timedelta(days=30),
    "year": timedelta(days=365),
}
NIGHT = Hours.of(18, 30)
PARTS = {
    "morning": Hours.of(0, 12),
    "early morning": Hours.of(0, 8),
    "late morning": Hours.of(10, 12),
    "afternoon": Hours.of(12, 18),
    "early afternoon": Hours.of(12, 15),
    "late afternoon": Hours.of(15, 18),
    "evening": Hours.of(18, 24),
    "early evening": Hours.of(17, 20),
    "late evening": Hours.of(21, 24),
    "night": NIGHT,
    "late night": Hours.of(22, 30),
    "middle of the night": Hours.of(24, 29),
}
LOOSE_PARTS = {
    **dict.fromkeys(("lunchtime", "lunch time", "lunch"), Hours.of(11.5, 14)),
    **dict.fromkeys(("dinnertime", "dinner time", "dinner"), Hours.of(18, 20.5)),
    **dict.fromkeys(("breakfast time", "breakfast"), Hours.of(6.5, 9)),
    **dict.fromkeys(("dawn", "sunrise"), Hours.of(5, 8)),
    **dict.fromkeys(("dusk", "sunset"), Hours.of(17, 21)),
    **dict.fromkeys(("daytime", "daylight", "during the day"), Hours.of(6, 18)),
    **dict.fromkeys(("after dark", "after hours", "out of hours", "nighttime", "night time"), NIGHT),
    **dict.fromkeys(("early hours", "small hours"), Hours.of(0, 5)),
    **dict.fromkeys(("business hours", "office hours", "working hours", "opening hours"), Hours.of(9, 17)),
}
"""People differ on these, so an answer says how it took them."""
