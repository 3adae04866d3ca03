"""Finds the owner's cameras, zones, lines and named things in a question."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from agent.ask.query import Where
from agent.ask.reading.words import split
from agent.ask.times.names import MONTHS, PARTS, WEEKDAYS
from agent.vocabulary import KIND_OF_WORD, one_of

PLACE, NAME = "PLACE", "NAME"
"""What stands in for them. No typed word is in capitals."""

_THE = r"(?:(?:the|my|our) )?"
_AT = one_of("on,at,in,into,by,from,to,near,for,of,inside,outside,through,across,over,out of,around,up,down")
_PLACES = re.compile(rf"(?:\b{_AT} )?\b{PLACE}\b(?:(?: and| or)?(?: {_AT})? {PLACE}\b)*")
_OTHER_MEANINGS = {
    *KIND_OF_WORD,
    *WEEKDAYS,
    *MONTHS,
    *PARTS,
    "today",
    "yesterday",
    "camera",
    "video",
    "event",
}
_OTHER_MEANINGS |= {
    "the",
    "a",
    "all",
    "any",
    "first",
    "last",
    "one",
    "two",
    "in",
    "out",
    "up",
    "down",
    "what",
}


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
    """Longer names go first, so that "back door" is not read as "door". Also returns a named thing."""
    entries = [(name, "camera") for name in names.cameras] + [(name, "zone") for name in names.zones]
    entries += [(name, "line") for name in names.lines] + [(name, "thing") for name in names.things]
    found: dict[str, list[str]] = {"camera": [], "zone": [], "line": [], "thing": []}
    for needs_suffix in (True, False):
        for name, sort in sorted(entries, key=lambda entry: -len("".join(split(entry[0])))):
            if pattern := _pattern(name, sort, needs_suffix=needs_suffix):
                words, count = re.subn(rf"\b{pattern}\b(?![:./-])", NAME if sort == "thing" else PLACE, words)
                found[sort] += [n for n, s in entries if count and s == sort and split(n) == split(name)]
    for match in re.finditer(rf"\b{_THE}(\w+) cameras?\b", words):  # As "the back camera" for "back yard".
        if partly := [
            name for name in names.cameras if match[1] in split(name) and match[1] not in _OTHER_MEANINGS
        ]:
            words, found["camera"] = words.replace(match[0], PLACE), found["camera"] + partly
    implied = [camera for zone in found["zone"] for camera in names.zones[zone]]
    implied += [camera for line in found["line"] for camera in names.lines[line]]
    cameras = tuple(
        dict.fromkeys(found["camera"] + [c for c in implied if not set(implied) & set(found["camera"])])
    )
    where = Where(cameras, tuple(dict.fromkeys(found["zone"])), tuple(dict.fromkeys(found["line"])))
    return words, where, next(iter(found["thing"]), None)


def without_places(words: str) -> str:
    return " ".join(_PLACES.sub("", words).split())


def _pattern(name: str, sort: str, *, needs_suffix: bool) -> str | None:
    """A camera called "dog", "today" or "2" is meant only if the question calls it a camera."""
    parts = split(name)
    if sort == "thing" and len(parts) > 1 and parts[0] in ("our", "my"):
        return None if needs_suffix else rf"(?:our|my) {' '.join(map(re.escape, parts[1:]))}"
    spelt = " ?".join(map(re.escape, parts))
    if len(parts) == 1 and len(spelt) > 5 and spelt.isalnum():  # As "back yard" for "backyard".
        spelt = " ?".join(spelt)
    if parts and needs_suffix and sort != "thing":
        return rf"{_THE}(?:{sort} {spelt}|{spelt} {sort})"
    is_plain = not all(part.isdigit() or part in _OTHER_MEANINGS for part in parts)
    return rf"{_THE}{spelt}s?" if is_plain and not needs_suffix else None
