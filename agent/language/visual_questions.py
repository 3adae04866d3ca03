"""Parses a yes/no question about an image into what the detector can check: kinds of object and a count."""

import math
import re
from dataclasses import dataclass

from agent.language.vocabulary import (
    KIND_OF_LABEL,
    KIND_OF_WORD,
    SUBTYPE_WORDS,
    ObjectKind,
    one_of,
    split_words,
)
from camera.types import Label

_PEOPLE = KIND_OF_LABEL[Label.PERSON]
_NUMBERS = {word: n for n, word in enumerate("one two three four five six seven eight nine ten".split(), 1)}  # noqa: SIM905
_NUMBERS |= {"a single": 1, "both": 2}
_AMOUNT = re.compile(
    rf"\b(?:(?P<how>more than|over|at least|fewer than|less than|at most|exactly|only|just) )?"
    rf"(?P<number>\d{{1,3}}|{one_of(_NUMBERS)})(?P<more> or more)?(?! of)\b"
    r"|\b(?P<some>several|multiple|many)\b|\balone\b"
)
_PLACE = one_of(
    "room,hall,hallway,corridor,scene,frame,picture,image,view,area,yard,garden,porch,shop,store,office,kitchen,"
    "lobby,entrance,path,pavement,sidewalk,place,it,this,stairs,platform,bedroom,warehouse,aisle,camera,photo,shot"
)
_ROAD = one_of("road,street,drive,driveway,car park,parking lot,lot,garage,motorway,highway,lane")
_EMPTY = re.compile(
    rf"^is (?:the |this |my |our )?(?:\w+ )?(?:{_PLACE}|(?P<road>{_ROAD})) (?:completely )?"
    r"(?:empty|deserted|unoccupied|(?:clear|free)(?= of))(?: of (?P<of>\w+))?$"
)
_FILLER = re.compile(
    rf"\b(?:(?:in|on|at|inside) (?:the |this )?{_PLACE}|in (?:view|sight)|is|are|there|an?|any|some"
    r"|the|here|visible|present|around|can|do|you|see|be|seen|or|does|this|show|contain"
    r"|picture|image|at all)\b"
)
_FOLLOWS_HEAD_NOUN = re.compile(
    r"\w+(?:ing|ed)|in|on|at|with|by|near|under|behind|next|to|and|or|there|here|visible|present|have|has|an?|"
    r"wear|carry|hold|look|fallen|asleep|alone|close|outside|inside|around|up|down|still"
)
_MASS_NOUNS = (
    "smoke", "water", "snow", "mail", "ice", "litter", "rubbish", "wildlife",
    "steam", "debris", "furniture", "trash", "garbage", "graffiti", "mud", "fog", "frost", "rain", "flooding",
    "luggage", "laundry", "washing", "food", "cash", "money", "hay", "wood", "firewood",
)  # fmt: skip
_PRONOUNS = {"he": "person", "she": "person", "nobody": "no person", "noone": "no person"}


def with_article(name: str) -> str:
    name = KIND_OF_LABEL[Label.UNKNOWN].one if name == Label.UNKNOWN else name
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


@dataclass(frozen=True, slots=True)
class VisualQuestion:
    question: str
    kinds: tuple[ObjectKind, ...] = ()
    """The kinds of object that the question is about."""
    is_count_only: bool = False
    """Whether it asks only how many there are, and not how they look or what they do."""
    min_count: int = 1
    max_count: float = math.inf


def presence_question(kind: ObjectKind) -> str:
    return f"Is there {with_article(kind.one)}?"


def question_from_description(description: str) -> str:
    """Turns "white van" into "Is there a white van?"."""
    first = description.partition(" ")[0]
    if first == "it":
        return f"Is {description}?"
    if first == description and first.endswith("s") and not first.endswith("ss"):
        return f"Are there {description}?"
    needs_no_article = first.endswith("thing") or first in _MASS_NOUNS
    return f"Is there {description if needs_no_article else with_article(description)}?"


def parse_visual_question(question: str) -> VisualQuestion:
    words = " ".join(_PRONOUNS.get(word, word) for word in split_words(question))
    words = words.replace("no one", "no person")
    if empty := _EMPTY.match(words):
        if not empty["of"]:
            kinds = (_PEOPLE, KIND_OF_WORD["vehicle"]) if empty["road"] else (_PEOPLE,)
            return VisualQuestion(question, kinds, True, 0, 0)
        if empty["of"] in KIND_OF_WORD:
            return VisualQuestion(question, (KIND_OF_WORD[empty["of"]],), True, 0, 0)
        return VisualQuestion(question)
    words, min_count, max_count = _take_amount(words)
    rest = _FILLER.sub("", words).split()
    are_kinds = rest and all(word in KIND_OF_WORD and "cyclist" not in word for word in rest)
    if are_kinds and (len(rest) == 1 or " or " in words):
        named = tuple(dict.fromkeys(KIND_OF_WORD[word] for word in rest))
        return VisualQuestion(question, named, True, min_count, max_count)
    has_alternatives = " or " in words and sum(word in KIND_OF_WORD for word in rest) > 1
    if min_count and not has_alternatives and (kind := _subject(words.split())):
        return VisualQuestion(question, (kind,), False, min_count)
    return VisualQuestion(question)


def _subject(words: list[str]) -> ObjectKind | None:
    """Returns the first kind of object that is the head of its noun phrase."""
    for at, word in enumerate(words):
        kind = KIND_OF_WORD.get(word) or SUBTYPE_WORDS.get(word, (None, None))[1]
        if "cyclist" in word:
            kind = _PEOPLE
        # "The car park" and "a cat flap" name no car and no cat, but "is the car white" does.
        is_head = kind is _PEOPLE or at + 1 == len(words) or _FOLLOWS_HEAD_NOUN.fullmatch(words[at + 1])
        is_described = at + 2 == len(words) and words[at - 1] in ("the", "that") and words[at - 2] == "is"
        if kind and (is_head or is_described):
            return kind
    return None


def _take_amount(words: str) -> tuple[str, int, float]:
    """Returns the words without their amount, and the smallest and largest count that it allows."""
    if re.search(r"\bno\b", words):
        return re.sub(r"\bno\b", "", words), 0, 0
    if not (match := _AMOUNT.search(words)):
        return words, 1, math.inf
    rest = " ".join(words.replace(match[0], "").split())
    if match[0] == "alone":
        return rest, 1, 1
    if not match["number"]:
        return rest, 2 if match["some"] == "multiple" else 3, math.inf
    number = _NUMBERS.get(match["number"]) or int(match["number"])
    if match["how"] in ("more than", "over"):
        return rest, number + 1, math.inf
    if match["how"] in ("fewer than", "less than"):
        return rest, 0, number - 1
    if match["how"] == "at most":
        return rest, 0, number
    return rest, number, math.inf if match["how"] == "at least" or match["more"] else number
