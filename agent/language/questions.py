"""Reads a tagged sentence as a question."""

from dataclasses import replace
from datetime import time

from agent.language import selection
from agent.language.comparisons import is_comparison, read_comparison
from agent.language.followups import complete, is_follow_up, resolve_reference, take_reference
from agent.language.health import read_health
from agent.language.intents import read_intent
from agent.language.places import NameIndex
from agent.language.sentence import HEADS, SMALL, NotUnderstood, Sentence, Tag, Token
from agent.language.subject import Subject, read_subject
from agent.language.times import read_past
from agent.query.calendar import period_of_days
from agent.query.filter import Filter
from agent.query.question import ConversationState, Intent, Question
from agent.query.reading import ParseContext

NOT_UNDERSTOOD = "I did not understand that."
_EACH_DAY = ("every", "day")
_COUNTS = (Intent.COUNT, Intent.AVERAGE, Intent.BUSIEST, Intent.COMPARE)
_CAN_BE_GROUPED = (Intent.COUNT, Intent.AVERAGE, Intent.FIRST, Intent.LAST, Intent.HOW_LONG)
_NOT_IN_PROMPT = {Tag.TIME, Tag.NOW, Tag.PLACE, Tag.COMMA, Tag.NOTIFY, Tag.FOLLOW_UP, Tag.CAMERA}


