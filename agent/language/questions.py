"""Reads a tagged sentence as a question."""

from dataclasses import replace
from datetime import time

from agent.language import crossings, selection
from agent.language.comparisons import is_comparison, read_comparison
from agent.language.followups import complete, is_follow_up, resolve_reference
from agent.language.health import read_health
from agent.language.intents import read_intent
from agent.language.places import NameIndex
from agent.language.references import take_reference
from agent.language.sentence import HEADS, SMALL, NotUnderstood, Sentence, Tag, Token, has_tag
from agent.language.subject import read_subject
from agent.language.times import read_past
from agent.query.calendar import period_of_days
from agent.query.filter import Filter
from agent.query.question import ConversationState, Intent, Question
from agent.query.reading import ParseContext

NOT_UNDERSTOOD = "I did not understand that."
_NO_EARLIER_QUESTION = "That needs an earlier question to go on from."
_EACH_DAY = ("every", "day")
_COUNTS = (Intent.COUNT, Intent.AVERAGE, Intent.BUSIEST, Intent.COMPARE)
_CAN_BE_GROUPED = (Intent.COUNT, Intent.AVERAGE, Intent.FIRST, Intent.LAST, Intent.HOW_LONG)
_NOT_ABOUT_CROSSINGS = (Intent.NOW, Intent.HOW_LONG, Intent.INSPECT, Intent.ABSENT)
_CAN_BE_LIVE = (Intent.WHETHER, Intent.COUNT, Intent.LIST, Intent.INSPECT, Intent.ABSENT, Intent.SUMMARISE)
_NEEDS_A_SUBJECT = (Intent.LIST, Intent.WHETHER, Intent.COUNT, Intent.HOW_LONG)
_RECORDING_WORDS = ("video", "clip", "clips", "footage", "been", "activity", "events", "recording")
_NOT_IN_PROMPT = {Tag.TIME, Tag.NOW, Tag.PLACE, Tag.NOTIFY, Tag.FOLLOW_UP, Tag.CAMERA}


