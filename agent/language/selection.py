"""Reads the parts that questions and rules share into a `Filter`: subject, places, mode, stay and number."""

from itertools import groupby
from typing import TypeVar

from agent.language.places import NameIndex, join_places
from agent.language.sentence import HEADS, SMALL, NotUnderstood, Sentence, Tag, Token, Unsupported, use
from agent.language.states import is_door, is_held
from agent.language.subject import Subject
from agent.language.times import TIME_FIELDS
from agent.query.filter import Filter
from agent.query.reading import KnownNames
from common.text import format_list

AnyFilter = TypeVar("AnyFilter", bound=Filter)

LOITER_S = 30
MIN_GROUP = 3
MAX_PLACES_NAMED = 20
CUSTOMER_WORDS = ("customer", "shopper", "client", "patron", "diner", "punter", "footfall", "walk ins")
_PLACES_FOR_VEHICLES = ("park", "parking", "lot", "carpark", "drive", "driveway", "garage", "carport")
_OTHER_MODE = {"home": "away", "away": "home"}
_SLOTS = dict.fromkeys(HEADS, "what") | {
    Tag.PLACE: "where",
    Tag.TIME: "when",
    Tag.MODE: "mode",
    Tag.DURATION: "stay",
}
"""The part of a filter that each tag fills."""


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
    """Takes the cameras, zones and lines. Refuses a place that is unknown, or a route between two."""
    tokens = sentence.take(Tag.PLACE)
    for token in tokens:
        link = sentence.before(token, [Tag.ARTICLE])
        start = sentence.before(link, [Tag.CAMERA]) if link.text in ("to", "into") else link
        if start.tag is Tag.PLACE and sentence.before(start, [Tag.ARTICLE]).text == "from":
            raise Unsupported("I cannot follow anyone from one place to another.")
    sentence.take(Tag.AREA, "site")
    cameras = [
        each for each in sentence.tokens if each.tag is Tag.NOUN and sentence.after(each).text == "camera"
    ]
    if unknown := sentence.find(Tag.AREA) + cameras:
        raise _no_such_place(unknown[0], names)
    wanted = join_places([each.places for each in tokens if not each.is_excepted])
    excepted = join_places([each.places for each in tokens if each.is_excepted])
    owners = [camera for zone in wanted.zones for camera in names.zones[zone]]
    owners += [camera for line in wanted.lines for camera in names.lines[line]]
    has_other_camera = owners and not set(wanted.cameras) <= set(owners)
    if has_other_camera or (wanted.zones and wanted.lines and sentence.has(Tag.OR)):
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


def _no_such_place(token: Token, names: KnownNames) -> UnknownPlace:
    known = format_list([*names.cameras, *names.zones][:MAX_PLACES_NAMED])
    message = f'I know no camera or zone called "{token.text}".'
    return UnknownPlace(f"{message} There are: {known}." if known else message, [token])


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
    """Takes "while we are out" or "unless we are home". A sentence with both modes selects any."""
    modes = {_OTHER_MODE[each.value] if each.is_excepted else each.value for each in sentence.take(Tag.MODE)}
    return chosen.changed(mode=modes.pop() if len(modes) == 1 else None)


def take_stay(sentence: Sentence, chosen: AnyFilter) -> AnyFilter:
    """Takes how long something stays, as in "for over 5 minutes" or "loitering"."""
    shortest, longest = sentence.take_one(Tag.DURATION, "min", "any"), sentence.take_one(Tag.DURATION, "max")
    dwell_s = shortest.number if shortest else 0
    loiter = sentence.take(Tag.LOITER)
    if loiter and not (shortest or sentence.find(Tag.ASK, "how_long", "longest")):
        dwell_s = LOITER_S
        sentence.notes.append(f'I took "{loiter[0].text}" to mean at least {LOITER_S} seconds.')
    return chosen.changed(dwell_s=dwell_s, max_dwell_s=longest and longest.number)


def take_number_at_once(sentence: Sentence, chosen: AnyFilter) -> AnyFilter:
    """Takes how many there are at once, as in "more than 3", "a crowd" or "alone"."""
    fewest, most = sentence.take_one(Tag.NUMBER, "min", "any", "exact"), sentence.take_one(Tag.NUMBER, "max")
    if not most and fewest and fewest.value == "exact":
        most = fewest
    min_count = fewest.number if fewest and fewest.number > 1 else None
    max_count = most.number if most else None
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
    nots = [each for each in sentence.find(Tag.NOT) if not _ends_clause(sentence, each)]
    markers = [*sentence.find(Tag.NO), *sentence.find(Tag.WITHOUT), *sentence.find(Tag.STATE, "empty"), *nots]
    if not markers:
        return False
    use([each for each in sentence.find(Tag.FAULT) if each.base == "gap"])
    if markers[0].tag is Tag.NO:  # As in "without nobody".
        sentence.take(Tag.WITHOUT)
        sentence.take(Tag.STATE, "empty")
    use(markers[:1])  # A second one stays unused, since two may cancel each other.
    return True


def _ends_clause(sentence: Sentence, negation: Token) -> bool:
    """Whether it is the "not" of "did it come or not"."""
    return negation.text == "not" and sentence.after(negation, [Tag.FILLER]).tag is Tag.COMMA


