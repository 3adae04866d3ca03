"""Sets aside remarks that ask for nothing, such as the first half of "I am baking, mute the kitchen".

A clause is a remark only if it is a statement, and the rest is a whole request without it. Its times and mode
still count, and so do its places if the request has none. A note quotes what was set aside.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from agent.language.sentence import EDGE, FILLER, HEADS, Sentence, Tag, Token

_REASONS = ("so", "because", "cos", "coz", "cause", "means")
_REQUESTS = frozenset(
    {Tag.NOTIFY, Tag.MUTE, Tag.STOP, Tag.ASK, Tag.WHEN, Tag.EXCEPT, Tag.FOLLOW_UP, Tag.TOPIC}
)
_SUBJECTS = HEADS | {Tag.EVENT, Tag.PARCEL, Tag.HAZARD, Tag.NO, Tag.STATE, Tag.FAULT, Tag.TOPIC, Tag.NOUN}
_ALWAYS_KEPT = frozenset({Tag.TIME, Tag.MODE, Tag.SEVERITY, Tag.COOLDOWN, Tag.DESTINATION, Tag.CHANNEL})
_SPEAKERS = ("i", "we", "my", "our", "there")
_ANYONE = ("there", "anyone", "anybody", "anything", "any", "someone", "somebody", "you")
MAX_CLAUSES = 12


def set_remarks_aside(sentence: Sentence) -> None:
    clauses = list(_clauses(sentence.tokens))
    if len(clauses) > MAX_CLAUSES:
        return
    remarks = [
        each for each in clauses if _is_statement(each) or (each is clauses[0] and _is_heading(each, clauses))
    ]
    request = [token for each in clauses if each not in remarks for token in each]
    if not remarks or not _is_whole(request):
        return
    start = sentence.tokens.index(next(each for each in request if each.tag not in (Tag.FILLER, Tag.COMMA)))
    for remark in remarks:
        kept = _kept(remark, request, is_leading=sentence.tokens.index(remark[0]) < start)
        if kept is None:
            continue
        dropped = [each for each in remark if each not in kept]
        sentence.tokens = [each for each in sentence.tokens if each not in dropped]
        if any(each.tag not in FILLER for each in dropped):
            text = " ".join(each.text for each in dropped if each.tag is not Tag.COMMA)
            sentence.notes.append(f'I took "{text}" as a remark, and left it out.')


def _clauses(tokens: Sequence[Token]) -> Iterator[list[Token]]:
    """Splits at punctuation and at "so". Dictation has neither, so it also splits where a request begins."""
    start = 0
    for at, token in enumerate(tokens):
        is_reason = token.text in _REASONS
        is_request = _begins_request(tokens, at) and _is_statement(tokens[start:at])
        if at > start and (is_reason or is_request or _begins_remark(tokens, at)):
            yield list(tokens[start:at])
            start = at
        if token.tag is Tag.COMMA:
            yield list(tokens[start : at + 1])
            start = at + 1
    if start < len(tokens):
        yield list(tokens[start:])


def _begins_request(tokens: Sequence[Token], at: int) -> bool:
    token, following = tokens[at], [each.words[0] for each in tokens[at + 1 : at + 2]]
    if token.tag is Tag.AUXILIARY:
        return any(word in _ANYONE for word in following) and tokens[at - 1].text not in (*_SPEAKERS, "that")
    if token.text == "i" and any(
        each.base.startswith(("want", "need", "would like", "should like"))
        for each in tokens[at + 1 : at + 3]
    ):
        return True
    is_question = token.is_a(Tag.ASK, "list", "count", "how_long", "often")
    return (
        token.tag is Tag.MUTE
        or is_question
        or (token.tag is Tag.NOTIFY and token.words[-1] in ("me", "us", "know"))
    )


def _begins_remark(tokens: Sequence[Token], at: int) -> bool:
    """Whether a remark follows a request without a pause, as in "mute it until 5 we are painting"."""
    before = next((each for each in reversed(tokens[:at]) if each.tag is not Tag.FILLER), EDGE)
    after = tokens[at + 1] if tokens[at + 1 :] else EDGE
    if before.tag not in (Tag.TIME, Tag.DURATION, Tag.PLACE):
        return False
    if tokens[at].text == "were":  # "We're", typed without its apostrophe.
        return after.text.endswith("ing") and after.tag in (Tag.UNKNOWN, Tag.AUXILIARY)
    return tokens[at].text in ("i", "we") and after.tag in (Tag.AUXILIARY, Tag.MOVE, Tag.UNKNOWN, Tag.STATE)


def _is_statement(clause: Sequence[Token]) -> bool:
    tokens = [each for each in clause if each.tag is not Tag.COMMA and each.text not in _REASONS]
    content = [
        each for each in tokens if each.tag not in (Tag.FILLER, Tag.AND, Tag.BUT) or each.text in _SPEAKERS
    ]
    if len(tokens) < 2 or not content or any(_is_request(each, tokens) for each in tokens):
        return False
    if content[0].words[0] in _ANYONE[1:5] or content[0].tag in (Tag.PREPOSITION, Tag.NO, Tag.NOT):
        return False
    if content[0].tag is Tag.AUXILIARY:
        start = " ".join(each.text for each in content[:2])  # The speaker is left out, as in "had a party".
        return (
            start == "had a"
            or start.startswith("been ")
            or (start.startswith("were ") and start.endswith("ing"))
        )
    if any(each.tag is Tag.AUXILIARY and after.text in _ANYONE for each, after in pairwise(content)):
        return False
    has_verb = any(
        each.tag is Tag.AUXILIARY or each.is_past or each.text in ("keep", "keeps", "says", "due")
        for each in content
    )
    # An unknown word after the subject is likely to be its verb, as in "they booked for four".
    has_verb |= (
        len(content) > 2
        and content[0].tag in (Tag.REFER, Tag.EVENT, Tag.ROLE)
        and content[1].tag is Tag.UNKNOWN
    )
    return has_verb or content[0].words[0] in ("i", "we") or clause[0].text in _REASONS[1:]


def _is_heading(clause: Sequence[Token], clauses: Sequence[Sequence[Token]]) -> bool:
    """Whether a first clause only names the occasion, as in "stocktake today, mute the shop"."""
    tags = {each.tag for each in clause}
    is_request_next = any(
        each.tag in (Tag.NOTIFY, Tag.MUTE, Tag.ASK) for other in clauses[1:] for each in other
    )
    is_occasion = Tag.UNKNOWN in tags and tags <= {
        Tag.UNKNOWN,
        Tag.TIME,
        Tag.FILLER,
        Tag.COMMA,
        Tag.PREPOSITION,
    }
    return is_request_next and is_occasion and len(clause) > 2 and clause[0].tag is Tag.UNKNOWN


def _is_request(token: Token, clause: Sequence[Token]) -> bool:
    if token.tag is Tag.STOP or token.text in (
        "say",
        "where",
        "what",
    ):  # Not as in "the frost will kill it" or "we say".
        return token is clause[0]
    return token.tag in _REQUESTS


def _is_whole(request: Sequence[Token]) -> bool:
    tags = {each.tag for each in request}
    if tags & {Tag.MUTE, Tag.STOP}:
        return bool(tags & (HEADS | {Tag.PLACE, Tag.TIME, Tag.DURATION, Tag.EVENT, Tag.ALERTS}))
    is_open = any(each.is_a(Tag.ASK, "who", "what", "summary") for each in request)
    is_about_camera = Tag.CAMERA in tags and Tag.AUXILIARY in tags
    return bool(tags & _SUBJECTS) or is_open or is_about_camera


def _kept(remark: Sequence[Token], request: Sequence[Token], *, is_leading: bool) -> list[Token] | None:
    """Returns the tokens of a remark that still count, or None if the request may depend on the rest."""
    tags, asked = {each.tag for each in remark}, {each.tag for each in request}
    kept_tags = _ALWAYS_KEPT | (set() if asked & {Tag.PLACE, Tag.AREA} else {Tag.PLACE})
    kept = [each for each in remark if each.tag in kept_tags]
    is_reason = remark[0].text in _REASONS
    is_referred_to = any(each.is_a(Tag.REFER, "pronoun") for each in request) and not asked & (
        HEADS | {Tag.NO, Tag.STATE}
    )
    if is_referred_to and tags & (HEADS | {Tag.PARCEL, Tag.NOUN}):
        return None
    if Tag.NOT in tags and kept:
        return None
    is_about_speaker = any(each.text in ("i", "we") for each in remark[:2])
    may_be_exception = {Tag.KIND, Tag.SUBTYPE, Tag.ADJECTIVE, Tag.NUMBER, Tag.DURATION}
    may_be_exception |= set() if is_about_speaker else {Tag.PLACE, Tag.NOT}
    if not (is_leading or is_reason) and tags & may_be_exception:  # As in "..., cats are fine".
        return None
    if Tag.TIME in tags and Tag.TIME in asked:
        return (
            [each for each in kept if each.tag not in (Tag.TIME, Tag.MODE)]
            if _asks_about_a_day(request)
            else None
        )
    return kept


def _asks_about_a_day(request: Sequence[Token]) -> bool:
    """Whether it is a question that names its own day, and so needs no time from a remark."""
    is_question = any(each.is_a(Tag.AUXILIARY, "past") or each.tag is Tag.ASK for each in request)
    words = [word for each in request if each.tag is Tag.TIME for word in each.words]
    return (
        is_question and "that" not in words and any(word == "last" or word.endswith("day") for word in words)
    )
