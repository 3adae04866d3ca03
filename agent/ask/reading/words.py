"""Brings what was typed to plain words: lower case, with abbreviations spelt out and small typos mended."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from agent.ask.times.names import MONTHS, WEEKDAYS
from agent.vocabulary import KIND_OF_WORD, one_of
from camera.names import fold

_SHORT = {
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
"""Real words that are one slip from another."""
_DAY = one_of([*WEEKDAYS, "sat", "sun"])
TAG = "place0x"
"""With a number after it, it stands for a name that its words do not tell from another."""


def split(text: str) -> list[str]:
    """Unlike a search's words, these keep "14:30", "3/4" and "2-4" whole."""
    text = re.sub("['\N{RIGHT SINGLE QUOTATION MARK}]", "", unicodedata.normalize("NFKC", text).casefold())
    text = re.sub(r"(?<![a-z])([ap])\.m\b\.?", r"\1m", text.replace("\N{EN DASH}", "-"))
    text = re.sub(rf"\b({_DAY}|\d+(?::\d\d)? ?[ap]m|noon) ?- ?(?={_DAY}\b|\d|noon|midnight)", r"\1 to ", text)
    text = re.sub(r"(?<=\d) - (?=\d)|(?<=\d)-(?=ish)", lambda m: "-" * (len(m[0]) > 1), text)
    text = re.sub(r"(\d{4}-\d\d-\d\d)t(?=\d)", r"\1 ", re.sub(r"#(?=\d)", " event ", text))
    text = re.sub(r"\b(cam(?:era)?)(?=\d)", r"\1 ", re.sub(r"\b(\d\d?)h(?=\d\d\b)", r"\1:", text))
    return re.findall(r"(?:[^\W_]|(?<=\d)[:./-](?=\d))+", text.replace("&", " and ").replace("@", " at "))


def split_among(text: str, names: Iterable[str]) -> list[str]:
    """Like `split`, but with a tag for a name that only its signs identify, such as an emoji."""
    for number, pattern in enumerate(_needing_tags(tuple(names))):
        text = pattern.sub(f" {TAG}{number} ", _as_signed(text))
    return split(text)


@lru_cache(maxsize=8)
def _needing_tags(names: tuple[str, ...]) -> tuple[re.Pattern[str], ...]:
    words = {signed: split(signed) for signed in map(_as_signed, names) if signed}
    uses = Counter("".join(each) for each in words.values())
    unclear = [
        signed
        for signed, each in words.items()
        if not each or (uses["".join(each)] > 1 and signed != " ".join(each))
    ]
    return tuple(re.compile(rf"(?<!\w){re.escape(each)}(?!\w)") for each in sorted(unclear, key=len)[::-1])


def _as_signed(text: str) -> str:
    """Keyboards differ on whether an emoji is followed by a selector."""
    return fold(text).replace("\N{VARIATION SELECTOR-16}", "")


def plain_words(text: str, names: Iterable[str]) -> tuple[str, list[str]]:
    """`names` are the owner's own. Also returns a sentence for each word that was mended."""
    names = tuple(names)
    own = {word for name in names for word in split(name)} - {"cam"}
    targets = sorted(
        {*own, *_OFTEN_TYPED.split(), *(w for w in (*KIND_OF_WORD, *WEEKDAYS, *MONTHS) if len(w) > 4)}
    )
    known, words, notes = {*targets, *KIND_OF_WORD, *WEEKDAYS, *MONTHS, *_NEAR_MISSES.split()}, [], []
    for word in split_among(text, names):
        if word in _SHORT and word not in own:
            word = _SHORT[word]
        elif (
            word not in known
            and word.isalpha()
            and (meant := next((t for t in targets if _is_slip(word, t)), None))
        ):
            notes.append(f'I read "{word}" as "{meant}".')
            word = meant
        words.append(word)
    return " ".join(words), notes


def _is_slip(typed: str, meant: str) -> bool:
    """One letter added, lost or changed, or two swapped. In a short word, only the last is likely a slip."""
    if typed[0] != meant[0] or abs(len(typed) - len(meant)) > 1 or len(typed) < 4 or not meant.isalpha():
        return False
    same = next((at for at, (a, b) in enumerate(zip(typed, meant, strict=False)) if a != b), None)
    if same is None:
        return len(typed) < len(meant) and len(meant) > 5  # A longer word is another form, as in "drives".
    a, b = typed[same:], meant[same:]
    is_swap = a[:2] == b[1::-1] and a[2:] == b[2:]
    return is_swap or (len(meant) > 4 and (a[1:] == b or a == b[1:] or (a[1:] == b[1:] and len(meant) > 5)))
