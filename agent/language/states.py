"""Reads a state, which can be true with nothing moving: "the gate is open" or "it is raining"."""

from itertools import takewhile

from agent.language.lexicon import load_lexicon
from agent.language.sentence import HEADS, SMALL, Sentence, Tag, Token, use

_DOORS = (
    "door", "doors", "gate", "gates", "garage", "shed", "barrier", "shutter", "window", "coop", "barn",
    "exit",
)  # fmt: skip
_OPPOSITE = {"open": "closed", "closed": "open"}
_SWITCHES = ("on", "off", "out", "up", "down")
_OBJECTS = (Tag.NOUN, Tag.PLACE, Tag.AREA)
_BEFORE_STATE = {Tag.AUXILIARY, Tag.FILLER, Tag.NOT, Tag.MOVE, Tag.TIME, Tag.DURATION, Tag.NOW, Tag.COMMA}
_AFTER_STATE = (
    Tag.COMMA, Tag.TIME, Tag.DURATION, Tag.NOW, Tag.PREPOSITION, Tag.NOTIFY, Tag.INTERVAL, Tag.MODE,
)  # fmt: skip
_NOT_CONTAINERS = ("floor", "desk", "ground")
_IN_A_CAUSE = (Tag.NOUN, Tag.HAZARD, Tag.KIND, Tag.SUBTYPE, Tag.ARTICLE, Tag.OR, Tag.EVENT)
_WISHES = ("make sure", "ensure", "check that", "must", "should")


def is_door(token: Token) -> bool:
    """Whether a place can stand open. A shop or a kitchen that is "open" is open for business."""
    if token.words[-1] in _DOORS or token.tag is Tag.NOUN:
        return True
    if token.tag is not Tag.PLACE or "floor" in token.words:
        return False
    phrases = load_lexicon().phrases
    entry = phrases.get(token.words) or phrases.get(token.words[-1:])
    return entry is None or entry.tag not in (Tag.AREA, Tag.SITE)


def has_doors(token: Token) -> bool:
    """Whether a door after it is no place, as in "fridge door" and "car door"."""
    return token.tag in (Tag.NOUN, Tag.KIND, Tag.SUBTYPE) and token.value != "person"


def is_held(sentence: Sentence) -> bool:
    """Whether something stays as it is for a time, as in "open for 10 minutes". Any place can."""
    return sentence.has(Tag.DURATION) and not sentence.has(Tag.NOT, *HEADS)


def take_state(sentence: Sentence) -> str | None:
    """Takes a state from the sentence, and returns it as a yes/no question."""
    if weather := sentence.take_one(Tag.WEATHER):
        sentence.take_text(Tag.REFER, "it")
        return f"Is it {weather.text}?"
    for state in reversed(sentence.tokens):
        if not state.is_used and (thing := _thing_in_state(sentence, state)):
            return _take_question(sentence, thing, state)
    return None


def _thing_in_state(sentence: Sentence, state: Token) -> Token | None:
    """Returns what the token says the state of, if it is a state."""
    if state.tag not in (Tag.STATE, Tag.ADJECTIVE) and state.text not in _SWITCHES:
        return None
    thing = sentence.before(state, _BEFORE_STATE | {Tag.CAMERA})
    if state.tag is not Tag.STATE:
        return thing if _is_used_as_state(sentence, thing, state) else None
    if thing.tag is Tag.PLACE and (link := sentence.before(thing, [Tag.ARTICLE])).tag is Tag.PREPOSITION:
        thing = sentence.before(link)  # As in "the window in the kitchen is open".
    if thing.tag is Tag.REFER:  # As in "watch the gate, and tell me if it is open".
        thing = next((each for each in sentence.tokens if each.tag in _OBJECTS), thing)
    elif thing.tag not in _OBJECTS and state.value != "closed":
        thing = sentence.after(state)
    if thing.tag not in _OBJECTS or (state.value == "empty" and not _is_container(thing)):
        return None
    return thing if state.value not in _OPPOSITE or is_door(thing) or is_held(sentence) else None


def _is_used_as_state(sentence: Sentence, thing: Token, word: Token) -> bool:
    """Whether an adjective or a switch is a state, as in "the floor is wet" and "the light is on"."""
    if sentence.after(word, [Tag.FILLER]).tag not in _AFTER_STATE or sentence.has(*HEADS, Tag.EVENT):
        return False
    if word.tag is Tag.ADJECTIVE:
        return thing.tag in _OBJECTS and sentence.has(Tag.AUXILIARY)
    return thing.tag is Tag.NOUN


def _is_container(thing: Token) -> bool:
    """Whether "empty" is about its contents, as for a bowl, and not about people, as for a shop."""
    entry = load_lexicon().phrases.get(thing.words[-1:])
    return entry is not None and entry.tag is Tag.NOUN and thing.words[-1] not in _NOT_CONTAINERS


def _take_question(sentence: Sentence, thing: Token, state: Token) -> str:
    how = state.value if state.value in _OPPOSITE else state.text.removeprefix("left ")
    negation = sentence.before(state, _BEFORE_STATE - {Tag.NOT})
    if negation.text == "not" and how in _OPPOSITE:
        how, negation.is_used = _OPPOSITE[how], True
    if is_wished_for := how in _OPPOSITE and _is_wished_for(sentence, state):
        how = _OPPOSITE[how]
    nouns = [thing]
    while (before := sentence.before(nouns[0])).tag in (*_OBJECTS, Tag.ADJECTIVE) and before is not state:
        nouns.insert(0, before)
    use([state, *(each for each in nouns if each.tag is not Tag.PLACE)])
    if state.value in _OPPOSITE:  # As in "check that it is shut, and tell me if it is open", or "if not".
        sentence.take(Tag.STATE, *_OPPOSITE)
    if is_wished_for:
        sentence.take(Tag.NOT)
    sentence.take_text(Tag.REFER, "it")
    if sentence.before(nouns[0], SMALL).is_a(Tag.MOVE, "out"):  # As in "someone leaves the gate open".
        sentence.take(Tag.KIND, "person")
    name = " ".join(each.base if each.tag is Tag.PLACE else each.wording for each in nouns)
    is_plural = thing.text.endswith("s") and not thing.text.endswith("ss")
    return f"{'Are' if is_plural else 'Is'} the {name} {how}{_take_cause(sentence, state)}?"


def _is_wished_for(sentence: Sentence, state: Token) -> bool:
    """Whether it is as in "make sure that the gate is shut", which asks for an alert when it is not."""
    earlier = sentence.earlier(state)
    is_wish = any(each.text in _WISHES for each in earlier)
    return is_wish and not any(each.is_a(Tag.WHEN, "if") for each in earlier)


def _take_cause(sentence: Sentence, state: Token) -> str:
    """Takes the "by boxes" of "blocked by boxes"."""
    link = sentence.after(state)
    if link.text not in ("by", "with") and (state.text, link.text) != ("covered", "in"):
        return ""
    cause = use(list(takewhile(lambda each: each.tag in _IN_A_CAUSE, sentence.later(link))))
    return "".join(f" {each.text}" for each in (link, *cause)) if cause else ""
