"""Parses a sentence into a rule or a schedule, and lists what it could not use."""

import re
from datetime import datetime, time, timedelta
from typing import Any, Literal

from pydantic import ValidationError

from agent.errors import BadInput
from agent.language.day_parser import expand_weekends
from agent.language.entities import (
    NAME,
    NAME_TAG,
    PLACE,
    ParseContext,
    mark_names,
    normalize,
    parse_subject,
    without_places,
)
from agent.language.intents import NEGATION
from agent.language.query import PlaceFilter, QuerySubject
from agent.language.query_parser import check_no_time_is_left, check_places
from agent.language.rule import Rule, RuleProposal, Schedule
from agent.language.time_filter import AMOUNTS, DAY, DAY_PARTS, DAYS_OF_WORD, UNITS, WEEKDAYS, TimeParseError
from agent.language.time_parser import CLOCK, clock_candidates, likeliest_clock, take_time
from agent.language.visual_questions import question_from_description
from agent.language.vocabulary import KIND_OF_WORD, SUBTYPE_WORDS, one_of
from agent.query.rule import Severity

CHECK_EVERY_S = 120
MAX_DWELL_S = 240
"""Events are split at five minutes and a parked car has no track, so longer needs a periodic check."""
LYING = "lying on the floor"

_ASKS = (
    r"(?:(?:tell|alert|notify|report|warn|ping|text|message|wake|email|call)(?: (?:me|us))?(?: up)?"
    r"|let (?:me|us) know|(?:send|give) (?:me|us) an? \w+|i want to know)"
)
_LEAD = re.compile(
    rf"\b(?:please )?{_ASKS}(?: (?:if|when|whenever|about|of|on|every time|any time|as soon as))?\b"
    r"|\b(?:if|when|whenever|only)\b"
)
_RULE_REQUEST = re.compile(
    rf"^(?:please )?{_ASKS}.*\b(?:if|when|whenever|every time|as soon as)\b|^(?:alert|notify|warn) "
    r"|^(?:every|each) .*\b(?:send|check|is|are)\b|^send me .*\b(?:every|each|daily|weekly)\b"
)
_IS_PAST = re.compile(
    r"^(?:tell me|let me know) .*\b(?:was|were|did|came|went|last|yesterday|today|now|currently"
    r"|arrived|visited"
    r"|passed|got|been (?:to|by|here|in)|(?<!is )left$)\b(?! (?:away|out|not))"
)
_DIGEST = re.compile(r"\b(?:what happened|summary|digest|recap|(?<!^)report|overview)\b")
_UNDOES = re.compile(r"^(?:please )?(?:stop|ignore|mute|silence|turn off|disable|cancel|dont|do not|never)\b")
_EITHER = re.compile(
    r"\b(?:or|and all day) (?:when|while|if|after|before|at night|(?:at |on )?(?:the )?week"
    r"(?:end|day)s?|on \w+days?)\b"
)
_LEFTOVER = re.compile(r"\b(?:\d+|hours?|minutes?|half|next|once|most|than|gone|missing|connection|days?)\b")
_MODES = {
    "away": (
        r"(?:nobody|no one|noone)s? (?:is )?(?:at )?home|(?<=while )away|(?<=when )away|in away mode"
        r"|the house is empty"
        r"|(?:i am|im|we are|were) (?:away|out|not (?:at )?home|on (?:holiday|vacation))"
    ),
    "home": r"(?:i am|im|we are|were) (?:at )?home|in home mode",
}
_SEVERITIES = {
    Severity.CRITICAL: r"\b(?:as |its )?(?:urgent(?:ly)?|critical|an emergency|immediately|high priority)\b",
    Severity.INFO: r"\b(?:quietly|low priority|as info|fyi)\b",
}
_EMERGENCY = re.compile(
    r"\b(?:lying|fall(?:s|ing|en)?|fell|collapse\w*|fire(?! exit| door| escape)|smoke|flood\w*|wake)\b"
)
_CAMERA_FAULT = re.compile(
    r"\bcameras? (?:(?:not|is|are|goes|go|gets?|stops?|has|been|gone) )*"
    r"(?:down|offline|covered|frozen|freezes|recording|working|disconnect\w*|dies|loses connection)\b"
    rf"|^{PLACE} (?:is|goes) (?:down|offline)$"
)
_THE_PLACE = "the SUBJECT"
_STATE = re.compile(
    rf"^(?P<what>{PLACE}|(?:the|my|our) [\w ]+?) (?P<verb>is|are|stays?|remains?|has been|gets?) "
    r"(?:still |left )*(?P<how>(?!delivered|here|there)\w[\w ]*)$"
)
_SEEN = re.compile(
    r"\b(?:comes in or goes out|shows? up|turns? up|pulls? (?:in|up)(?:to)?|walks (?:in|by|past|up)"
    r"|drives (?:in|by|past|up)|enters|arrives|appears|approaches|leaves(?! an? )|exits|crosses"
    r"|passes|goes|comes|moves|gets|stays|lingers|loiters?|loitering|waits|hangs a?round"
    r"|hanging a?round)\b"
)
_DOING = {
    **dict.fromkeys(("falls", "fell", "has fallen", "has a fall", "collapses", "goes down"), LYING),
    "lies": "lying", "carries": "carrying",
    "wears": "wearing", "climbs": "climbing", "leaves": "leaving", "opens": "opening", "sits": "sitting",
    "runs": "running", "parks": "parked", "touches": "touching", "takes": "taking",
}  # fmt: skip
_DIRECTIONS: dict[Literal["in", "out"], str] = {
    "out": r"\b(?:leaves(?! an? )|exits|out)\b",
    "in": r"\b(?:enters|(?:comes|goes|walks|drives) in)\b",
}
_EXCEPT = re.compile(r"\b(?:but not|except(?: for)?|unless|other than|(?:that|who) (?:is not|isnt))\b.*$")
_NEAR = re.compile(r"\b(?:by|near|at|in|into|on|next to|outside) (?:the|my|our) \w+")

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
_EXPLICIT_DAYS = re.compile(
    rf"\b{_ANY_DAY}(?:(?: to| through| until| and| or)? {_ANY_DAY})+\b|\b(?:on|every|each) sat\b"
    r"|\b(?:on|every|each) sun\b(?= (?:is|are|send|tell|outside)\b)"
)
_DEFAULT_HOURS = {"morning": 8, "day": 8, "week": 8, "afternoon": 15, "evening": 20, "night": 21}


