"""Reads what a question asks to compute: its intent, its grouping and its options."""

from agent.language import selection
from agent.language.sentence import HEADS, SMALL, NotUnderstood, Sentence, Tag, Token, use
from agent.query.question import Intent, Question

_HOUR_S = 3600
_ABOUT_A_CAMERA = ("down", "off", "up", "covered", "blocked", "dark", "black", "broken", "out", "on")
"""After "camera" these are about its health. After a place's name, "blocked" is about the place."""
_AFTER_AN_AUXILIARY = [
    (word,) for word in ("there", "any", "anyone", "anybody", "someone", "somebody", "a", "the")
]
_BETWEEN = {Tag.AUXILIARY, Tag.FILLER, Tag.MOVE, Tag.NOT, Tag.TIME, Tag.PLACE, Tag.NOW, Tag.OR, Tag.FAULT}


def take_camera_fault(sentence: Sentence) -> bool:
    """Takes the words that say that a camera is down, or ask whether it works."""
    if (
        sentence.has(*HEADS, Tag.NOUN, Tag.PARCEL, Tag.OPINION)
        or sentence.find(Tag.NO, "person", "event")
        or sentence.find(Tag.ASK, "who")
    ):
        return False
    cameras = [each for each in sentence.tokens if each.tag is Tag.CAMERA or each.is_a(Tag.PER, "camera")]
    found = sentence.find(Tag.FAULT, "fault", "working")
    found += sentence.find(Tag.FAULT, "problem") if cameras or not sentence.has(Tag.TIME, Tag.PLACE) else []
    has_events = any(each.tag is Tag.EVENT and each.text != "everything" for each in sentence.tokens)
    for token in () if has_events else sentence.tokens:
        subject = sentence.before(token, _BETWEEN)
        is_last = (
            sentence.after(token).tag not in (Tag.ARTICLE, Tag.PLACE, Tag.AREA, Tag.CAMERA)
            or token.text == "down"
        )
        is_state = token.text in _ABOUT_A_CAMERA or token.is_a(Tag.FILLER, "ok")
        is_state |= token.base == "going off" and not sentence.find(Tag.ASK, "most", "least", "often")
        place = sentence.before(token, _BETWEEN - {Tag.PLACE})
        is_down = token.text == "down" and place.tag is Tag.PLACE and not sentence.says("barrier", "shutter")
        if (
            (subject in cameras and is_state and is_last)
            or is_down
            or (
                token.text == "recording"
                and sentence.has(Tag.AUXILIARY)
                and sentence.before(token).tag not in (Tag.ARTICLE, Tag.ASK)
            )
        ):
            found.append(token)
    if found:
        use(
            [
                *found,
                *cameras,
                *sentence.find(Tag.NOT),
                *sentence.find(Tag.STOP),
                *sentence.find(Tag.REFUSED, "why"),
            ]
        )
    return bool(found)


def read_health(sentence: Sentence) -> Question | None:
    """Reads a question about the cameras or the system, without its places and times."""
    is_system = bool(sentence.find(Tag.CAMERA, "system")) and not sentence.has(*HEADS, Tag.EVENT)
    is_camera = bool(
        sentence.find(Tag.CAMERA, "camera") or sentence.find(Tag.PER, "camera") or sentence.has(Tag.PLACE)
    )
    is_past = sentence.is_past or sentence.says(
        "been", "gap", "gaps", "outage", "outages", "downtime", "uptime", "often"
    )
    if named := sentence.take_one(Tag.TOPIC):
        topic = named.value
        use([each for each in sentence.find(Tag.AREA) if each.text == "drive"])
        use(
            [
                *sentence.find(Tag.FAULT),
                *sentence.find(Tag.STATE),
                *sentence.find(Tag.PER),
                *sentence.find(Tag.TOPIC),
            ]
        )
    elif (
        take_camera_fault(sentence)
        or (is_system and sentence.find(Tag.ASK, "summary"))
        or (sentence.find(Tag.CAMERA) and _asks_how(sentence))
    ):
        topic = "outages" if is_past else "cameras" if is_camera else "status"
    else:
        return None
    use(
        [
            *sentence.find(Tag.ASK),
            *sentence.find(Tag.NOW),
            *sentence.find(Tag.REFER, "pronoun"),
            *sentence.find(Tag.FOLLOW_UP),
        ]
    )
    use([each for each in sentence.find(Tag.UNKNOWN) if each.text == "doing"])
    return Question.model_validate({"intent": Intent.HEALTH, "topic": topic})


