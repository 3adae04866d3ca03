"""Extracts phrases from a VLM's replies, and checks them against the tracks and each other."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

from camera.types import ANIMALS, TWO_WHEELERS, Label, TrackedObject, family

THINKING = re.compile(r"<think>.*?(?:</think>|$)|^.*</think>", re.DOTALL | re.IGNORECASE)
PLAIN = re.compile(r"[a-z][a-z ,'-]*")
"""Allows no quotation, digit or markup. Text that a small model reads from a sign cannot be trusted."""
GUESS = re.compile(
    r",?\s*\b(?:and |who |which |but )?(?:possibly|probably|perhaps|maybe|likely|presumably|apparently"
    r"|seemingly|suggesting|indicating|as if|in order to|trying|attempting|preparing|waiting"
    r"|ready to|about to|seems?|appears?|might|may|could)\b.*"
)
"""From the first of these words on, the model is guessing at motives."""
EVASION = re.compile(
    r"\b(?:i|you|not|no|sorry|cannot|unable|nothing|image|picture|photo|video|camera|frame)\b"
)
UNFINISHED = re.compile(r"\b(?:a|an|the|and|or|of|to|in|on|at|with|is|are|what)$")
ACTION = re.compile(r"^(?:.*?\b(?:is|are) )?(\w+ing\b.*?)(?:,| and | with | while | in the background|$)")
"""Takes only the main clause, because a small model invents more the longer it goes on."""
GARMENT = re.compile(
    r"\b(?:\w*shirt|top|blouse|sweater|jumper|cardigan|hoodie|jacket|\w*coat|vest|dress|skirt|\w*suit"
    r"|uniform|robe|overalls|apron|pants|trousers|jeans|shorts|leggings|hat|cap|helmet"
    r"|clothes|clothing|outfit)\b"
)
COLOUR = re.compile(
    r"\b(?:white|black|gr[ae]y|silver|red|blue|green|yellow|orange|brown|beige|purple|pink)\b"
)
MAX_WORDS = 14

NOUNS: dict[Label, str] = {
    Label.PERSON: "person/people man/men woman/women child/children boy girl kid lady/ladies guy baby/babies "
    "someone somebody individual pedestrian worker driver passenger rider teenager student player",
    Label.CAR: "car vehicle van suv sedan hatchback taxi jeep minivan",
    Label.TRUCK: "truck lorry/lorries pickup tractor",
    Label.BUS: "bus/buses",
    Label.BICYCLE: "bicycle bike cyclist",
    Label.MOTORCYCLE: "motorcycle motorbike scooter motorcyclist",
    Label.DOG: "dog puppy/puppies",
    Label.CAT: "cat kitten",
    Label.BIRD: "bird owl duck chicken pigeon",
    Label.ANIMAL: "animal creature",
}
SPECIES = (
    "fox/foxes deer bear horse cow sheep goat pig rabbit raccoon squirrel rat mouse/mice monkey wolf/wolves "
    "coyote lion tiger leopard elephant giraffe zebra kangaroo badger snake fish"
)
"""Animals that Gatepost has no label for, and so cannot confirm."""
UNVERIFIABLE = re.compile(
    r"\b(?:intruder|burglar|thief|thieves|suspect|suspicious|steal\w*|robb\w+|breaking in\w*|gun|rifle|pistol"
    r"|knife|sword|weapon|dead|drunk|crash\w*|accident|ghost|toy|statue|mannequin)s?\b"
)
"""Claims that would alarm or mislead an owner, and that no track can confirm."""
NUMBERS = {"two": 2, "pair": 2, "couple": 2, "three": 3, "several": 3, "group": 3, "four": 4, "many": 4}
NUMBERS |= {"five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10}
PLACES = re.compile(
    r"\b(?:car park|bus stop|bus lane|bike lane|bike path|pedestrian crossing|teddy bear)s?\b"
)
"""Phrases that contain the name of an object but do not mean one."""

COMMON_VERBS = frozenset({"standing", "walking", "driving", "moving"})
"""One view is enough for these verbs. Any other must be seen in two."""
SYNONYMS = {"sweeping": "cleaning", "mopping": "cleaning", "laying": "lying", "sleeping": "lying"}


def extract_action(reply: str) -> str | None:
    """Returns the action in a reply, such as "sweeping the floor", or None."""
    sentence = _first_sentence(reply)
    found = ACTION.match(sentence)
    return _if_usable(found[1]) if found and not EVASION.search(sentence[: found.end()]) else None


def extract_clothing(reply: str) -> str | None:
    """Returns the first two garments named, such as "a grey cardigan and black pants"."""
    listing = re.sub(r"^.*?\b(?:wearing|wears|dressed in) ", "", _first_sentence(reply))
    garments = [garment for item in _items(listing) if (garment := _garment(item))]
    return _if_usable(" and ".join(garments[:2]))


def extract_colour(reply: str) -> str | None:
    sentence = _first_sentence(reply)
    colours = COLOUR.findall(sentence)
    return colours[0] if len(colours) == 1 and _if_usable(sentence) else None


def _items(listing: str) -> list[str]:
    """Splits a list, but not "red and black jacket"."""
    items: list[str] = []
    for part in re.split(r",? and |, ", listing):
        if items and COLOUR.fullmatch(items[-1].rpartition(" ")[2]):
            items[-1] += f" and {part}"
        else:
            items.append(part)
    return items


def _garment(item: str) -> str | None:
    ends = [found.end() for found in GARMENT.finditer(item)]
    name = re.sub(r"^an? ", "", item[: ends[-1]]) if ends else ""
    if not 2 <= len(name.split()) <= 5:
        return None
    is_mass = name.endswith(("s", "clothing")) and not name.endswith("dress")
    return name if is_mass else f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def _first_sentence(reply: str) -> str:
    """Returns the first sentence, without guesses or an unfinished clause. It is empty if the reply loops."""
    text = " ".join(THINKING.sub("", reply).lower().split())
    words = re.findall(r"\w+", text)
    runs = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    if len(set(runs)) < len(runs) or len(set(words)) <= len(words) / 2:
        return ""
    sentence, stop, _ = text.replace("!", ".").partition(".")
    if not stop and len(words) > MAX_WORDS:
        sentence = sentence.rpartition(",")[0]
    return GUESS.sub("", sentence).strip()


def _if_usable(phrase: str) -> str | None:
    is_plain = PLAIN.fullmatch(phrase) and len(phrase.split()) <= MAX_WORDS
    return phrase if is_plain and not EVASION.search(phrase) and not UNFINISHED.search(phrase) else None


def _vocabulary() -> Iterator[tuple[str, tuple[Label | None, bool]]]:
    """Yields each noun with its label, and whether it is a plural."""
    for label, nouns in [*NOUNS.items(), (None, SPECIES)]:
        for noun in nouns.split():
            singular, _, plural = noun.partition("/")
            yield singular, (label, False)
            yield plural or f"{singular}s", (label, True)


VOCABULARY = dict(_vocabulary())


def agrees_with_tracks(sentence: str, tracks: Sequence[TrackedObject]) -> bool:
    """Returns whether everything that the sentence names was tracked, and it makes no alarming claim."""
    text = PLACES.sub("place", sentence.lower())
    if UNVERIFIABLE.search(text):
        return False
    named: Counter[Label | None] = Counter()
    for label, at_least in _mentions(text):
        named[label] += at_least
    return all(sum(_fits(label, track.label) for track in tracks) >= count for label, count in named.items())


def _mentions(text: str) -> Iterator[tuple[Label | None, int]]:
    """Yields each kind of object named, with its smallest possible count. Parked vehicles are ignored."""
    words = re.findall(r"[a-z]+", text)
    for index, word in enumerate(words):
        leading = words[max(index - 2, 0) : index]
        if word in VOCABULARY and "parked" not in leading:
            label, is_plural = VOCABULARY[word]
            yield label, max(2, *(NUMBERS.get(w, 0) for w in ["", *leading])) if is_plural else 1


def _fits(named_label: Label | None, tracked: Label) -> bool:
    if named_label is None:
        return False
    if named_label == Label.PERSON and tracked in TWO_WHEELERS:
        return True
    if named_label in ANIMALS and named_label != Label.ANIMAL:
        return named_label == tracked
    return tracked in family(named_label)


def verb_of(action: str) -> str:
    verb = action.split()[0]
    return SYNONYMS.get(verb, verb)


def is_settled(actions: Sequence[str]) -> bool:
    """Returns whether a later view confirms the first view's verb, so that no more are needed."""
    return any(verb_of(action) == verb_of(actions[0]) for action in actions[1:])


def agreed_action(actions: Sequence[str]) -> str | None:
    """Returns the most specific action that two views agree on, or else a common verb.

    The verb's object is kept only if both views name it.
    """
    pairs = [(a, b) for a, b in combinations(actions, 2) if verb_of(a) == verb_of(b)]
    whole = [min(a, b, key=len) for a, b in pairs if a.split()[-1] == b.split()[-1]]
    bare = [verb for verb in map(verb_of, [*(a for a, _ in pairs), *actions]) if verb in COMMON_VERBS]
    return min([*whole, *bare], key=lambda action: verb_of(action) in COMMON_VERBS, default=None)