def is_rule_request(text: str) -> bool:
    """Whether the text asks for a rule, and is not a question such as "tell me if anyone came"."""
    words = normalize(text, ())[0]
    return bool(_RULE_REQUEST.search(words)) and not _IS_PAST.search(words)


def parse_rule(text: str, context: ParseContext) -> RuleProposal:
    """Parses a sentence into a rule or a schedule. Raises `BadInput` if it cannot."""
    words, notes = normalize(text, context.names)
    if _UNDOES.search(words):
        raise BadInput("a rule only adds alerts; see gatepost rule off, and gatepost notify snooze")
    if left_out := _EXCEPT.search(words):
        quoted = re.sub(rf"{NAME_TAG}\d+", "…", left_out[0])
        notes.append(f'A rule has no exceptions, so "{quoted}" is left out.')
    words = re.sub(r"\bafter (\S+(?: [ap]m)?) or before\b", r"between \1 and", _EXCEPT.sub("", words))
    words, where, _ = mark_names(words.strip(), context.names)
    try:
        made = (
            _parse_digest(words, where, context, notes)
            if _DIGEST.search(words)
            else _parse_rule_or_check(words, where, context, notes)
        )
    except TimeParseError as error:
        raise BadInput(str(error)) from error
    except ValidationError as error:
        raise BadInput(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}") from error
    kind: dict[str, Any] = {"rule" if isinstance(made, Rule) else "schedule": made}
    return RuleProposal(
        text=" ".join(text.split()), understood=list(made.describe()), not_understood=notes, **kind
    )


