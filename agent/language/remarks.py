"""Sets aside remarks that ask for nothing, such as the first half of "I am baking, mute the kitchen".

A clause is a remark only if it is a statement, and the rest is a whole request without it. Its times and mode
still count, and so do its places if the request has none. A note quotes what was set aside.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from agent.language.sentence import (
    EDGE,
    FILLER,
    HEADS,
    NotUnderstood,
    Sentence,
    Tag,
    Token,
    first_of,
    has_tag,
)

Clause = Sequence[Token]

MAX_CLAUSES = 12
_REASONS = ("because", "cos", "coz", "cause", "means")
_JOINTS = ("so", *_REASONS)
_REQUESTS = frozenset(
    {Tag.NOTIFY, Tag.MUTE, Tag.STOP, Tag.ASK, Tag.WHEN, Tag.EXCEPT, Tag.VERSUS, Tag.FOLLOW_UP, Tag.TOPIC}
)
_ONLY_ASK_FIRST = (
    "say", "where", "what", "stop", "kill", "give", "let", "watch", "more", "most", "same", "first", "last",
    "post", "lower", "than", "report",
)  # fmt: skip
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
    start = first_of(request, skip=[Tag.FILLER, Tag.COMMA])
    for remark in remarks:
        is_leading = remark[0] in sentence.earlier(start)
        continues_request = not is_leading and _content(remark)[0].text in ("he", "she", "they")
        if continues_request or _is_referred_to(remark, request):
            continue
        if _may_matter(remark, request, is_leading=is_leading):
            raise NotUnderstood(f'I cannot tell whether "{_text(remark)}" is part of what you ask for.')
        kept = _kept_tags(remark, request)
        dropped = [each for each in remark if each.tag not in kept]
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
    """Whether a token begins a request, as in "was anyone", "I want", "tell me" or "how many"."""
    token, following = tokens[at], [*tokens[at + 1 : at + 3], EDGE]
    if token.tag is Tag.AUXILIARY:
        is_of_camera = following[0].tag is Tag.ARTICLE and following[1].tag is Tag.CAMERA
        is_inverted = following[0].text in _AFTER_AN_AUXILIARY or (token.value == "present" and is_of_camera)
        return is_inverted and tokens[at - 1].text not in (*_SPEAKERS, "that")
    if token.text == "i":
        return any(each.base.startswith(("want", "need", "would like", "wonder")) for each in following)
    if token.tag is Tag.NOTIFY:
        return token.words[-1] in ("me", "us", "know")
    is_open = token.is_a(Tag.ASK, "what", "who") and following[0].is_a(Tag.AUXILIARY, "past")
    return is_open or token.tag is Tag.MUTE or token.is_a(Tag.ASK, "list", "count", "how_long", "often")


def _begins_remark(tokens: Clause, at: int) -> bool:
    """Whether a remark follows a request without a pause, as in "mute it until 5 we are painting"."""
    before = first_of(reversed(tokens[:at]), skip=[Tag.FILLER])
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
    after_auxiliaries = (after.text for each, after in pairwise(content) if each.tag is Tag.AUXILIARY)
    if any(text in _AFTER_AN_AUXILIARY for text in after_auxiliaries):
        return first.text not in ("i", "we", "there")
    return first.words[0] in _ANYONE or (first.tag is Tag.AUXILIARY and not _omits_speaker(content))


def _omits_speaker(content: Clause) -> bool:
    """Whether it is as "had a party" or "been away", with no "we"."""
    start = " ".join(each.text for each in content[:2])
    is_continuous = start.startswith("were ") and start.endswith("ing")
    return start in ("had a", "have not") or start.startswith("been ") or is_continuous


def _is_statement(clause: Clause) -> bool:
    content = _content(clause)
    if len(content) < 2 or _asks(clause) or content[0].tag in (Tag.PREPOSITION, Tag.NO, Tag.NOT):
        return False
    if content[0].words[0] in ("i", "we") or clause[0].text in _REASONS:
        return True
    # An unknown word after the subject is likely to be its verb, as in "they booked for four".
    if content[0].tag in (Tag.REFER, Tag.EVENT, Tag.ROLE) and content[1].tag is Tag.UNKNOWN:
        return True
    return any(map(_is_finite_verb, content)) or any(each.text == "keep" for each in clause[1:])


def _is_finite_verb(token: Token) -> bool:
    return token.tag is Tag.AUXILIARY or token.is_past or token.text in ("says", "due")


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
    """Whether a request says enough without the remarks."""
    tags = _tags(request)
    if tags & {Tag.MUTE, Tag.STOP}:
        return bool(tags & (HEADS | {Tag.PLACE, Tag.TIME, Tag.DURATION, Tag.EVENT, Tag.ALERTS}))
    is_open = any(each.is_a(Tag.ASK, "who", "what", "summary") for each in request)
    is_of_a_place = Tag.PLACE in tags and any(each.is_a(Tag.ASK, "list") for each in request)
    return bool(tags & _SUBJECTS) or is_open or is_of_a_place or {Tag.CAMERA, Tag.AUXILIARY} <= tags


def _is_referred_to(remark: Clause, request: Clause) -> bool:
    """Whether the request has a pronoun for what the remark names, as in "a van came, when did it leave"."""
    has_pronoun = any(each.is_a(Tag.REFER, "pronoun") for each in request)
    has_own_subject = has_tag(request, *HEADS, Tag.NO, Tag.STATE)
    return has_pronoun and has_tag(remark, *_THINGS) and not has_own_subject


def _may_matter(remark: Clause, request: Clause, *, is_leading: bool) -> bool:
    """Whether a remark may change the request by more than its times and places."""
    kept = _kept_tags(remark, request)
    if has_tag(request, Tag.REFER):
        kept -= {Tag.PLACE}
    if has_tag(remark, Tag.NOT) and has_tag(remark, *kept):
        return True
    is_about_speaker = any(each.text in ("i", "we") for each in remark[:2])
    if is_about_speaker and has_tag(request, Tag.MUTE):
        return False  # It is the reason for muting.
    if is_leading or remark[0].text in _JOINTS:
        return False
    if has_tag(remark, Tag.KIND, Tag.SUBTYPE, Tag.NUMBER, Tag.DURATION):
        return True  # It may be an exception, as "cats are fine" is.
    return not is_about_speaker and has_tag(remark, Tag.ADJECTIVE, Tag.PLACE, Tag.NOT)


def _kept_tags(remark: Clause, request: Clause) -> frozenset[Tag]:
    """Returns the tags of the parts of a remark that still count, since the request has none of its own."""
    kept = _ALWAYS_KEPT if _tags(request) & {Tag.PLACE, Tag.AREA} else _ALWAYS_KEPT | {Tag.PLACE}
    words = [word for each in request if each.tag is Tag.TIME for word in each.words]
    is_question = any(each.is_a(Tag.AUXILIARY, "past", "perfect") or each.tag is Tag.ASK for each in request)
    has_day = any(word in ("last", "this") or word.endswith("day") for word in words)
    names_a_day = has_day and "that" not in words
    is_part_of_day = all(each.words[0] in ("at", "in") for each in remark if each.tag is Tag.TIME)
    if is_question and (names_a_day or (words and is_part_of_day)):
        return kept - {Tag.TIME, Tag.MODE}
    return kept - {Tag.TIME} if any(word in _ENDS_A_RULE for word in words) else kept
