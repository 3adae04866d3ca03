"""Reads which way a sentence says that something went, and finds the counting lines that can tell."""

from agent.language.selection import AnyFilter
from agent.language.sentence import Sentence, Tag, Token
from agent.query.filter import Direction
from agent.query.reading import KnownNames

NO_DIRECTION = "With no counting line, Gatepost cannot tell leaving from arriving, so this is anything seen."
_PARTICLES = ("in", "into", "inside", "out", "outside")
_VERBS_WITH_PARTICLE = (
    "coming", "going", "walking", "driving", "getting", "pulling", "heading", "stepping", "crossing",
)  # fmt: skip
_OBJECTS = (Tag.PARCEL, Tag.NOUN)


def directions(sentence: Sentence) -> list[Direction]:
    """Returns the ways of crossing that the sentence names, in order."""
    found = (_direction(sentence, each) for each in sentence.tokens)
    return list(dict.fromkeys(each for each in found if each))


def _direction(sentence: Sentence, token: Token) -> Direction | None:
    if token.is_a(Tag.MOVE, "in", "out"):
        if _is_transitive(sentence, token):
            return None
        return "in" if token.value == "in" else "out"
    if token.text in _PARTICLES and _is_direction(sentence, token):
        return "out" if token.text.startswith("out") else "in"
    return None


def _is_transitive(sentence: Sentence, verb: Token) -> bool:
    """Whether a verb is as in "left a parcel", "a bag was left" or "left open", where nothing goes out."""
    if sentence.after(verb, [Tag.ARTICLE, Tag.ADJECTIVE]).tag in _OBJECTS:
        return True
    if verb.text != "left":
        return False
    is_of_object = sentence.before(verb, [Tag.AUXILIARY, Tag.MOVE]).tag in _OBJECTS
    is_passive = sentence.before(verb).is_a(Tag.AUXILIARY, "present")
    has_state = sentence.after(verb).tag in (Tag.NO, Tag.STATE, Tag.WITHOUT, Tag.GROUP)
    return is_of_object or is_passive or has_state


def _is_direction(sentence: Sentence, particle: Token) -> bool:
    """Whether it is the "in" of "came in" or "in vs out", and not that of "in a van" or "in the shop"."""
    before, after = sentence.before(particle), sentence.after(particle)
    if after.is_a(Tag.ARTICLE, "a") or after.tag is Tag.ADJECTIVE:
        return False
    if before.tag is Tag.MOVE:
        return before.value == "any" and before.base in _VERBS_WITH_PARTICLE
    if particle.text in ("inside", "outside"):
        return before.text in ("to", "towards", "line") or bool(before.places.lines)
    if particle.text == "out" and sentence.after(particle, [Tag.ARTICLE, Tag.PREPOSITION]).places.lines:
        return True
    has_no_object = after.tag in (Tag.VERSUS, Tag.AND, Tag.OR, Tag.COMMA, Tag.TIME)
    return has_no_object or before.tag is Tag.VERSUS or after.text in ("through", "via", "at")


def with_direction(
    chosen: AnyFilter, direction: Direction | None, names: KnownNames, *, anywhere: bool = False
) -> AnyFilter:
    """Counts crossings of the chosen line, or else of the lines on the chosen cameras, if there are any.

    With `anywhere`, a filter that has no camera gets every line.
    """
    lines = {line: cameras for line, cameras in names.lines.items() if any(map(chosen.has_camera, cameras))}
    with_lines = {camera for cameras in lines.values() for camera in cameras}
    is_covered = set(chosen.cameras) <= with_lines if chosen.cameras else anywhere
    if direction and lines and is_covered and not (chosen.lines or chosen.zones):
        cameras = chosen.cameras or [each for each in names.cameras if each in with_lines]
        chosen = chosen.changed(cameras=cameras, lines=tuple(lines))
    return chosen.changed(direction=direction) if chosen.lines else chosen
