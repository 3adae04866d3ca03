"""Reads what a question asks to compute: its intent, its grouping and its options."""

from agent.language import selection
from agent.language.sentence import HEADS, SMALL, NotUnderstood, Sentence, Tag, Token, use
from agent.query.question import Intent, Question

_HOUR_S = 3600
_ANYONE = ("any", "anyone", "anybody", "someone", "somebody")
_AFTER_AN_AUXILIARY = (*_ANYONE, "there", "a", "the")
_PICKS = {"longest": "most", "shortest": "least", "average": "mean", "usually": "mean"}
_KIND_WORDS = ("animal", "animals", "vehicle", "vehicles", "common")
_BEFORE_A_TREND = ("going", "gone", "picking")
_CARRYING = ("wearing", "carrying", "holding", "taking", "bringing")
_TOTAL_WORDS = ("total", "altogether", "times", "come", "came", "visit", "pass", "customers", "visitors")


def read_intent(sentence: Sentence, question: Question) -> tuple[Question, bool]:
    """Adds the intent and its options. Also returns whether the sentence states one."""
    has_question_word = bool(sentence.take(Tag.ASK, "who", "what", "list", "where"))
    per = _take_grouping(sentence)
    question = question.changed(per=per, alerts_only=bool(sentence.take(Tag.ALERTS)))
    if sentence.find(Tag.EVENT, "event") or (sentence.find(Tag.ASK, "often") and sentence.has(Tag.NUMBER)):
        question = question.changed(measure="events")
    has_opinion = _take_opinions(sentence)
    for read in _INTENT_READERS:
        if stated := read(sentence, question):
            return _with_number(sentence, stated), True
    asks_for_list = has_question_word or _begins_with_when(sentence)
    is_open = bool(sentence.find(Tag.EVENT, "thing")) and not (question.condition or question.labels)
    if _is_yes_no(sentence) and not (asks_for_list or is_open or has_opinion):
        return _with_number(sentence, question.changed(intent=Intent.WHETHER)), True
    intent = Intent.LAST if _asks_when_one_left(sentence) else Intent.LIST
    is_stated = asks_for_list or (is_open and sentence.has(Tag.MOVE))
    return _with_number(sentence, question.changed(intent=intent)), is_stated


def _take_grouping(sentence: Sentence) -> str | None:
    """Takes the "per day" of "cars per day". In "the busiest hour of the week", it is the first."""
    sentence.take(Tag.ASK, "breakdown")
    if (interval := sentence.find(Tag.INTERVAL)) and interval[0].number == _HOUR_S:
        use(interval[:1])
        return "hour"
    grouping = sentence.take_one(Tag.PER)
    return grouping.value if grouping else None


def _take_opinions(sentence: Sentence) -> bool:
    """Takes words such as "suspicious", with a note that they select nothing."""
    opinions = sentence.take(Tag.OPINION) + sentence.take(Tag.FAULT, "problem")
    opinions += sentence.take_text(Tag.SEVERITY, "important")
    if opinions:
        sentence.notes.append(f'I cannot judge what is "{opinions[0].text}", so this is all that was seen.')
    return bool(opinions)


def _take_ask(sentence: Sentence, *values: str) -> Token | None:
    """Takes every `ASK` phrase that has one of the values, and returns the first."""
    return next(iter(sentence.take(Tag.ASK, *values)), None)


def _trend(sentence: Sentence, question: Question) -> Question | None:
    """Reads "are visits going up"."""
    if not (_take_ask(sentence, "trend") or _asks_if_rising(sentence)):
        return None
    sentence.take(Tag.ASK, "count", "often", "summary")
    return question.changed(intent=Intent.COMPARE, versus="trend")


def _inspection(sentence: Sentence, question: Question) -> Question | None:
    """Reads "what was the last visitor wearing". The latest events are the ones that are looked at."""
    if not (_take_ask(sentence, "inspect") or _asks_what_they_do(sentence)):
        return None
    sentence.take(Tag.ASK, "last")
    return question.changed(intent=Intent.INSPECT)


def _similarity(sentence: Sentence, question: Question) -> Question | None:
    """Reads "anything like event 12"."""
    return question.changed(intent=Intent.SIMILAR) if _take_ask(sentence, "similar") else None


def _time_since(sentence: Sentence, question: Question) -> Question | None:
    """Reads "how long since the last car"."""
    if not _take_ask(sentence, "since_last"):
        return None
    sentence.take(Tag.ASK, "last")
    return question.changed(intent=Intent.LAST)


def _absence(sentence: Sentence, question: Question) -> Question | None:
    """Reads "how long was the shop empty"."""
    if not (selection.take_absence(sentence) or _asks_if_quiet(sentence)):
        return None
    sentence.take(Tag.ASK, "how_long", "count", "often")
    pick = _take_ask(sentence, "longest", "shortest", "average")
    per = None if question.per == "hour" else question.per
    return question.changed(intent=Intent.ABSENT, pick=pick and _PICKS[pick.value], per=per)