class QuestionReader:
    """Reads the questions of one turn. `state` is that of the previous turn, if there was one."""

    def __init__(self, context: ParseContext, index: NameIndex, state: ConversationState | None) -> None:
        self._context, self._index, self._state = context, index, state

    def read(self, sentence: Sentence, about: int | None) -> Question:
        """Reads a question. `about` is the event that it is about, if it names none."""
        for about_word in sentence.find(Tag.NOTIFY, "about"):
            about_word.tag, about_word.value = Tag.ASK, "list" if sentence.has(Tag.REFER) else "summary"
        sentence.take(Tag.NOTIFY, "weak", "send")
        self._settle_first_word(sentence)
        export = bool(sentence.take(Tag.EXPORT))
        selection.mark_opening_up(sentence)
        _check_one_step(sentence)
        if health := read_health(sentence):
            return self._health(sentence, health)
        if is_comparison(sentence):
            return self._comparison(sentence)
        selection.check_one_filter(sentence)
        reference = take_reference(sentence, self._state, about, wants_one=export)
        question, is_stated = self._clause(sentence, has_reference=reference is not None)
        if reference:
            prompt = _prompt(sentence)
            question = resolve_reference(
                sentence, question, reference, self._state, prompt, is_stated=is_stated
            )
        elif question.intent is Intent.SIMILAR and not self._state:
            raise NotUnderstood('Say what it should be like, as in "anything like event 12".')
        elif self._state and question.intent is not Intent.INSPECT:
            question = complete(sentence, question, self._state, is_stated=is_stated)
        elif not _says_something(sentence, question):
            raise NotUnderstood(_NO_EARLIER_QUESTION if is_follow_up(sentence) else NOT_UNDERSTOOD)
        return self._with_places_implied(sentence, question).changed(export=export)

    def _settle_first_word(self, sentence: Sentence) -> None:
        first = sentence.first()
        if self._state and first.text in ("same", "now") and not sentence.has(Tag.AUXILIARY, *HEADS):
            first.tag = Tag.FOLLOW_UP  # As in "same for Monday" and "now the garden".
        elif first.is_a(Tag.MODE, "away") and first.words[0] in ("i", "we") and sentence.has(Tag.TIME):
            first.tag = Tag.FILLER  # "I was out this morning" gives the time, whatever the mode was.

    def _clause(self, sentence: Sentence, *, has_reference: bool) -> tuple[Question, bool]:
        """Reads a question by itself. Also returns whether it says what to compute."""
        is_now = self._is_about_now(sentence)
        implies_person = selection.implies_person(sentence)
        subject = read_subject(sentence, implies_person=implies_person, owns_vehicles=not is_now)
        question = Question(**dict(selection.subject_filter(subject)))
        question = selection.take_places(sentence, question, self._context.names)
        question = selection.take_mode(sentence, question)
        question, is_stated = read_intent(sentence, selection.take_stay(sentence, question))
        if question.intent is Intent.INSPECT:
            question = question.changed(prompt=_prompt(sentence), condition="", negate_condition=False)
        if subject.is_pair and question.intent is Intent.WHETHER and not question.condition:
            question = question.changed(together=True)
        if is_now and not has_reference and (live := _as_live(question)):
            sentence.take(Tag.NOW)
            return live, True
        return self._with_times(sentence, question, is_delivery=subject.is_delivery), is_stated

    def _is_about_now(self, sentence: Sentence) -> bool:
        if sentence.has(Tag.TIME, Tag.MODE, Tag.PER, Tag.DURATION) or sentence.find(Tag.NOW, "today"):
            return False
        if sentence.find(Tag.NOW) or (sentence.says("still") and not sentence.is_past):
            return True
        is_earlier = sentence.is_past or sentence.says(*_RECORDING_WORDS) or sentence.find(Tag.WHEN, "time")
        return self._context.has_live_cameras and _is_in_the_present(sentence) and not is_earlier

    def _with_times(self, sentence: Sentence, question: Question, *, is_delivery: bool = False) -> Question:
        phrases, excepted = selection.time_phrases(sentence)
        is_habit = _asks_for_a_habit(sentence, question)
        means_today = bool(sentence.take(Tag.NOW, "today")) or _means_today(sentence, is_delivery=is_delivery)
        if not (phrases or excepted):
            return self._with_today(sentence, question) if means_today and not is_habit else question
        if question.intent is Intent.AVERAGE and question.per == "hour":
            is_habit = False  # An average per hour can be of one day.
        if is_habit and phrases:
            phrases.append(_EACH_DAY)
        previous = self._state.question if self._state and not is_habit else None
        reading = read_past(phrases, excepted, self._context, previous, is_follow_up=is_follow_up(sentence))
        sentence.notes += reading.notes
        question = selection.with_times_of(question, reading.times)
        if previous and sentence.says("of") and sentence.says("them", "those", "these"):
            question = _within_hours(question, previous)
        if reading.is_weekly:
            return _grouped(sentence, question, "week")
        return _grouped(sentence, question, "day") if reading.is_daily and not is_habit else question

    def _with_today(self, sentence: Sentence, question: Question) -> Question:
        """Limits a question to today, unless it or the conversation suggests a longer time."""
        if question.mode or question.per or self._state or sentence.says("last", "latest"):
            return question
        sentence.notes.append("I took that to mean today.")
        zone = self._context.zone
        return question.changed(periods=[period_of_days(self._context.now.astimezone(zone).date(), 1, zone)])

    def _with_places_implied(self, sentence: Sentence, question: Question) -> Question:
        """Adds the line that "entered" means, and the line or the shop that "customers" means."""
        ways, names = crossings.directions(sentence), self._context.names
        way = ways[0] if len(ways) == 1 else None
        is_customers = selection.is_about_customers(sentence)
        if _may_count_crossings(question):
            if not ways and is_customers:
                way = question.direction or "in"
            if way:
                counts_people = question.labels == ("person",) and question.intent in _COUNTS
                anywhere = is_customers or counts_people
                question = crossings.with_direction(question, way, names, anywhere=anywhere)
        if len(ways) > 1 and (both := self._in_and_out(question)):
            return both
        if question.intent is Intent.ABSENT and question.lines:
            question = question.changed(direction=way)
        if way == "out" and not question.lines:
            sentence.notes.append(crossings.NO_DIRECTION)
        return selection.with_shop(sentence, question, self._index)

    def _in_and_out(self, question: Question) -> Question | None:
        """Reads "how many came in and went out" as a comparison, if there is a counting line."""
        if question.intent is not Intent.COUNT or question.per:
            return None
        inwards = crossings.with_direction(question, "in", self._context.names, anywhere=True)
        if not inwards.lines:
            return None
        return inwards.changed(intent=Intent.COMPARE, versus=inwards.as_filter().changed(direction="out"))

    def _comparison(self, sentence: Sentence) -> Question:
        question = read_comparison(sentence, self._context, self._state.question if self._state else None)
        if len(crossings.directions(sentence)) > 1:
            return question
        if isinstance(question.versus, Filter):
            other = self._with_places_implied(sentence, question.changed(**dict(question.versus)))
            question = question.changed(versus=other.as_filter())
        return self._with_places_implied(sentence, question)

    def _health(self, sentence: Sentence, question: Question) -> Question:
        question = selection.take_places(sentence, question, self._context.names)
        if sentence.has(Tag.TIME) and question.topic in ("cameras", "outages", "status"):
            question = self._with_times(sentence, question.changed(topic="outages"))
        elif self._state and question.topic == "outages" and self._state.question.intent is Intent.HEALTH:
            question = selection.with_times_of(question, self._state.question)
        return selection.take_mode(sentence, question) if question.topic == "outages" else question


def _is_in_the_present(sentence: Sentence) -> bool:
    """Whether it is as "is anyone there", "gate open?" or "can you see a car"."""
    if sentence.find(Tag.AUXILIARY, "present") and not sentence.find(Tag.ASK, "list"):
        return True
    if sentence.has(Tag.STATE) and not sentence.has(Tag.AUXILIARY, Tag.MOVE, Tag.ASK, Tag.WHEN):
        return True
    return sentence.says("you") and sentence.says("see") and not sentence.has(Tag.WHEN)


