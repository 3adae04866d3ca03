"""From an owner's sentence to a rule or a schedule. It is policy only, and says what it could not use."""

import re
from typing import Any, Literal

from pydantic import ValidationError

from agent.alerts.results import Proposal
from agent.alerts.rule import Rule, Severity
from agent.alerts.timing import take_dwell, take_interval, take_time_of_day, take_week
from agent.ask.query import Subject, Where
from agent.ask.reading.intents import NEGATION
from agent.ask.reading.places import NAME, PLACE, mark_names, without_places
from agent.ask.reading.reach import check_no_time_is_left, refused_places
from agent.ask.reading.setting import Setting
from agent.ask.reading.subjects import read_subject
from agent.ask.reading.words import TAG, plain_words
from agent.ask.times.phrases import take_time
from agent.ask.times.when import BadTime
from agent.errors import BadInput
from agent.looking.claims import question_of
from agent.schedules.schedule import Schedule
from agent.vocabulary import KIND_OF_WORD, NARROWER, one_of

CHECK_EVERY_S = 120
LONGEST_DWELL_S = 240
"""An event is cut at five minutes, and a parked car is no track. Longer stays need a standing check."""
LYING = "lying on the floor"

_ASKS = (
    r"(?:(?:tell|alert|notify|report|warn|ping|text|message|wake|email|call)(?: (?:me|us))?(?: up)?"
    r"|let (?:me|us) know|(?:send|give) (?:me|us) an? \w+|i want to know)"
)
_LEAD = re.compile(
    rf"\b(?:please )?{_ASKS}(?: (?:if|when|whenever|about|of|on|every time|any time|as soon as))?\b"
    r"|\b(?:if|when|whenever|only)\b"
)
_IS_AN_ORDER = re.compile(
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
_WAYS: dict[Literal["in", "out"], str] = {
    "out": r"\b(?:leaves(?! an? )|exits|out)\b",
    "in": r"\b(?:enters|(?:comes|goes|walks|drives) in)\b",
}
_EXCEPT = re.compile(r"\b(?:but not|except(?: for)?|unless|other than|(?:that|who) (?:is not|isnt))\b.*$")
_NEAR = re.compile(r"\b(?:by|near|at|in|into|on|next to|outside) (?:the|my|our) \w+")


def is_an_order(text: str) -> bool:
    """As against a question, such as "tell me if anyone came"."""
    words = plain_words(text, ())[0]
    return bool(_IS_AN_ORDER.search(words)) and not _IS_PAST.search(words)


def compile_sentence(text: str, setting: Setting) -> Proposal:
    """Raises `BadInput` if nothing can be made of it."""
    words, doubts = plain_words(text, setting.names)
    if _UNDOES.search(words):
        raise BadInput("a rule only adds alerts; see gatepost rule off, and gatepost notify snooze")
    if left_out := _EXCEPT.search(words):
        quoted = re.sub(rf"{TAG}\d+", "…", left_out[0])
        doubts.append(f'A rule has no exceptions, so "{quoted}" is left out.')
    words = re.sub(r"\bafter (\S+(?: [ap]m)?) or before\b", r"between \1 and", _EXCEPT.sub("", words))
    words, where, _ = mark_names(words.strip(), setting.names)
    try:
        made = (
            _digest(words, where, setting, doubts)
            if _DIGEST.search(words)
            else _watch(words, where, setting, doubts)
        )
    except BadTime as error:
        raise BadInput(str(error)) from error
    except ValidationError as error:
        raise BadInput(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}") from error
    kind: dict[str, Any] = {"rule" if isinstance(made, Rule) else "schedule": made}
    return Proposal(
        text=" ".join(text.split()), understood=list(made.spelt_out()), not_understood=doubts, **kind
    )


def _digest(words: str, where: Where, setting: Setting, doubts: list[str]) -> Schedule:
    words, at, weekdays = take_time_of_day(words)
    rest = without_places(
        _DIGEST.sub("", re.sub(r"\b(?:send|give|tell|email|me|us|an?|of|for|please|with)\b", "", words))
    )
    timed = take_time(rest, setting.now, setting.zone)
    period = " ".join(word for word in rest.split() if word not in timed.rest.split()) if timed.when else ""
    if timed.rest:
        doubts.append(f'A digest covers everything, so "{timed.rest}" is left out.')
    default = "last 7 days" if len(weekdays) == 1 else "last 24 hours"
    return Schedule(job="digest", at=at, weekdays=weekdays, period=period or default, cameras=where.cameras)


def _watch(words: str, where: Where, setting: Setting, doubts: list[str]) -> Rule | Schedule:
    if either := _EITHER.search(words):
        raise BadInput(
            f'all of a rule\'s conditions must hold at once, so make a second rule for "{either[0]}…"'
        )
    is_emergency, fields = _EMERGENCY.search(words), dict[str, Any]()
    words = _take_mode_and_severity(words, fields)
    words, fields["cooldown_s"], every_s = take_interval(words)
    words, dwell_s = take_dwell(words)
    words, fields["hours"], fields["weekdays"] = take_week(words, setting, doubts)
    fields.setdefault("severity", Severity.CRITICAL if is_emergency else Severity.WARNING)
    words = " ".join(re.sub(r"^check(?: that| whether)?\b", "", _LEAD.sub("", words).strip()).split())
    check_no_time_is_left(words)
    if refused := refused_places(words, where, setting.names):
        raise BadInput(refused.reason)
    if NEGATION.search(words) and not _CAMERA_FAULT.search(words):
        raise BadInput("a rule cannot watch for what does not happen; say what would be seen")
    if _CAMERA_FAULT.search(words):
        return Rule(trigger="camera", cameras=where.cameras, dwell_s=dwell_s or 60, **fields)
    if question := _standing_question(words, where, is_timed=bool(every_s)):
        return _check(question, where, setting, every_s, dwell_s, fields)
    if every_s or words.startswith(("is ", "are ")):
        raise BadInput(
            'a standing check is a yes/no question at an interval: "every hour: is the gate shut?"'
        )
    rule = _sighting(words, where, dwell_s, fields, doubts)
    is_a_state = rule.condition and not rule.labels and not re.search("deliver|parcel|package|left", words)
    if is_a_state or dwell_s > LONGEST_DWELL_S:  # Nothing need move for it to be so.
        kinds = (each.one for each in KIND_OF_WORD.values() if each.labels == set(rule.labels))
        kind = next(kinds, "person or vehicle")
        return _check(rule.condition or question_of(kind), where, setting, 0, dwell_s, fields)
    return rule


def _check(
    question: str, where: Where, setting: Setting, every_s: float, dwell_s: float, fields: dict[str, Any]
) -> Schedule:
    if len(cameras := where.cameras or setting.names.cameras) != 1:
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


def _standing_question(words: str, where: Where, *, is_timed: bool) -> str | None:
    """Such as "the gate is open", which no track need pass for it to be so."""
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
        not is_timed and any(word in KIND_OF_WORD or word in NARROWER for word in state["what"].split()[-1:])
    ):
        return None
    verb = "Are" if state["verb"] in ("are", "stay", "remain") else "Is"
    what = re.sub("^(?:my|our)", "the", state["what"]).replace(_THE_PLACE, named)
    return f"{verb} {what} {state['how']}?"


