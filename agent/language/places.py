"""Finds the owner's cameras, zones, lines, named objects and destinations in a sentence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from agent.language.lexicon import load_lexicon
from agent.language.sentence import HEADS, Places, Sentence, Tag, Token, has_tag
from agent.language.states import has_doors
from agent.language.times import TIME_WORDS
from agent.language.words import split
from agent.query.reading import KnownNames
from camera.names import fold
from common.text import format_list

_PLACEHOLDER = "name0x"
"""Followed by a number, it stands for a name that only its symbols identify, such as an emoji."""
_CAMERA_WORDS = ("cam", "cams", "camera", "cameras")
_DETERMINERS = ("the", "my", "our")
_TELLS = (Tag.NOTIFY, Tag.ALERTS, Tag.CHANNEL, Tag.PREPOSITION, Tag.AND, Tag.ARTICLE)
_BEFORE_DESTINATION = ("call", "buzz", "ring", "using", "only", ",")
_BEFORE_PLACE = (*_DETERMINERS, "on", "at", "in", "and", "or", "")
_NAMES_A_PLACE = {Tag.SITE, Tag.AREA, Tag.SIDE, Tag.NOUN, Tag.PARCEL}
_SIDES = frozenset({"front", "back", "side", "upstairs", "downstairs", "north", "south", "east", "west"})
_NOT_THE_FRONT = _SIDES | {"garage", "shed", "patio", "barn", "fire", "balcony", "kitchen", "cellar"}
_ALSO_PLACES = {"parking": "car park", "drive": "driveway", "till": "till", "back": "back"}
"""These name a place only after "the"."""
_NEAREST = {"door": ("entrance",), "entrance": ("door", "gate"), "lobby": ("hall",), "hall": ("lobby",)}
"""What to try if no name has the word itself."""


class NameIndex:
    """The owner's names, by their words."""

    def __init__(self, names: KnownNames) -> None:
        self._names = names
        self._symbols = _symbol_patterns(tuple(names))
        self._exact: dict[str, Token] = {}
        self._meanings: dict[Places, frozenset[str]] = {}
        self._longest = 0
        self.words: set[str] = set()
        self.phrases: list[list[str]] = []
        for name in names.destinations:
            self._add(name, Token(Tag.DESTINATION, (), name))
        for name in names.things:
            self._add(name, Token(Tag.THING, (), name))
        places = [(name, Places(cameras=(name,))) for name in names.cameras]
        places += [(name, Places(zones=(name,))) for name in names.zones]
        places += [(name, Places(lines=(name,))) for name in names.lines]
        for name, place in places:
            self._meanings[place] = _meaning(
                self._add(name, Token(Tag.PLACE, (), base=name.lower(), places=place))
            )

    def split(self, text: str) -> list[str]:
        """Splits text into words, with a placeholder for each name that only its symbols identify."""
        for number, pattern in enumerate(self._symbols):
            text = pattern.sub(f" {_PLACEHOLDER}{number} ", _fold_symbols(text))
        return split(text)

    def has_quotation_marks(self, text: str) -> bool:
        """Whether the text has a name with quotation marks of its own."""
        return any('"' in name and fold(name) in fold(text) for name in self._names)

    def _add(self, name: str, token: Token) -> list[str]:
        """Indexes a name, and returns its words without "camera"."""
        typed = self.split(name) if self._symbols else _split_name(name)
        whole = [word for word in typed if word != ","]
        words = [word for word in whole if word not in _CAMERA_WORDS] or whole
        self.phrases.append(whole)
        self._longest = max(self._longest, len(typed) + 1)
        self.words.update(word for word in words if word not in _CAMERA_WORDS)
        # "Cam #2" is split as "cam event 2", but is often typed without its sign.
        spellings = {"".join(words), "".join(word for word in words if word != "event" or "#" not in name)}
        spellings.add("".join(word for word in typed if word not in _CAMERA_WORDS))  # With its punctuation.
        if token.tag is Tag.THING and words[1:] and words[0] in _DETERMINERS:
            spellings |= {owner + "".join(words[1:]) for owner in ("my", "our")}
        for spelling in spellings:
            same = self._exact.get(spelling)
            if same and same.tag is token.tag is Tag.PLACE:
                self._exact[spelling] = replace(token, places=join_places([same.places, token.places]))
            else:
                self._exact[spelling] = token
        return words

    def match(self, words: Sequence[str], at: int) -> Token | None:
        """Returns the longest name that starts at a word. Spaces do not matter, as in "back yard"."""
        for end in range(min(len(words), at + self._longest + 1), at, -1):
            typed = words[at:end]
            if typed[1:] and (typed[0] in _CAMERA_WORDS or typed[-1] in _CAMERA_WORDS):
                continue
            spelling = "".join(word for word in typed if word not in _CAMERA_WORDS)
            found = self._exact.get(spelling) or self._exact.get(spelling.removesuffix("s"))
            if found and _is_meant(found, words, at, end):
                return replace(found, words=tuple(typed), base=found.base or " ".join(typed))
        return None

    def find(self, meaning: frozenset[str]) -> list[Places]:
        """Returns the places that some words most likely mean, such as "Backyard" for "garden"."""
        options = [meaning] + [
            meaning - {word, "front"} | {other} for word in meaning for other in _NEAREST.get(word, ())
        ]
        for wanted in options:
            for fits in (wanted.__eq__, wanted.issubset, wanted.issuperset):
                if found := [place for place, words in self._meanings.items() if words and fits(words)]:
                    if wanted <= {"door", "entrance"}:  # "The door" is the front one.
                        found = [place for place in found if "front" in self._meanings[place]] or found
                    return _first_sort(found)
        if meaning == {"front", "door"}:  # A flat's only door is its front door.
            doors = (place for place, words in self._meanings.items() if "door" in words)
            return _first_sort([place for place in doors if not self._meanings[place] & _NOT_THE_FRONT])
        return []

    def resolve_areas(self, sentence: Sentence) -> None:
        """Replaces words such as "the garden" with the place that they mean. Others stay as one `AREA`."""
        tokens = sentence.tokens
        for run in reversed(list(self._area_runs(sentence))):
            parts = tokens[run.start : run.stop]
            words = tuple(word for each in parts for word in each.words)
            token = Token(Tag.AREA, words, base=" ".join(words))
            meaning = _meaning(words)
            if found := self._find_near(meaning, [each.places for each in parts if each.tag is Tag.PLACE]):
                token.tag, token.places = Tag.PLACE, join_places(found)
                if len(found) > 1 or self._meanings[found[0]] != meaning:
                    sentence.notes.append(f'I took "{token.text}" to mean {_format_places(token.places)}.')
            elif parts[-1].tag in (Tag.NOUN, Tag.SUBTYPE):
                continue
            elif self._is_whole_site(meaning):
                token.value = "site"
            tokens[run.start : run.stop] = [token]

    def _find_near(self, meaning: frozenset[str], named: list[Places]) -> list[Places]:
        """Like `find`, for words that include names. "Front gate" may be "Gate", but is not "Back gate"."""
        found = self.find(meaning)
        if not named or any(self._meanings[place] >= meaning for place in found):
            return found
        sides = {side for place in named for side in self._meanings.get(place, frozenset()) & _SIDES}
        return named if not sides or meaning & _SIDES <= sides else []

    def _is_whole_site(self, meaning: frozenset[str]) -> bool:
        """Whether words that name no camera mean all of them, as "the shop" does."""
        has_one_camera = len(self._names.cameras) <= 1
        return meaning == {"shop"} or (has_one_camera and meaning <= {"room", "front", "door"})

    def _area_runs(self, sentence: Sentence) -> Iterator[range]:
        """Yields each run of words that together name a place, such as "back" and "gate"."""
        tokens, start = sentence.tokens, 0
        while start < len(tokens):
            end = start
            while end < len(tokens) and _is_side(tokens, end):
                end += 1
            if end < len(tokens) and (tokens[end].tag is Tag.PLACE or self._is_area(tokens, end)):
                end += 1
                while end < len(tokens) and (tokens[end].tag is Tag.AREA or tokens[end].text == "area"):
                    end += 1
            if end > start + 1 or (end > start and tokens[start].tag is not Tag.PLACE):
                yield range(start, end)
            start = max(end, start + 1)

    def _is_area(self, tokens: Sequence[Token], at: int) -> bool:
        token, before = tokens[at], [each.text for each in tokens[max(0, at - 2) : at]]
        previous = before[-1] if before else ""
        is_camera = any(each.is_a(Tag.CAMERA, "camera") for each in tokens[at + 1 : at + 2])
        if token.tag is Tag.AREA:
            return not (token.base == "door" and at > 0 and has_doors(tokens[at - 1]))
        if token.text in _ALSO_PLACES and (previous in _DETERMINERS or is_camera):
            return True
        if token.text == "drive" and previous in ("on", "in", "front"):
            return True
        spellings = (token.text, token.text.removesuffix("s"), token.base, f"{token.base}s")
        if token.tag is Tag.ARTICLE or self.words.isdisjoint(spellings):
            return False
        is_after_at = previous in _DETERMINERS and before[0] in ("at", "in", "on", "by", "near")
        return is_camera or token.tag is Tag.UNKNOWN or (token.tag in (Tag.NOUN, Tag.SUBTYPE) and is_after_at)


