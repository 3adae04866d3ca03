"""Finds the owner's cameras, zones, lines and named things in a question."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from agent.ask.query import Where
from agent.ask.reading.words import split_among
from agent.ask.times.names import MONTHS, PARTS, WEEKDAYS
from agent.vocabulary import KIND_OF_WORD, one_of

PLACE, NAME = "PLACE", "NAME"
"""What stands in for them. No typed word is in capitals."""

_THE = r"(?:(?:the|my|our) )?"
_AT = one_of("on,at,in,into,by,from,to,near,for,of,inside,outside,through,across,over,out of,around,up,down")
_ONE = rf"\b{PLACE}\b(?: camera)?"
_PLACES = re.compile(rf"(?:\b{_AT} )?{_ONE}(?:(?: and| or)?(?: {_AT})? {_ONE})*")
_PARTLY = re.compile(
    rf"\b{_THE}(?P<any>[a-z0-9]+) cameras?\b|\b(?:in|at|on|to|into) (?:the|my|our) (?P<last>[a-z]+)\b"
    r"(?! camera)"
)
_COMMON = "today yesterday video event the a all any first last one two in out up down what"
_OTHER_MEANINGS = {*KIND_OF_WORD, *WEEKDAYS, *MONTHS, *PARTS, *_COMMON.split()}
_ALSO_VERBS = (
    "back",
    "drive",
    "front",
    "side",
    "walk",
    "park",
    "home",
    "outside",
    "inside",
    "left",
    "right",
    "pass",
)
"""A camera of such a name is meant only after "the" or "on", and not in "come back" or "drive by"."""


@dataclass(frozen=True)
class Names:
    cameras: tuple[str, ...] = ()
    zones: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The cameras that have each."""
    lines: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    things: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[str]:
        return iter((*self.cameras, *self.zones, *self.lines, *self.things))


def mark_names(words: str, names: Names) -> tuple[str, Where, str | None]:
    """Longer names go first, so that "back door" is not read as "door". Also returns a named thing.

    A place that is called a camera keeps that word, for the sake of "is the porch camera ok".
    """
    sorts = {"camera": names.cameras, "zone": names.zones, "line": names.lines, "thing": names.things}
    entries = [(name, sort, _parts(name, names)) for sort, each in sorts.items() for name in each]
    found: dict[str, list[str]] = {sort: [] for sort in sorts}
    words = _unshared(words, [parts for _, _, parts in entries])
    for needs_suffix in (True, False):
        for _, sort, parts in sorted(entries, key=lambda entry: -len("".join(entry[2]))):
            if pattern := _pattern(parts, sort, needs_suffix=needs_suffix):
                mark = (
                    NAME
                    if sort == "thing"
                    else f"{PLACE} camera"
                    if needs_suffix and sort == "camera"
                    else PLACE
                )
                words, count = re.subn(rf"\b{pattern}\b(?![:./-])", mark, words)
                found[sort] += [
                    name for name, other, same in entries if count and (other, same) == (sort, parts)
                ]
    for match in _PARTLY.finditer(words):  # As "the back camera" or "in the yard", for "back yard".
        word = match["any"] or match["last"]
        partly = [n for n in names.cameras if word in _parts(n, names)[0 if match["any"] else -1 :]]
        if partly and word not in _OTHER_MEANINGS:
            words, found["camera"] = (
                words.replace(match[0], f"{PLACE}{' camera' * bool(match['any'])}"),
                found["camera"] + partly,
            )
    implied = [camera for zone in found["zone"] for camera in names.zones[zone]]
    implied += [camera for line in found["line"] for camera in names.lines[line]]
    cameras = found["camera"] + [each for each in implied if set(implied).isdisjoint(found["camera"])]
    zones, lines = (tuple(dict.fromkeys(found[sort])) for sort in ("zone", "line"))
    where = Where(tuple(dict.fromkeys(cameras)), zones, lines)
    return words, where, next(iter(found["thing"]), None)


def _parts(name: str, names: Names) -> list[str]:
    """ "Garage Cam" is the garage."""
    parts = split_among(name, names)
    return [part for part in parts if part not in ("cam", "camera")] or parts


def _unshared(words: str, names: list[list[str]]) -> str:
    """From "the front or back door" to "the front door or back door"."""
    return re.sub(
        r"\b(\w+)(?= (?:or|and) (?:the )?\w+ (\w+))",
        lambda m: f"{m[1]} {m[2]}" if [m[1], m[2]] in names else m[0],
        words,
    )


def without_places(words: str) -> str:
    return " ".join(_PLACES.sub("", words).split())


def _pattern(parts: list[str], sort: str, *, needs_suffix: bool) -> str | None:
    """A camera called "dog", "today" or "2" is meant only if the question calls it a camera."""
    if sort == "thing" and len(parts) > 1 and parts[0] in ("our", "my"):
        return None if needs_suffix else rf"(?:our|my) {' '.join(map(re.escape, parts[1:]))}"
    # "Dash cam 2" has lost its "cam", and "#2" is read as "event 2", though it is often typed as "2".
    spelt = "(?: cam(?:era)?)? ?".join(map(re.escape, parts)).replace(" ?event(", " ?(?:event)?(")
    if len(parts) == 1 and len(spelt) > 5 and spelt.isalnum():  # As "back yard" for "backyard".
        spelt = " ?".join(spelt)
    if parts and needs_suffix and sort != "thing":
        return rf"{_THE}(?:{sort} {spelt}|{spelt} {sort})"
    if needs_suffix or all(part.isdigit() or part in _OTHER_MEANINGS for part in parts):
        return None
    return (
        rf"(?:(?:the|my|our) |(?<=on )|(?<=at )|^){spelt}"
        if " ".join(parts) in _ALSO_VERBS
        else rf"{_THE}{spelt}s?"
    )