def _length_of_stay(sentence: Sentence, question: Question) -> Question | None:
    """Reads "how long did the van stay" and "average visit"."""
    is_average_stay = sentence.find(Tag.ASK, "average") and _is_about_stays(sentence)
    if not (sentence.find(Tag.ASK, "how_long", "longest", "shortest") or is_average_stay):
        return None
    sentence.take(Tag.ASK, "how_long")
    if pick := _take_ask(sentence, "longest", "shortest") or _take_ask(sentence, "average", "usually"):
        return question.changed(intent=Intent.HOW_LONG, pick=_PICKS[pick.value])
    return question.changed(intent=Intent.HOW_LONG, pick="mean" if _is_habit(sentence) else None)


def _most_at_once(sentence: Sentence, question: Question) -> Question | None:
    """Reads "the most people at once"."""
    if not sentence.find(Tag.AT_ONCE) or sentence.has(Tag.NUMBER):
        return None
    if not (_take_ask(sentence, "most", "count") or sentence.says("occupancy")):
        return None
    sentence.take_all(Tag.AT_ONCE, Tag.GROUP)
    return question.changed(intent=Intent.COUNT, measure="at_once")


def _biggest_group(sentence: Sentence, question: Question) -> Question | None:
    """Reads "the biggest crowd"."""
    if not (sentence.find(Tag.GROUP, "any") and _take_ask(sentence, "most")):
        return None
    sentence.take(Tag.GROUP)
    return question.changed(intent=Intent.COUNT, measure="at_once")


def _busiest(sentence: Sentence, question: Question) -> Question | None:
    """Reads "which day was quietest"."""
    if not (extreme := sentence.take_one(Tag.ASK, "most", "least")):
        return None
    sentence.take(Tag.ASK, "usually", "average", "count")
    per = question.per or _busiest_grouping(sentence)
    return question.changed(intent=Intent.BUSIEST, pick=extreme.value, per=per)


def _time_or_count(sentence: Sentence, question: Question) -> Question | None:
    """Reads "first", "last", "usually" and "how many", each of which changes what the others mean."""
    if end := sentence.take_one(Tag.OPEN_UP) or sentence.take_one(Tag.ASK, "first", "last"):
        sentence.take(Tag.ASK, end.value)
    is_usual = bool(_take_ask(sentence, "usually", "average")) or sentence.says(
        "average", "typical", "normal"
    )
    is_habit = _is_habit(sentence) and not sentence.has(Tag.TIME)
    count = _take_ask(sentence, "count", "often")
    if not count and (timed := _time_of_day(sentence, question, end, is_usual=is_usual or is_habit)):
        return timed
    if end:
        limit = sentence.take_one(Tag.NUMBER, "any") if sentence.after(end).tag is Tag.NUMBER else None
        if count:
            count.is_used = False  # One question cannot ask for both the last and how many.
        return question.changed(intent=Intent(end.value), limit=limit.number if limit else 1)
    is_rate = count and (question.per in ("hour", "day", "week", "month") or count.value == "often")
    if is_usual or (is_rate and is_habit):
        return question.changed(intent=Intent.AVERAGE)
    if count:
        sentence.take(Tag.ASK, "summary")
        return question.changed(intent=Intent.COUNT)
    return None


def _time_of_day(
    sentence: Sentence, question: Question, end: Token | None, *, is_usual: bool
) -> Question | None:
    """Reads "when does the post usually come" and "when is it busy". `end` is "first" or "last"."""
    if sentence.says("busy", "quiet"):
        if not _asks_when(sentence):
            return None
        pick = "most" if sentence.says("busy") else "least"
        return question.changed(intent=Intent.BUSIEST, pick=pick, per=question.per or "hour")
    if is_usual and (end or _asks_when(sentence)):
        return question.changed(intent=Intent.TYPICAL_TIME, pick=end and end.value, per=None)
    return None


def _summary(sentence: Sentence, question: Question) -> Question | None:
    """Reads "summarise yesterday"."""
    return question.changed(intent=Intent.SUMMARISE) if _take_ask(sentence, "summary") else None


def _implied_count(sentence: Sentence, question: Question) -> Question | None:
    """Reads "cars per day" and "footfall". Refuses a bare "day", as in "cars on the day"."""
    if not (per := question.per):
        return question.changed(intent=Intent.COUNT) if sentence.says("footfall") else None
    groupings = [each for each in sentence.tokens if each.tag in (Tag.PER, Tag.INTERVAL)]
    says_each = any(len(each.words) > 1 or each.text.endswith("ly") for each in groupings)
    if not (says_each or sentence.says("what", "which")):
        raise NotUnderstood(f"Say which {per} you mean, or what to count in each {per}.")
    return question.changed(intent=Intent.COUNT)


_INTENT_READERS = (
    _trend, _inspection, _similarity, _time_since, _absence, _length_of_stay, _most_at_once, _biggest_group,
    _busiest, _time_or_count, _summary, _implied_count,
)  # fmt: skip
"""The first that returns a question decides. With none, it asks for a list or for a yes or no."""