class QuestionReader:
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
            raise NotUnderstood(
                "That needs an earlier question to go on from." if is_follow_up(sentence) else NOT_UNDERSTOOD
            )
        return self._with_places_implied(sentence, question).changed(export=export)

    def _settle_first_word(self, sentence: Sentence) -> None:
        first = sentence.first()
        if self._state and first.text in ("same", "now") and not sentence.has(Tag.AUXILIARY, *HEADS):
            first.tag = Tag.FOLLOW_UP  # As in "same for Monday" and "now the garden".
        elif first.is_a(Tag.MODE, "away") and first.words[0] in ("i", "we") and sentence.has(Tag.TIME):
            first.tag = Tag.FILLER  # "I was out this morning" gives the time, whatever the mode was.

    def _clause(self, sentence: Sentence, *, has_reference: bool = False) -> tuple[Question, bool]:
        """Reads a question by itself. Also returns whether it says what to compute."""
        is_now = self._is_about_now(sentence)
        subject = read_subject(
            sentence, implies_person=selection.implies_person(sentence), owns_vehicles=not is_now
        )
        question = Question(**dict(selection.subject_filter(subject)))
        question = selection.take_mode(
            sentence, selection.take_places(sentence, question, self._context.names)
        )
        question, is_stated = read_intent(sentence, selection.take_stay(sentence, question))
        if question.intent is Intent.INSPECT:
            question = question.changed(prompt=_prompt(sentence), condition="", negate_condition=False)
        if subject.is_pair and question.intent is Intent.WHETHER and not question.condition:
            question = question.changed(together=True)
        if is_now and not has_reference and (live := _as_live(question)):
            sentence.take(Tag.NOW)
            return live, True
        return self._with_times(sentence, question, subject), is_stated

    def _is_about_now(self, sentence: Sentence) -> bool:
        if sentence.has(Tag.TIME, Tag.MODE, Tag.PER, Tag.DURATION) or sentence.find(Tag.NOW, "today"):
            return False
        if sentence.find(Tag.NOW) or (sentence.says("still") and not sentence.is_past):
            return True
        is_recorded = sentence.says(
            "video", "clip", "clips", "footage", "been", "activity", "events", "recording"
        )
        is_present = bool(sentence.find(Tag.AUXILIARY, "present")) and not sentence.find(Tag.ASK, "list")
        is_fragment = sentence.has(Tag.STATE) and not sentence.has(Tag.AUXILIARY, Tag.MOVE, Tag.ASK, Tag.WHEN)
        is_seen = sentence.says("you") and sentence.says("see") and not sentence.has(Tag.WHEN)
        is_now = (is_present or is_fragment or is_seen) and not (
            sentence.is_past or is_recorded or sentence.find(Tag.WHEN, "time")
        )
        return is_now and self._context.has_live_cameras

    def _with_times(self, sentence: Sentence, question: Question, subject: Subject) -> Question:
        phrases, excepted = selection.time_phrases(sentence)
        is_habit = question.intent in (Intent.AVERAGE, Intent.TYPICAL_TIME) or (
            question.intent is Intent.BUSIEST and bool(sentence.find(Tag.AUXILIARY, "present", "habit"))
        )
        means_today = bool(sentence.take(Tag.NOW, "today")) or _means_today(sentence, subject)
        if not (phrases or excepted):
            if means_today and not (
                is_habit or question.mode or sentence.says("last", "latest") or question.per or self._state
            ):
                sentence.notes.append("I took that to mean today.")
                return question.changed(
                    periods=[
                        period_of_days(
                            self._context.now.astimezone(self._context.zone).date(), 1, self._context.zone
                        )
                    ]
                )
            return question
        is_habit &= (question.intent, question.per) != (Intent.AVERAGE, "hour")  # That can be of one day.
        previous = self._state.question if self._state and not is_habit else None
        phrases += [_EACH_DAY] if is_habit and phrases else []
        times = read_past(phrases, excepted, self._context, previous, is_follow_up=is_follow_up(sentence))
        sentence.notes += times.notes
        question = selection.with_times_of(question, times.times)
        if previous and sentence.says("of") and sentence.says("them", "those", "these"):
            question = _within_hours(question, previous)
        is_repeated = times.is_weekly or (times.is_daily and not is_habit)
        if (
            is_repeated
            and question.intent is Intent.LIST
            and not sentence.has(Tag.ASK, Tag.WHEN)
            and sentence.says("each")
        ):
            question = question.changed(intent=Intent.COUNT)
        if is_repeated and not question.per and question.intent in _CAN_BE_GROUPED:
            question = question.changed(per="week" if times.is_weekly else "day")
        return question

    def _with_places_implied(self, sentence: Sentence, question: Question) -> Question:
        """Adds the line that "entered" means, and the line or the shop that "customers" means."""
        ways, names = selection.directions(sentence), self._context.names
        way = ways[0] if len(ways) == 1 else None
        is_customers = selection.is_about_customers(sentence)
        is_crossing = not (
            question.dwell_s or question.min_count or question.event_ids or question.measure == "at_once"
        )
        if is_crossing and question.intent not in (
            Intent.NOW,
            Intent.HOW_LONG,
            Intent.INSPECT,
            Intent.ABSENT,
        ):
            if not ways and is_customers:
                way = question.direction or "in"
            if way:
                question = selection.with_direction(
                    question,
                    way,
                    names,
                    anywhere=is_customers or (question.labels == ("person",) and question.intent in _COUNTS),
                )
        if (
            len(ways) > 1
            and question.intent is Intent.COUNT
            and (inwards := selection.with_direction(question, "in", names, anywhere=True)).lines
            and not question.per
        ):
            return inwards.changed(intent=Intent.COMPARE, versus=inwards.as_filter().changed(direction="out"))
        if question.intent is Intent.ABSENT and question.lines:
            question = question.changed(direction=way)
        if way == "out" and not question.lines:
            sentence.notes.append(selection.NO_DIRECTION)
        return selection.with_shop(sentence, question, self._index)

    def _comparison(self, sentence: Sentence) -> Question:
        question = read_comparison(sentence, self._context, self._state.question if self._state else None)
        if len(selection.directions(sentence)) > 1:
            return question
        if isinstance(question.versus, Filter):
            other = self._with_places_implied(sentence, question.changed(**dict(question.versus)))
            question = question.changed(versus=other.as_filter())
        return self._with_places_implied(sentence, question)

    def _health(self, sentence: Sentence, question: Question) -> Question:
        question = selection.take_places(sentence, question, self._context.names)
        if sentence.has(Tag.TIME) and question.topic in ("cameras", "outages", "status"):
            question = self._with_times(sentence, question.changed(topic="outages"), Subject())
        elif self._state and question.topic == "outages" and self._state.question.intent is Intent.HEALTH:
            question = selection.with_times_of(question, self._state.question)
        return selection.take_mode(sentence, question) if question.topic == "outages" else question


