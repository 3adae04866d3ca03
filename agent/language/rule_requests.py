"""Tells a request for a rule or a digest from a question, where a sentence may be either."""

from agent.language.sentence import Sentence, Tag

_REPEATS = ("every", "each", "daily", "weekly", "nightly", "everyday", "weekends", "mornings", "evenings")


def is_rule_request(sentence: Sentence) -> bool:
    """Whether a sentence asks for a rule, and is not a question such as "tell me if anyone came"."""
    if _limits_alerts(sentence):
        return not sentence.is_past
    if sentence.has(Tag.DESTINATION) and not sentence.is_past:
        return True
    if is_digest(sentence) and _repeats(sentence):
        return _wants_digest_sent(sentence)
    if sentence.find(Tag.NOTIFY, "strong", "wake") or sentence.first().tag is Tag.INTERVAL:
        return sentence.has(Tag.WHEN) or not sentence.says("did", "why")
    requests = sentence.find(Tag.NOTIFY)
    if not (requests and sentence.has(Tag.WHEN, Tag.INTERVAL)) or sentence.find(Tag.NOW, "now"):
        return False
    if any(each.value != "weak" for each in requests) or sentence.has(Tag.DESTINATION, Tag.INTERVAL):
        return True
    return not _has_question_words(sentence) and _looks_ahead(sentence)


def is_digest(sentence: Sentence) -> bool:
    """Whether it asks for a summary, or for events on a schedule, as in "what happened, every evening"."""
    if sentence.find(Tag.ASK, "summary"):
        return True
    asks_for_events = bool(sentence.find(Tag.ASK, "what", "count", "who", "list"))
    return asks_for_events and _repeats(sentence) and not sentence.has(Tag.WHEN)


def _limits_alerts(sentence: Sentence) -> bool:
    """Whether it is as "mute the garden" or "at most once an hour"."""
    return sentence.has(Tag.COOLDOWN) or bool(sentence.find(Tag.MUTE) and not sentence.has(Tag.ASK))


def _repeats(sentence: Sentence) -> bool:
    """Whether a time repeats, as "every evening" and "on Mondays" do."""
    words = (word for each in sentence.find(Tag.TIME) for word in each.words)
    return any(word in _REPEATS or (word.endswith("days") and word != "days") for word in words)


def _wants_digest_sent(sentence: Sentence) -> bool:
    """Whether it is as "send me a daily summary" or "summary every day at 8", and not "cars every day"."""
    if sentence.find(Tag.NOTIFY) or sentence.says("digest") or sentence.first().tag is Tag.TIME:
        return True
    has_clock = any("at" in each.words for each in sentence.find(Tag.TIME))
    return has_clock or bool(sentence.find(Tag.ASK, "summary") and sentence.says("want", "like"))


def _has_question_words(sentence: Sentence) -> bool:
    """Whether it is as "tell me how many came when we were out" or "tell me if one came yesterday"."""
    asks = any(each.value not in ("who", "first", "last") for each in sentence.find(Tag.ASK))
    return asks or sentence.says("whether", "ago", "yesterday")


def _looks_ahead(sentence: Sentence) -> bool:
    """Whether it is as "if someone comes" or "if nobody has come by 9", and not "if someone came"."""
    is_deadline = sentence.has(Tag.NO, Tag.NOT) and (sentence.has(Tag.DURATION) or sentence.says("by"))
    if is_deadline and not sentence.find(Tag.AUXILIARY, "past"):
        return True
    is_perfect = sentence.says("been") and not sentence.has(Tag.DURATION)
    return not (sentence.is_past or is_perfect)