def _asks_how(sentence: Sentence) -> bool:
    is_how = any(each.text in ("how is", "how are") for each in sentence.find(Tag.ASK, "summary"))
    is_how |= sentence.says("ok", "okay", "fine", "alright", "good")
    return is_how and not sentence.has(*HEADS, Tag.TIME, Tag.EVENT)


def read_intent(sentence: Sentence, question: Question) -> tuple[Question, bool]:
    """Adds the intent and its options. Also returns whether the sentence states one."""
    is_plain = bool(sentence.take(Tag.ASK, "who", "what", "list", "where"))
    per = _take_grouping(sentence)
    question = question.changed(per=per, alerts_only=bool(sentence.take(Tag.ALERTS)))
    if sentence.find(Tag.EVENT, "event") or (sentence.find(Tag.ASK, "often") and sentence.has(Tag.NUMBER)):
        question = question.changed(measure="events")
    opinions = (
        sentence.take(Tag.OPINION)
        + sentence.take(Tag.FAULT, "problem")
        + [each for each in sentence.find(Tag.SEVERITY) if each.text == "important"]
    )
    if use(opinions):
        sentence.notes.append(f'I cannot judge what is "{opinions[0].text}", so this is all that was seen.')
    if stated := _stated_intent(sentence, question):
        return _with_number(sentence, stated), True
    if per and not (
        sentence.says("what", "which")
        or any(
            each.words[1:] or each.text.endswith("ly")
            for each in sentence.tokens
            if each.tag in (Tag.PER, Tag.INTERVAL)
        )
    ):
        raise NotUnderstood(f"Say which {per} you mean, or what to count in each {per}.")
    if per or sentence.says("footfall"):
        return _with_number(sentence, question.changed(intent=Intent.COUNT)), True
    first = sentence.first([Tag.FILLER, Tag.COMMA, Tag.NOTIFY, Tag.AND, Tag.TIME, Tag.MODE])
    is_asked = is_plain or (
        bool(sentence.find(Tag.WHEN, "time"))
        and sentence.first([*SMALL, Tag.COMMA, Tag.AND, Tag.NOTIFY, Tag.AUXILIARY]).tag is Tag.WHEN
    )
    is_open = bool(sentence.find(Tag.EVENT, "thing")) and not (question.condition or question.labels)
    is_yes_no = (
        first.tag is Tag.AUXILIARY
        or (first.tag is Tag.MOVE and first.is_past and sentence.has(*HEADS, Tag.EVENT))
        or first.words[:1] in (("any",), ("anyone",), ("anybody",), ("someone",), ("somebody",))
    )
    is_yes_no |= bool(sentence.find(Tag.WHEN, "if")) or any(
        sentence.after(each).words[:1] in _AFTER_AN_AUXILIARY for each in sentence.find(Tag.AUXILIARY)
    )
    intent = Intent.WHETHER if is_yes_no and not (is_asked or is_open or opinions) else Intent.LIST
    is_stated = is_asked or intent is Intent.WHETHER or (is_open and sentence.has(Tag.MOVE))
    if intent is Intent.LIST and _asks_when_one_left(sentence):
        intent = Intent.LAST
    return _with_number(sentence, question.changed(intent=intent)), is_stated


def _take_grouping(sentence: Sentence) -> str | None:
    sentence.take(Tag.ASK, "breakdown")
    if (interval := sentence.find(Tag.INTERVAL)) and interval[0].number == _HOUR_S:
        use(interval[:1])
        return "hour"
    found = sentence.find(Tag.PER)
    # In "the busiest hour of the week", the first is the grouping.
    return token.value if found and (token := sentence.take_one(Tag.PER)) else None


