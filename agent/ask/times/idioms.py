"""Rewrites the ways that people have of saying a time into the few that the grammar knows."""

import re

from agent.ask.times.names import LOOSE_PARTS, MONTHS, NUMBERS, PARTS
from agent.vocabulary import one_of

_MONTH, _NTH = one_of(MONTHS), r"(?:the )?(\d\d?)(?:st|nd|rd|th)?"
_NO_MONTH = "".join(f"(?<!{name} )" for name in MONTHS)
_TO = r"(?: (to|until|through|and) |(-))"
_HOUR = rf"(?:\d\d?|{one_of(NUMBERS)})"
_TENS = {"twenty": 20, "thirty": 30, "forty": 40, "fifty": 50}
_MINUTES = {"five": 5, "ten": 10, "twenty": 20, "25": 25}


def _minutes_off(match: re.Match[str]) -> str:
    minutes, hour = _MINUTES.get(match[1]) or int(match[1]), NUMBERS.get(match[3]) or int(match[3])
    return f"at {hour}:{minutes:02}" if match[2] == "past" else f"at {(hour - 2) % 12 + 1}:{60 - minutes:02}"


def _since_part(match: re.Match[str]) -> str:
    minutes = int((PARTS | LOOSE_PARTS)[match[1]].start.total_seconds() // 60) % 1440
    return f"since {minutes // 60:02}{minutes % 60:02}"


_IDIOMS = (
    (rf"({one_of(_TENS)}) ({one_of(list(NUMBERS)[:9])})", lambda m: str(_TENS[m[1]] + NUMBERS[m[2]])),
    (rf"at (five|ten|twenty|5|10|20|25) (past|to) ({_HOUR})", _minutes_off),
    (rf"half ({_HOUR})", r"half past \1"),
    (r"(?:(?<=at )|(?<=after )|(?<=before )|(?<=around ))([1-9])([0-5]\d)(?![:.\d])", r"\1:\2"),
    (r"(\d\d?)([0-5]\d) ?([ap]m)", r"\1:\2\3"),
    (
        rf"({_MONTH}) {_NTH}{_TO}{_NTH}(?![:.]| ?[ap]m| {_MONTH})",
        lambda m: f"{m[1]} {m[2]} {m[3] or 'to'} {m[1]} {m[5]}",
    ),
    (
        rf"{_NO_MONTH}{_NTH}{_TO}{_NTH}(?: of)? ({_MONTH})",
        lambda m: f"{m[5]} {m[1]} {m[2] or 'to'} {m[5]} {m[4]}",
    ),
    (rf"(?:the )?first week of ({_MONTH})", r"\1 1 to \1 7"),
    (r"(?:between|from) (.{1,40}?) (?:and|to|until|till) now", r"since \1"),
    (r"since (?:i|we) \w+(?: \w+)? at", "since"),
    (rf"since (?:the )?({one_of(PARTS | LOOSE_PARTS)})", _since_part),
    (r"a week ago today|today last week", "7 days ago"),
    (r"(?:an )?hour and a half", "90 minutes"),
    (r"close to(?= \d|\s*midnight|\s*noon)", "around"),
    (r"this time yesterday", "24 hours ago"),
    (r"(today|yesterday|\w+day) am", r"\1 morning"),
    (r"(today|yesterday|\w+day) pm", r"\1 after noon"),
    (r"all (?:day|week)(?: long)?(?= \w*day| on| last| this)|earlier(?= this| on| in)|(?<=day )all day", ""),
    (r"all day|earlier$", "today"),
    (r"all week", "this week"),
    (r"all night", "overnight"),
)


def plainly(words: str) -> str:
    for pattern, meaning in _IDIOMS:
        words = re.sub(rf"\b(?:{pattern})\b", meaning, words)
    return " ".join(words.split())