def _is_habit(sentence: Sentence) -> bool:
    """Whether it has the "do" of "how long do people stay", and not that of "do you know"."""
    has_verb = bool(sentence.find(Tag.AUXILIARY, "habit"))
    return has_verb and not sentence.is_past and not sentence.says("know", "you")


def _is_yes_no(sentence: Sentence) -> bool:
    """Whether it is as "did it come", "seen a fox", "any cars" or "tell me if it came"."""
    first = sentence.first([Tag.FILLER, Tag.COMMA, Tag.NOTIFY, Tag.AND, Tag.TIME, Tag.MODE])
    if first.tag is Tag.AUXILIARY or _starts_with(first, _ANYONE) or sentence.find(Tag.WHEN, "if"):
        return True
    if first.tag is Tag.MOVE and first.is_past and sentence.has(*HEADS, Tag.EVENT):
        return True
    following = (sentence.after(each) for each in sentence.find(Tag.AUXILIARY))
    return any(_starts_with(each, _AFTER_AN_AUXILIARY) for each in following)


def _starts_with(token: Token, words: tuple[str, ...]) -> bool:
    return bool(token.words) and token.words[0] in words


def _begins_with_when(sentence: Sentence) -> bool:
    first = sentence.first([*SMALL, Tag.COMMA, Tag.AND, Tag.NOTIFY, Tag.AUXILIARY])
    return first.tag is Tag.WHEN and bool(sentence.find(Tag.WHEN, "time"))


def _asks_when(sentence: Sentence) -> bool:
    """Whether it asks for a time. The "when" of "when we are out" only joins a clause."""
    whens = sentence.find(Tag.WHEN, "time")
    if whens and not any(sentence.after(each).tag is Tag.MODE for each in whens):
        return True
    return sentence.says("what") and sentence.says("time")


def _asks_if_quiet(sentence: Sentence) -> bool:
    is_graded = sentence.has(Tag.WHEN, Tag.ASK, Tag.PER)  # As in "when is it usually quiet".
    return not is_graded and any(each.text == "quiet" for each in sentence.find(Tag.EVENT))


def _asks_if_rising(sentence: Sentence) -> bool:
    """Whether it asks "are visits going up?". In "cars going up the drive", a place follows."""
    for token in sentence.tokens:
        is_moving = token.text in ("up", "down") and sentence.before(token).text in _BEFORE_A_TREND
        if is_moving and sentence.after(token).tag in (Tag.TIME, Tag.COMMA, Tag.OR):
            return sentence.has(Tag.AUXILIARY)
    return False


def _is_about_stays(sentence: Sentence) -> bool:
    return bool(sentence.find(Tag.MOVE, "stay")) or sentence.says("visit")


def _busiest_grouping(sentence: Sentence) -> str:
    is_which_camera = sentence.find(Tag.CAMERA, "camera") and not sentence.has(Tag.PLACE, Tag.WHEN)
    if sentence.says("where") or is_which_camera:
        return "camera"
    is_which_kind = sentence.says("what", "which") and sentence.says(*_KIND_WORDS)
    return "label" if is_which_kind and not sentence.has(Tag.WHEN) else "hour"


def _asks_what_they_do(sentence: Sentence) -> bool:
    """Takes the verb of "what was he wearing" or "what did the man look like"."""
    if not sentence.says("what") or not sentence.has(*HEADS, Tag.REFER):
        return False
    verbs = use([each for each in sentence.find(Tag.DOING) if each.base in _CARRYING])
    verbs += sentence.take_text(Tag.UNKNOWN, "doing")
    last = [each.text for each in sentence.tokens if each.tag not in (Tag.TIME, Tag.COMMA)][-2:]
    return bool(verbs) or last == ["look", "like"] or last[-1:] == ["do"]


def _asks_when_one_left(sentence: Sentence) -> bool:
    """Whether it is as "when did the van leave", which asks for its last sighting."""
    if not sentence.find(Tag.WHEN, "time"):
        return False
    singular = (each for each in sentence.tokens if each.tag in HEADS and each.base in (each.text, ""))
    is_one = any(sentence.before(each).is_a(Tag.ARTICLE, "the", "my") for each in singular)
    return is_one and any(each.base == "leaving" for each in sentence.find(Tag.MOVE))


def _with_number(sentence: Sentence, question: Question) -> Question:
    """Reads "more than 5" as a total if it asks whether that many came, and otherwise as at once."""
    numbers = sentence.find(Tag.NUMBER, "min", "any")
    is_at_once = sentence.has(Tag.AT_ONCE, Tag.GROUP) or sentence.says("ever", "point", "queue", "line")
    is_total = not is_at_once and (sentence.says(*_TOTAL_WORDS) or not sentence.has(Tag.PLACE))
    if numbers and is_total and question.intent is Intent.WHETHER:
        use(numbers[:1])
        return question.changed(min_total=numbers[0].number)
    return selection.take_number_at_once(sentence, question)
