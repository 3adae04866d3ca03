"""Marks what a sentence leaves out: the phrases after "except", and after the "not" of "people, not cars"."""

from collections.abc import Sequence

from agent.language.sentence import HEADS, LINKS, SMALL, Sentence, Tag, Token, use
from agent.language.vocabulary import KIND_OF_WORD

_SORTS = (
    HEADS | {Tag.ADJECTIVE, Tag.UNFAMILIAR, Tag.PARCEL, Tag.UNKNOWN},
    frozenset({Tag.PLACE, Tag.AREA}),
    frozenset({Tag.TIME}),
    frozenset({Tag.MODE}),
)
"""One exception lists phrases of one of these sorts."""
_MARKERS = (Tag.EXCEPT, Tag.MUTE, Tag.BUT, Tag.NO, Tag.NOT, Tag.WITHOUT)
_RELATIVES = ("that", "who", "which", "it")


def mark_exceptions(sentence: Sentence) -> None:
    for at, marker in enumerate(sentence.tokens):
        if marker.text == "bar" and sentence.before(marker).tag is sentence.after(marker).tag is Tag.TIME:
            marker.tag = Tag.EXCEPT  # As in "every day bar Monday".
        if marker.tag in _MARKERS and _begins_exception(sentence, marker, sentence.tokens[:at]):
            lead, excepted = _scope(sentence.tokens[at + 1 :])
            for token in excepted:
                token.is_excepted = True
            if excepted:
                use([marker, *(each for each in lead if each.tag is Tag.REFER)])


def _begins_exception(sentence: Sentence, marker: Token, earlier: Sequence[Token]) -> bool:
    before, after = sentence.before(marker, [Tag.FILLER]), sentence.after(marker, SMALL)
    has_subject = any(each.tag in HEADS or each.tag is Tag.EVENT for each in earlier)
    is_listed = before.tag in (*LINKS, Tag.BUT) and any(each.tag not in SMALL | LINKS for each in earlier)
    match marker.tag:
        case Tag.MUTE:  # As in "tell me about animals, but ignore cats".
            is_second = any(each.tag is Tag.NOTIFY for each in earlier) or (has_subject and is_listed)
            return is_second and not any(each.tag is Tag.MUTE for each in earlier)
        case Tag.BUT:  # As in "everything but cars".
            is_of_all = before.tag is Tag.CAMERA or before.text.startswith(("any", "every", "all"))
            return is_of_all and not sentence.after(marker).is_a(Tag.FILLER, "only")
        case Tag.NO:  # As in "the garden, no cats".
            is_plain = marker.value == "any" and after.tag in HEADS and not _is_about_absence(sentence)
            is_subset = all(
                _overlap(each, after) for each in earlier if each.tag in HEADS and not each.is_excepted
            )
            return is_plain and is_subset and (is_listed or before.is_excepted)
        case Tag.WITHOUT:  # As in "vehicles without trucks", but not "a person without a dog".
            if after.tag is Tag.PLACE:
                return True
            is_plain = after.tag is Tag.KIND and not (
                _is_about_absence(sentence) or after.text.startswith("any")
            )
            return is_plain and all(_overlap(each, after) for each in earlier if each.tag in HEADS)
        case Tag.NOT if before.tag is Tag.AUXILIARY:  # As in "anyone who is not staff".
            return has_subject and sentence.before(before).text in _RELATIVES
        case Tag.NOT:
            return marker.text == "not" and not (before.tag in HEADS and _is_about_absence(sentence))
    # "Unless the dog is out" is a condition of its own, and leaves out no dog.
    return not (
        after.tag in HEADS
        and marker.text == "unless"
        and sentence.after(after).tag in (Tag.AUXILIARY, Tag.MOVE)
    )


def _is_about_absence(sentence: Sentence) -> bool:
    has_deadline = any(each.words[0] == "by" for each in sentence.find(Tag.TIME))
    return (
        has_deadline
        or sentence.has(Tag.DURATION, Tag.PER)
        or bool(sentence.find(Tag.ASK, "longest", "how_long"))
    )


def _overlap(first: Token, second: Token) -> bool:
    kinds = [KIND_OF_WORD.get(each.value) for each in (first, second)]
    return bool(kinds[0] and kinds[1] and kinds[0].labels & kinds[1].labels)


def _scope(following: Sequence[Token]) -> tuple[list[Token], list[Token]]:
    """Returns the small words after a marker, as in "unless it is a", and the phrases that it excepts."""
    lead: list[Token] = []
    excepted: list[Token] = []
    is_open = True
    for token in following:
        if token.text in ("me", "us") and all(each.tag is Tag.PREPOSITION for each in lead) and not excepted:
            token.tag, token.value = Tag.ROLE, "person"
        sort = next(
            (each for each in _SORTS if (excepted[0] if excepted else token).tag in each), frozenset()
        )
        if token.tag in sort and is_open:
            excepted.append(token)
        elif token.tag in LINKS and excepted:
            is_open = True
        elif token.tag in SMALL or token.tag is Tag.CAMERA:
            is_open &= not excepted or lead[-1:] != [excepted[-1]]
        elif excepted or not (token.tag in (Tag.WHEN, Tag.AUXILIARY) or token.text == "it"):
            break
        lead.append(token)
    return lead, excepted