def implies_person(sentence: Sentence) -> bool:
    """Whether a sentence is about people without naming them, as with "nobody", "a crowd" or "empty"."""
    if sentence.find(Tag.NO, "person") or sentence.find(Tag.OPEN_UP) or _asks_who(sentence):
        return True
    if sentence.says("headcount", "occupancy"):
        return True
    if any(each.tag in HEADS and not each.is_excepted for each in sentence.tokens):
        return False
    is_average_stay = sentence.find(Tag.MOVE, "stay") and sentence.find(Tag.ASK, "average")
    is_loitering = any("long" not in each.words for each in sentence.find(Tag.LOITER))
    is_counted = sentence.find(Tag.GROUP) or _counts_people(sentence)
    return bool(is_average_stay or is_loitering or is_counted) or _is_empty_of_people(sentence)


def _asks_who(sentence: Sentence) -> bool:
    """Whether it has a "who" that follows no noun."""
    skipped, nouns = SMALL | {Tag.AUXILIARY, Tag.COMMA}, HEADS | {Tag.EVENT}
    return any(sentence.before(each, skipped).tag not in nouns for each in sentence.find(Tag.ASK, "who"))


def _counts_people(sentence: Sentence) -> bool:
    """Whether a number stands alone, as in "more than 5 at the till"."""
    return any(sentence.after(each).tag is Tag.PREPOSITION for each in sentence.find(Tag.NUMBER))


def _is_empty_of_people(sentence: Sentence) -> bool:
    """A shop is empty when it has no people. A car park is empty when it has nothing."""
    return bool(sentence.find(Tag.STATE, "empty")) and not sentence.says(*_PLACES_FOR_VEHICLES)


def mark_opening_up(sentence: Sentence) -> None:
    """Reads "the shop opened" as its first person of the day, and "closed" as its last. A door is a state."""
    for state in sentence.find(Tag.STATE, "open", "closed"):
        before = sentence.before(state, [Tag.AUXILIARY, Tag.NOT, Tag.FILLER, Tag.MOVE])
        is_of_premises = _is_premises(before) or _is_premises(sentence.after(state, [Tag.ARTICLE]))
        if is_of_premises and not (sentence.has(Tag.NOUN, Tag.INTERVAL) or is_held(sentence)):
            state.tag, state.value = Tag.OPEN_UP, "first" if state.value == "open" else "last"
    for token in sentence.find(Tag.OPEN_UP):  # "Who opened the gate" is about what someone did.
        door = sentence.after(token, [Tag.ARTICLE])
        if token.words[0] == "who" and door.tag in (Tag.PLACE, Tag.AREA, Tag.NOUN) and is_door(door):
            token.base = "opening" if token.value == "first" else "closing"
            token.tag, token.value = Tag.DOING, "any"


def _is_premises(token: Token) -> bool:
    return token.tag in (Tag.PLACE, Tag.SITE, Tag.AREA) and not is_door(token)


def time_phrases(sentence: Sentence) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    """Takes the time phrases, and returns those that are wanted and those that are excepted."""
    tokens = sentence.take(Tag.TIME)
    wanted = [each.words for each in tokens if not each.is_excepted]
    return wanted, [each.words for each in tokens if each.is_excepted]


def with_times_of(chosen: AnyFilter, times: Filter) -> AnyFilter:
    return chosen.changed(**{name: getattr(times, name) for name in TIME_FIELDS})


def check_one_filter(sentence: Sentence) -> None:
    """Refuses "people at the door or cars in the drive", since every part of a filter must hold at once."""
    _check_numbered_places(sentence)
    tokens = [each for each in sentence.tokens if each.tag in _SLOTS and not each.is_excepted]
    slots = [(slot, next(group)) for slot, group in groupby(tokens, lambda each: _SLOTS[each.tag])]
    for at, (slot, token) in enumerate(slots):
        link = sentence.before(token, [*SMALL, Tag.WHEN, Tag.AUXILIARY, Tag.NOTIFY])
        earlier, later = [name for name, _ in slots[:at]], {name for name, _ in slots[at + 1 :]}
        between = set(earlier[earlier.index(slot) + 1 :]) if slot in earlier else set()
        is_second_clause = link.tag in (Tag.AND, Tag.OR) and bool(between & later)
        is_other_slot = link.tag is Tag.OR and bool(earlier) and slot not in earlier and slot != "what"
        if is_second_clause or is_other_slot:
            rest = " ".join(each.text for each in sentence.later(link) if each.tag is not Tag.COMMA)
            raise NotUnderstood(
                f'All parts of a sentence must hold at once. Make a second one for "{link.text} {rest}".'
            )


def _check_numbered_places(sentence: Sentence) -> None:
    """Refuses "gate 2 this morning" if no place is called "gate 2", since the 2 would be read as a time."""
    for time in sentence.find(Tag.TIME):
        number, *rest = time.words
        is_bare = number.isdigit() and (not rest or rest[0] in ("this", "yesterday", "today", "last"))
        if is_bare and (place := sentence.before(time)).tag is Tag.PLACE:
            raise NotUnderstood(
                f'No camera or zone is called "{place.text} {number}". For a time, add am or pm.'
            )
