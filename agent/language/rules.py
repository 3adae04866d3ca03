"""Reads a tagged sentence as a rule or a schedule."""

from collections.abc import Sequence
from datetime import time, timedelta

from agent.language import crossings, selection
from agent.language.destinations import take_destinations
from agent.language.health import take_camera_fault
from agent.language.places import NameIndex
from agent.language.rule_requests import is_digest
from agent.language.selection import UnknownPlace
from agent.language.sentence import (
    FILLER,
    HEADS,
    SMALL,
    NotUnderstood,
    Sentence,
    Tag,
    Token,
    Unsupported,
    has_tag,
    use,
)
from agent.language.subject import Subject, read_subject
from agent.language.times import TIME_FIELDS, read_active, read_digest, read_duration
from agent.language.visual_questions import question_from_description
from agent.language.vocabulary import KIND_OF_WORD
from agent.query.calendar import DAY, passes_midnight, since_midnight
from agent.query.filter import Filter
from agent.query.reading import ParseContext
from agent.query.rule import Rule, RuleKind, Schedule, Severity
from camera.types import Label
from common.text import format_list

CHECK_EVERY_S = 120
CAMERA_DOWN_S = 60
MAX_TRACKED_STAY_S = 240
"""Something that keeps still loses its track, so a longer stay needs a periodic check."""
_HOUR_S, _DAY_S = 3600, 86_400
_RANGE_WORDS = frozenset({"to", "until", "till", "and", "before"})


def _asks_what_happened(sentence: Sentence) -> bool:
    """Whether it is as "tell me at 8 what happened", which as a rule is a digest."""
    return bool(sentence.find(Tag.ASK, "what")) and sentence.says("happened") and sentence.says("at")


def _follows_a_request(sentence: Sentence, token: Token) -> bool:
    """Whether a clause before the token's asks for alerts, as in "alert on cats, I don't care when"."""
    earlier = sentence.earlier(token)
    return has_tag(earlier, Tag.COMMA) and has_tag(earlier, Tag.NOTIFY, Tag.ALERTS)


def _is_range(words: Sequence[str]) -> bool:
    return not _RANGE_WORDS.isdisjoint(words[1:]) or any("-" in word for word in words)


def _presence_condition(labels: Sequence[Label]) -> str:
    """Returns the question that a periodic check asks when the sentence gives no look."""
    kinds = (each.one for each in KIND_OF_WORD.values() if each.labels == set(labels))
    return question_from_description(next(kinds, " or ".join(labels) or "person or vehicle"))


def _without_whole_nights(times: Filter) -> Filter:
    """Reads "after 10pm except on Fridays" as leaving out Friday night, and not Friday's early hours."""
    if not times.hours or times.also_times or not passes_midnight(times.hours):
        return times
    left_out = {day for each in times.except_times if each.hours is None for day in each.weekdays}
    if not (weekdays := set(times.weekdays or range(7)) - left_out) or not left_out:
        return times
    return times.changed(weekdays=weekdays, except_times=[each for each in times.except_times if each.hours])


def _is_one_moment(times: Filter) -> bool:
    """Whether the hours are the half hour that "at 7" gives, which no owner means for a rule."""
    match times.hours:
        case (time() as start, time() as end):
            return (since_midnight(end) - since_midnight(start)) % DAY == timedelta(minutes=30)
    return False


