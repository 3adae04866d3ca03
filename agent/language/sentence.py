"""A sentence as tagged phrases, with a record of which of them the reading has used.

A phrase that is neither used nor filler makes the sentence unclear. This is how no word is ever dropped.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto


class Tag(StrEnum):
    """What a phrase is for. Most are tables in `phrases/*.toml`, which has the examples."""

    MUTE = auto()
    NOTIFY = auto()
    ALERTS = auto()
    STOP = auto()
    SEVERITY = auto()
    COOLDOWN = auto()
    CHANNEL = auto()
    MODE = auto()
    OPENING = auto()
    ASK = auto()
    PER = auto()
    VERSUS = auto()
    AT_ONCE = auto()
    NOW = auto()
    REFER = auto()
    FOLLOW_UP = auto()
    EXPORT = auto()
    CAMERA = auto()
    FAULT = auto()
    TOPIC = auto()
    REFUSED = auto()
    PLATE = auto()
    SOUND = auto()

    KIND = auto()
    SUBTYPE = auto()
    COURIER = auto()
    PARCEL = auto()
    ROLE = auto()
    UNFAMILIAR = auto()
    OPINION = auto()
    GROUP = auto()
    LOITER = auto()
    FALL = auto()
    HAZARD = auto()
    WEATHER = auto()
    STATE = auto()
    OPEN_UP = auto()
    ADJECTIVE = auto()
    NOUN = auto()
    DOING = auto()
    AREA = auto()
    SIDE = auto()
    SITE = auto()

    EXCEPT = auto()
    NOT = auto()
    NO = auto()
    WITHOUT = auto()
    WHEN = auto()
    EVENT = auto()
    MOVE = auto()
    AUXILIARY = auto()
    ARTICLE = auto()
    PREPOSITION = auto()
    AND = auto()
    OR = auto()
    BUT = auto()
    FILLER = auto()

    COMMA = auto()
    PLACE = auto()
    """One of the owner's cameras, zones or lines."""
    THING = auto()
    """An object that the owner has named."""
    DESTINATION = auto()
    TIME = auto()
    DURATION = auto()
    INTERVAL = auto()
    """How often to check, as in "every 10 minutes"."""
    NUMBER = auto()
    UNKNOWN = auto()


LINKS = frozenset({Tag.AND, Tag.OR, Tag.COMMA})
SMALL = frozenset({Tag.FILLER, Tag.ARTICLE, Tag.PREPOSITION})
FILLER = LINKS | SMALL | {Tag.AUXILIARY, Tag.BUT, Tag.WHEN, Tag.EVENT, Tag.MOVE, Tag.CAMERA, Tag.SITE}
"""These may guide a reading, but need not be used."""
HEADS = frozenset({Tag.KIND, Tag.SUBTYPE, Tag.COURIER, Tag.ROLE, Tag.THING})
"""These name something that is tracked."""


@dataclass(frozen=True, slots=True)
class Places:
    cameras: tuple[str, ...] = ()
    zones: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()


@dataclass(eq=False, slots=True)
class Token:
    """One phrase of a sentence."""

    tag: Tag
    words: tuple[str, ...]
    value: str = "any"
    base: str = ""
    """The phrase with its nouns in the singular and its verbs in the -ing form."""
    number: float = 0
    places: Places = Places()
    is_past: bool = False
    is_capitalised: bool = False
    """Whether it was typed with a capital inside the sentence, as a name is."""
    is_excepted: bool = False
    is_used: bool = False

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def wording(self) -> str:
        """Its text, or for a quotation the words between the quotation marks."""
        return self.base if self.value == "quoted" else self.text

    def is_a(self, tag: Tag, *values: str) -> bool:
        return self.tag is tag and (not values or self.value in values)


EDGE = Token(Tag.COMMA, ())
"""What comes before the first token and after the last."""


class NotUnderstood(Exception):
    """A sentence cannot be used. The message is for the owner."""

    def __init__(self, message: str, tokens: Iterable[Token] = ()) -> None:
        super().__init__(message)
        self.tokens = tuple(tokens)


class Unsupported(NotUnderstood):
    """A sentence asks for something that Gatepost cannot do."""


@dataclass(slots=True)
class Sentence:
    tokens: list[Token]
    notes: list[str] = field(default_factory=list)
    """Sentences that say how ambiguous words were read."""

    def find(self, tag: Tag, *values: str) -> list[Token]:
        """Returns the unused tokens that have the tag, and one of the values if any are given."""
        return [each for each in self.tokens if each.is_a(tag, *values) and not each.is_used]

    def take(self, tag: Tag, *values: str) -> list[Token]:
        """Like `find`, and marks them as used."""
        return use(self.find(tag, *values))

    def take_one(self, tag: Tag, *values: str) -> Token | None:
        """Takes the first such token and any that repeat it. One that differs stays unused."""
        found = self.find(tag, *values)
        same = use([each for each in found if (each.value, each.number) == (found[0].value, found[0].number)])
        return same[0] if same else None

    def take_all(self, *tags: Tag) -> list[Token]:
        """Takes the unused tokens that have any of the tags."""
        return [token for tag in tags for token in self.take(tag)]

    def take_text(self, tag: Tag, text: str) -> list[Token]:
        """Takes the unused tokens that have the tag and exactly this text."""
        return use([each for each in self.find(tag) if each.text == text])

    def has(self, *tags: Tag) -> bool:
        return has_tag(self.tokens, *tags)

    def says(self, *words: str) -> bool:
        return any(word in words for each in self.tokens for word in each.words)

    def first(self, skip: Collection[Tag] = (Tag.FILLER, Tag.COMMA)) -> Token:
        return first_of(self.tokens, skip)

    def after(self, token: Token, skip: Collection[Tag] = ()) -> Token:
        """Returns the next token whose tag is not skipped, or `EDGE`."""
        return EDGE if token is EDGE else first_of(self.later(token), skip)

    def before(self, token: Token, skip: Collection[Tag] = ()) -> Token:
        return EDGE if token is EDGE else first_of(reversed(self.earlier(token)), skip)

    def earlier(self, token: Token) -> list[Token]:
        return self.tokens[: self.tokens.index(token)]

    def later(self, token: Token) -> list[Token]:
        return self.tokens[self.tokens.index(token) + 1 :]

    @property
    def is_past(self) -> bool:
        """Whether a verb is in the past tense. "Is parked" and "gets delivered" are not."""
        if self.find(Tag.AUXILIARY, "past"):
            return True
        is_passive = self.find(Tag.AUXILIARY, "present") or self.says("gets")
        return not is_passive and any(each.is_past and each.tag is not Tag.DOING for each in self.tokens)

    def unused(self) -> list[Token]:
        return [each for each in self.tokens if not each.is_used and each.tag not in FILLER]


def has_tag(tokens: Iterable[Token], *tags: Tag) -> bool:
    return any(each.tag in tags for each in tokens)


def use(tokens: Sequence[Token]) -> list[Token]:
    """Marks the tokens as used, and returns them."""
    for token in tokens:
        token.is_used = True
    return list(tokens)


def first_of(tokens: Iterable[Token], skip: Collection[Tag]) -> Token:
    """Returns the first token whose tag is not skipped, or `EDGE`."""
    return next((each for each in tokens if each.tag not in skip), EDGE)