def _stated_intent(sentence: Sentence, question: Question) -> Question | None:
    def asks(*values: str) -> Token | None:
        found = sentence.take(Tag.ASK, *values) if sentence.find(Tag.ASK, *values) else []
        return found[0] if found else None

    asks_when = _asks_when(sentence)
    is_habit = (
        bool(sentence.find(Tag.AUXILIARY, "habit"))
        and not sentence.is_past
        and not sentence.says("know", "you")
    )
    if asks("trend") or _asks_if_rising(sentence):
        asks("count", "often", "summary")
        return question.changed(intent=Intent.COMPARE, versus="trend")
    if asks("inspect") or _asks_what_they_do(sentence):
        asks("last")  # The latest events are the ones that are looked at.
        return question.changed(intent=Intent.INSPECT)
    if asks("similar"):
        return question.changed(intent=Intent.SIMILAR)
    if asks("since_last"):
        asks("last")
        return question.changed(intent=Intent.LAST)
    if selection.take_absence(sentence) or _asks_if_quiet(sentence):
        asks("how_long", "count", "often")
        pick = asks("longest", "shortest", "average")
        return question.changed(
            intent=Intent.ABSENT,
            pick=pick and _PICKS[pick.value],
            per=None if question.per == "hour" else question.per,
        )
    if sentence.find(Tag.ASK, "how_long", "longest", "shortest") or (
        sentence.find(Tag.ASK, "average") and _is_about_stays(sentence)
    ):
        asks("how_long")
        pick = asks("longest", "shortest") or asks("average", "usually")
        return question.changed(
            intent=Intent.HOW_LONG, pick=_PICKS[pick.value] if pick else "mean" if is_habit else None
        )
    if (
        sentence.find(Tag.AT_ONCE)
        and not sentence.has(Tag.NUMBER)
        and (asks("most") or sentence.find(Tag.ASK, "count") or sentence.says("occupancy"))
    ):
        asks("count")
        sentence.take(Tag.AT_ONCE)
        sentence.take(Tag.GROUP)
        return question.changed(intent=Intent.COUNT, measure="at_once")
    if sentence.find(Tag.GROUP, "any") and (asks("most") is not None):
        sentence.take(Tag.GROUP)
        return question.changed(intent=Intent.COUNT, measure="at_once")
    if extreme := sentence.take_one(Tag.ASK, "most", "least"):
        asks("usually", "average", "count")
        return question.changed(
            intent=Intent.BUSIEST, pick=extreme.value, per=question.per or _busiest_grouping(sentence)
        )
    end = sentence.take_one(Tag.OPEN_UP) or sentence.take_one(Tag.ASK, "first", "last")
    if end:
        asks(end.value)
    is_usual = asks("usually", "average") or sentence.says("average", "typical", "normal")
    is_counted = asks("count", "often")
    if (
        not is_counted
        and (asks_when or end)
        and (is_usual or (is_habit and not sentence.has(Tag.TIME)))
        and not sentence.says("busy", "quiet")
    ):
        return question.changed(intent=Intent.TYPICAL_TIME, pick=end and end.value, per=None)
    if asks_when and sentence.says("busy", "quiet") and not is_counted:
        return question.changed(
            intent=Intent.BUSIEST,
            pick="most" if sentence.says("busy") else "least",
            per=question.per or "hour",
        )
    if end:
        limit = sentence.take_one(Tag.NUMBER, "any") if sentence.after(end).tag is Tag.NUMBER else None
        if is_counted:
            is_counted.is_used = False
        return question.changed(intent=Intent(end.value), limit=limit.number if limit else 1)
    if is_usual or (
        is_counted
        and is_habit
        and (question.per in ("hour", "day", "week", "month") or is_counted.value == "often")
        and not sentence.has(Tag.TIME)
    ):
        return question.changed(intent=Intent.AVERAGE, per=question.per)
    if is_counted:
        asks("summary")
        return question.changed(intent=Intent.COUNT)
    return question.changed(intent=Intent.SUMMARISE) if asks("summary") else None