def _parse_digest(words: str, where: PlaceFilter, context: ParseContext, notes: list[str]) -> Schedule:
    words, at, weekdays = take_time_of_day(words)
    rest = without_places(
        _DIGEST.sub("", re.sub(r"\b(?:send|give|tell|email|me|us|an?|of|for|please|with)\b", "", words))
    )
    timed = take_time(rest, context.now, context.zone)
    period = " ".join(word for word in rest.split() if word not in timed.rest.split()) if timed.when else ""
    if period and take_time(period, context.now, context.zone).when is None:
        raise TimeParseError(f'I could not read the time in "{" ".join(rest.split())}".')
    if timed.rest:
        notes.append(f'A digest covers everything, so "{timed.rest}" is left out.')
    default = "last 7 days" if len(weekdays) == 1 else "last 24 hours"
    return Schedule(job="digest", at=at, weekdays=weekdays, period=period or default, cameras=where.cameras)


def _parse_rule_or_check(
    words: str, where: PlaceFilter, context: ParseContext, notes: list[str]
) -> Rule | Schedule:
    if either := _EITHER.search(words):
        raise BadInput(
            f'all of a rule\'s conditions must hold at once, so make a second rule for "{either[0]}…"'
        )
    is_emergency, fields = _EMERGENCY.search(words), dict[str, Any]()
    words = _take_mode_and_severity(words, fields)
    words, fields["cooldown_s"], every_s = take_interval(words)
    words, dwell_s = take_dwell(words)
    words, fields["hours"], fields["weekdays"] = take_week(words, context, notes)
    fields.setdefault("severity", Severity.CRITICAL if is_emergency else Severity.WARNING)
    words = " ".join(re.sub(r"^check(?: that| whether)?\b", "", _LEAD.sub("", words).strip()).split())
    check_no_time_is_left(words)
    if refused := check_places(words, where, context.names):
        raise BadInput(refused.reason)
    if NEGATION.search(words) and not _CAMERA_FAULT.search(words):
        raise BadInput("a rule cannot watch for what does not happen; say what would be seen")
    if _CAMERA_FAULT.search(words):
        return Rule(trigger="camera", cameras=where.cameras, dwell_s=dwell_s or 60, **fields)
    if question := _periodic_question(words, where, is_timed=bool(every_s)):
        return _periodic_check(question, where, context, every_s, dwell_s, fields)
    if every_s or words.startswith(("is ", "are ")):
        raise BadInput(
            'a periodic check is a yes/no question at an interval: "every hour: is the gate shut?"'
        )
    rule = _sighting_rule(words, where, dwell_s, fields, notes)
    is_a_state = rule.condition and not rule.labels and not re.search("deliver|parcel|package|left", words)
    if is_a_state or dwell_s > MAX_DWELL_S:  # It can be true with no motion.
        kinds = (each.one for each in KIND_OF_WORD.values() if each.labels == set(rule.labels))
        kind = next(kinds, "person or vehicle")
        return _periodic_check(
            rule.condition or question_from_description(kind), where, context, 0, dwell_s, fields
        )
    return rule


def _periodic_check(
    question: str,
    where: PlaceFilter,
    context: ParseContext,
    every_s: float,
    dwell_s: float,
    fields: dict[str, Any],
) -> Schedule:
    if len(cameras := where.cameras or context.names.cameras) != 1:
        raise BadInput(f"say which one camera should look, of: {', '.join(cameras) or 'none yet'}")
    return Schedule(
        job="check",
        every_s=every_s or CHECK_EVERY_S,
        question=question,
        held_s=None if every_s and not dwell_s else dwell_s,
        cameras=cameras,
        zones=where.zones,
        **{name: value for name, value in fields.items() if name != "cooldown_s"},
    )


def _take_mode_and_severity(words: str, fields: dict[str, Any]) -> str:
    for mode, pattern in _MODES.items():
        words, is_found = re.subn(rf"(?:\b(?:while|when|if|and) )?\b(?:{pattern})\b", "", words)
        fields |= {"mode": mode} if is_found else {}
    for severity, pattern in _SEVERITIES.items():
        words, is_found = re.subn(pattern, "", words)
        fields |= {"severity": severity} if is_found else {}
    return words


