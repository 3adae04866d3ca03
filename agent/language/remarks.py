"""Sets aside remarks that ask for nothing, such as the first half of "I am baking, mute the kitchen".

A clause is a remark only if it is a statement, and the rest is a whole request without it. Its times and mode
still count, and so do its places if the request has none. A note quotes what was set aside.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from agent.language.sentence import EDGE, FILLER, HEADS, NotUnderstood, Sentence, Tag, Token

Clause = Sequence[Token]

MAX_CLAUSES = 12
_REASONS = ("because", "cos", "coz", "cause", "means")
_JOINTS = ("so", *_REASONS)
_REQUESTS = frozenset(
    {Tag.NOTIFY, Tag.MUTE, Tag.STOP, Tag.ASK, Tag.WHEN, Tag.EXCEPT, Tag.VERSUS, Tag.FOLLOW_UP, Tag.TOPIC}
)
_ONLY_ASK_FIRST = (
    "say",
    "where",
    "what",
    "stop",
    "kill",
    "give",
    "let",
    "watch",
    "more",
    "most",
    "same",
    "first",
    "last",
    "post",
    "lower",
    "than",
    "report",
)
"""Inside a clause these ask for nothing, as in "we say" and "it will not stop"."""
_THINGS = HEADS | {Tag.PARCEL, Tag.NOUN}
_SUBJECTS = _THINGS | {Tag.EVENT, Tag.HAZARD, Tag.NO, Tag.STATE, Tag.FAULT, Tag.TOPIC, Tag.FALL}
_ALWAYS_KEPT = frozenset({Tag.TIME, Tag.MODE, Tag.SEVERITY, Tag.COOLDOWN, Tag.DESTINATION, Tag.CHANNEL})
_SPEAKERS = ("i", "we", "my", "our", "there")
_ANYONE = ("anyone", "anybody", "anything", "any")
_AFTER_AN_AUXILIARY = (*_ANYONE, "there", "someone", "somebody", "you")
_ENDS_A_RULE = ("until", "till", "til", "next")


def set_remarks_aside(sentence: Sentence) -> None:
    clauses = list(_clauses(sentence.tokens))
    if len(clauses) > MAX_CLAUSES:
        return
    remarks = [
        each for at, each in enumerate(clauses) if _is_statement(each) or _is_preface(each, clauses[at + 1 :])
    ]
    request = [token for each in clauses if each not in remarks for token in each]
    if not remarks or not _is_whole(request):
        return
    start = next(each for each in request if each.tag not in (Tag.FILLER, Tag.COMMA))
    for remark in remarks:
        is_leading = sentence.tokens.index(remark[0]) < sentence.tokens.index(start)
        if _is_referred_to(remark, request) or (
            not is_leading and _content(remark)[0].text in ("he", "she", "they")
        ):
            continue
        if _may_matter(remark, request, is_leading=is_leading):
            raise NotUnderstood(f'I cannot tell whether "{_text(remark)}" is part of what you ask for.')
        dropped = [each for each in remark if each.tag not in _kept_tags(remark, request)]
        sentence.tokens = [each for each in sentence.tokens if each not in dropped]
        if any(each.tag not in FILLER for each in dropped):
            sentence.notes.append(f'I took "{_text(dropped)}" as a remark, and left it out.')


def _text(clause: Clause) -> str:
    return " ".join(each.text for each in clause if each.tag is not Tag.COMMA)


def _tags(clause: Clause) -> set[Tag]:
    return {each.tag for each in clause}


def _clauses(tokens: Clause) -> Iterator[Clause]:
    """Splits at punctuation and at "so". Dictation has neither, so it also splits where a request begins."""
    start = 0
    for at, token in enumerate(tokens):
        is_request = _begins_request(tokens, at) and _is_statement(tokens[start:at])
        if at > start and (token.text in _JOINTS or is_request or _begins_remark(tokens, at)):
            yield tokens[start:at]
            start = at
        if token.tag is Tag.COMMA:
            yield tokens[start : at + 1]
            start = at + 1
    if start < len(tokens):
        yield tokens[start:]


def _begins_request(tokens: Clause, at: int) -> bool:
    token, following = tokens[at], [*tokens[at + 1 : at + 3], EDGE]
    if token.tag is Tag.AUXILIARY:
        is_inverted = following[0].text in _AFTER_AN_AUXILIARY or (
            token.value == "present" and following[0].tag is Tag.ARTICLE and following[1].tag is Tag.CAMERA
        )
        return is_inverted and tokens[at - 1].text not in (*_SPEAKERS, "that")
    if token.text == "i":
        return any(each.base.startswith(("want", "need", "would like", "wonder")) for each in following)
    if token.tag is Tag.NOTIFY:
        return token.words[-1] in ("me", "us", "know")
    is_open = token.is_a(Tag.ASK, "what", "who") and following[0].is_a(Tag.AUXILIARY, "past")
    return is_open or token.tag is Tag.MUTE or token.is_a(Tag.ASK, "list", "count", "how_long", "often")


def _begins_remark(tokens: Clause, at: int) -> bool:
    """Whether a remark follows a request without a pause, as in "mute it until 5 we are painting"."""
    before = next((each for each in reversed(tokens[:at]) if each.tag is not Tag.FILLER), EDGE)
    token, after = tokens[at], tokens[at + 1] if tokens[at + 1 :] else EDGE
    if before.tag not in (Tag.TIME, Tag.DURATION, Tag.PLACE) or tokens[at - 1].text in _JOINTS:
        return False
    if token.text == "were":  # "We're", typed without its apostrophe.
        return after.text.endswith("ing") and after.tag in (Tag.UNKNOWN, Tag.AUXILIARY)
    return token.text in ("i", "we") and after.tag in (Tag.AUXILIARY, Tag.MOVE, Tag.UNKNOWN, Tag.STATE)


def _content(clause: Clause) -> list[Token]:
    """Returns a clause without its filler, but with its speaker."""
    skipped = (Tag.FILLER, Tag.AND, Tag.BUT, Tag.COMMA)
    return [
        each
        for each in clause
        if (each.tag not in skipped or each.text in _SPEAKERS) and each.text not in _JOINTS
    ]


def _asks(clause: Clause) -> bool:
    """Whether a clause has the words or the word order of a request."""
    content = _content(clause)
    if not content:
        return False
    first = content[0]
    if any(each.tag in _REQUESTS and (each is first or each.text not in _ONLY_ASK_FIRST) for each in content):
        return True
    if any(
        each.tag is Tag.AUXILIARY and after.text in _AFTER_AN_AUXILIARY for each, after in pairwise(content)
    ):
        return not any(each.text in ("i", "we", "there") for each in content[:1])
    return first.words[0] in _ANYONE or (first.tag is Tag.AUXILIARY and not _omits_speaker(content))


def _omits_speaker(content: Clause) -> bool:
    """Whether it is as "had a party" or "been away", with no "we"."""
    start = " ".join(each.text for each in content[:2])
    return (
        start in ("had a", "have not")
        or start.startswith("been ")
        or (start.startswith("were ") and start.endswith("ing"))
    )


def _is_statement(clause: Clause) -> bool:
    content = _content(clause)
    if len(content) < 2 or _asks(clause) or content[0].tag in (Tag.PREPOSITION, Tag.NO, Tag.NOT):
        return False
    has_verb = any(
        each.tag is Tag.AUXILIARY or each.is_past or each.text in ("says", "due") for each in content
    )
    has_verb |= any(each.text == "keep" for each in clause[1:])
    # An unknown word after the subject is likely to be its verb, as in "they booked for four".
    has_verb |= content[0].tag in (Tag.REFER, Tag.EVENT, Tag.ROLE) and content[1].tag is Tag.UNKNOWN
    return has_verb or content[0].words[0] in ("i", "we") or clause[0].text in _REASONS


def _is_preface(clause: Clause, following: Sequence[Clause]) -> bool:
    """Whether a clause with no known verb only names the occasion, as in "stocktake today, mute the shop"."""
    content, tags = _content(clause), _tags(clause)
    if len(content) < 2 or _asks(clause) or not any(map(_asks, following)):
        return False
    request = _content(following[0])
    if request and request[0].tag in (Tag.MUTE, Tag.STOP) and Tag.PLACE in _tags(request):
        return bool(tags & {Tag.UNKNOWN, Tag.MOVE, Tag.DOING})  # It is the reason for muting.
    is_own_sentence = clause[-1].is_a(Tag.COMMA, "stop") or following[0][0].text == "so"
    if is_own_sentence:
        return Tag.UNKNOWN in tags or Tag.MOVE in tags
    return content[0].tag is Tag.UNKNOWN and not tags & (_THINGS | {Tag.AREA, Tag.ADJECTIVE, Tag.NOT})


def _is_whole(request: Clause) -> bool:
    tags = _tags(request)
    if tags & {Tag.MUTE, Tag.STOP}:
        return bool(tags & (HEADS | {Tag.PLACE, Tag.TIME, Tag.DURATION, Tag.EVENT, Tag.ALERTS}))
    is_open = any(each.is_a(Tag.ASK, "who", "what", "summary") for each in request)
    is_of_a_place = Tag.PLACE in tags and any(each.is_a(Tag.ASK, "list") for each in request)
    return bool(tags & _SUBJECTS) or is_open or is_of_a_place or {Tag.CAMERA, Tag.AUXILIARY} <= tags


def _is_referred_to(remark: Clause, request: Clause) -> bool:
    """Whether the request has a pronoun for what the remark names, as in "a van came, when did it leave"."""
    has_pronoun = any(each.is_a(Tag.REFER, "pronoun") for each in request)
    return (
        has_pronoun and bool(_tags(remark) & _THINGS) and not _tags(request) & (HEADS | {Tag.NO, Tag.STATE})
    )


def _may_matter(remark: Clause, request: Clause, *, is_leading: bool) -> bool:
    """Whether a remark may change the request by more than its times and places."""
    tags = _tags(remark)
    if Tag.NOT in tags and tags & _kept_tags(remark, request) - (
        set() if Tag.REFER not in _tags(request) else {Tag.PLACE}
    ):
        return True
    is_about_speaker = any(each.text in ("i", "we") for each in remark[:2])
    if is_about_speaker and Tag.MUTE in _tags(request):
        return False  # It is the reason for muting.
    if is_leading or remark[0].text in _JOINTS:
        return False
    may_be_exception = {Tag.KIND, Tag.SUBTYPE, Tag.NUMBER, Tag.DURATION}  # As in "cats are fine".
    return bool(
        tags
        & (may_be_exception if is_about_speaker else may_be_exception | {Tag.ADJECTIVE, Tag.PLACE, Tag.NOT})
    )


def _kept_tags(remark: Clause, request: Clause) -> frozenset[Tag]:
    kept = _ALWAYS_KEPT if _tags(request) & {Tag.PLACE, Tag.AREA} else _ALWAYS_KEPT | {Tag.PLACE}
    words = [word for each in request if each.tag is Tag.TIME for word in each.words]
    is_question = any(each.is_a(Tag.AUXILIARY, "past", "perfect") or each.tag is Tag.ASK for each in request)
    names_a_day = (
        any(word in ("last", "this") or word.endswith("day") for word in words) and "that" not in words
    )
    is_part_of_day = all(each.words[0] in ("at", "in") for each in remark if each.tag is Tag.TIME)
    if is_question and (names_a_day or (words and is_part_of_day)):
        return kept - {Tag.TIME, Tag.MODE}
    return kept - {Tag.TIME} if any(word in _ENDS_A_RULE for word in words) else kept
