"""Groups a sentence's tokens into noun phrases, and says what each noun stands for."""

from collections.abc import Iterator, Sequence

from agent.language.sentence import EDGE, HEADS, LINKS, Sentence, Tag, Token
from agent.language.states import has_doors, is_door
from agent.language.vocabulary import KIND_OF_WORD
from agent.language.words import is_english
from camera.types import VEHICLES, Label

PERSON = frozenset({Label.PERSON})
ANY_VEHICLE = KIND_OF_WORD["vehicle"].labels
WHEELED = ANY_VEHICLE | KIND_OF_WORD["bike"].labels
IN_PHRASE = HEADS | {Tag.PARCEL, Tag.NOUN, Tag.ADJECTIVE, Tag.HAZARD, Tag.UNFAMILIAR}
"""The tags of the words that a noun phrase is made of."""
_LABELS = {word: kind.labels for word, kind in KIND_OF_WORD.items()} | {
    "van": VEHICLES,
    "pet": frozenset({Label.CAT, Label.DOG}),
}
_SINGULAR = {
    "men": "man", "women": "woman", "children": "child", "geese": "goose", "mice": "mouse", "wolves": "wolf",
    "calves": "calf", "police": "police officer", "cattle": "cow",
}  # fmt: skip
_HOLDING = ("wearing", "carrying", "holding")


def settle_nouns(sentence: Sentence) -> None:
    """Retags the words that are, or act on, a thing only because of their neighbours."""
    for token in sentence.find(Tag.STATE, "open", "closed"):
        if _is_done_to_something(sentence, token):
            token.base = "opening" if token.value == "open" else "closing"
            token.tag, token.value = Tag.DOING, "any"
    for token in sentence.find(Tag.UNKNOWN):
        if _is_held(sentence, token) and is_english(token.text):
            token.tag, token.base = Tag.NOUN, token.text
            sentence.notes.append(f'I took "{token.text}" to be something that a picture can show.')
    for token in sentence.find(Tag.AREA):
        if is_door(token) and has_doors(sentence.before(token)):
            token.tag = Tag.NOUN


def _is_done_to_something(sentence: Sentence, state: Token) -> bool:
    """Whether "open" is a verb, as in "did anyone open the gate"."""
    doer = sentence.before(state, [Tag.AUXILIARY, Tag.FILLER, Tag.PREPOSITION])
    target = sentence.after(state, [Tag.ARTICLE, Tag.ADJECTIVE])
    if doer.tag not in HEADS | {Tag.ASK}:
        return False
    if target.tag in (Tag.NOUN, Tag.PLACE, Tag.AREA):
        return is_door(target)
    return target.tag in (Tag.KIND, Tag.PARCEL)


def _is_held(sentence: Sentence, word: Token) -> bool:
    """Whether a word is the last of a phrase such as "carrying a red kayak"."""
    article = sentence.before(word, [Tag.ADJECTIVE])
    is_last = sentence.after(word).tag not in IN_PHRASE | {Tag.UNKNOWN}
    return is_last and article.is_a(Tag.ARTICLE, "a") and sentence.before(article).base in _HOLDING


def split_phrases(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """Yields each noun phrase, and every other token by itself."""
    start = 0
    while start < len(tokens):
        end = _end_of_phrase(tokens, start) if _is_free_noun(tokens[start]) else start + 1
        yield tokens[start:end]
        start = end


def _is_free_noun(token: Token) -> bool:
    return token.tag in IN_PHRASE and not token.is_used


def _end_of_phrase(tokens: Sequence[Token], start: int) -> int:
    end = start + 1
    while end < len(tokens):
        last, following, after_that = [*tokens[end - 1 : end + 2], EDGE][:3]
        if _is_listed_pair(last, following, after_that):
            end += 2
        elif _is_free_noun(following) and _modifies(last, following):
            end += 1
        else:
            break
    return end


def _is_listed_pair(first: Token, link: Token, second: Token) -> bool:
    """Whether two modifiers are listed, as in "red or blue" and "FedEx or UPS truck"."""
    return first.tag is second.tag and first.tag in (Tag.ADJECTIVE, Tag.COURIER) and link.tag in LINKS


def _modifies(first: Token, second: Token) -> bool:
    """Whether a word belongs to the noun phrase of the next, as in "white van" or "police car"."""
    if first.is_excepted != second.is_excepted:
        return False
    if first.tag in (Tag.ADJECTIVE, Tag.UNFAMILIAR):
        return True
    if second.tag in (Tag.ADJECTIVE, Tag.UNFAMILIAR) or second.value == "quoted":
        return first.value == "quoted"
    if first.tag in (Tag.COURIER, Tag.PARCEL, Tag.NOUN, Tag.ROLE) or first.text == "police":
        return second.tag is not Tag.HAZARD and not (first.tag is Tag.NOUN and second.value == "person")
    return second.tag is Tag.NOUN and first.value != "person"


def article_of(sentence: Sentence, phrase: Sequence[Token]) -> str:
    """Returns the value of a phrase's article, such as "my" for "our garden shed", or "" if it has none."""
    before = sentence.before(phrase[0], [Tag.NUMBER])
    if before.tag is Tag.PLACE:
        before = sentence.before(before)
    return before.value if before.tag is Tag.ARTICLE else ""


def name_of(sentence: Sentence, phrase: Sequence[Token]) -> str:
    """Returns a phrase as the name of one person or object, such as "the cleaner"."""
    if phrase[-1].tag is Tag.THING:
        return phrase[-1].value
    before = sentence.before(phrase[0])
    words = [before, *phrase] if before.is_a(Tag.ARTICLE, "the", "my") else phrase
    return " ".join(each.text for each in words)


def labels_of(head: Token) -> frozenset[Label]:
    """Returns the labels that the detector may give to what a noun names."""
    if head.tag in (Tag.KIND, Tag.SUBTYPE):
        return _LABELS[head.value]
    return PERSON if head.tag in (Tag.COURIER, Tag.ROLE, Tag.UNFAMILIAR) else frozenset()


def noun_of(head: Token) -> str:
    """Returns a noun as it is put to the model, in the singular."""
    if head.tag is Tag.COURIER:
        return head.value
    if head.tag is Tag.HAZARD:
        return head.text
    if head.tag is not Tag.PARCEL:
        return _SINGULAR.get(head.base, head.base)
    if "parcel" in head.base:
        return "parcel"
    return "package or a delivery" if head.base == "delivery" else "package"
