"""The grammar of numbers, durations and times, over lists of words."""

from agent.language.times.active import read_active
from agent.language.times.digest import DigestTimes, read_digest, read_period
from agent.language.times.grammar import find_time_phrases
from agent.language.times.lexicon import TIME_WORDS, split_time_words
from agent.language.times.numbers import read_duration, read_number
from agent.language.times.opening import read_opening_hours
from agent.language.times.past import read_past
from agent.language.times.reading import TIME_FIELDS, TimeReading
from agent.language.times.terms import OpeningHoursUnknown

__all__ = [
    "TIME_FIELDS",
    "TIME_WORDS",
    "DigestTimes",
    "OpeningHoursUnknown",
    "TimeReading",
    "find_time_phrases",
    "read_active",
    "read_digest",
    "read_duration",
    "read_number",
    "read_opening_hours",
    "read_past",
    "read_period",
    "split_time_words",
]