def _periodic_question(words: str, where: PlaceFilter, *, is_timed: bool) -> str | None:
    """Returns the question for a state that can be true with no motion, such as "the gate is open"."""
    named = f"the {(*where.zones, *where.cameras, '')[0]}".lower()
    if is_timed and words.startswith(("is ", "are ")):
        asked = re.sub(rf"(?<=^is ){PLACE}|(?<=^are ){PLACE}", lambda _: named, words)
        return f"{without_places(asked).capitalize()}?"
    words = re.sub(
        r" opens$", " is open", re.sub(rf"^\w+ leaves ({PLACE}|the \w+) open", r"\1 is open", words)
    )
    # The name goes in last, since it may hold any sign or word.
    state = _STATE.match(without_places(re.sub(rf"^{PLACE}", _THE_PLACE, words)))
    if not state or (
        not is_timed
        and any(word in KIND_OF_WORD or word in SUBTYPE_WORDS for word in state["what"].split()[-1:])
    ):
        return None
    verb = "Are" if state["verb"] in ("are", "stay", "remain") else "Is"
    what = re.sub("^(?:my|our)", "the", state["what"]).replace(_THE_PLACE, named)
    return f"{verb} {what} {state['how']}?"


def _sighting_rule(
    words: str, where: PlaceFilter, dwell_s: float, fields: dict[str, Any], notes: list[str]
) -> Rule:
    ways = [way for way, pattern in _DIRECTIONS.items() if re.search(pattern, words)]
    way = ways[0] if len(ways) == 1 else None
    if not dwell_s and re.search(r"loiter|linger|hang\w* a?round", words):
        dwell_s = 30
    if way == "out" and not where.lines:
        notes.append("With no counting line, Gatepost cannot tell leaving from arriving.")
    rest = re.sub(
        rf"\b{one_of(_DOING)}\b(?: down| over)?",
        lambda m: _DOING.get(m[0]) or _DOING[re.sub(" (down|over)$", "", m[0])],
        _SEEN.sub("", without_places(words).replace("goes down", "falls")),
    )
    subject = parse_subject(
        re.sub(rf"{LYING} (?=into|in the (?:pool|pond|water))|({LYING}) .*", r"\1", rest), None
    )
    if leftover := _LEFTOVER.search(subject.description if not re.search(r"\bgone\b", words) else words):
        raise BadInput(
            f'a rule cannot use "{leftover[0]}" there; see docs/reference/alerts.md for what it can hold'
        )
    if subject.ignored:
        notes.append(f'No picture shows "{subject.ignored}", so that is left out.')
    if subject.role or NAME in words:
        notes.append("Gatepost cannot tell who is who, so this is for anyone of that kind.")
    if subject == QuerySubject() and not re.search(
        r"\b(?:anything|something|motion|movement|activity)\b", words
    ):
        raise BadInput('say what to watch for, as in "tell me if someone is on the porch after 11pm"')
    if (near := _NEAR.search(subject.description)) and "lying" not in subject.description:
        notes.append(f'No zone is called that, so the model judges "{near[0]}". A zone would be surer.')
    return Rule(
        cameras=where.cameras,
        zones=where.zones,
        lines=where.lines,
        direction=way if where.lines else None,
        labels=tuple(sorted(subject.labels)),
        dwell_s=dwell_s,
        condition=question_from_description(subject.description) if subject.description else "",
        **fields,
    )


def take_interval(words: str) -> tuple[str, float, float]:
    """Returns the cooldown, and the time between checks. Each is 0 if it is not given."""
    words, cooldown_s = _take_duration(
        _COOLDOWN, re.sub(r"\b(?:with(?:out)? )?(?:no|without) cooldown\b", "", words)
    )
    words, every_s = _take_duration(_EVERY, words)
    return words, cooldown_s, every_s


def take_dwell(words: str) -> tuple[str, float]:
    return _take_duration(_DWELL, words)


