"""Normalises typed text, and finds the cameras, zones, lines, named objects and subject in it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from functools import lru_cache

from agent.language.query import PlaceFilter, QuerySubject
from agent.language.time_filter import DAY_PARTS, MONTHS, WEEKDAYS
from agent.language.vocabulary import KIND_OF_LABEL, KIND_OF_WORD, SUBTYPE_WORDS, ObjectKind, one_of
from camera.names import fold
from camera.types import Label

_ABBREVIATIONS = {
    "yday": "yesterday", "ytd": "yesterday", "yest": "yesterday", "yesterdy": "yesterday", "2day": "today",
    "tonite": "tonight", "2nite": "tonight", "nite": "night", "tdy": "today", "morn": "morning",
    "arvo": "afternoon", "eve": "evening", "wknd": "weekend", "btw": "between", "btwn": "between",
    "b4": "before", "thru": "through", "approx": "around", "any1": "anyone", "some1": "someone",
    "ppl": "people", "cam": "camera", "cams": "cameras", "pkg": "package", "pls": "please", "plz": "please",
    "u": "you", "r": "are", "wat": "what", "wut": "what", "wen": "when", "hw": "how", "mny": "many",
    "teh": "the", "whats": "what is", "whos": "who is", "theres": "there is", "hows": "how is",
    "whens": "when is", "versus": "vs", "v": "vs", "rn": "right now", "atm": "right now",
    "howmany": "how many", "lastnight": "last night", "anybody": "anyone", "somebody": "someone",
}  # fmt: skip
_OFTEN_TYPED = """yesterday today tonight morning afternoon evening overnight weekend minutes hours
between before since midnight happen happened happening anything anyone someone busiest summary summarise
summarize camera cameras offline package parcel compare first many last what when week night"""
_NEAR_MISSES = """track tracks trunk trunks tuck match marsh bushes bakes binds guess quest quests houses
house tour tours hour sine singe sincere fist mourning weak lost least mainly wheat nigh nights mornings
evenings afternoons weekends happens compared packages parcels packaged minute mondays tuesdays wednesdays
thursdays fridays saturdays sundays sundae sundry bides bites trick tricks humane creator gusts salt"""
"""Real words that are one typo away from another, and must not be corrected."""
_DAY = one_of([*WEEKDAYS, "sat", "sun"])
NAME_TAG = "place0x"
"""Followed by a number, it replaces a name whose words do not distinguish it from another."""

PLACE, NAME = "PLACE", "NAME"
"""Placeholders for a place and a named object. Typed words are lower case, so they cannot collide."""

_THE = r"(?:(?:the|my|our) )?"
_AT = one_of("on,at,in,into,by,from,to,near,for,of,inside,outside,through,across,over,out of,around,up,down")
_ONE = rf"\b{PLACE}\b(?: camera)?"
_PLACES = re.compile(rf"(?:\b{_AT} )?{_ONE}(?:(?: and| or)?(?: {_AT})? {_ONE})*")
_PARTLY = re.compile(
    rf"\b{_THE}(?P<any>[a-z0-9]+) cameras?\b|\b(?:in|at|on|to|into) (?:the|my|our) (?P<last>[a-z]+)\b"
    r"(?! camera)"
)
_COMMON = "today yesterday video event the a all any first last one two in out up down what"
_OTHER_MEANINGS = {*KIND_OF_WORD, *WEEKDAYS, *MONTHS, *DAY_PARTS, *_COMMON.split()}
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
"""These name a camera only after "the" or "on", and not in "come back" or "drive by"."""

PEOPLE = KIND_OF_LABEL[Label.PERSON]

_MOVE = one_of(
    "come,comes,came,coming,go,goes,gone,went,going,walk,walked,walks,drive,drives,drove,driven,pass,passed,"
    "passing,move,moved,get,got,gotten,pull,pulled,head,headed,step,stepped,let"
)
_ALONG = one_of(
    "by,past,through,over,round,around,along,across,inside,in,into,outside,out,home,back,up,to visit,near"
)
_PRESENCE = re.compile(
    rf"\b(?:{_MOVE}(?: down)? {_ALONG}(?: the doors?|(?! (?:a|an|the) (?!house|home)))|{_MOVE} down$"
    r"|(?:stop|stopped|drop|dropped) by|pick(?:ed)? up$|(?:was )?it (?:quiet|busy)|how busy"
    r"|(?:show|shows|showed|shown|turn|turned) up"
    r"|(?:hang|hung|hanging) a?round|in total|in all|at all|so far|get delivered|on average|in view"
    r"|any sign of"
    r"|(?:(?:at|to|near|outside|around|by) )?(?:the|my|our) (?:house|home|property|place|shop|store"
    r"|building|premises)"
    r"|(?:(?:on|in|into|from|of|across|during|by|to) )?(?:(?:the|this|these|my|our|any|all|every) )*"
    r"(?:videos?|clips?|footage|recordings?|files?|cameras?|scene|frame|view))\b"
)
_FILLER = re.compile(
    one_of(
        "any,all,some,there,here,is,are,was,were,be,been,did,do,does,has,have,i,you,we,me,us,please,can,could,"
        "total,altogether,happen,happened,happening,happens,occur,occurred,come,comes,came,coming,visit,"
        "visited,visits,appear,appeared,appears,arrive,arrived,arrives,pass,passed,see,saw,seen,spot,spotted,"
        "detect,detected,record,recorded,captured,caught,catch,present,enter,entered,enters,approach,approached,"
        "crossed,moved,tracked,counted,found,visible,overall,hi,hello,hey,ok,thanks,yet,already,again,still,"
        "stay,stayed,wait,waited,linger,spend,spent,different,delivered,get,got,go,went,gone,exit,exited,"
        "times,time,else,just,even,so,then,also,too,who,that,which,if,whether,outside,inside,home,"
        "use,used,serve,served,roughly,exactly,approximately,unique,separate,individual,trigger,triggered,new,"
        "ever,quiet,busy,empty,okay,fine,alright,anywhere,everywhere,were,being,made,make,set,tell,know,should,what"
    )
)
_EDGE = re.compile(
    one_of("a,an,the,my,our,of,for,in,on,at,to,by,and,or,about,around,with,from,left,leave,had,one,ones,like")
)
EVENT_WORDS = re.compile(
    r"\b(?:events?|activity|movements?|motion|anything|something|everything|traffic|action|updates?|news|detections?|quiet)\b"
)
COLOUR = re.compile(
    rf"\b{one_of('red,blue,green,yellow,black,white,grey,gray,silver,orange,pink,brown,purple')}\b"
)
_OPINION = re.compile(r"unusual|interesting|odd|strange|weird|important|notable|wrong|alerts?")
_VISIBLE_DETAIL = re.compile(
    r"\w+ing|parked|dressed|in|on|with|by|at|near|under|behind|next|into|without|and|or"
)
"""Words that continue a description. Any other verb is an action that no image can show."""
_ROLES = re.compile(
    r"\b(?:(?:the|my|our|a|any) )?"
    + one_of(
        "kids,cleaners?,gardener,post ?man,post ?woman,postie,mail ?man,mail carrier,couriers?,plumber,nanny,"
        "delivery (?:driver|guy|man|person)s?,babysitter,carer,builders?,electrician,landlord,"
        "neighbou?rs?,wife,"
        "husband,partner,son,daughter,mum,mom,dad,mother,father,grandma,grandpa,staff,employees?,boss,family,"
        "parents?,driver,officer,"
        "strangers?,intruders?,burglars?,thief,thieves,dog walker,bin ?men"
    )
    + r"\b"
)
_PARTICIPLES = {
    "wore": "wearing", "wear": "wearing", "had": "with", "rode": "riding", "ride": "riding", "sat": "sitting",
    "sit": "sitting", "ran": "running", "run": "running", "stood": "standing", "stand": "standing",
    "held": "holding", "hold": "holding", "carried": "carrying", "carry": "carrying", "brought": "carrying",
    "bring": "carrying", "took": "taking", "take": "taking", "fell": "falling", "fall": "falling",
    "fallen": "falling", "lay": "lying", "left": "leaving", "walk": "walking", "walked": "walking",
    "climb": "climbing", "climbed": "climbing", "opened": "opening", "drove": "driving", "park": "parked",
    "open": "opening", "touch": "touching", "touched": "touching", "drop": "leaving", "dropped": "leaving",
    "leave": "leaving", "lie": "lying", "smoke": "smoking", "jump": "jumping", "jumped": "jumping",
}  # fmt: skip
_AFTER_A_HEAD = re.compile(
    r"\w+(?:ing|ed)|in|on|with|by|at|near|under|behind|next|to|into|and|or|without|from"
)
_SYNONYMS = {
    "guy": "person",
    "guys": "people",
    "customer": "person",
    "customers": "people",
    "shoppers": "people",
    "footfall": "people",
}


def tokenize(text: str) -> list[str]:
    """Splits text into lower-case words, keeping "14:30", "3/4" and "2-4" whole."""
    text = re.sub("['\N{RIGHT SINGLE QUOTATION MARK}]", "", unicodedata.normalize("NFKC", text).casefold())
    text = re.sub(r"(?<![a-z])([ap])\.m\b\.?", r"\1m", text.replace("\N{EN DASH}", "-"))
    text = re.sub(rf"\b({_DAY}|\d+(?::\d\d)? ?[ap]m|noon) ?- ?(?={_DAY}\b|\d|noon|midnight)", r"\1 to ", text)
    text = re.sub(r"(?<=\d) - (?=\d)|(?<=\d)-(?=ish)", lambda m: "-" if len(m[0]) > 1 else "", text)
    text = re.sub(r"(\d{4}-\d\d-\d\d)t(?=\d)", r"\1 ", re.sub(r"#(?=\d)", " event ", text))
    text = re.sub(r"\b(cam(?:era)?)(?=\d)", r"\1 ", re.sub(r"\b(\d\d?)h(?=\d\d\b)", r"\1:", text))
    return re.findall(r"(?:[^\W_]|(?<=\d)[:./-](?=\d))+", text.replace("&", " and ").replace("@", " at "))


def tokenize_with_names(text: str, names: Iterable[str]) -> list[str]:
    """Like `tokenize`, but uses a tag for a name that only symbols identify, such as an emoji."""
    for number, pattern in enumerate(_tag_patterns(tuple(names))):
        text = pattern.sub(f" {NAME_TAG}{number} ", _fold_symbols(text))
    return tokenize(text)


@lru_cache(maxsize=8)
def _tag_patterns(names: tuple[str, ...]) -> tuple[re.Pattern[str], ...]:
    words = {signed: tokenize(signed) for signed in map(_fold_symbols, names) if signed}
    uses = Counter("".join(each) for each in words.values())
    unclear = [
        signed
        for signed, each in words.items()
        if not each or (uses["".join(each)] > 1 and signed != " ".join(each))
    ]
    return tuple(re.compile(rf"(?<!\w){re.escape(each)}(?!\w)") for each in sorted(unclear, key=len)[::-1])


def _fold_symbols(text: str) -> str:
    """Folds case, and drops the variation selector that some keyboards add after an emoji."""
    return fold(text).replace("\N{VARIATION SELECTOR-16}", "")


def normalize(text: str, names: Iterable[str]) -> tuple[str, list[str]]:
    """Returns the normalised text, and a note for each corrected typo. `names` are the owner's names."""
    names = tuple(names)
    own = {word for name in names for word in tokenize(name)} - {"cam"}
    targets = sorted(
        {*own, *_OFTEN_TYPED.split(), *(w for w in (*KIND_OF_WORD, *WEEKDAYS, *MONTHS) if len(w) > 4)}
    )
    known, words, notes = {*targets, *KIND_OF_WORD, *WEEKDAYS, *MONTHS, *_NEAR_MISSES.split()}, [], []
    for word in tokenize_with_names(text, names):
        if word in _ABBREVIATIONS and word not in own:
            word = _ABBREVIATIONS[word]
        elif (
            word not in known
            and word.isalpha()
            and (meant := next((t for t in targets if _is_typo(word, t)), None))
        ):
            notes.append(f'I read "{word}" as "{meant}".')
            word = meant
        words.append(word)
    return " ".join(words), notes


