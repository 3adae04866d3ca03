"""Reads the parts that questions and rules share into a `Filter`: subject, places, mode, stay and number."""

from collections.abc import Sequence
from itertools import groupby
from typing import TypeVar

from agent.language.places import NameIndex, join_places
from agent.language.sentence import HEADS, LINKS, SMALL, NotUnderstood, Sentence, Tag, Token, Unsupported, use
from agent.language.states import is_door
from agent.language.subject import Subject
from agent.language.times import TIME_FIELDS
from agent.query.filter import Direction, Filter
from agent.query.reading import KnownNames
from common.text import format_list

AnyFilter = TypeVar("AnyFilter", bound=Filter)

LOITER_S = 30
MIN_GROUP = 3
MAX_PLACES_NAMED = 20
NO_DIRECTION = "With no counting line, Gatepost cannot tell leaving from arriving, so this is anything seen."
CUSTOMER_WORDS = ("customer", "shopper", "client", "patron", "diner", "punter", "footfall", "walk ins")
_SLOTS = dict.fromkeys(HEADS, "what") | {
    Tag.PLACE: "where",
    Tag.TIME: "when",
    Tag.MODE: "mode",
    Tag.DURATION: "stay",
}


class UnknownPlace(NotUnderstood):
    """A sentence names a place that no camera or zone has, or needs a camera and names none."""


def subject_filter(subject: Subject) -> Filter:
    return Filter(
        labels=tuple(subject.labels),
        except_labels=tuple(subject.except_labels),
        names=subject.names,
        except_names=subject.except_names,
        condition=subject.condition,
        negate_condition=subject.negate_condition,
    )


def take_places(sentence: Sentence, chosen: AnyFilter, names: KnownNames) -> AnyFilter:
    tokens = sentence.take(Tag.PLACE)
    for token in tokens:
        link = sentence.before(token, [Tag.ARTICLE])
        start = sentence.before(link, [Tag.CAMERA]) if link.text in ("to", "into") else link
        if start.tag is Tag.PLACE and sentence.before(start, [Tag.ARTICLE]).text == "from":
            raise Unsupported("I cannot follow anyone from one place to another.")
    sentence.take(Tag.AREA, "site")
    if unknown := sentence.find(Tag.AREA):
        raise no_such_place(unknown[0], names)
    wanted, excepted = (
        join_places([each.places for each in tokens if each.is_excepted is flag]) for flag in (False, True)
    )
    owners = [camera for zone in wanted.zones for camera in names.zones[zone]]
    owners += [camera for line in wanted.lines for camera in names.lines[line]]
    if (owners and not set(owners) >= set(wanted.cameras)) or (
        wanted.zones and wanted.lines and sentence.has(Tag.OR)
    ):
        raise NotUnderstood(
            "A zone or a line cannot be combined with another camera. Name them one at a time."
        )
    if excepted.lines:
        raise NotUnderstood("A line cannot be left out. Name the cameras or zones instead.")
    return chosen.changed(
        cameras=wanted.cameras or owners,
        zones=wanted.zones,
        lines=wanted.lines,
        except_cameras=excepted.cameras,
        except_zones=excepted.zones,
    )


def no_such_place(token: Token, names: KnownNames) -> UnknownPlace:
    known = format_list([*names.cameras, *names.zones][:MAX_PLACES_NAMED])
    message = f'I know no camera or zone called "{token.text}".'
    return UnknownPlace(f"{message} There are: {known}." if known else message, [token])


def directions(sentence: Sentence) -> list[Direction]:
    """Returns the ways of crossing that the sentence names, in order."""
    found: list[Direction] = []
    for token in sentence.tokens:
        is_particle = token.text in ("in", "into", "inside", "out", "outside")
        if token.is_a(Tag.MOVE, "in", "out"):
            is_transitive = sentence.after(token, [Tag.ARTICLE, Tag.ADJECTIVE]).tag in (Tag.PARCEL, Tag.NOUN)
            is_transitive |= token.text == "left" and sentence.before(
                token, [Tag.AUXILIARY, Tag.MOVE]
            ).tag in (Tag.PARCEL, Tag.NOUN)
            is_transitive |= token.text == "left" and sentence.before(token).is_a(Tag.AUXILIARY, "present")
            is_transitive |= token.text == "left" and sentence.after(token).tag in (
                Tag.NO,
                Tag.STATE,
                Tag.WITHOUT,
                Tag.GROUP,
            )
            found += [] if is_transitive else ["in" if token.value == "in" else "out"]
        elif is_particle and _is_direction(sentence, token):
            found.append("out" if token.text.startswith("out") else "in")
    return list(dict.fromkeys(found))