def _within_hours(question: Question, previous: Question) -> Question:
    """Keeps "how many of them were after 10" inside the hours of the last question."""
    match question.hours, previous.hours:
        case (time() as start, time() as end), (time() as opens, time() as closes) if opens < closes:
            hours = max(start, opens), min(end, closes) if start < end else closes
            return question.changed(hours=hours) if hours[0] < hours[1] else question
    return question


def _as_live(question: Question) -> Question | None:
    """Turns a question into one about the live picture, if that can answer it."""
    if question.intent not in (
        Intent.WHETHER,
        Intent.COUNT,
        Intent.LIST,
        Intent.INSPECT,
        Intent.ABSENT,
        Intent.SUMMARISE,
    ):
        return None
    if question.dwell_s or question.alerts_only:
        return None
    if question.condition and question.intent is Intent.LIST and not question.cameras and question.labels:
        return None
    prompt = question.prompt or ("" if question.negate_condition else question.condition)
    changes = {"prompt": prompt, "condition": ""} if prompt else {}
    measure = "at_once" if question.intent is Intent.COUNT and not prompt else "objects"
    return question.changed(intent=Intent.NOW, measure=measure, **changes)


def _means_today(sentence: Sentence, subject: Subject) -> bool:
    is_awaited = any(
        each.tag in (Tag.PARCEL, Tag.COURIER)
        and (each.words[0] in ("the", "my", "our") or sentence.before(each).is_a(Tag.ARTICLE, "the", "my"))
        for each in sentence.tokens
    )
    return (subject.is_delivery and is_awaited) or sentence.has(Tag.OPEN_UP)


def _says_something(sentence: Sentence, question: Question) -> bool:
    """Whether a sentence is a question by itself, and not only filler such as "is it"."""
    has_subject = bool(question.labels or question.condition) or sentence.has(Tag.EVENT, Tag.ASK)
    if is_follow_up(sentence) and not has_subject:
        return False
    if (
        question.as_filter() != Filter()
        or sentence.has(Tag.EVENT, Tag.ALERTS)
        or sentence.says("busy", "happened", "happening", "miss", "new")
    ):
        return True
    return question.intent not in (Intent.LIST, Intent.WHETHER, Intent.COUNT, Intent.HOW_LONG) or (
        sentence.has(Tag.MOVE) and sentence.has(Tag.ASK)
    )


def _check_one_step(sentence: Sentence) -> None:
    """Refuses "did the van from Tuesday come back", which has to find the van first."""
    again = [each for each in sentence.tokens if each.text in ("back", "again") or each.base == "returning"]
    for head in (each for each in sentence.tokens if each.tag in HEADS and again and sentence.has(Tag.TIME)):
        between = sentence.tokens[sentence.tokens.index(head) : sentence.tokens.index(again[-1])]
        is_definite = sentence.before(head, [Tag.ADJECTIVE, Tag.ASK]).is_a(Tag.ARTICLE, "the", "that")
        if is_definite and any(each.tag is Tag.TIME for each in between):
            raise NotUnderstood(
                'That takes two steps. First ask for it, and then ask "has it been here before".'
            )


def _prompt(sentence: Sentence) -> str:
    """Returns the question as it is put to the model: without its places, times and event numbers."""
    kept: list[Token] = []
    for token in sentence.tokens:
        if token.tag in _NOT_IN_PROMPT or (
            token.is_a(Tag.REFER, "event", "position") and sentence.has(*HEADS)
        ):
            while kept and kept[-1].tag in (Tag.ARTICLE, Tag.PREPOSITION) and token.tag is not Tag.COMMA:
                kept.pop()
        elif token.is_a(Tag.REFER, "event", "position", "next", "previous"):
            has_lead = False
            while kept and kept[-1].tag in (Tag.ARTICLE, Tag.PREPOSITION):
                has_lead |= kept.pop().tag is Tag.PREPOSITION
            kept += [] if has_lead else [replace(token, words=("it",))]
        elif kept or token.tag not in SMALL | {Tag.AND}:
            kept.append(token)
    text = " ".join(each.base if each.value == "quoted" else each.text for each in kept)
    return f"{text[:1].upper()}{text[1:]}?"