def take_week(
    words: str, context: ParseContext, notes: list[str]
) -> tuple[str, tuple[time, time] | None, tuple[int, ...]]:
    words, weekdays = _take_days(words)
    words, is_outside = re.subn(r"\b(?:outside|out)(?: of)?(?: the hours of)? (?=\d)", "from ", words)
    timed = take_time(f"every day {words}", context.now, context.zone)
    notes += timed.readings
    if timed.when and any(each.start for each in timed.when.stretches):
        notes.append("A rule repeats each week, so its dates are left out. Remove it when it is not wanted.")
    if not (timed.when and (hours := timed.when.hours)):
        return timed.rest, None, weekdays
    if is_outside:
        return timed.rest, (_clock(hours.end), _clock(hours.start)), weekdays
    # To an owner, "after 11pm" does not stop at midnight.
    is_all_night = (
        hours.end == DAY and hours.start >= timedelta(hours=17) and re.search(r"\b(?:after|past) ", words)
    )
    if is_all_night and timed.readings:
        notes[-1] = notes[-1].replace("to 00:00", "to 06:00")
    return timed.rest, (_clock(hours.start), _clock(MORNING if is_all_night else hours.end)), weekdays


def take_time_of_day(words: str) -> tuple[str, time, tuple[int, ...]]:
    """Removes the time and weekdays of something that is sent daily or weekly."""
    words, weekdays = _take_days(words)
    each = re.search(
        rf"\b(?:(?:every|each) ({one_of(_DEFAULT_HOURS)})|daily|weekly|^ ?(morning|evening))\b", words
    )
    part = (each[1] or each[2] or each[0]) if each else "day"
    words, usual = (
        words.replace(each[0], "", 1) if each else words,
        timedelta(hours=_DEFAULT_HOURS.get(part, 8)),
    )
    if clock := re.search(rf"\bat ({CLOCK})(?: in the (morning|afternoon|evening))?", words):
        if re.match(rf" and {CLOCK}|.*\band at {CLOCK}", words[clock.end() :]):
            raise TimeParseError("A digest has one time of day, so add a second for the other.")
        words, part = words.replace(clock[0], ""), clock[2] or part
        if within := DAY_PARTS.get(part):
            usual = likeliest_clock(clock_candidates(clock[1]), within, bool)
        else:
            usual = min(clock_candidates(clock[1]), key=lambda at: abs(at - timedelta(hours=11.5)))
    return words, _clock(usual), weekdays or ((0,) if each and "week" in each[0] else ())


def _take_days(words: str) -> tuple[str, tuple[int, ...]]:
    def spread(match: re.Match[str]) -> str:
        first, last = DAYS_OF_WORD[match[1]][0], DAYS_OF_WORD[match[2]][-1]
        days.update((first + n) % 7 for n in range((last - first) % 7 + 1))
        return ""

    days = set[int]()
    words = _EXPLICIT_DAYS.sub(
        lambda m: re.sub(r"\bsat\b", "saturday", re.sub(r"\bsun\b", "sunday", m[0])), words
    )
    words = expand_weekends(words)
    words = re.sub(rf"(?:\bfrom )?{_DAY} (?:to|through|until) {_DAY}", spread, words)
    days.update(day for name in re.findall(_DAY, words) for day in DAYS_OF_WORD[name])
    return re.sub(rf"(?:\b(?:at|on|during) the )?{_DAY}(?:(?: and| or)? {_DAY})*", "", words), tuple(
        sorted(days)
    )


def _take_duration(pattern: re.Pattern[str], words: str) -> tuple[str, float]:
    if not (match := pattern.search(words)):
        return words, 0
    amount, unit = match["amount"] or "1", UNITS.get(match["unit"] or "hour", timedelta(seconds=1))
    count = 0.5 if "half" in amount else AMOUNTS.get(amount) or float(amount)
    return " ".join(words.replace(match[0], "").split()), count * unit.total_seconds()


def _clock(after_midnight: timedelta) -> time:
    return (datetime.min + after_midnight % DAY).time()  # noqa: DTZ901 - Only the time of day is kept.