def _is_direction(sentence: Sentence, particle: Token) -> bool:
    before, after = sentence.before(particle), sentence.after(particle)
    if after.is_a(Tag.ARTICLE, "a") or after.tag is Tag.ADJECTIVE:
        return False
    if before.tag is Tag.MOVE:
        return before.value == "any" and before.base in (
            "coming",
            "going",
            "walking",
            "driving",
            "getting",
            "pulling",
            "heading",
            "stepping",
            "crossing",
        )
    if particle.text in ("inside", "outside"):
        return before.text in ("to", "towards")
    if particle.text == "out" and sentence.after(particle, [Tag.ARTICLE, Tag.PREPOSITION]).places.lines:
        return True
    return (
        after.tag in (Tag.VERSUS, Tag.AND, Tag.OR, Tag.COMMA, Tag.TIME)
        or before.tag is Tag.VERSUS
        or after.text in ("through", "via", "at")
    )


def with_direction(
    chosen: AnyFilter, direction: Direction | None, names: KnownNames, *, anywhere: bool = False
) -> AnyFilter:
    """Counts crossings of the chosen line, or else of the lines on the chosen cameras, if there are any."""
    lines = {line: cameras for line, cameras in names.lines.items() if any(map(chosen.has_camera, cameras))}
    with_lines = {camera for cameras in lines.values() for camera in cameras}
    is_covered = set(chosen.cameras) <= with_lines if chosen.cameras else anywhere
    if direction and lines and is_covered and not (chosen.lines or chosen.zones):
        cameras = chosen.cameras or [each for each in names.cameras if each in with_lines]
        chosen = chosen.changed(cameras=cameras, lines=tuple(lines))
    return chosen.changed(direction=direction) if chosen.lines else chosen


def with_shop(sentence: Sentence, chosen: AnyFilter, index: NameIndex) -> AnyFilter:
    """Looks for "customers" in the shop, if the sentence names no place and a camera is called that."""
    shop = join_places(index.find(frozenset({"shop"})))
    if chosen.cameras or chosen.except_cameras or not shop.cameras or not is_about_customers(sentence):
        return chosen
    sentence.notes.append(f"I looked for customers on {format_list(shop.cameras)}.")
    return chosen.changed(cameras=shop.cameras)


def is_about_customers(sentence: Sentence) -> bool:
    return any(each.tag is Tag.KIND and each.base in CUSTOMER_WORDS for each in sentence.tokens)


def take_mode(sentence: Sentence, chosen: AnyFilter) -> AnyFilter:
    modes = {
        "home" if (each.value == "home") != each.is_excepted else "away" for each in sentence.take(Tag.MODE)
    }
    return chosen.changed(mode=modes.pop() if len(modes) == 1 else None)


def take_stay(sentence: Sentence, chosen: AnyFilter) -> AnyFilter:
    shortest, longest = sentence.take_one(Tag.DURATION, "min", "any"), sentence.take_one(Tag.DURATION, "max")
    dwell_s = shortest.number if shortest else 0
    if (loiter := sentence.take(Tag.LOITER)) and not (
        shortest or sentence.find(Tag.ASK, "how_long", "longest")
    ):
        dwell_s = LOITER_S
        sentence.notes.append(f'I took "{loiter[0].text}" to mean at least {LOITER_S} seconds.')
    return chosen.changed(dwell_s=dwell_s, max_dwell_s=longest and longest.number)


def take_number_at_once(sentence: Sentence, chosen: AnyFilter) -> AnyFilter:
    fewest, most = sentence.take_one(Tag.NUMBER, "min", "any", "exact"), sentence.take_one(Tag.NUMBER, "max")
    min_count = fewest.number if fewest and fewest.number > 1 else None
    max_count = most.number if most else fewest.number if fewest and fewest.value == "exact" else None
    for group in sentence.take(Tag.GROUP):
        if group.value == "alone":
            max_count = 1
        elif not fewest:
            min_count = 2 if group.value == "two" else MIN_GROUP
            sentence.notes.append(f'I took "{group.text}" to mean at least {min_count} at once.')
    is_together = bool(sentence.take(Tag.AT_ONCE)) and not min_count
    return chosen.changed(
        min_count=min_count, max_count=max_count, together=is_together and len(chosen.labels) > 1
    )


def take_absence(sentence: Sentence) -> bool:
    """Takes the words that say that something did not happen. Call it after the subject has taken its own."""
    markers = [
        *sentence.find(Tag.NO),
        *sentence.find(Tag.WITHOUT),
        *sentence.find(Tag.STATE, "empty"),
        *(
            each
            for each in sentence.find(Tag.NOT)
            if sentence.after(each, [Tag.FILLER]).tag is not Tag.COMMA or each.text != "not"
        ),
    ]
    use([each for each in sentence.find(Tag.FAULT) if markers and each.base == "gap"])
    if any(each.tag is Tag.NO for each in markers):
        sentence.take(Tag.WITHOUT)  # As in "without nobody".
        sentence.take(Tag.STATE, "empty")
    use(markers[:1])  # A second one stays unused, since two may cancel each other.
    return bool(markers)


