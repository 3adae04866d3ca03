"""Finds the glossary's spelling of a word: elisions, compounds, other spellings and typing mistakes."""

import gzip
import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from io import BytesIO
from string import ascii_lowercase

from rapidfuzz import process
from rapidfuzz.distance import OSA

from agent.language.translation.glossary import Glossary, Phrase

MIN_TYPO_LETTERS = 5
"""A shorter word is one letter away from too many others."""
MIN_WRONG_LETTER_LETTERS = 7
"""In a shorter word, a wrong or extra letter is as likely to be a name: "Martin" is not "matin"."""
MIN_PART_LETTERS = 3
"""The shortest part of a compound, such as "tor"."""

_NUMBER_PART = re.compile(r"\d{4}-\d\d-\d\d|\d+(?:[:./,]\d+)*|[^\W\d]+|\S")
_NOUN_SECTIONS = ("place", "object", "thing", "role")


def respell(word: str, glossary: Glossary) -> Phrase:
    """Returns the word as the glossary's words, such as "l allee" for "lallee", or else unchanged."""
    if word in glossary.words:
        return (word,)
    if word[0].isdigit():
        return tuple(_NUMBER_PART.findall(word))
    plain = word
    for written, usual in glossary.spellings.items():
        plain = plain.replace(written, usual)
    if plain in glossary.words:
        return (plain,)
    for elided in glossary.elisions:
        rest = plain.removeprefix(elided)
        if rest in glossary.words and rest[0] in "aeiouhy" and rest not in ("h", "e", "u", "o"):
            return (elided, rest)
    for ending in filter(plain.endswith, glossary.compound_endings):
        start = plain.removesuffix(ending)
        for stem in (start, start.removesuffix("s"), start.removesuffix("n")):
            gloss = glossary.phrases.get((stem,))
            if gloss and gloss.section in ("place", "weekday", "object", "period"):
                return (stem, ending)
    return _split_place(plain, glossary) or (word,)


def _split_place(word: str, glossary: Glossary) -> Phrase:
    """Splits a compound that names a place. A first part that only says which sort of place ends in "-"."""
    if not glossary.place_endings:
        return ()
    for at in range(MIN_PART_LETTERS, len(word) - MIN_PART_LETTERS + 1):
        start, ending = word[:at], word[at:]
        if not (ending in glossary.name_words or _section(ending, glossary) == "place"):
            continue
        for stem in (start, start.removesuffix("s"), start.removesuffix("n"), f"{start}e"):
            if _section(stem, glossary) == "side":
                return (stem, ending)
            if stem in glossary.name_words or _section(stem, glossary) in _NOUN_SECTIONS:
                return (f"{stem}-", ending)
        if ending in glossary.place_endings:
            return (f"{start}-", ending)
    return ()


def _section(word: str, glossary: Glossary) -> str:
    gloss = glossary.phrases.get((word,))
    return gloss.section if gloss else ""


def correct_typo(word: str, glossary: Glossary) -> str:
    """Returns the one glossary word that a mistyped word can be, or else the word unchanged."""
    if len(word) < MIN_TYPO_LETTERS or not (word.isascii() and word.isalpha()):
        return word
    near = process.extract(word, glossary.words, scorer=OSA.distance, score_cutoff=1, limit=None)
    candidates = sorted(each for each, _, _ in near if each[0] == word[0] and (each,) in glossary.phrases)
    if len({glossary.phrases[each,].english for each in candidates}) != 1:
        return word
    if glossary.phrases[candidates[0],].section == "verb":
        # Verbs have more forms than any word list, so only swapped or doubled letters are surely mistakes.
        candidates = [each for each in candidates if set(each) == set(word)]
    elif len(word) < MIN_WRONG_LETTER_LETTERS:
        candidates = [each for each in candidates if len(each) > len(word) or set(each) == set(word)]
    # A real word that the glossary lacks means something else.
    return (
        candidates[0] if candidates and f'"{word}"'.encode() not in load_dictionary(glossary.code) else word
    )


def one_letter_away(word: str) -> Iterator[str]:
    """Yields each spelling with one letter left out, added or changed, after the first."""
    for at in range(1, len(word) + 1):
        yield word[:at] + word[at + 1 :]
        for letter in ascii_lowercase:
            yield word[:at] + letter + word[at:]
            yield word[:at] + letter + word[at + 1 :]


@cache
def load_dictionary(code: str) -> bytes:
    """Returns pyspellchecker's JSON word list without accents. As text, it needs a tenth of the memory."""
    packed = BytesIO((files("spellchecker") / "resources" / f"{code}.json.gz").read_bytes())
    with gzip.open(packed, "rt", encoding="utf-8") as text:
        chunks = iter(lambda: text.read(65_536).casefold(), "")
        return b"".join(unicodedata.normalize("NFKD", each).encode("ascii", "ignore") for each in chunks)