class RuleReader:
    """Reads one sentence as a digest, a mute, a camera rule, an absence, a periodic check or a sighting."""

    def __init__(self, sentence: Sentence, context: ParseContext, index: NameIndex) -> None:
        self._sentence, self._context, self._index = sentence, context, index

    def read(self) -> Rule | Schedule:
        sentence = self._sentence
        self._settle_words()
        wants_digest = is_digest(sentence) or _asks_what_happened(sentence)
        is_woken = bool(sentence.find(Tag.NOTIFY, "wake"))
        destinations = take_destinations(sentence, self._context.names)
        sentence.take_all(Tag.NOTIFY, Tag.ALERTS)
        sentence.take(Tag.REFER, "pronoun")
        sentence.take(Tag.NOW, "now", "today")
        if wants_digest:
            return self._digest().changed(destinations=destinations)
        selection.check_one_filter(sentence)
        if (mutes := sentence.find(Tag.MUTE)) and not _follows_a_request(sentence, mutes[0]):
            use(mutes)
            rule: Rule | Schedule = self._mute()
        elif take_camera_fault(sentence):
            rule = self._camera_rule()
        else:
            rule = self._rule_about_subject()
        if severity := sentence.take_one(Tag.SEVERITY):
            rule = rule.changed(severity=severity.value)
        elif is_woken:
            rule = rule.changed(severity=Severity.CRITICAL)
        return rule.changed(destinations=destinations)

    def _settle_words(self) -> None:
        """Retags the words that mean something else in a rule than in a question."""
        sentence = self._sentence
        for mute in sentence.find(Tag.MUTE):
            pauses_recording = mute.words[0] in ("pause", "suspend") and sentence.says("recording")
            if sentence.after(mute, [Tag.FILLER, Tag.COMMA]).tag is Tag.COOLDOWN:
                use([mute])  # As in "do not tell me more than once an hour".
            elif pauses_recording and not sentence.has(Tag.ALERTS):
                raise Unsupported("A rule cannot stop a recording.")
        for mode in sentence.find(Tag.MODE, "away"):  # "Nobody home by 6" is an absence.
            if mode.words[0] in ("nobody", "no") and sentence.after(mode).words[:1] == ("by",):
                mode.tag, mode.value = Tag.NO, "person"
        for hourly in (each for each in sentence.find(Tag.PER, "hour") if each.text == "hourly"):
            hourly.tag, hourly.number = Tag.INTERVAL, _HOUR_S
        selection.mark_opening_up(sentence)

    def _selection(self, subject: Subject) -> Filter:
        sentence = self._sentence
        chosen = selection.take_places(sentence, selection.subject_filter(subject), self._context.names)
        return selection.take_mode(sentence, chosen)

    def _times(self, kind: RuleKind) -> dict[str, object]:
        """Takes the times, and returns the fields that say when the rule is active."""
        phrases, excepted = selection.time_phrases(self._sentence)
        reading = read_active(phrases, excepted, self._context, kind)
        self._sentence.notes += reading.notes
        words = [word for each in phrases for word in each]
        if kind != "absence" and _is_one_moment(reading.times) and not _is_range(words):
            raise NotUnderstood(f'"{" ".join(words)}" is one moment. Say from when, or until when.')
        active = _without_whole_nights(reading.times)
        times = {name: getattr(active, name) for name in TIME_FIELDS}
        return times | {"starts": reading.starts, "expires": reading.expires}

    def _digest(self) -> Schedule:
        sentence = self._sentence
        is_who = bool(sentence.take(Tag.ASK, "who"))
        sentence.take(Tag.ASK, "summary", "what", "count", "list")
        use([each for each in sentence.find(Tag.COOLDOWN) if each.number == _DAY_S])
        weekly = use([each for each in sentence.find(Tag.COOLDOWN) if each.number == 7 * _DAY_S])
        chosen = self._selection(read_subject(sentence, implies_person=is_who))
        if chosen.condition:
            raise Unsupported("A digest counts kinds of object, and cannot check how they look.")
        phrases, excepted = selection.time_phrases(sentence)
        times = read_digest([*phrases, ("weekly",)] if weekly else phrases, self._context)
        sentence.notes += times.notes
        weekdays = set(times.weekdays)
        if excepted:
            skipped = read_active(excepted, [], self._context, "digest").times
            if skipped.changed(weekdays=()) != Filter():
                raise NotUnderstood("A digest can leave out only whole days of the week.")
            weekdays = (weekdays or set(range(7))) - set(skipped.weekdays)
        fields = {"job": "digest", "at": times.at, "weekdays": weekdays, "period": times.period}
        return Schedule.model_validate(dict(chosen) | fields)

    def _mute(self) -> Rule:
        sentence = self._sentence
        for only in sentence.find(Tag.FILLER, "only"):  # As in "ignore cats, only people".
            if sentence.after(only, SMALL).tag in HEADS and sentence.before(only, FILLER).tag in HEADS:
                raise NotUnderstood("Say either what to mute, or what to tell you about.")
        for length in sentence.find(Tag.DURATION, "any"):
            length.tag = Tag.TIME
        chosen = self._selection(read_subject(sentence, implies_person=False))
        if chosen.condition:
            raise Unsupported(
                "Alerts can be muted by camera, zone or kind of object, but not by how something looks."
            )
        rule = Rule.model_validate(dict(chosen) | self._times("mute") | {"trigger": "mute"})
        if rule == Rule(trigger="mute"):
            raise NotUnderstood('Say what to mute or for how long, as in "mute everything for an hour".')
        return rule

    def _camera_rule(self) -> Rule:
        chosen = selection.take_stay(self._sentence, self._selection(Subject()))
        fields = {"trigger": "camera", "dwell_s": chosen.dwell_s or CAMERA_DOWN_S}
        return Rule.model_validate(dict(chosen) | self._times("camera") | fields)

    def _rule_about_subject(self) -> Rule | Schedule:
        sentence = self._sentence
        self._settle_expiry()
        subject = read_subject(sentence, implies_person=selection.implies_person(sentence))
        chosen = selection.with_shop(sentence, self._selection(subject), self._index)
        if not (subject or sentence.has(Tag.EVENT) or sentence.find(Tag.NO, "event")):
            raise NotUnderstood(
                'Say what to watch for, as in "tell me if someone is on the porch after 11pm".'
            )
        is_quiet = any(each.text == "quiet" for each in sentence.find(Tag.EVENT))
        if not subject.is_state and (selection.take_absence(sentence) or is_quiet):
            return self._absence(chosen)
        chosen = selection.take_number_at_once(sentence, selection.take_stay(sentence, chosen))
        severity = Severity.CRITICAL if subject.is_emergency else Severity.WARNING
        if subject.is_state:
            self._require_camera()
        is_long_stay = bool(subject) and chosen.dwell_s > MAX_TRACKED_STAY_S
        if subject.is_state or is_long_stay or self._is_checked_at_intervals():
            return self._check(chosen).changed(severity=severity)
        if subject.is_pair and not chosen.condition:
            chosen = chosen.changed(together=True)
        return self._sighting(chosen, severity)

    def _settle_expiry(self) -> None:
        """Reads "for a week" as how long the rule lasts, unless the sentence is about a stay or a state."""
        sentence = self._sentence
        is_stay = sentence.find(Tag.MOVE, "stay") or sentence.says("parked")
        if is_stay or sentence.has(Tag.NO, Tag.NOT, Tag.WITHOUT, Tag.STATE):
            return
        for length in sentence.find(Tag.DURATION, "any"):
            if length.number >= _DAY_S and length.words[0] == "for":
                length.tag = Tag.TIME
                length.words = ("for", "the", "next", *(word for word in length.words[1:] if word != "a"))

    def _require_camera(self) -> None:
        """Refuses a state such as "the oven is on" if it is not clear which camera can see it."""
        sentence, cameras = self._sentence, self._context.names.cameras
        is_everywhere = sentence.says("any", "anywhere", "all", "every") or sentence.has(
            Tag.HAZARD, Tag.WEATHER
        )
        if len(cameras) > 1 and not (is_everywhere or sentence.has(Tag.PLACE)):
            raise UnknownPlace(f"Say which camera should look, of: {format_list(cameras, 'or')}.")

    def _sighting(self, chosen: Filter, severity: Severity) -> Rule:
        sentence = self._sentence
        ways = crossings.directions(sentence)
        way = ways[0] if len(ways) == 1 else None
        if chosen.lines or way == "out":
            chosen = crossings.with_direction(chosen, way, self._context.names)
        if way == "out" and not chosen.lines:
            sentence.notes.append(crossings.NO_DIRECTION)
        cooldown = sentence.take_one(Tag.COOLDOWN, "set", "none") or sentence.take_one(Tag.INTERVAL)
        fields = {"severity": severity, "cooldown_s": cooldown.number if cooldown else 0}
        return Rule.model_validate(dict(chosen) | self._times("sighting") | fields)

    def _is_checked_at_intervals(self) -> bool:
        """Whether "every 10 minutes" says how often to look. Otherwise it says how often to tell."""
        sentence = self._sentence
        is_looking = sentence.says("check", "look") or sentence.first().tag in (Tag.INTERVAL, Tag.AUXILIARY)
        return is_looking and sentence.has(Tag.INTERVAL, Tag.COOLDOWN)

    def _absence(self, chosen: Filter) -> Rule:
        sentence = self._sentence
        sentence.take(Tag.OPEN_UP, "first")
        if chosen.lines and len(ways := crossings.directions(sentence)) == 1:
            chosen = chosen.changed(direction=ways[0])
        if chosen.condition:
            raise Unsupported("An absence can be of a kind of object, but not of how something looks.")
        for phrase in sentence.find(Tag.TIME):  # "Nobody at 9" is a deadline.
            if phrase.words[0] == "at" and phrase.words[1][0].isdigit():
                phrase.words = ("by", *phrase.words[1:])
        length = sentence.take_one(Tag.DURATION, "any", "min", "within")
        absent_s = length.number if length else self._take_last_length()
        fields = {"trigger": "absence", "absent_s": absent_s}
        rule = Rule.model_validate(dict(chosen) | self._times("absence") | fields)
        if not (absent_s or rule.is_weekly or rule.expires):
            raise NotUnderstood(
                "For something that is gone or does not come, say by when or for how long, as in "
                '"nobody in the kitchen by 10" or "for 6 hours".'
            )
        return rule

    def _take_last_length(self) -> float:
        """Takes "in the last 6 hours", which in an absence rule is a length."""
        for token in self._sentence.find(Tag.TIME):
            at = next((at + 1 for at, word in enumerate(token.words) if word in ("last", "past")), None)
            if at and (found := read_duration(token.words, at)) and found[1] == len(token.words):
                use([token])
                return found[0]
        return 0

    def _check(self, chosen: Filter) -> Schedule:
        """Returns a schedule that looks at the live picture at intervals."""
        sentence = self._sentence
        interval = sentence.take_one(Tag.INTERVAL)
        if not interval and sentence.says("check"):
            interval = sentence.take_one(Tag.COOLDOWN, "set")
        # "Still open at 10" and "not shut by 10" are about the time after 10.
        for phrase in sentence.find(Tag.TIME):
            is_at_clock = phrase.words[0] == "at" and any(map(str.isdigit, phrase.text))
            if phrase.words[0] == "by" or (is_at_clock and sentence.says("still")):
                phrase.words = ("after", *phrase.words[1:])
        condition = chosen.condition
        if not (condition or chosen.min_count or chosen.max_count):
            condition = _presence_condition(chosen.labels)
        is_reported = interval and not chosen.dwell_s and not sentence.has(Tag.NOTIFY)
        fields = {
            "job": "check",
            "every_s": interval.number if interval else CHECK_EVERY_S,
            "condition": condition,
            "dwell_s": 0,
            "held_s": None if is_reported else chosen.dwell_s,
        }
        return Schedule.model_validate(dict(chosen) | self._times("state") | fields)