def implies_person(sentence: Sentence) -> bool:
    """Whether a sentence is about people without naming them, as with "nobody", "a crowd" or "empty"."""
    if (
        sentence.find(Tag.NO, "person")
        or sentence.find(Tag.OPEN_UP)
        or sentence.says("headcount", "occupancy")
    ):
        return True
    is_who = any(
        sentence.before(each, [*SMALL, Tag.AUXILIARY, Tag.COMMA]).tag not in HEADS | {Tag.EVENT}
        for each in sentence.find(Tag.ASK, "who")
    )
    has_head = any(each.tag in HEADS and not each.is_excepted for each in sentence.tokens)
    is_stay = bool(sentence.find(Tag.MOVE, "stay") and sentence.find(Tag.ASK, "average"))
    return (
        is_who
        or (is_stay and not has_head)
        or (
            not has_head
            and bool(
                sentence.find(Tag.GROUP)
                or _counts_people(sentence)
                or any("long" not in each.words for each in sentence.find(Tag.LOITER))
                or _is_empty_of_people(sentence)
            )
        )
    )


def _counts_people(sentence: Sentence) -> bool:
    """Whether a number stands alone, as in "more than 5 at the till"."""
    return any(sentence.after(each).tag is Tag.PREPOSITION for each in sentence.find(Tag.NUMBER))


def _is_empty_of_people(sentence: Sentence) -> bool:
    """A shop is empty when it has no people. A car park is empty when it has nothing."""
    is_for_vehicles = sentence.says(
        "park", "parking", "lot", "carpark", "drive", "driveway", "garage", "carport"
    )
    return bool(sentence.find(Tag.STATE, "empty")) and not is_for_vehicles


def mark_opening_up(sentence: Sentence) -> None:
    """Reads "the shop opened" as its first person of the day, and "closed" as its last. A door is a state."""
    for state in sentence.find(Tag.STATE, "open", "closed"):
        before = sentence.before(state, [Tag.AUXILIARY, Tag.NOT, Tag.FILLER, Tag.MOVE])
        for place in (before, sentence.after(state, [Tag.ARTICLE])):
            if (
                place.tag in (Tag.PLACE, Tag.SITE, Tag.AREA)
                and not sentence.has(Tag.NOUN)
                and not is_door(place)
                and not sentence.has(Tag.INTERVAL)
            ):
                state.tag, state.value = Tag.OPEN_UP, "first" if state.value == "open" else "last"
                break
    for token in sentence.find(Tag.OPEN_UP):
        door = sentence.after(token, [Tag.ARTICLE])
        if token.words[0] == "who" and door.tag in (Tag.PLACE, Tag.AREA, Tag.NOUN) and is_door(door):
            token.tag, token.base, token.value = (
                Tag.DOING,
                "opening" if token.value == "first" else "closing",
                "any",
            )


def time_phrases(sentence: Sentence) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    """Takes the time phrases, and returns those that are wanted and those that are excepted."""
    tokens = sentence.take(Tag.TIME)
    return [each.words for each in tokens if not each.is_excepted], [
        each.words for each in tokens if each.is_excepted
    ]


def check_one_filter(sentence: Sentence) -> None:
    """Refuses "people at the door or cars in the drive", since every part of a filter must hold at once."""
    for time in sentence.find(Tag.TIME):
        is_bare_number = time.words[0].isdigit() and time.words[1:2] in (
            (),
            ("this",),
            ("yesterday",),
            ("today",),
            ("last",),
        )
        if is_bare_number and (place := sentence.before(time)).tag is Tag.PLACE:
            raise NotUnderstood(
                f'No camera or zone is called "{place.text} {time.words[0]}". For a time, add am or pm.'
            )
    tokens = [each for each in sentence.tokens if each.tag in _SLOTS and not each.is_excepted]
    slots = [(slot, next(group)) for slot, group in groupby(tokens, lambda each: _SLOTS[each.tag])]
    for at, (slot, token) in enumerate(slots):
        link = sentence.before(token, [*SMALL, Tag.WHEN, Tag.AUXILIARY, Tag.NOTIFY])
        earlier, later = [name for name, _ in slots[:at]], {name for name, _ in slots[at + 1 :]}
        between = set(earlier[earlier.index(slot) + 1 :]) if slot in earlier else set()
        is_second_clause = link.tag in LINKS - {Tag.COMMA} and bool(between & later)
        is_other_slot = link.tag is Tag.OR and bool(earlier) and slot not in earlier and slot != "what"
        if is_second_clause or is_other_slot:
            raise NotUnderstood(
                f"All parts of a sentence must hold at once. "
                f'Make a second one for "{link.text} {_rest(sentence, link)}".'
            )


def _rest(sentence: Sentence, token: Token) -> str:
    following: Sequence[Token] = sentence.tokens[sentence.tokens.index(token) + 1 :]
    return " ".join(each.text for each in following if each.tag is not Tag.COMMA)


def with_times_of(chosen: AnyFilter, times: Filter) -> AnyFilter:
    return chosen.changed(**{name: getattr(times, name) for name in TIME_FIELDS})