def _is_side(tokens: Sequence[Token], at: int) -> bool:
    """Whether a word is as "front", or the "back" of "back gate" and not of "came back"."""
    if tokens[at].text != "back":
        return tokens[at].tag is Tag.SIDE
    is_before_place = has_tag(tokens[at + 1 : at + 2], Tag.AREA, Tag.PLACE)
    return is_before_place or (at > 0 and tokens[at - 1].text in _DETERMINERS)


def _is_meant(name: Token, words: Sequence[str], start: int, end: int) -> bool:
    """Whether words that spell a name mean it. A camera may be called "Dog", "2" or "Back"."""
    before = words[start - 1] if start else ""
    after = words[end] if end < len(words) else ""
    is_labelled = before in (*_CAMERA_WORDS, "zone", "line") or after in _CAMERA_WORDS
    if not is_labelled and _is_in_longer_phrase(words, start, end):
        return False
    entry = load_lexicon().phrases.get(tuple(words[start:end]))
    tag = entry.tag if entry else None
    if name.tag is Tag.DESTINATION and tag not in (None, Tag.CHANNEL):  # One may be called "Family".
        return _is_told(words[:start])
    return name.tag is not Tag.PLACE or is_labelled or _is_used_as_place(words, start, end, tag)


def _is_in_longer_phrase(words: Sequence[str], start: int, end: int) -> bool:
    """Whether a name is only part of a phrase, as a camera called "Pool" is of "pool guy"."""
    for at in range(max(0, start - 3), start + 1):
        if found := load_lexicon().match(words, at):
            entry, stop = found
            if stop >= end and stop - at > end - start and entry.tag not in (Tag.FILLER, Tag.NOTIFY):
                return True
    return False


