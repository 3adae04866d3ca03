"""Splits typed text into words, writes out abbreviations, and corrects typing mistakes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise

from rapidfuzz import process
from rapidfuzz.distance import OSA
from spellchecker import SpellChecker

from agent.language.lexicon import read_phrase_file

MAX_CORRECTIONS = 12
"""With more unknown words than this, the text is not a misspelt sentence."""
MIN_WORD_USES = 51
"""The spelling dictionary gives 50 to words that its corpus never used. Those are likelier to be typos."""

_DAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
_SYMBOLS = (
    (r"\bwe're\b", "we are"),
    (r"\b(i|we|you|they)'ll\b", r"\1 will"),
    (r"\b(we|you|they)'d\b", r"\1 would"),
    (r"\bw/o\b", " without "),
    (r"\bw/", " with "),
    (r"\b(what|who|when|how|where)'d\b", r"\1 did"),
    (r"'s (?=(?:been|got|gone|down|off|in|on|at|out|here|there|due|not|still|open|an?|\w+ing)\b)", " is "),
    (rf"\b({_DAY}|baby|dog|cat|gate|door|camera|cam|car|shop)'s\b", r"\1"),
    ("'", ""),
    (r"(?<=\d(?:st|nd|rd|th)) ?- ?(?=\d)", " to "),
    (r"\b(jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec)\.(?= ?\d)", r"\1 "),
    ("[-=]>", " to "),
    (r"(?<![a-z])([ap])\.m\b\.?", r"\1m"),
    (r"\b(vs|no(?=\. of)|approx|mins?|hrs?)\.", r"\1"),
    (rf"\b({_DAY}|\d+(?::\d\d)? ?[ap]m|noon|midnight) ?- ?(?={_DAY}\b|\d|noon|midnight)", r"\1 to "),
    (r"(?<=\d) - (?=\d)", "-"),
    (r"(?<=\d)-(?=ish)", ""),
    (r"(\d{4}-\d\d-\d\d)t(?=\d)", r"\1 "),
    (r"#(?=\d)", " event "),
    (r"\b(cam(?:era)?)(?=\d)", r"\1 "),
    (r"\b(\d+)\+", r" at least \1 "),
    (">=", " at least "),
    ("<=", " at most "),
    (r">(?= ?\d)", " more than "),
    (r"<(?= ?\d)", " less than "),
    (r"(?<=[a-z])/(?=(?:hour|day|week|month)\b)", " per "),
    (r"(?<=[a-z])/(?=[a-z])", " or "),
    ("[&+]", " and "),
    ("@", " at "),
)
_ACCENT_OR_INVISIBLE = re.compile("(?<=[a-z])[\u0300-\u036f]+|[\u00ad\u200b-\u200f\ufeff]")
_WORD = re.compile(r"((?:[^\W_]|(?<=\d)[:./-](?=\d))+)|[,;:.!?()\N{EM DASH}]| - ")


def split(text: str) -> list[str]:
    """Splits text into lower-case words without accents or apostrophes. "14:30", "3/4" and "2-4" stay whole.

    Punctuation that separates clauses becomes the word ",".
    """
    text = unicodedata.normalize("NFKD", text.replace("\N{ACUTE ACCENT}", "'")).casefold()
    text = unicodedata.normalize("NFC", _ACCENT_OR_INVISIBLE.sub("", text))
    text = re.sub("[`\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}]", "'", text)
    text = text.replace("\N{EN DASH}", "-")
    for pattern, meaning in _SYMBOLS:
        text = re.sub(pattern, meaning, text)
    words = [match[1] or "," for match in _WORD.finditer(text)]
    words = [word for word, following in pairwise([*words, ","]) if not word == following == ","]
    return words[1:] if words[:1] == [","] else words


@cache
def _abbreviations() -> dict[str, str]:
    return {
        short: full for full, shorts in read_phrase_file("abbreviations").items() for short in shorts.split()
    }


def is_abbreviation(word: str) -> bool:
    return word in _abbreviations()


def write_out(words: Iterable[str], keep: Collection[str] = ()) -> list[str]:
    """Replaces abbreviations and contractions, except the words in `keep`."""
    return [
        part
        for word in words
        for part in (word if word in keep else _abbreviations().get(word, word)).split()
    ]


def is_english(word: str) -> bool:
    return f"\n{word}\n" in _english_words()


@cache
def _english_words() -> str:
    """Returns common words as one string, which takes a tenth of the memory of a set."""
    uses = SpellChecker(language="en").word_frequency.dictionary
    return "\n".join(["", *(word for word, count in uses.items() if count >= MIN_WORD_USES), ""])


class SpellingCorrector:
    """Finds the known words that an unknown word may be a mistake for."""

    def __init__(self, ranks: Mapping[str, int]) -> None:
        """`ranks` has every known word. Of two words that are equally near, the lower rank is likelier."""
        self.ranks = ranks
        self._by_letter = defaultdict[str, list[str]](list)
        for word in ranks:
            self._by_letter[word[0]].append(word)

    def nearest(self, word: str, own: Collection[str], max_edits: int) -> list[str]:
        """Returns known words, the likeliest first. `own` are the words of the owner's names."""
        known = [*own, *self._by_letter.get(word[0], ()), word[1::-1] + word[2:]]
        found = process.extract(word, known, scorer=OSA.distance, score_cutoff=max_edits, limit=None)
        order = {
            each: (edits, each not in own, not _is_slip(word, each), self.ranks.get(each, 0), -len(each))
            for each, edits, _ in found
            if each in own or each in self.ranks
        }
        return sorted(order, key=order.__getitem__)

    def correct(self, word: str, own: Collection[str]) -> str | None:
        """Returns what a typing mistake meant: two words, if a space is missing. A real word stays."""
        if not word.isalpha() or len(word) < 3:
            return None
        nearest = self.nearest(word, own, 1)
        if not nearest and len(word) > 7:  # Two mistakes are believed only of a common word.
            nearest = [each for each in self.nearest(word, own, 2) if not self.ranks.get(each)]
        # A short word is one letter from many others, and from many names.
        likely = [each for each in nearest if len(word) > 5 or _is_slip(word, each)] or self._split(word, own)
        return likely[0] if likely and not is_english(word) else None

    def _split(self, word: str, own: Collection[str]) -> Sequence[str]:
        """Returns each way to read a word as two common words."""
        if len(word) <= 6 or word.endswith("ing"):
            return []
        halves = ((word[:at], word[at:]) for at in range(2, len(word) - 2))
        return [
            " ".join(pair)
            for pair in halves
            if all(self.ranks.get(each) == 0 or each in own for each in pair)
        ]


def _is_slip(typed: str, meant: str) -> bool:
    """Whether two letters are swapped, one is doubled, or one is left out."""
    if len(typed) == len(meant):
        return sorted(typed) == sorted(meant)
    if len(typed) > len(meant):
        doubled = (at for at in range(1, len(typed)) if typed[at] == typed[at - 1])
        return any(typed[:at] + typed[at + 1 :] == meant for at in doubled)
    return len(meant) == len(typed) + 1
