"""Reads what a sentence says about the cameras or the system themselves, as in "is the gate camera down"."""

from collections.abc import Sequence

from agent.language.sentence import HEADS, Sentence, Tag, Token, use
from agent.query.question import Intent, Question

_CAMERA_STATES = ("down", "off", "up", "covered", "blocked", "dark", "black", "broken", "out", "on")
"""After "camera" these are about its health. After a place's name, "blocked" is about the place."""
_BEFORE_STATE = {Tag.AUXILIARY, Tag.FILLER, Tag.MOVE, Tag.NOT, Tag.TIME, Tag.NOW, Tag.OR, Tag.FAULT}
_OUTAGE_WORDS = ("been", "gap", "gaps", "outage", "outages", "downtime", "uptime", "often")


def read_health(sentence: Sentence) -> Question | None:
    """Reads a question about the cameras or the system, without its places and times."""
    if not (topic := _take_topic(sentence)):
        return None
    sentence.take_all(Tag.ASK, Tag.NOW, Tag.FOLLOW_UP)
    sentence.take(Tag.REFER, "pronoun")
    sentence.take_text(Tag.UNKNOWN, "doing")
    return Question.model_validate({"intent": Intent.HEALTH, "topic": topic})


def _take_topic(sentence: Sentence) -> str | None:
    if named := sentence.take_one(Tag.TOPIC):
        sentence.take_text(Tag.AREA, "drive")
        sentence.take_all(Tag.FAULT, Tag.STATE, Tag.PER, Tag.TOPIC)
        return named.value
    is_camera = sentence.find(Tag.CAMERA, "camera") or sentence.find(Tag.PER, "camera")
    if not (take_camera_fault(sentence) or _asks_for_status(sentence)):
        return None
    if sentence.is_past or sentence.says(*_OUTAGE_WORDS):
        return "outages"
    return "cameras" if is_camera or sentence.has(Tag.PLACE) else "status"


def _asks_for_status(sentence: Sentence) -> bool:
    """Whether it is as "system summary", "how are the cameras" or "are the cameras ok"."""
    if not sentence.find(Tag.CAMERA) or sentence.has(*HEADS, Tag.EVENT):
        return False
    summaries = sentence.find(Tag.ASK, "summary")
    if summaries and sentence.find(Tag.CAMERA, "system"):
        return True
    asks_how = any(each.text in ("how is", "how are") for each in summaries)
    return (asks_how or sentence.says("ok", "okay", "fine", "alright", "good")) and not sentence.has(Tag.TIME)


def take_camera_fault(sentence: Sentence) -> bool:
    """Takes the words that say that a camera is down, or ask whether it works."""
    if _has_other_subject(sentence):
        return False
    cameras = [each for each in sentence.tokens if each.tag is Tag.CAMERA or each.is_a(Tag.PER, "camera")]
    found = sentence.find(Tag.FAULT, "fault", "working")
    if cameras or not sentence.has(Tag.TIME, Tag.PLACE):
        found += sentence.find(Tag.FAULT, "problem")
    if not any(each.tag is Tag.EVENT and each.text != "everything" for each in sentence.tokens):
        found += [each for each in sentence.tokens if _is_camera_state(sentence, each, cameras)]
    if found:
        use([*found, *cameras])
        sentence.take_all(Tag.NOT, Tag.STOP)
        sentence.take(Tag.REFUSED, "why")
    return bool(found)


def _has_other_subject(sentence: Sentence) -> bool:
    is_implied = sentence.find(Tag.NO, "person", "event") or sentence.find(Tag.ASK, "who")
    return bool(is_implied) or sentence.has(*HEADS, Tag.NOUN, Tag.PARCEL, Tag.OPINION)


def _is_camera_state(sentence: Sentence, token: Token, cameras: Sequence[Token]) -> bool:
    """Whether it is the last word of "the camera is dark", "the porch is down" or "is it recording"."""
    is_of_camera = sentence.before(token, _BEFORE_STATE | {Tag.PLACE}) in cameras
    if token.text == "down":
        is_of_place = sentence.before(token, _BEFORE_STATE).tag is Tag.PLACE
        return is_of_camera or (is_of_place and not sentence.says("barrier", "shutter"))
    if token.text == "recording":
        return sentence.has(Tag.AUXILIARY) and sentence.before(token).tag not in (Tag.ARTICLE, Tag.ASK)
    is_going_off = token.base == "going off" and not sentence.find(Tag.ASK, "most", "least", "often")
    is_state = token.text in _CAMERA_STATES or token.is_a(Tag.FILLER, "ok") or is_going_off
    has_object = sentence.after(token).tag in (Tag.ARTICLE, Tag.PLACE, Tag.AREA, Tag.CAMERA)
    return is_of_camera and is_state and not has_object
