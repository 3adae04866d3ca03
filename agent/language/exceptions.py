"""Marks what a sentence leaves out: the phrases after "except", and after the "not" of "people, not cars"."""

from collections.abc import Sequence

from agent.language.sentence import HEADS, LINKS, SMALL, Sentence, Tag, Token, has_tag, use
from agent.language.vocabulary import KIND_OF_WORD

_SORTS = (
    HEADS | {Tag.ADJECTIVE, Tag.UNFAMILIAR, Tag.PARCEL, Tag.UNKNOWN},
    frozenset({Tag.PLACE, Tag.AREA}),
    frozenset({Tag.TIME}),
    frozenset({Tag.MODE}),
)
"""One exception lists phrases of one of these sorts."""
_RELATIVES = ("that", "who", "which", "it")


def mark_exceptions(sentence: Sentence) -> None:
    for marker in sentence.tokens:
        if marker.text == "bar" and _is_bar_except(sentence, marker):
            marker.tag = Tag.EXCEPT  # As in "every day bar Monday".
        if _begins_exception(sentence, marker):
            lead, excepted = _scope(sentence.later(marker))
            for token in excepted:
                token.is_excepted = True
            if excepted:
                use([marker, *(each for each in lead if each.tag is Tag.REFER)])


def _is_bar_except(sentence: Sentence, bar: Token) -> bool:
    is_after_all = sentence.before(bar).tag in (Tag.TIME, Tag.CAMERA, Tag.EVENT)
    return is_after_all and sentence.after(bar, [Tag.ARTICLE]).tag in (Tag.TIME, Tag.PLACE, Tag.KIND)


def _begins_exception(sentence: Sentence, marker: Token) -> bool:
    match marker.tag:
        case Tag.MUTE:
            return _mute_excepts(sentence, marker)
        case Tag.BUT:
            return _but_excepts(sentence, marker)
        case Tag.NO:
            return _no_excepts(sentence, marker)
        case Tag.WITHOUT:
            return _without_excepts(sentence, marker)
        case Tag.NOT:
            return _not_excepts(sentence, marker)
        case Tag.EXCEPT:
            return not _begins_condition(sentence, marker)
    return False


def _mute_excepts(sentence: Sentence, marker: Token) -> bool:
    """Whether it is as in "tell me about animals, but ignore cats"."""
    earlier = sentence.earlier(marker)
    if has_tag(earlier, Tag.MUTE):
        return False
    has_subject = has_tag(earlier, *HEADS, Tag.EVENT)
    return has_tag(earlier, Tag.NOTIFY) or (has_subject and _is_listed(sentence, marker))


def _but_excepts(sentence: Sentence, marker: Token) -> bool:
    """Whether it is as in "everything but cars", and not "everything, but only at night"."""
    before = sentence.before(marker, [Tag.FILLER])
    is_of_all = before.tag is Tag.CAMERA or before.text.startswith(("any", "every", "all"))
    return is_of_all and not sentence.after(marker).is_a(Tag.FILLER, "only")


def _no_excepts(sentence: Sentence, marker: Token) -> bool:
    """Whether it is as in "animals in the garden, no cats"."""
    after = sentence.after(marker, SMALL)
    if marker.value != "any" or after.tag not in HEADS or _is_about_absence(sentence):
        return False
    wanted = (each for each in sentence.earlier(marker) if each.tag in HEADS and not each.is_excepted)
    is_afterthought = _is_listed(sentence, marker) or sentence.before(marker, [Tag.FILLER]).is_excepted
    return is_afterthought and all(_overlap(each, after) for each in wanted)


def _without_excepts(sentence: Sentence, marker: Token) -> bool:
    """Whether it is as in "vehicles without trucks", and not "a person without a dog"."""
    after = sentence.after(marker, SMALL)
    if after.tag is Tag.PLACE:
        return True
    if after.tag is not Tag.KIND or after.text.startswith("any") or _is_about_absence(sentence):
        return False
    return all(_overlap(each, after) for each in sentence.earlier(marker) if each.tag in HEADS)


def _not_excepts(sentence: Sentence, marker: Token) -> bool:
    """Whether it is as in "people, not cars" or "anyone who is not staff"."""
    before = sentence.before(marker, [Tag.FILLER])
    if before.tag is Tag.AUXILIARY:
        has_subject = has_tag(sentence.earlier(marker), *HEADS, Tag.EVENT)
        return has_subject and sentence.before(before).text in _RELATIVES
    return marker.text == "not" and not (before.tag in HEADS and _is_about_absence(sentence))


def _begins_condition(sentence: Sentence, marker: Token) -> bool:
    """Whether it is as in "unless the dog is out", which leaves out no dog."""
    after = sentence.after(marker, SMALL)
    has_verb = sentence.after(after).tag in (Tag.AUXILIARY, Tag.MOVE)
    return marker.text == "unless" and after.tag in HEADS and has_verb


def _is_listed(sentence: Sentence, marker: Token) -> bool:
    """Whether a marker follows a comma or a conjunction, with something said before that."""
    is_after_link = sentence.before(marker, [Tag.FILLER]).tag in (*LINKS, Tag.BUT)
    return is_after_link and any(each.tag not in SMALL | LINKS for each in sentence.earlier(marker))


def _is_about_absence(sentence: Sentence) -> bool:
    has_deadline = any(each.words[0] == "by" for each in sentence.find(Tag.TIME))
    asks_how_long = bool(sentence.find(Tag.ASK, "longest", "how_long"))
    return has_deadline or asks_how_long or sentence.has(Tag.DURATION, Tag.PER)


def _are_same_sort(first: Token, second: Token) -> bool:
    return any(first.tag in sort and second.tag in sort for sort in _SORTS)


def _overlap(first: Token, second: Token) -> bool:
    """Whether two kinds share a label, as "vehicles" and "trucks" do."""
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
        is_joined = bool(excepted) and is_open and [each.tag for each in lead[-2:]] == [Tag.AND, Tag.ARTICLE]
        if is_open and _are_same_sort(excepted[0] if excepted and not is_joined else token, token):
            excepted.append(token)
        elif token.tag in LINKS and excepted:
            is_open = True
        elif token.tag in SMALL or token.tag is Tag.CAMERA:
            is_open &= not excepted or lead[-1:] != [excepted[-1]]
        elif excepted or not (token.tag in (Tag.WHEN, Tag.AUXILIARY) or token.text == "it"):
            break
        lead.append(token)
    return lead, excepted