_PICKS = {"longest": "most", "shortest": "least", "average": "mean", "usually": "mean"}


def _asks_when(sentence: Sentence) -> bool:
    """Whether it asks for a time. The "when" of "when we are out" only joins a clause."""
    is_joint = any(sentence.after(each).tag is Tag.MODE for each in sentence.find(Tag.WHEN, "time"))
    return (bool(sentence.find(Tag.WHEN, "time")) and not is_joint) or (
        sentence.says("what") and sentence.says("time")
    )


def _asks_if_quiet(sentence: Sentence) -> bool:
    is_graded = sentence.has(Tag.WHEN, Tag.ASK, Tag.PER)  # As in "when is it usually quiet".
    return not is_graded and any(each.text == "quiet" for each in sentence.find(Tag.EVENT))


def _asks_if_rising(sentence: Sentence) -> bool:
    """Whether it asks "are visits going up?". In "cars going up the drive", a place follows."""
    return any(
        each.text in ("up", "down")
        and sentence.before(each).text in ("going", "gone", "picking")
        and sentence.after(each).tag in (Tag.TIME, Tag.COMMA, Tag.OR)
        and sentence.has(Tag.AUXILIARY)
        for each in sentence.tokens
    )


def _is_about_stays(sentence: Sentence) -> bool:
    return bool(sentence.find(Tag.MOVE, "stay")) or sentence.says("visit")


def _busiest_grouping(sentence: Sentence) -> str:
    if sentence.says("where") or (
        sentence.find(Tag.CAMERA, "camera") and not sentence.has(Tag.PLACE, Tag.WHEN)
    ):
        return "camera"
    is_which_kind = sentence.says("what", "which") and sentence.says(
        "animal", "animals", "vehicle", "vehicles", "common"
    )
    return "label" if is_which_kind and not sentence.has(Tag.WHEN) else "hour"


def _asks_what_they_do(sentence: Sentence) -> bool:
    """Takes the verb of "what was he wearing" or "what did the man look like"."""
    if not sentence.says("what") or not sentence.has(*HEADS, Tag.REFER):
        return False
    verbs = [
        each
        for each in sentence.find(Tag.DOING)
        if each.base in ("wearing", "carrying", "holding", "taking", "bringing")
    ]
    verbs += [each for each in sentence.find(Tag.UNKNOWN) if each.text == "doing"]
    last = [each.text for each in sentence.tokens if each.tag not in (Tag.TIME, Tag.COMMA)][-2:]
    return bool(use(verbs)) or last == ["look", "like"] or last[-1:] == ["do"]


def _asks_when_one_left(sentence: Sentence) -> bool:
    is_one = any(
        each.tag in HEADS
        and each.base in (each.text, "")
        and sentence.before(each).is_a(Tag.ARTICLE, "the", "my")
        for each in sentence.tokens
    )
    return (
        is_one
        and bool(sentence.find(Tag.WHEN, "time"))
        and any(each.base == "leaving" for each in sentence.find(Tag.MOVE))
    )


def _with_number(sentence: Sentence, question: Question) -> Question:
    """Reads "more than 5" as a total if it asks whether that many came, and otherwise as at once."""
    numbers = sentence.find(Tag.NUMBER, "min", "any")
    is_at_once = sentence.has(Tag.AT_ONCE, Tag.GROUP) or sentence.says("ever", "point", "queue", "line")
    is_total = sentence.says(
        "total", "altogether", "times", "come", "came", "visit", "pass", "customers", "visitors"
    )
    if (
        numbers
        and question.intent is Intent.WHETHER
        and not is_at_once
        and (is_total or not sentence.has(Tag.PLACE))
    ):
        return question.changed(min_total=use(numbers[:1])[0].number)
    return selection.take_number_at_once(sentence, question)
