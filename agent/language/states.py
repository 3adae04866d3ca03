"""Reads a state, which can be true with nothing moving: "the gate is open" or "it is raining"."""

from agent.language.lexicon import load_lexicon
from agent.language.sentence import HEADS, SMALL, Sentence, Tag, Token, use

_DOORS = (
    "door",
    "doors",
    "gate",
    "gates",
    "garage",
    "shed",
    "barrier",
    "shutter",
    "window",
    "coop",
    "barn",
    "exit",
)
_OPPOSITE = {"open": "closed", "closed": "open"}
_SWITCHES = ("on", "off", "out", "up", "down")
_OBJECTS = (Tag.NOUN, Tag.PLACE, Tag.AREA)
_BEFORE_STATE = {Tag.AUXILIARY, Tag.FILLER, Tag.NOT, Tag.MOVE, Tag.TIME, Tag.DURATION, Tag.NOW, Tag.COMMA}
_AFTER_STATE = (
    Tag.COMMA,
    Tag.TIME,
    Tag.DURATION,
    Tag.NOW,
    Tag.PREPOSITION,
    Tag.NOTIFY,
    Tag.INTERVAL,
    Tag.MODE,
)


def is_door(token: Token) -> bool:
    """Whether a place can stand open. A shop or a kitchen that is "open" is open for business."""
    if token.words[-1] in _DOORS or token.tag is Tag.NOUN:
        return True
    phrase = load_lexicon().phrases.get(token.words) or load_lexicon().phrases.get(token.words[-1:])
    return (
        token.tag is Tag.PLACE
        and (phrase is None or phrase.tag not in (Tag.AREA, Tag.SITE))
        and "floor" not in token.words
    )


def take_state(sentence: Sentence) -> str | None:
    """Takes a state from the sentence, and returns it as a yes/no question."""
    if weather := sentence.take_one(Tag.WEATHER):
        use([each for each in sentence.find(Tag.REFER) if each.text == "it"])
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
        is_last = sentence.after(state, [Tag.FILLER]).tag in _AFTER_STATE and not sentence.has(
            *HEADS, Tag.EVENT
        )
        is_said = (
            thing.tag in _OBJECTS and sentence.has(Tag.AUXILIARY)
            if state.tag is Tag.ADJECTIVE
            else thing.tag is Tag.NOUN
        )
        return thing if is_last and is_said else None
    if thing.tag is Tag.PLACE and (link := sentence.before(thing, [Tag.ARTICLE])).tag is Tag.PREPOSITION:
        thing = sentence.before(link)  # As in "the window in the kitchen is open".
    if thing.tag is Tag.REFER:  # As in "watch the gate, and tell me if it is open".
        thing = next((each for each in sentence.tokens if each.tag in _OBJECTS), thing)
    elif thing.tag not in _OBJECTS and state.value != "closed":
        thing = sentence.after(state)
    if thing.tag not in _OBJECTS or (state.value == "empty" and not _is_container(thing)):
        return None
    return thing if state.value not in _OPPOSITE or is_door(thing) else None


def _is_container(thing: Token) -> bool:
    """Whether "empty" is about its contents, as for a bowl, and not about people, as for a shop."""
    found = load_lexicon().match(thing.words, len(thing.words) - 1)
    return (
        found is not None and found[0].tag is Tag.NOUN and thing.words[-1] not in ("floor", "desk", "ground")
    )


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
    use([each for each in sentence.find(Tag.REFER, "pronoun") if each.text == "it"])
    if sentence.before(nouns[0], SMALL).is_a(Tag.MOVE, "out"):  # As in "someone leaves the gate open".
        sentence.take(Tag.KIND, "person")
    name = " ".join(each.base if each.value == "quoted" else each.text for each in nouns)
    is_plural = thing.text.endswith("s") and not thing.text.endswith("ss")
    return f"{'Are' if is_plural else 'Is'} the {name} {how}{_take_cause(sentence, state)}?"


def _is_wished_for(sentence: Sentence, state: Token) -> bool:
    """Whether it is as in "make sure that the gate is shut", which asks for an alert when it is not."""
    earlier = sentence.tokens[: sentence.tokens.index(state)]
    is_wish = any(each.text in ("make sure", "ensure", "check that", "must", "should") for each in earlier)
    return is_wish and not any(each.is_a(Tag.WHEN, "if") for each in earlier)


def _take_cause(sentence: Sentence, state: Token) -> str:
    """Takes the "by boxes" of "blocked by boxes"."""
    link = sentence.after(state)
    if link.text not in ("by", "with") and (state.text, link.text) != ("covered", "in"):
        return ""
    cause = []
    for token in sentence.tokens[sentence.tokens.index(link) + 1 :]:
        if token.tag not in (Tag.NOUN, Tag.HAZARD, Tag.KIND, Tag.SUBTYPE, Tag.ARTICLE, Tag.OR, Tag.EVENT):
            break
        cause.append(token)
    return " ".join(["", link.text, *(each.text for each in use(cause))]) if cause else ""
