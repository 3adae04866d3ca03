"""Reads who or what a sentence is about: its labels, its names, and how it looks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from agent.language.looks import DescribedObject, word_condition
from agent.language.nouns import (
    ANY_VEHICLE,
    IN_PHRASE,
    PERSON,
    WHEELED,
    article_of,
    labels_of,
    name_of,
    noun_of,
    settle_nouns,
    split_phrases,
)
from agent.language.sentence import EDGE, HEADS, LINKS, SMALL, Sentence, Tag, Token, first_of, has_tag, use
from agent.language.states import is_door, take_state
from agent.language.visual_questions import with_article
from camera.types import Label

LYING = "lying on the floor"
_LOCATES = {"near", "next to", "close to", "behind", "under", "beside", "around", "in front of", "by"}
_DESCRIBES = _LOCATES | {
    "with", "in", "on", "at", "over", "into", "through", "inside", "to", "towards", "toward", "onto", "from",
    "up", "past",
}  # fmt: skip
"""Prepositions that join a detail to a thing, as in "a man with a ladder"."""
_NEEDS_OBJECT = {
    "wearing", "carrying", "holding", "taking", "leaving", "opening", "closing", "touching", "pushing",
    "towing", "dragging", "lifting", "throwing", "blocking", "looking into", "tampering with",
}  # fmt: skip
_WITH_OBJECT = {
    "leaving": "leaving", "walking": "walking", "driving": "driving", "using": "using", "moving": "moving",
    "approaching": "near", "entering": "entering", "getting": "taking", "pulling": "pulling",
}  # fmt: skip
"""Verbs of movement that describe something when an object follows, as in "walking a dog"."""
_ACTS_ON_PLACES = ("breaking into", "looking into", "tampering with")
_DRIVES = ("parking", "pulling", "driving", "driving off", "driving away")


@dataclass(slots=True)
class Subject:
    labels: frozenset[Label] = frozenset()
    except_labels: frozenset[Label] = frozenset()
    names: tuple[str, ...] = ()
    except_names: tuple[str, ...] = ()
    condition: str = ""
    negate_condition: bool = False
    is_state: bool = False
    """Whether it can be true with nothing moving, as an open gate can."""
    is_emergency: bool = False
    is_delivery: bool = False
    is_pair: bool = False
    """Whether it names one each of several kinds, as in "a dog and a cat"."""

    def __bool__(self) -> bool:
        return bool(self.labels or self.except_labels or self.names or self.except_names or self.condition)


def read_subject(sentence: Sentence, *, implies_person: bool, owns_vehicles: bool = True) -> Subject:
    """Takes the subject from a sentence.

    `implies_person` is for words such as "who" and "nobody". With `owns_vehicles`, "my car" is a name.
    """
    if question := take_state(sentence):
        return Subject(condition=question, is_state=True)
    return _SubjectReader(sentence, implies_person, owns_vehicles).read()


class _SubjectReader:
    """Reads the noun phrases and verbs of a sentence in order, and attaches each to the thing before it.

    Throughout, `lead` is the tokens since the last noun phrase or verb, such as "who is not".
    """

    def __init__(self, sentence: Sentence, implies_person: bool, owns_vehicles: bool) -> None:
        self._sentence, self._owns_vehicles = sentence, owns_vehicles
        self._subject = Subject()
        self._things = [DescribedObject(PERSON, "person")] if implies_person else []
        self._is_implied = implies_person
        """Whether the last thing is a person whom no noun has named."""
        self._verb: Token | None = None
        """The verb that is waiting for its object."""
        self._is_negated = False
        self._excepted_looks: list[str] = []

    def read(self) -> Subject:
        settle_nouns(self._sentence)
        lead: list[Token] = []
        for phrase in split_phrases(self._sentence.tokens):
            first = phrase[0]
            if first.is_used:
                lead += phrase
            elif first.is_excepted and first.tag in IN_PHRASE:
                self._add_exception(phrase)
            elif first.tag in IN_PHRASE:
                self._add_phrase(phrase, lead)
                lead = []
            elif first.tag in (Tag.DOING, Tag.FALL):
                self._add_verb(first, lead)
                lead = []
            elif self._verb and _is_object_of(self._verb, first, lead):
                self._details().append("something" if first.tag is Tag.EVENT else f"the {first.text}")
                use([self._verb, first] if first.tag is Tag.AREA else [self._verb])
                self._verb, lead = None, []
            else:
                lead += phrase
        self._end_verb()
        return self._finish()

    def _details(self) -> list[str]:
        """Returns the list to which the next detail of the last thing belongs."""
        return self._things[-1].negated if self._is_negated else self._things[-1].details

    def _take_negation(self, lead: Sequence[Token]) -> bool:
        """Takes a "not" or "without" that comes just before a detail."""
        last = first_of(reversed(lead), skip=SMALL | {Tag.AUXILIARY})
        if last.tag not in (Tag.NOT, Tag.WITHOUT) and not last.is_a(Tag.NO, "any"):
            return False
        self._is_negated = last.is_used = True
        return True

    def _take_relatives(self, lead: Sequence[Token]) -> None:
        """Takes the "who" of "someone who is running"."""
        if not self._is_implied:
            use([each for each in lead if each.text in ("who", "which")])

    def _add_verb(self, verb: Token, lead: Sequence[Token]) -> None:
        self._end_verb()
        if not self._things:
            if self._take_verb_as_thing(verb) or _has_other_subject(lead):
                return
            self._things.append(DescribedObject(PERSON, "person"))
            self._is_implied = True
        if _only_says_it_is_there(verb, self._things[-1]):
            use([verb])
            return
        self._take_relatives(lead)
        self._take_negation(lead)
        details = self._details()
        if details and (conjunctions := _conjunctions(lead)):
            details.append(conjunctions[-1])
        if verb.tag is Tag.FALL:
            if LYING not in details:
                details.append(LYING)
            self._subject.is_emergency = verb.is_used = True
        else:
            details.append(_participle(verb))
            self._verb = verb

    def _take_verb_as_thing(self, verb: Token) -> bool:
        """Takes a verb that says what the thing is, as in "anything parked" and "anything delivered"."""
        if verb.value == "parked":
            if self._sentence.after(verb).tag not in HEADS:
                self._things.append(DescribedObject(ANY_VEHICLE, "vehicle"))
        elif verb.base.startswith("deliver") and not self._sentence.has(*HEADS, Tag.PARCEL):
            self._things.append(DescribedObject(frozenset(), "package", is_plain=False))
            self._subject.is_delivery = True
        else:
            return False
        use([verb])
        return True

    def _end_verb(self) -> None:
        """Settles a verb that got no object. One that needs an object stays unused."""
        verb, self._verb = self._verb, None
        if verb is None:
            return
        thing = self._things[-1]
        if verb.value == "taking" and thing.labels != PERSON:  # As in "was my parcel stolen".
            taken = with_article(thing.describe())
            self._things[-1] = DescribedObject(PERSON, "person", details=["taking", taken])
            self._subject.names = ()
        elif verb.value == "taking" and verb.base == "stealing":
            self._details().append("something")
        elif verb.value == "leaving" and not thing.is_plain:  # As in "did the courier deliver".
            self._details().pop()
        elif _participle(verb) in _NEEDS_OBJECT:
            return
        use([verb])

    def _add_phrase(self, phrase: Sequence[Token], lead: Sequence[Token]) -> None:
        link = self._link(phrase, lead)
        if self._verb and not has_tag(lead, *LINKS):
            self._add_detail(phrase, link)
            use([self._verb])
            self._verb = None
            return
        self._end_verb()
        if self._things:
            self._add_later_phrase(phrase, lead, link)
        elif self._describes_something(phrase, lead, link):
            self._things.append(DescribedObject(frozenset(), "something"))
            self._add_detail(phrase, link)
        else:
            self._add_thing(phrase)

    def _describes_something(self, phrase: Sequence[Token], lead: Sequence[Token], link: str) -> bool:
        """Whether the first phrase is only a detail, as in "near the car" or "anything with a ladder"."""
        if link in _LOCATES and article_of(self._sentence, phrase) in ("the", "my"):
            return True
        has_pronoun = any(each.tag is Tag.EVENT or each.text in ("one", "ones") for each in lead)
        return has_pronoun and link in _DESCRIBES and phrase[-1].tag not in HEADS

    def _add_later_phrase(self, phrase: Sequence[Token], lead: Sequence[Token], link: str) -> None:
        """Adds a phrase as a detail of the last thing, or as another thing. Otherwise it stays unused."""
        head, thing = phrase[-1], self._things[-1]
        is_noun, is_listed = head.tag is Tag.NOUN, has_tag(lead, *LINKS)
        is_next_in_list = is_listed and head.tag in HEADS and link not in ("with", "in", "on")
        if self._take_negation(lead):  # As in "without a helmet".
            self._add_detail(phrase, link or "with")
        elif link and not is_next_in_list:  # As in "a man on a bike".
            self._take_relatives(lead)
            self._add_detail(phrase, link)
        elif head.tag is Tag.ADJECTIVE:  # As in "was the car red".
            self._take_relatives(lead)
            thing.adjectives += [each.text for each in use(phrase)]
        elif head.value == "quoted":
            self._add_detail(phrase, "")
        elif is_noun and is_listed and self._details():  # As in "wearing a mask or a hood".
            self._add_detail(phrase, next(iter(_conjunctions(lead)), "or"))
        elif is_noun and thing.labels == PERSON and _is_adjacent(lead):  # As in "man, red jacket".
            self._add_detail(phrase, "with")
        elif self._is_restated(head, lead):
            self._things.pop()
            self._add_thing(phrase)
        elif self._is_another(head, lead):
            self._add_thing(phrase)

    def _is_restated(self, head: Token, lead: Sequence[Token]) -> bool:
        """Whether it says the last thing again or more exactly, as in "was anyone there, like a courier"."""
        last, labels = self._things[-1], labels_of(head)
        if last.has_look or _conjunctions(lead[-2:]):
            return False
        return self._is_implied or (bool(labels) and labels <= last.labels)

    def _is_another(self, head: Token, lead: Sequence[Token]) -> bool:
        """Whether it is the next of a list. After a comma and a verb, it belongs to a clause of its own."""
        if _conjunctions(lead):
            return True
        if not lead and head.tag is not Tag.KIND:  # It may be a verb, as in "did anyone hog it".
            return False
        is_tracked = head.tag in HEADS
        is_same_sort = is_tracked == bool(self._things[-1].labels)
        may_follow = is_same_sort or (is_tracked and has_tag(lead[-1:], Tag.COMMA))
        is_described_already = any(each.labels == labels_of(head) and each.has_look for each in self._things)
        return may_follow and _is_adjacent(lead) and not is_described_already

    def _link(self, phrase: Sequence[Token], lead: Sequence[Token]) -> str:
        """Returns the preposition or verb that joins a phrase to the thing before it."""
        rest = [each for each in lead if each.tag not in (Tag.ARTICLE, Tag.FILLER, Tag.NUMBER)]
        if rest and rest[-1].tag is Tag.PLACE and self._sentence.before(phrase[0]) is rest[-1]:
            rest.pop()  # As in "at the kitchen window".
        last = rest[-1] if rest else EDGE
        if last.tag is Tag.PREPOSITION:
            return last.text if last.text in _DESCRIBES else ""
        if not self._things or self._verb:
            return ""
        if last.text in ("has", "have", "had", "having") and not self._is_implied:
            return "with"
        if last.tag is Tag.MOVE and self._things[-1].labels == PERSON:
            return _WITH_OBJECT.get(last.base, "")
        return ""

    def _add_detail(self, phrase: Sequence[Token], link: str) -> None:
        if has_tag(phrase, Tag.UNFAMILIAR):
            return
        head = phrase[-1]
        if head.tag in (Tag.ROLE, Tag.THING):
            self._subject.names += (name_of(self._sentence, phrase),)
        text = " ".join(each.wording for each in use(phrase))
        article = article_of(self._sentence, phrase)
        is_singular = head.base == head.text or head.value == "quoted"
        if article == "a" and is_singular:
            text = with_article(text)
        elif article not in ("a", ""):
            text = f"the {text}"
        self._subject.is_delivery |= head.tag is Tag.PARCEL
        self._details().extend(filter(None, (link, text)))

    def _is_name(self, phrase: Sequence[Token]) -> bool:
        """Whether it means one in particular, as "the cleaner", "a stranger" and "my car" do."""
        if has_tag(phrase, Tag.ROLE, Tag.THING, Tag.UNFAMILIAR):
            return True
        is_vehicle = bool(labels_of(phrase[-1]) & WHEELED)
        return is_vehicle and self._owns_vehicles and article_of(self._sentence, phrase) == "my"

    def _add_thing(self, phrase: Sequence[Token]) -> None:
        sentence, subject, head = self._sentence, self._subject, use(phrase)[-1]
        self._is_implied = self._is_negated = False
        if self._is_name(phrase):
            subject.names += (name_of(sentence, phrase),)
            if head.tag is not Tag.UNFAMILIAR or not self._things:
                labels = labels_of(head)
                noun = "person" if labels == PERSON else head.base or head.text
                self._things.append(DescribedObject(labels, noun))
            return
        follows_and = sentence.before(phrase[0], SMALL).tag is Tag.AND
        subject.is_pair = follows_and and article_of(sentence, phrase) == "a"
        subject.is_delivery |= has_tag(phrase, Tag.PARCEL, Tag.COURIER)
        subject.is_emergency |= head.is_a(Tag.HAZARD, "emergency")
        subject.is_state |= head.tag in (Tag.HAZARD, Tag.NOUN)
        self._things.append(_described_by(phrase))

    def _add_exception(self, phrase: Sequence[Token]) -> None:
        head, subject, words = phrase[-1], self._subject, [each.text for each in use(phrase)]
        chosen = frozenset(label for each in self._things for label in each.labels)
        is_definite = article_of(self._sentence, phrase) in ("my", "the")
        is_own_pet = is_definite and bool(chosen) and chosen <= labels_of(head)
        if self._is_name(phrase) or is_own_pet:
            subject.except_names += (name_of(self._sentence, phrase),)
        elif head.tag is Tag.KIND and len(phrase) == 1:
            subject.except_labels |= labels_of(head)
        elif head.tag is Tag.ADJECTIVE:
            noun = self._things[-1].noun if self._things else "thing"
            self._excepted_looks.append(" ".join([*words, noun]))
        else:
            self._excepted_looks.append(" ".join([*words[:-1], noun_of(head)]))

    def _finish(self) -> Subject:
        subject = self._subject
        things = [DescribedObject(ANY_VEHICLE, "vehicle")] if self._is_only_a_driver() else self._things
        if all(each.labels for each in things):
            subject.labels = frozenset(label for each in things for label in each.labels)
        subject.is_state &= not any(each.labels for each in things)
        subject.condition, subject.negate_condition = word_condition(things, self._excepted_looks)
        return subject

    def _is_only_a_driver(self) -> bool:
        """Whether it is as "someone parks", which is about a vehicle."""
        if len(self._things) != 1 or self._subject.names:
            return False
        verbs = (each for each in self._sentence.tokens if each.tag in (Tag.MOVE, Tag.DOING))
        is_anyone = self._things[0].labels == PERSON and not self._things[0].has_look
        return is_anyone and any(each.base in _DRIVES for each in verbs)


def _described_by(phrase: Sequence[Token]) -> DescribedObject:
    head, adjectives = phrase[-1], [each.wording for each in phrase[:-1]]
    if head.tag is Tag.ADJECTIVE:
        return DescribedObject(frozenset(), "something", adjectives=[*adjectives, head.text])
    if head.tag is Tag.KIND:
        return DescribedObject(labels_of(head), head.value, adjectives=adjectives)
    return DescribedObject(labels_of(head), noun_of(head), is_plain=False, adjectives=adjectives)


def _is_object_of(verb: Token, token: Token, lead: Sequence[Token]) -> bool:
    """Whether a place or "anything" is what a verb acts on, as in "climbing the gate"."""
    if any(each.tag is not Tag.ARTICLE and each.text not in ("over", "on") for each in lead):
        return False
    if token.tag in (Tag.PLACE, Tag.AREA):
        return is_door(token) or verb.value in _ACTS_ON_PLACES or _participle(verb) == "blocking"
    return token.is_a(Tag.EVENT, "thing")


def _only_says_it_is_there(verb: Token, thing: DescribedObject) -> bool:
    """Whether a verb adds no look, as in "a car is parked", "a van sits" or "a parcel is delivered"."""
    if verb.base == "sitting" and thing.labels and thing.labels <= WHEELED:
        return True
    return verb.value == "parked" or (verb.value == "leaving" and thing.labels != PERSON)


def _has_other_subject(lead: Sequence[Token]) -> bool:
    """Whether the words before a verb give it a subject that is no person, as in "the camera is facing"."""
    is_of_place = any(each.tag is Tag.PLACE and after.tag is Tag.AUXILIARY for each, after in pairwise(lead))
    return is_of_place or any(each.tag in (Tag.EVENT, Tag.CAMERA) and each.value != "thing" for each in lead)


def _is_adjacent(lead: Sequence[Token]) -> bool:
    return all(each.tag in (Tag.COMMA, Tag.ARTICLE, Tag.FILLER, Tag.NUMBER, Tag.TIME) for each in lead)


def _conjunctions(lead: Sequence[Token]) -> list[str]:
    return [each.text for each in lead if each.tag in (Tag.AND, Tag.OR)]


def _participle(verb: Token) -> str:
    return verb.base if verb.value == "any" else verb.value