def _asks_for_a_habit(sentence: Sentence, question: Question) -> bool:
    """Whether it is about many days, as "when is it busiest" is and "when was it busiest" is not."""
    if question.intent is Intent.BUSIEST:
        return bool(sentence.find(Tag.AUXILIARY, "present", "habit"))
    return question.intent in (Intent.AVERAGE, Intent.TYPICAL_TIME)


def _grouped(sentence: Sentence, question: Question, per: str) -> Question:
    """Groups a question whose time repeats. "Cars each day" asks for counts."""
    if question.intent is Intent.LIST and sentence.says("each") and not sentence.has(Tag.ASK, Tag.WHEN):
        question = question.changed(intent=Intent.COUNT)
    return question.changed(per=per) if question.intent in _CAN_BE_GROUPED and not question.per else question


def _may_count_crossings(question: Question) -> bool:
    is_about_presence = question.dwell_s or question.min_count or question.measure == "at_once"
    return not (is_about_presence or question.event_ids or question.intent in _NOT_ABOUT_CROSSINGS)


def _within_hours(question: Question, previous: Question) -> Question:
    """Keeps "how many of them were after 10" inside the hours of the last question."""
    match question.hours, previous.hours:
        case (time() as start, time() as end), (time() as opens, time() as closes) if opens < closes:
            hours = max(start, opens), min(end, closes) if start < end else closes
            return question.changed(hours=hours) if hours[0] < hours[1] else question
    return question


def _as_live(question: Question) -> Question | None:
    """Turns a question into one about the live picture, if that can answer it."""
    if question.intent not in _CAN_BE_LIVE or question.dwell_s or question.alerts_only:
        return None
    if question.condition and question.intent is Intent.LIST and not question.cameras and question.labels:
        return None
    prompt = question.prompt or ("" if question.negate_condition else question.condition)
    changes = {"prompt": prompt, "condition": ""} if prompt else {}
    measure = "at_once" if question.intent is Intent.COUNT and not prompt else "objects"
    return question.changed(intent=Intent.NOW, measure=measure, **changes)


def _means_today(sentence: Sentence, *, is_delivery: bool) -> bool:
    """Whether it is about something that happens daily, as in "has the post come" or "who opened up"."""
    awaited = (each for each in sentence.tokens if each.tag in (Tag.PARCEL, Tag.COURIER))
    return sentence.has(Tag.OPEN_UP) or (
        is_delivery and any(_is_definite(sentence, each) for each in awaited)
    )


def _is_definite(sentence: Sentence, token: Token) -> bool:
    return token.words[0] in ("the", "my", "our") or sentence.before(token).is_a(Tag.ARTICLE, "the", "my")


def _says_something(sentence: Sentence, question: Question) -> bool:
    """Whether a sentence is a question by itself, and not only filler such as "is it"."""
    has_subject = bool(question.labels or question.condition) or sentence.has(Tag.EVENT, Tag.ASK)
    if is_follow_up(sentence) and not has_subject:
        return False
    if question.as_filter() != Filter() or question.intent not in _NEEDS_A_SUBJECT:
        return True
    if sentence.has(Tag.EVENT, Tag.ALERTS) or sentence.says("busy", "happened", "happening", "miss", "new"):
        return True
    return sentence.has(Tag.MOVE) and sentence.has(Tag.ASK)


def _check_one_step(sentence: Sentence) -> None:
    """Refuses "did the van from Tuesday come back", which has to find the van first."""
    again = [each for each in sentence.tokens if each.text in ("back", "again") or each.base == "returning"]
    earlier = sentence.earlier(again[-1]) if again else []
    for at, head in enumerate(earlier):
        is_definite = sentence.before(head, [Tag.ADJECTIVE, Tag.ASK]).is_a(Tag.ARTICLE, "the", "that")
        if head.tag in HEADS and is_definite and has_tag(earlier[at:], Tag.TIME):
            raise NotUnderstood(
                'That takes two steps. First ask for it, and then ask "has it been here before".'
            )


def _prompt(sentence: Sentence) -> str:
    """Returns the question as it is put to the model: without its places, times and event numbers."""
    kept: list[Token] = []
    for token in sentence.tokens:
        if token.tag is Tag.COMMA:
            continue
        if token.tag in _NOT_IN_PROMPT or (
            token.is_a(Tag.REFER, "event", "position") and sentence.has(*HEADS)
        ):
            _pop_small_words(kept)
        elif token.is_a(Tag.REFER, "event", "position", "next", "previous"):
            if not has_tag(_pop_small_words(kept), Tag.PREPOSITION):
                kept.append(replace(token, words=("it",)))
        elif kept or token.tag not in SMALL | {Tag.AND}:
            kept.append(token)
    text = " ".join(each.wording for each in kept)
    return f"{text[:1].upper()}{text[1:]}?"


def _pop_small_words(tokens: list[Token]) -> list[Token]:
    """Removes the articles and prepositions at the end of a list, and returns them."""
    popped = []
    while tokens and tokens[-1].tag in (Tag.ARTICLE, Tag.PREPOSITION):
        popped.append(tokens.pop())
    return popped