def _is_told(earlier: Sequence[str]) -> bool:
    """Whether the words before a name make it someone to tell, as "text the" does."""
    last = next((word for word in reversed(earlier) if word not in _DETERMINERS), None)
    if last is None or last in _BEFORE_DESTINATION:
        return True
    entry = load_lexicon().phrases.get((last,))
    return entry is not None and entry.tag in _TELLS


def _is_used_as_place(words: Sequence[str], start: int, end: int, tag: Tag | None) -> bool:
    """Whether a place's name means the place. `tag` is what its words would otherwise be."""
    name, before = words[start:end], words[start - 1] if start else ""
    if tag in HEADS:  # As in "by the bikes", for a zone called that.
        return before == "the" and words[start - 2] in ("at", "by", "near") and name[-1].endswith("s")
    if all(word.isdigit() for word in name):
        return False
    if tag is Tag.DOING:  # As "parking", unless a car is doing it.
        subject = load_lexicon().phrases.get((before,))
        return subject is None or subject.tag not in HEADS | {Tag.AUXILIARY}
    if tag in _NAMES_A_PLACE and name[0] != "home":
        return True
    if tag is None and not TIME_WORDS.issuperset(name):
        return True
    if tag is None and name[0] not in _ALSO_PLACES:
        return False
    return before in _BEFORE_PLACE or name[0] in ("outside", "inside")


def _meaning(words: Sequence[str]) -> frozenset[str]:
    """Reduces a place's words to one spelling of each, so that "rear garden" equals "Backyard"."""
    lexicon, meaning, at = load_lexicon(), set[str](), 0
    while at < len(words):
        found = lexicon.match(words, at)
        if found and found[0].tag is Tag.SUBTYPE:
            meaning.add("coop" if found[0].base in ("chicken", "chook", "hen") else found[0].base)
            at = found[1]
        elif found and found[0].tag in (Tag.AREA, Tag.SIDE, Tag.NOUN):
            meaning.update((found[0].base if found[0].value == "any" else found[0].value).split())
            at = found[1]
        else:
            meaning.update(_ALSO_PLACES.get(words[at], words[at].removesuffix("s") or "s").split())
            at += 1
    if len(meaning & {"front", "back", "side"}) > 1:  # "Back porch" is not the front door.
        meaning.discard("front")
    return frozenset(meaning - {"area", "the"})


def _first_sort(found: Sequence[Places]) -> list[Places]:
    """Keeps the cameras if there are any, or else the zones, or else the lines."""
    return [each for each in found if each.cameras] or [each for each in found if each.zones] or list(found)


def join_places(places: Sequence[Places]) -> Places:
    return Places(
        cameras=tuple(dict.fromkeys(name for each in places for name in each.cameras)),
        zones=tuple(dict.fromkeys(name for each in places for name in each.zones)),
        lines=tuple(dict.fromkeys(name for each in places for name in each.lines)),
    )


def _format_places(places: Places) -> str:
    return format_list([*places.cameras, *places.zones, *places.lines])


@lru_cache(maxsize=2048)
def _split_name(name: str) -> tuple[str, ...]:
    return tuple(split(name))


def _name_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in _split_name(name) if word != ",")


def _symbol_patterns(names: Sequence[str]) -> list[re.Pattern[str]]:
    """Returns a pattern for each name that has no words, or the same words as another name."""
    words = {name: _name_words(name) for name in map(_fold_symbols, names) if name}
    uses = Counter("".join(each) for each in words.values())
    unclear = [
        name
        for name, each in words.items()
        if not each or (uses["".join(each)] > 1 and name != " ".join(each))
    ]
    return [re.compile(rf"(?<!\w){re.escape(each)}(?!\w)") for each in sorted(unclear, key=len, reverse=True)]


def _fold_symbols(text: str) -> str:
    """Folds case, and drops the variation selector that some keyboards add after an emoji."""
    return fold(text).replace("\N{VARIATION SELECTOR-16}", "")
