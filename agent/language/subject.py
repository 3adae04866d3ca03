"""Reads who or what a sentence is about: its labels, its names, and how it looks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from agent.language.sentence import EDGE, HEADS, LINKS, SMALL, Sentence, Tag, Token, use
from agent.language.states import is_door, take_state
from agent.language.visual_questions import question_from_description, with_article
from agent.language.vocabulary import KIND_OF_WORD
from agent.language.words import is_english
from camera.types import VEHICLES, Label

LYING = "lying on the floor"
_PERSON = frozenset({Label.PERSON})
_LABELS = {word: kind.labels for word, kind in KIND_OF_WORD.items()} | {
    "van": VEHICLES,
    "pet": frozenset({Label.CAT, Label.DOG}),
}
_SINGULAR = {
    "men": "man",
    "women": "woman",
    "children": "child",
    "geese": "goose",
    "mice": "mouse",
    "wolves": "wolf",
    "calves": "calf",
    "police": "police officer",
    "cattle": "cow",
}
_IN_PHRASE = HEADS | {Tag.PARCEL, Tag.NOUN, Tag.ADJECTIVE, Tag.HAZARD, Tag.UNFAMILIAR}
_DESCRIBES = {
    "with",
    "in",
    "on",
    "near",
    "by",
    "at",
    "under",
    "behind",
    "beside",
    "next to",
    "close to",
    "in front of",
    "around",
    "over",
    "into",
    "through",
    "inside",
    "to",
    "towards",
    "toward",
    "onto",
    "from",
    "up",
    "past",
}
_LOCATES = {"near", "next to", "close to", "behind", "under", "beside", "around", "in front of", "by"}
_NEEDS_OBJECT = {
    "wearing",
    "carrying",
    "holding",
    "taking",
    "leaving",
    "opening",
    "closing",
    "touching",
    "pushing",
    "towing",
    "dragging",
    "lifting",
    "throwing",
    "blocking",
    "looking into",
    "tampering with",
}
_WITH_OBJECT = {
    "leaving": "leaving",
    "walking": "walking",
    "driving": "driving",
    "using": "using",
    "moving": "moving",
    "approaching": "near",
    "entering": "entering",
    "getting": "taking",
    "pulling": "pulling",
}
"""Verbs of movement that describe something when an object follows, as in "walking a dog"."""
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


@dataclass(slots=True)
class _Thing:
    """One of the things that a sentence is about."""

    labels: frozenset[Label]
    noun: str
    is_plain: bool = True
    """Whether the noun says no more than the labels do."""
    adjectives: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    negated: list[str] = field(default_factory=list)

    @property
    def has_look(self) -> bool:
        return bool(not self.is_plain or self.adjectives or self.details)

    def describe(self, details: Sequence[str]) -> str:
        words = [self.noun, *self.adjectives] if self.noun == "something" else [*self.adjectives, self.noun]
        return " ".join([*words, *details])


def read_subject(sentence: Sentence, *, implies_person: bool, owns_vehicles: bool = True) -> Subject:
    """Takes the subject from a sentence.

    `implies_person` is for words such as "who" and "nobody". With `owns_vehicles`, "my car" is a name.
    """
    if question := take_state(sentence):
        return Subject(condition=question, is_state=True)
    return _SubjectReader(sentence, implies_person, owns_vehicles).read()


class _SubjectReader:
    """Reads the noun phrases and verbs of a sentence in order, and attaches each to the thing before it."""

    def __init__(self, sentence: Sentence, implies_person: bool, owns_vehicles: bool) -> None:
        self._sentence, self._owns_vehicles = sentence, owns_vehicles
        self._subject = Subject()
        self._things = [_Thing(_PERSON, "person")] if implies_person else []
        self._is_implied = implies_person
        self._verb: Token | None = None
        """The verb that is waiting for its object."""
        self._is_negated = False
        self._excepted_looks: list[str] = []

    def read(self) -> Subject:
        self._retag()
        lead: list[Token] = []
        for phrase in self._phrases():
            if phrase[0].is_used:
                lead += phrase
            elif phrase[0].is_excepted and phrase[0].tag in _IN_PHRASE:
                self._add_exception(phrase)
            elif phrase[0].tag in _IN_PHRASE:
                self._add_phrase(phrase, lead)
                lead = []
            elif phrase[0].tag in (Tag.DOING, Tag.FALL):
                self._add_verb(phrase[0], lead)
                lead = []
            elif self._verb and self._is_object(phrase[0], lead):
                self._details().append("something" if phrase[0].tag is Tag.EVENT else f"the {phrase[0].text}")
                use([self._verb, *(each for each in phrase if each.tag is Tag.AREA)])
                self._verb, lead = None, []
            else:
                lead += phrase
        self._end_verb()
        return self._finish()

    def _retag(self) -> None:
        """Settles the words whose meaning depends on their neighbours."""
        sentence = self._sentence
        for token in sentence.find(Tag.STATE, "open", "closed"):
            if sentence.before(token, [Tag.AUXILIARY, Tag.FILLER, Tag.PREPOSITION]).tag in HEADS | {
                Tag.ASK
            } and is_door_next(sentence, token):
                token.tag, token.value, token.base = (
                    Tag.DOING,
                    "any",
                    "opening" if token.value == "open" else "closing",
                )
        for token in sentence.find(Tag.UNKNOWN):
            article = sentence.before(token, [Tag.ADJECTIVE])
            is_held = article.is_a(Tag.ARTICLE, "a") and sentence.before(article).base in (
                "wearing",
                "carrying",
                "holding",
            )
            if (
                is_held
                and sentence.after(token).tag not in _IN_PHRASE | {Tag.UNKNOWN}
                and is_english(token.text)
            ):
                token.tag, token.base = Tag.NOUN, token.text
                sentence.notes.append(f'I took "{token.text}" to be something that a picture can show.')
        for token in sentence.find(Tag.AREA):  # As in "car door".
            if (
                is_door(token)
                and sentence.before(token).tag in (Tag.KIND, Tag.SUBTYPE, Tag.NOUN)
                and sentence.before(token).value != "person"
            ):
                token.tag = Tag.NOUN

    def _phrases(self) -> Iterator[list[Token]]:
        """Yields each noun phrase, and every other token by itself."""
        tokens, start = self._sentence.tokens, 0
        while start < len(tokens):
            end = start + 1
            while end < len(tokens) and tokens[start].tag in _IN_PHRASE and not tokens[start].is_used:
                last, following = tokens[end - 1], [*tokens[end : end + 2], EDGE]
                if _is_listed_pair(last, following):
                    end += 2
                elif (
                    following[0].tag in _IN_PHRASE
                    and not following[0].is_used
                    and _modifies(last, following[0])
                ):
                    end += 1
                else:
                    break
            yield tokens[start:end]
            start = end

    def _is_object(self, token: Token, lead: Sequence[Token]) -> bool:
        """Whether a place or "anything" is what the verb acts on, as in "climbing the gate"."""
        assert self._verb
        if any(each.tag is not Tag.ARTICLE and each.text not in ("over", "on") for each in lead):
            return False
        if token.tag in (Tag.PLACE, Tag.AREA):
            return (
                is_door(token)
                or self._verb.value in ("breaking into", "looking into", "tampering with")
                or _participle(self._verb) == "blocking"
            )
        return token.is_a(Tag.EVENT, "thing")

    def _details(self) -> list[str]:
        return self._things[-1].negated if self._is_negated else self._things[-1].details

    def _negate(self, lead: Sequence[Token]) -> bool:
        """Takes a "not" or "without" that comes just before a detail."""
        near = [each for each in lead if each.tag not in SMALL | {Tag.AUXILIARY}][-1:]
        found = use([each for each in near if each.tag in (Tag.NOT, Tag.WITHOUT) or each.is_a(Tag.NO, "any")])
        self._is_negated |= bool(found)
        return bool(found)

    def _add_verb(self, verb: Token, lead: Sequence[Token]) -> None:
        self._end_verb()
        if not self._things:
            if verb.value == "parked" or (
                verb.base.startswith("deliver") and not self._sentence.has(*HEADS, Tag.PARCEL)
            ):
                use([verb])
                if verb.value != "parked":
                    self._things.append(_Thing(frozenset(), "package", is_plain=False))
                    self._subject.is_delivery = True
                elif self._sentence.after(verb).tag not in HEADS:
                    self._things.append(_Thing(_LABELS["vehicle"], "vehicle"))
                return
            if _has_other_subject(lead):
                return  # Its subject is no person, so it stays unused.
            self._things.append(_Thing(_PERSON, "person"))
            self._is_implied = True
        thing = self._things[-1]
        is_vehicle = bool(thing.labels) and thing.labels <= _LABELS["vehicle"] | _LABELS["bike"]
        if (
            verb.value == "parked"
            or (is_vehicle and verb.base == "sitting")
            or (verb.value == "leaving" and thing.labels != _PERSON)
        ):
            use([verb])  # It says only that the thing is there.
            return
        self._relatives(lead)
        self._negate(lead)
        if self._details() and (links := [each.text for each in lead if each.tag in (Tag.AND, Tag.OR)]):
            self._details().append(links[-1])
        if verb.tag is Tag.FALL:
            if LYING not in self._details():
                self._details().append(LYING)
            self._subject.is_emergency = verb.is_used = True
            return
        self._details().append(_participle(verb))
        self._verb = verb

    def _end_verb(self) -> None:
        """Settles a verb that got no object. One that needs an object stays unused."""
        verb, self._verb = self._verb, None
        if verb is None:
            return
        thing = self._things[-1]
        if verb.value == "taking" and thing.labels != _PERSON:  # As in "was my parcel stolen".
            self._things[-1] = _Thing(_PERSON, "person", details=["taking", with_article(thing.describe(()))])
            self._subject.names = ()
        elif verb.value == "taking" and verb.base == "stealing":
            self._details().append("something")
        elif verb.value == "leaving" and not thing.is_plain:  # As in "did the courier deliver".
            self._details().pop()
        elif _participle(verb) in _NEEDS_OBJECT:
            return
        use([verb])

    def _relatives(self, lead: Sequence[Token]) -> None:
        """Takes the "who" of "someone who is running"."""
        use([each for each in lead if each.text in ("who", "which") and not self._is_implied])

    def _add_phrase(self, phrase: Sequence[Token], lead: Sequence[Token]) -> None:
        head = phrase[-1]
        link = self._link(phrase, lead)
        is_listed = any(each.tag in LINKS for each in lead)
        if self._verb and not is_listed:
            self._add_detail(phrase, link)
            use([self._verb])
            self._verb = None
            return
        self._end_verb()
        if not self._things:
            is_located = link in _LOCATES and self._article(phrase) in ("the", "my")
            if is_located or (
                link in _DESCRIBES
                and head.tag not in HEADS
                and any(each.tag is Tag.EVENT or each.text in ("one", "ones") for each in lead)
            ):
                self._things.append(_Thing(frozenset(), "something"))
                self._add_detail(phrase, link)
            else:
                self._add_thing(phrase)
        elif self._negate(lead):
            self._add_detail(phrase, link or "with")
        elif link and not (is_listed and head.tag in HEADS and link not in ("with", "in", "on")):
            self._relatives(lead)
            self._add_detail(phrase, link)
        elif head.tag is Tag.ADJECTIVE:  # As in "was the car red".
            self._relatives(lead)
            self._things[-1].adjectives += [each.text for each in use(phrase)]
        elif head.value == "quoted":
            self._add_detail(phrase, "")
        elif is_listed and head.tag is Tag.NOUN and self._details():  # As in "wearing a mask or a hood".
            self._add_detail(
                phrase, next((each.text for each in lead if each.tag in (Tag.AND, Tag.OR)), "or")
            )
        elif (
            head.tag is Tag.NOUN and self._things[-1].labels == _PERSON and _is_adjacent(lead)
        ):  # As in "man, red jacket".
            self._add_detail(phrase, "with")
        elif self._is_restated(head, lead) or self._is_another(head, lead):
            self._add_thing(phrase)

    def _is_restated(self, head: Token, lead: Sequence[Token]) -> bool:
        """Whether it says the last thing again or more exactly, as in "was anyone there, like a courier"."""
        last, labels = self._things[-1], labels_of(head)
        if (
            any(each.tag in (Tag.AND, Tag.OR) for each in lead[-2:])
            or last.has_look
            or not (self._is_implied or (labels and labels <= last.labels))
        ):
            return False
        self._things.pop()
        return True

    def _is_another(self, head: Token, lead: Sequence[Token]) -> bool:
        """Whether it is the next of a list. After a comma and a verb, it belongs to a clause of its own."""
        if any(each.tag in (Tag.AND, Tag.OR) for each in lead):
            return True
        if (head.tag in HEADS) != bool(self._things[-1].labels) and not any(
            each.tag is Tag.COMMA for each in lead[-1:] if head.tag in HEADS
        ):
            return False
        return _is_adjacent(lead) and not any(
            each.labels == labels_of(head) and each.has_look for each in self._things
        )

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
        if last.tag is Tag.MOVE and self._things[-1].labels == _PERSON:
            return _WITH_OBJECT.get(last.base, "")
        return ""

    def _article(self, phrase: Sequence[Token]) -> str:
        before = self._sentence.before(phrase[0], [Tag.NUMBER])
        before = self._sentence.before(before) if before.tag is Tag.PLACE else before
        return before.value if before.tag is Tag.ARTICLE else ""

    def _add_detail(self, phrase: Sequence[Token], link: str) -> None:
        if any(each.tag is Tag.UNFAMILIAR for each in phrase):
            return
        if phrase[-1].tag in (Tag.ROLE, Tag.THING):
            self._subject.names += (self._name(phrase),)
        text = " ".join(each.base if each.value == "quoted" else each.text for each in use(phrase))
        if article := self._article(phrase):
            is_plural = phrase[-1].base != phrase[-1].text and phrase[-1].value != "quoted"
            text = f"the {text}" if article != "a" else text if is_plural else with_article(text)
        self._subject.is_delivery |= phrase[-1].tag is Tag.PARCEL
        self._details().extend(filter(None, (link, text)))

    def _name(self, phrase: Sequence[Token]) -> str:
        if phrase[-1].tag is Tag.THING:
            return phrase[-1].value
        before = self._sentence.before(phrase[0])
        words = [before, *phrase] if before.is_a(Tag.ARTICLE, "the", "my") else phrase
        return " ".join(each.text for each in words)

    def _is_name(self, phrase: Sequence[Token]) -> bool:
        if any(each.tag in (Tag.ROLE, Tag.THING, Tag.UNFAMILIAR) for each in phrase):
            return True
        is_vehicle = bool(labels_of(phrase[-1]) & (_LABELS["vehicle"] | _LABELS["bike"]))
        return is_vehicle and self._owns_vehicles and self._article(phrase) == "my"

    def _add_thing(self, phrase: Sequence[Token]) -> None:
        *before, head = use(phrase)
        self._is_implied = self._is_negated = False
        labels = labels_of(head)
        if self._is_name(phrase):
            self._subject.names += (self._name(phrase),)
            if head.tag is not Tag.UNFAMILIAR or not self._things:
                self._things.append(_Thing(labels, "person" if labels == _PERSON else head.base or head.text))
            return
        adjectives = [each.base if each.value == "quoted" else each.text for each in before]
        if head.tag is Tag.ADJECTIVE:
            thing = _Thing(labels, "something", adjectives=[*adjectives, head.text])
        elif head.tag is Tag.KIND:
            thing = _Thing(labels, head.value, adjectives=adjectives)
        else:
            thing = _Thing(labels, _noun(head), is_plain=False, adjectives=adjectives)
        self._subject.is_delivery |= any(each.tag in (Tag.PARCEL, Tag.COURIER) for each in phrase)
        self._subject.is_emergency |= head.is_a(Tag.HAZARD, "emergency")
        self._subject.is_state |= head.tag in (Tag.HAZARD, Tag.NOUN)
        self._subject.is_pair = (
            self._article(phrase) == "a" and self._sentence.before(phrase[0], SMALL).tag is Tag.AND
        )
        self._things.append(thing)

    def _add_exception(self, phrase: Sequence[Token]) -> None:
        head, subject = phrase[-1], self._subject
        chosen = frozenset(label for each in self._things for label in each.labels)
        is_own_pet = self._article(phrase) in ("my", "the") and bool(chosen) and chosen <= labels_of(head)
        if self._is_name(phrase) or is_own_pet:
            subject.except_names += (self._name(phrase),)
        elif head.tag is Tag.KIND and len(phrase) == 1:
            subject.except_labels |= labels_of(head)
        elif head.tag is Tag.ADJECTIVE:
            self._excepted_looks.append(
                " ".join(
                    [*(each.text for each in phrase), self._things[-1].noun if self._things else "thing"]
                )
            )
        else:
            self._excepted_looks.append(" ".join([*(each.text for each in phrase[:-1]), _noun(head)]))
        use(phrase)

    def _finish(self) -> Subject:
        subject, things = self._subject, self._things
        is_driving = any(
            each.base in _DRIVES and each.tag in (Tag.MOVE, Tag.DOING) for each in self._sentence.tokens
        )
        if (
            is_driving
            and len(things) == 1
            and things[0].labels == _PERSON
            and not (things[0].has_look or subject.names)
        ):
            things = [_Thing(_LABELS["vehicle"], "vehicle")]  # "Someone parks" is about a vehicle.
        if all(each.labels for each in things):
            subject.labels = frozenset(label for each in things for label in each.labels)
        subject.is_state &= not any(each.labels for each in things)
        negated = [each.describe(each.negated) for each in things if each.negated] + self._excepted_looks
        if any(each.has_look for each in things) or (
            negated and not self._excepted_looks and len(things) > 1
        ):
            looks = [
                each.describe([*each.details, *(["not", *each.negated] if each.negated else [])])
                for each in things
            ]
            others = "".join(f", other than {with_article(each)}" for each in self._excepted_looks)
            subject.condition = question_from_description(
                _either(looks).replace("not with ", "without ") + others
            )
        elif negated:
            subject.condition, subject.negate_condition = question_from_description(_either(negated)), True
        return subject


def is_door_next(sentence: Sentence, token: Token) -> bool:
    following = sentence.after(token, [Tag.ARTICLE, Tag.ADJECTIVE])
    return following.tag in (Tag.KIND, Tag.PARCEL) or (
        following.tag in (Tag.NOUN, Tag.PLACE, Tag.AREA) and is_door(following)
    )


def _either(looks: Sequence[str]) -> str:
    others = (question_from_description(each).split(" ", 2)[2].rstrip("?") for each in looks[1:])
    return " or ".join([looks[0], *others])


def _has_other_subject(lead: Sequence[Token]) -> bool:
    """Whether the words before a verb give it a subject that is no person, as in "the camera is facing"."""
    is_of_place = any(each.tag is Tag.PLACE and after.tag is Tag.AUXILIARY for each, after in pairwise(lead))
    return is_of_place or any(each.tag in (Tag.EVENT, Tag.CAMERA) and each.value != "thing" for each in lead)


def _is_adjacent(lead: Sequence[Token]) -> bool:
    return all(each.tag in (Tag.COMMA, Tag.ARTICLE, Tag.FILLER, Tag.NUMBER, Tag.TIME) for each in lead)


def _is_listed_pair(first: Token, following: Sequence[Token]) -> bool:
    """Whether two modifiers are listed, as in "red or blue" and "FedEx or UPS truck"."""
    return (
        first.tag is following[1].tag
        and first.tag in (Tag.ADJECTIVE, Tag.COURIER)
        and following[0].tag in LINKS
    )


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


def labels_of(head: Token) -> frozenset[Label]:
    if head.tag in (Tag.KIND, Tag.SUBTYPE):
        return _LABELS[head.value]
    return _PERSON if head.tag in (Tag.COURIER, Tag.ROLE, Tag.UNFAMILIAR) else frozenset()


def _noun(head: Token) -> str:
    if head.tag is Tag.COURIER:
        return head.value
    if head.tag is Tag.PARCEL:
        return (
            "parcel"
            if "parcel" in head.base
            else "package or a delivery"
            if head.base == "delivery"
            else "package"
        )
    return head.text if head.tag is Tag.HAZARD else _SINGULAR.get(head.base, head.base)


def _participle(verb: Token) -> str:
    return verb.base if verb.value == "any" else verb.value