def _sighting(words: str, where: Where, dwell_s: float, fields: dict[str, Any], doubts: list[str]) -> Rule:
    ways = [way for way, pattern in _WAYS.items() if re.search(pattern, words)]
    way = ways[0] if len(ways) == 1 else None
    if not dwell_s and re.search(r"loiter|linger|hang\w* a?round", words):
        dwell_s = 30
    if way == "out" and not where.lines:
        doubts.append("With no counting line, leaving cannot be told from coming.")
    rest = re.sub(
        rf"\b{one_of(_DOING)}\b(?: down| over)?",
        lambda m: _DOING.get(m[0]) or _DOING[re.sub(" (down|over)$", "", m[0])],
        _SEEN.sub("", without_places(words).replace("goes down", "falls")),
    )
    subject = read_subject(
        re.sub(rf"{LYING} (?=into|in the (?:pool|pond|water))|({LYING}) .*", r"\1", rest), None
    )
    if leftover := _LEFTOVER.search(subject.description if not re.search(r"\bgone\b", words) else words):
        raise BadInput(f'a rule cannot use "{leftover[0]}" there; see docs/alerts.md for what it can hold')
    if subject.ignored:
        doubts.append(f'No picture shows "{subject.ignored}", so that is left out.')
    if subject.role or NAME in words:
        doubts.append("Gatepost cannot tell who is who, so this is for anyone of that kind.")
    if subject == Subject() and not re.search(r"\b(?:anything|something|motion|movement|activity)\b", words):
        raise BadInput('say what to watch for, as in "tell me if someone is on the porch after 11pm"')
    if (near := _NEAR.search(subject.description)) and "lying" not in subject.description:
        doubts.append(f'No zone is called that, so the model judges "{near[0]}". A zone would be surer.')
    return Rule(
        cameras=where.cameras,
        zones=where.zones,
        lines=where.lines,
        direction=way if where.lines else None,
        labels=tuple(sorted(subject.labels)),
        dwell_s=dwell_s,
        condition=question_of(subject.description) if subject.description else "",
        **fields,
    )