def _is_typo(typed: str, meant: str) -> bool:
    """Whether one letter is added, missing or changed, or two are swapped. Short words allow only a swap."""
    if typed[0] != meant[0] or abs(len(typed) - len(meant)) > 1 or len(typed) < 4 or not meant.isalpha():
        return False
    same = next((at for at, (a, b) in enumerate(zip(typed, meant, strict=False)) if a != b), None)
    if same is None:
        return len(typed) < len(meant) and len(meant) > 5  # A longer word is another form, as in "drives".
    a, b = typed[same:], meant[same:]
    is_swap = a[:2] == b[1::-1] and a[2:] == b[2:]
    return is_swap or (len(meant) > 4 and (a[1:] == b or a == b[1:] or (a[1:] == b[1:] and len(meant) > 5)))


@dataclass(frozen=True)
class KnownNames:
    """The owner's names for cameras, zones, lines and objects."""

    cameras: tuple[str, ...] = ()
    zones: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The cameras that have each zone."""
    lines: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    things: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[str]:
        return iter((*self.cameras, *self.zones, *self.lines, *self.things))


def mark_names(words: str, names: KnownNames) -> tuple[str, PlaceFilter, str | None]:
    """Replaces known names with placeholders. Returns the words, the places and any named object.

    Longer names go first, so that "back door" is not read as "door". The word "camera" is kept after a
    camera's name, for "is the porch camera ok".
    """
    sorts = {"camera": names.cameras, "zone": names.zones, "line": names.lines, "thing": names.things}
    entries = [(name, sort, _name_words(name, names)) for sort, each in sorts.items() for name in each]
    found: dict[str, list[str]] = {sort: [] for sort in sorts}
    words = _expand_shared_word(words, [parts for _, _, parts in entries])
    for needs_suffix in (True, False):
        for _, sort, parts in sorted(entries, key=lambda entry: -len("".join(entry[2]))):
            if pattern := _name_pattern(parts, sort, needs_suffix=needs_suffix):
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
        partly = [n for n in names.cameras if word in _name_words(n, names)[0 if match["any"] else -1 :]]
        if partly and word not in _OTHER_MEANINGS:
            words, found["camera"] = (
                words.replace(match[0], f"{PLACE} camera" if match["any"] else PLACE),
                found["camera"] + partly,
            )
    implied = [camera for zone in found["zone"] for camera in names.zones[zone]]
    implied += [camera for line in found["line"] for camera in names.lines[line]]
    cameras = found["camera"] + [each for each in implied if set(implied).isdisjoint(found["camera"])]
    zones, lines = (tuple(dict.fromkeys(found[sort])) for sort in ("zone", "line"))
    where = PlaceFilter(tuple(dict.fromkeys(cameras)), zones, lines)
    return words, where, next(iter(found["thing"]), None)


def _name_words(name: str, names: KnownNames) -> list[str]:
    """Splits a name into words, without "cam" or "camera"."""
    parts = tokenize_with_names(name, names)
    return [part for part in parts if part not in ("cam", "camera")] or parts


def _expand_shared_word(words: str, names: list[list[str]]) -> str:
    """Rewrites "the front or back door" as "the front door or back door"."""
    return re.sub(
        r"\b(\w+)(?= (?:or|and) (?:the )?\w+ (\w+))",
        lambda m: f"{m[1]} {m[2]}" if [m[1], m[2]] in names else m[0],
        words,
    )


def without_places(words: str) -> str:
    return " ".join(_PLACES.sub("", words).split())


def _name_pattern(parts: list[str], sort: str, *, needs_suffix: bool) -> str | None:
    """Returns the regex for a name. A camera called "dog" or "2" matches only beside the word "camera"."""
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


@dataclass(frozen=True, slots=True)
class ParseContext:
    """What a sentence is parsed against."""

    names: KnownNames
    now: datetime
    zone: tzinfo
    has_live_cameras: bool = False


def parse_subject(words: str, name: str | None) -> QuerySubject:
    """Parses who or what is meant, from the words left after times and places are removed."""
    words = _PRESENCE.sub("", words.replace(NAME, ""))
    role = _ROLES.search(words)
    listed = [
        _SYNONYMS.get(word, word)
        for word in _ROLES.sub("person", words).split()
        if not _FILLER.fullmatch(word)
    ]
    listed = _trimmed([word for word in listed if not EVENT_WORDS.fullmatch(word) or word.endswith("thing")])
    listed = _trimmed(listed[1:]) if listed and listed[0].endswith("thing") and len(listed) < 2 else listed
    opinions, listed = (
        [w for w in listed if _OPINION.fullmatch(w)],
        [w for w in listed if not _OPINION.fullmatch(w)],
    )
    listed = [] if len(listed) == 1 and listed[0].endswith("thing") else listed
    if (
        len(listed) > 1
        and listed[0] in KIND_OF_WORD
        and listed[1] not in KIND_OF_WORD
        and _is_not_visible(listed)
    ):
        listed, opinions = listed[:1], opinions + listed[1:]
    joints = {"and", "or", "a", "an", "the", "my", "our"}
    if all(word in KIND_OF_WORD or word in joints for word in listed):
        kinds = tuple(dict.fromkeys(KIND_OF_WORD[word] for word in listed if word in KIND_OF_WORD))
        return QuerySubject(
            kinds, name=name, role=role and role[0], ignored=" ".join(opinions), needs_all="and" in listed
        )
    return described_subject(listed, name, role and role[0])


def _is_not_visible(listed: list[str]) -> bool:
    """Whether the words describe an action that no image can show, as in "anyone steal my bike"."""
    is_a_doer = KIND_OF_WORD[listed[0]] is PEOPLE or listed[0].endswith("s") or listed[1].endswith("ed")
    return (
        is_a_doer
        and not _VISIBLE_DETAIL.fullmatch(_PARTICIPLES.get(listed[1], listed[1]))
        and not COLOUR.search(" ".join(listed))
    )


def described_subject(listed: list[str], name: str | None = None, role: str | None = None) -> QuerySubject:
    """Makes a subject whose description is a singular phrase that could caption an image."""
    for at, word in enumerate(listed):
        kind: ObjectKind | None = KIND_OF_WORD.get(word) or (
            SUBTYPE_WORDS[word][1] if word in SUBTYPE_WORDS else None
        )
        rest = (
            [_PARTICIPLES.get(listed[at + 1], listed[at + 1]), *listed[at + 2 :]] if listed[at + 1 :] else []
        )
        if kind and (not rest or _AFTER_A_HEAD.fullmatch(rest[0])):  # Not as in "cat flap".
            one = SUBTYPE_WORDS[word][0] if word in SUBTYPE_WORDS else kind.one
            return QuerySubject((kind,), " ".join([*listed[:at], one, *rest]), name, role)
    return QuerySubject((), " ".join(listed), name, role)


def _trimmed(words: list[str]) -> list[str]:
    while words and _EDGE.fullmatch(words[-1]):
        words = words[:-1]
    while words and _EDGE.fullmatch(words[0]):
        words = words[1:]
    return words
